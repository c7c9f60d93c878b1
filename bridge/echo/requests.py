"""The client's events of the Realtime protocol (GA), as far as this server reads them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from bridge.audio.formats import ALAW, MULAW, PCM_24K, AudioFormat

_FORMATS = {"audio/pcmu": MULAW, "audio/pcma": ALAW, "audio/pcm": PCM_24K}
_Id = Annotated[str, msgspec.Meta(max_length=512)]
_Text = Annotated[str, msgspec.Meta(max_length=100_000)]


class RequestError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class _Format(Struct):
    type: Literal["audio/pcmu", "audio/pcma", "audio/pcm"] = "audio/pcm"
    rate: Literal[24000] = 24000


class Detection(Struct):
    silence_duration_ms: Annotated[int, msgspec.Meta(ge=0)] = 500
    create_response: bool = True
    interrupt_response: bool = True


class _Side(Struct):
    format: _Format
    turn_detection: Detection | None = None

    @property
    def audio_format(self) -> AudioFormat:
        return _FORMATS[self.format.type]


class _Audio(Struct):
    input: _Side
    output: _Side


class Settings(Struct):
    audio: _Audio
    instructions: _Text = ""


class _Part(Struct):
    text: _Text = ""


class Item(Struct):
    type: Literal["message"]
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Part], msgspec.Meta(max_length=8)]
    id: _Id = ""


class Request(Struct):
    type: str
    event_id: _Id | None = None
    audio: bytes = b""
    session: dict[str, Any] = {}
    item: dict[str, Any] = {}
    item_id: str = ""
    audio_end_ms: int = -1


decode_request = msgspec.json.Decoder(Request).decode
