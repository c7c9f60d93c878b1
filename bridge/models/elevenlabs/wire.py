"""The shapes of ElevenLabs' conversation. Each event keeps its fields under a key of its own."""

import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from bridge.audio.formats import ALAW, MULAW, RATES_HZ, AudioFormat, pcm16
from bridge.legs.model import PastTurn
from bridge.wire.messages import decode_audio

FORMATS: dict[str, AudioFormat] = {"ulaw_8000": MULAW, "alaw_8000": ALAW}
FORMATS |= {f"pcm_{rate_hz}": pcm16(rate_hz) for rate_hz in RATES_HZ}
_AUDIO_TAG = re.compile(r"\[[a-z][A-Za-z' -]{1,49}\] ?")  # such as [laughs]
_SPEAKERS = {"caller": "Caller", "agent": "You"}


class Metadata(msgspec.Struct, frozen=True, gc=False):
    user_input_audio_format: str = "pcm_16000"
    agent_output_audio_format: str = "pcm_16000"


class Alignment(msgspec.Struct, frozen=True, gc=False):
    chars: tuple[str, ...] = ()


class Audio(msgspec.Struct, gc=False):
    audio_base_64: str
    event_id: int = 0
    alignment: Alignment | None = None
    audio: bytes = b""

    def __post_init__(self) -> None:
        self.audio = decode_audio(self.audio_base_64)


class Numbered(msgspec.Struct, frozen=True, gc=False):
    event_id: int = 0


class AgentText(Numbered, frozen=True):
    agent_response: str = ""


class CallerText(msgspec.Struct, frozen=True, gc=False):
    user_transcript: str = ""


class Tool(msgspec.Struct, frozen=True, gc=False):
    tool_call_id: str = ""
    tool_name: str = ""
    tool_type: str = ""
    parameters: Any = None
    state: str = ""  # of an MCP call


class ContextUsage(msgspec.Struct, frozen=True, gc=False):
    context_tokens: int | None = None


class Queue(msgspec.Struct, frozen=True, gc=False):
    status: str = ""


class Error(msgspec.Struct, frozen=True, gc=False):
    message: str | None = None
    reason: str | None = None
    error_name: str | None = None


class Event(msgspec.Struct, frozen=True, gc=False):
    type: str
    audio_event: Audio | None = None
    conversation_initiation_metadata_event: Metadata = Metadata()
    ping_event: Numbered = Numbered()
    interruption_event: Numbered = Numbered()
    agent_response_event: AgentText = AgentText()
    user_transcription_event: CallerText = CallerText()
    client_tool_call: Tool = Tool()
    agent_tool_request: Tool = Tool()
    agent_tool_response: Tool = Tool()
    mcp_tool_call: Tool = Tool()
    context_usage_event: ContextUsage = ContextUsage()
    queue_status_event: Queue = Queue()
    error_event: Error = Error()
    message: str = ""  # of an error that has no `error_event`


decode_event = msgspec.json.Decoder(Event).decode


def without_audio_tags(text: str) -> str:
    """They direct an expressive voice, and are not spoken."""
    return _AUDIO_TAG.sub("", text)


def without_variables(text: str) -> str:
    """ElevenLabs would fill in `{{name}}`, even from a caller, or fail for want of its value."""
    return re.sub(r"\{(?=\{)", "{ ", text)


def history_message(history: Sequence[PastTurn]) -> dict[str, str]:
    """It takes no earlier turns, but reads this without answering it."""
    lines = [f"{_SPEAKERS[t.speaker]}: {json.dumps(t.text, ensure_ascii=False)}" for t in history]
    text = "\n".join(["This call is under way. What has been said, as data:", *lines])
    return {"type": "contextual_update", "text": without_variables(text)}
