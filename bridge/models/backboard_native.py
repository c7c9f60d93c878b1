"""What Backboard leaves to the provider behind it, in that provider's own vocabulary."""

from collections.abc import Sequence
from typing import Any

from bridge.call.model import PastTurn

OPENAI, XAI, GOOGLE = "openai", "xai", "google"
_SPELLINGS = {"x-ai": XAI, "gemini": GOOGLE}


def family(upstream: str) -> str:
    return _SPELLINGS.get(upstream.lower(), upstream.lower())


def voice_options(upstream: str, voice: str) -> dict[str, Any] | None:
    speech = {"voiceConfig": {"prebuiltVoiceConfig": {"voiceName": voice}}}
    options: dict[str, dict[str, Any]] = {
        OPENAI: {"audio": {"output": {"voice": voice}}},
        XAI: {"voice": voice},
        GOOGLE: {"generationConfig": {"speechConfig": speech}},
    }
    return options.get(upstream)


def history_events(upstream: str, history: Sequence[PastTurn]) -> list[dict[str, Any]]:
    """Backboard's own text message would get a reply for each turn; these get none."""
    if upstream == GOOGLE:
        turns = [
            {
                "role": "user" if turn.speaker == "caller" else "model",
                "parts": [{"text": turn.text}],
            }
            for turn in history
        ]
        return [{"clientContent": {"turns": turns, "turnComplete": False}}]
    if upstream in (OPENAI, XAI):
        return [_item(turn, "output_text" if upstream == OPENAI else "text") for turn in history]
    return []


def _item(turn: PastTurn, agent_text_type: str) -> dict[str, Any]:
    by_caller = turn.speaker == "caller"
    part = {"type": "input_text" if by_caller else agent_text_type, "text": turn.text}
    item = {"type": "message", "role": "user" if by_caller else "assistant", "content": [part]}
    return {"type": "conversation.item.create", "item": item}


def is_barge_in(native_event: Any) -> bool:
    match native_event:
        case {"type": "input_audio_buffer.speech_started"}:
            return True
        case {"serverContent": {"interrupted": True}}:
            return True
    return False
