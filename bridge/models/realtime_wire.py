"""The fields that we read of the Realtime protocol's server events."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from bridge.call.model import Usage


class Error(Struct):
    type: str | None = None
    code: str | int | None = None
    message: str | None = None
    param: str | None = None


class Item(Struct):
    id: str | None = None
    type: str | None = None
    status: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


class Tokens(Struct):
    text_tokens: int | None = None
    audio_tokens: int | None = None
    cached_tokens_details: "Tokens | None" = None


class TokenUsage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    seconds: float | None = None
    billable_audio_seconds: float | None = None
    input_token_details: Tokens | None = None
    output_token_details: Tokens | None = None

    def of_response(self) -> Usage:
        """Tokens that are not broken down count as audio, the dearer kind."""
        heard = self.input_token_details or Tokens(audio_tokens=self.input_tokens)
        spoken = self.output_token_details or Tokens(audio_tokens=self.output_tokens)
        cached = heard.cached_tokens_details or Tokens()
        return Usage(
            input_text_tokens=heard.text_tokens or 0,
            input_audio_tokens=heard.audio_tokens or 0,
            cached_text_tokens=cached.text_tokens or 0,
            cached_audio_tokens=cached.audio_tokens or 0,
            output_text_tokens=spoken.text_tokens or 0,
            output_audio_tokens=spoken.audio_tokens or 0,
        )

    def of_transcription(self) -> Usage:
        tokens, seconds = self.total_tokens or 0, self.seconds or 0
        return Usage(transcription_tokens=tokens, transcription_seconds=seconds)


class StatusDetails(Struct):
    reason: str | None = None
    error: Error | None = None


class Response(Struct):
    id: str | None = None
    status: str | None = None
    status_details: StatusDetails | str | None = None
    output: list[Item] | None = None
    usage: TokenUsage | None = None


class Event(Struct):
    type: str
    item_id: str | None = None
    response_id: str | None = None
    delta: Raw = Raw(b'""')  # audio or text, by type
    transcript: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    item: Item | None = None
    response: Response | None = None
    session: dict[str, Any] | None = None
    conversation: Item | None = None
    usage: TokenUsage | None = None
    error: Error | None = None


class Typed(Struct):
    type: str


decode_event = msgspec.json.Decoder(Event).decode
decode_type = msgspec.json.Decoder(Typed).decode
decode_audio = msgspec.json.Decoder(bytes).decode
decode_text = msgspec.json.Decoder(str).decode
