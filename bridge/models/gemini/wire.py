"""Gemini Live's shapes. One server message may hold several of the fields that we read."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from bridge.legs.model import PastTurn, SessionSpec, Usage
from bridge.wire.messages import decode_audio

_ORDINARY_ENDS = ("", "TURN_COMPLETE_REASON_UNSPECIFIED", "NEED_MORE_INPUT")


class _Camel(msgspec.Struct, rename="camel", gc=False):
    pass


class Blob(_Camel):
    data: str = ""
    mime_type: str = "audio/pcm"
    audio: bytes = b""

    def __post_init__(self) -> None:
        self.audio = decode_audio(self.data)


class Part(_Camel):
    inline_data: Blob | None = None


class Turn(_Camel):
    parts: tuple[Part, ...] = ()


class Transcription(_Camel):
    text: str = ""
    finished: bool = False


class Content(_Camel):
    model_turn: Turn | None = None
    input_transcription: Transcription | None = None
    output_transcription: Transcription | None = None
    interrupted: bool = False
    generation_complete: bool = False
    turn_complete: bool = False
    turn_complete_reason: str = ""
    interaction_status: str = ""

    @property
    def broke_off(self) -> bool:
        """Whether a filter or a fault ended the turn."""
        return self.turn_complete and self.turn_complete_reason not in _ORDINARY_ENDS


class VoiceActivity(_Camel):
    type: str = ""


class FunctionCall(_Camel):
    name: str
    id: str = ""
    args: Any = None


class ToolCall(_Camel):
    function_calls: tuple[FunctionCall, ...] = ()


class Cancellation(_Camel):
    ids: tuple[str, ...] = ()


class Tokens(_Camel):
    modality: str = ""
    token_count: int = 0


class TokenUsage(_Camel):
    prompt_token_count: int = 0
    prompt_tokens_details: tuple[Tokens, ...] = ()
    cached_content_token_count: int = 0
    cache_tokens_details: tuple[Tokens, ...] = ()
    response_token_count: int = 0
    response_tokens_details: tuple[Tokens, ...] = ()
    candidates_token_count: int = 0  # Vertex's names for the two above
    candidates_tokens_details: tuple[Tokens, ...] = ()
    thoughts_token_count: int = 0
    tool_use_prompt_token_count: int = 0

    def of_turn(self) -> Usage:
        read, heard = _text_and_audio(self.prompt_token_count, self.prompt_tokens_details)
        cached = _text_and_audio(self.cached_content_token_count, self.cache_tokens_details)
        written, spoken = _text_and_audio(
            self.response_token_count or self.candidates_token_count,
            self.response_tokens_details or self.candidates_tokens_details,
        )
        return Usage(
            input_text_tokens=read + self.tool_use_prompt_token_count,
            input_audio_tokens=heard,
            cached_text_tokens=cached[0],
            cached_audio_tokens=cached[1],
            output_text_tokens=written + self.thoughts_token_count,
            output_audio_tokens=spoken,
        )


def _text_and_audio(total: int, details: tuple[Tokens, ...]) -> tuple[int, int]:
    """Tokens that are not broken down count as audio, the dearer kind."""
    audio = sum(each.token_count for each in details if each.modality == "AUDIO")
    return (max(0, total - audio), audio) if details else (0, total)


class Resumption(_Camel):
    new_handle: str = ""
    resumable: bool = False


class GoAway(_Camel):
    time_left: str = "0s"


class Message(_Camel):
    setup_complete: dict[str, Any] | None = None
    server_content: Content | None = None
    voice_activity: VoiceActivity | None = None
    tool_call: ToolCall | None = None
    tool_call_cancellation: Cancellation | None = None
    usage_metadata: TokenUsage | None = None
    session_resumption_update: Resumption | None = None
    go_away: GoAway | None = None


NOTHING_KNOWN = Message()
decode_message = msgspec.json.Decoder(Message).decode
is_empty = re.compile(rb"\s*\{\s*\}\s*").fullmatch  # newer models send these between the others


def speech_config(voice: str) -> dict[str, Any]:
    is_custom = voice.startswith(("voice_", "voicekey_"))
    config = {"voice": voice} if is_custom else {"prebuiltVoiceConfig": {"voiceName": voice}}
    return {"speechConfig": {"voiceConfig": config}}


def turns_to_load(spec: SessionSpec) -> Sequence[PastTurn]:
    """A handle is a snapshot, so a resumed session lacks what has happened since."""
    return spec.since_handle if spec.resume_handle else spec.history


def history_message(history: Sequence[PastTurn], *, complete: bool) -> dict[str, Any]:
    roles = {"caller": "user", "agent": "model"}
    turns = [{"role": roles[turn.speaker], "parts": [{"text": turn.text}]} for turn in history]
    return {"clientContent": {"turns": turns, "turnComplete": complete}}
