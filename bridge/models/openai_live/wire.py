"""The fields that we read of GPT-Live's server events."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from bridge.legs.model import ResponseEnded, Usage
from bridge.models.realtime.wire import Error, Item


class InputDetails(Struct):
    cached_tokens: int = 0


class BackendUsage(Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: InputDetails | None = None

    def of_response(self) -> Usage:
        return Usage(
            input_text_tokens=self.input_tokens,
            cached_text_tokens=(self.input_tokens_details or InputDetails()).cached_tokens,
            output_text_tokens=self.output_tokens,
        )


class IncompleteDetails(Struct):
    reason: str | None = None


class BackendResponse(Struct):
    usage: BackendUsage | None = None
    error: Error | None = None
    incomplete_details: IncompleteDetails | None = None


class BackendEvent(Struct):
    """An event of the Responses API, which comes wrapped in `response.event`."""

    type: str
    item: Raw = Raw(b"{}")  # hosted tools' items use a function call's field names for other types
    response: BackendResponse | None = None
    code: Any = None  # these two are an error's, and other events use the names for other types
    message: Any = None

    @property
    def error(self) -> Error | None:
        if self.type == "error":
            return Error(code=str(self.code or "error"), message=str(self.message or ""))
        return self.response.error if self.response else None

    def ending(self) -> ResponseEnded | None:
        """None unless it ends the backend's response."""
        if self.type in ("response.failed", "error"):
            return (self.error or Error()).as_ending()
        if self.type == "response.incomplete":
            details = (self.response and self.response.incomplete_details) or IncompleteDetails()
            return ResponseEnded("incomplete", details.reason or "")
        return ResponseEnded("completed") if self.type == "response.completed" else None


class SessionUsage(Struct):
    seconds: float = 0


class Event(Struct):
    type: str
    delta: str = ""  # audio or text, by type
    start_ms: float | None = None
    end_ms: float | None = None
    event: BackendEvent | None = None
    session: dict[str, Any] | None = None
    usage: SessionUsage | None = None
    reason: str | None = None
    error: Error | None = None


decode_event = msgspec.json.Decoder(Event).decode
decode_item = msgspec.json.Decoder(Item).decode
