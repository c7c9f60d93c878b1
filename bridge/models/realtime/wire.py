"""The Realtime protocol's shapes: the fields that we read, and the objects that we write."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from bridge.audio.formats import ALAW, MULAW, RATES_HZ, AudioFormat, pcm16
from bridge.legs.languages import base_of
from bridge.legs.model import Fault, PastTurn, ResponseEnded, SessionSpec, Speaker, Usage
from bridge.legs.tools import ToolSpec
from bridge.models.base import retry_after
from bridge.models.base.settings import value_at

FATAL_ERRORS = {  # by code or type
    "invalid_api_key": Fault.BAD_KEY,
    "account_deactivated": Fault.BAD_KEY,
    "insufficient_quota": Fault.NO_QUOTA,
    "credit_balance_exhausted": Fault.NO_QUOTA,
    "billing_hard_limit_reached": Fault.NO_QUOTA,
    "session_expired": Fault.DROPPED,
}
_SERVER_ERRORS = {"server_error", "internal_error"}
_CUT_OFF_REASONS = ("max_output_tokens", "content_filter")
ROLES: dict[Speaker, str] = {"caller": "user", "agent": "assistant"}

Formats = tuple[AudioFormat, AudioFormat]  # input, output
StatedFormats = tuple[AudioFormat | None, AudioFormat | None]  # None where the server names none


class Error(Struct):
    type: str | None = None
    code: str | int | None = None
    message: str | None = None
    param: str | None = None

    @property
    def kind(self) -> str:
        return str(self.code or self.type or "")

    @property
    def summary(self) -> str:
        """Safe to log, unlike the message, which may quote what was said."""
        return f"{self.kind} {self.param or ''}".strip()

    @property
    def fatal_fault(self) -> Fault | None:
        return FATAL_ERRORS.get(self.kind) or FATAL_ERRORS.get(str(self.type))

    @property
    def is_rate_limit(self) -> bool:
        return "rate_limit" in f"{self.code} {self.type}"

    @property
    def is_server_error(self) -> bool:
        return self.kind in _SERVER_ERRORS or self.type in _SERVER_ERRORS

    @property
    def may_end_response(self) -> bool:
        """Any other error only refuses one of our events."""
        return self.is_rate_limit or self.is_server_error or self.kind in _CUT_OFF_REASONS

    @property
    def setup_fault(self) -> Fault:
        if self.is_rate_limit:
            return Fault.BUSY
        return Fault.UNREACHABLE if self.is_server_error else Fault.REJECTED

    @property
    def retry_after_s(self) -> float:
        return retry_after.from_message(self.message or "")

    def as_ending(self) -> ResponseEnded:
        if self.kind in _CUT_OFF_REASONS:
            return ResponseEnded("incomplete", self.kind)
        return ResponseEnded("failed", self.kind, self.retry_after_s)


class RateLimit(Struct):
    limit: float | None = None
    remaining: float | None = None
    reset_seconds: float | None = None


def seconds_to_reset(limits: Sequence[RateLimit]) -> float:
    """Of the limit that is nearest to used up; of several that are, the one that lasts longest."""
    stated = [
        (-each.remaining / (each.limit or 1), each.reset_seconds)
        for each in limits
        if each.remaining is not None and each.reset_seconds
    ]
    return min(max(stated)[1], retry_after.MAX_WAIT_S) if stated else 0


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
    cached_tokens_details: Tokens | None = None


class TokenUsage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    seconds: float | None = None
    billable_audio_seconds: float | None = None
    input_token_details: Tokens | None = None
    output_token_details: Tokens | None = None

    def of_response(self, billed_s: float = 0) -> Usage:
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
            billed_seconds=billed_s,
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

    @property
    def error(self) -> Error:
        details = self.status_details
        return (details.error if isinstance(details, StatusDetails) else None) or Error()

    def ending(self) -> ResponseEnded | None:
        """None if it has no status. One that we do not know is not taken for a success."""
        details, error = self.status_details, self.error
        reason = (details.reason or "") if isinstance(details, StatusDetails) else ""
        if self.status == "failed" or (error.kind and not self.status):
            return error.as_ending() if error.kind else ResponseEnded("failed", reason)
        if self.status == "incomplete" or reason in _CUT_OFF_REASONS:
            return ResponseEnded("incomplete", reason or error.kind)
        if self.status == "completed":
            return ResponseEnded("completed")
        if self.status == "cancelled":
            return ResponseEnded("cancelled", reason)
        return ResponseEnded("incomplete", reason or self.status) if self.status else None


class Event(Struct, gc=False):
    type: str
    item_id: str | None = None
    response_id: str | None = None
    delta: str | None = None  # audio or text, by type
    transcript: str | None = None
    status: str | None = None  # of a transcript from xAI
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    item: Item | None = None
    response: Response | None = None
    session: dict[str, Any] | None = None
    usage: TokenUsage | None = None
    error: Error | None = None
    rate_limits: list[RateLimit] | None = None


decode_event = msgspec.json.Decoder(Event).decode


class UnknownFormat(Exception):
    """The server states an audio format that we cannot use."""


def read_format(stated: Any) -> AudioFormat | None:
    """None if it states none. Raises `UnknownFormat`."""
    if not stated:
        return None
    kind, rate_hz = value_at(stated, "type"), value_at(stated, "rate")
    if kind in ("audio/pcmu", "audio/pcma"):
        return MULAW if kind == "audio/pcmu" else ALAW
    if (kind == "audio/pcm" or (rate_hz and not kind)) and (rate_hz or 24000) in RATES_HZ:
        return pcm16(int(rate_hz or 24000))
    raise UnknownFormat(f"it chose {stated}")


def seconds_left(session: Any) -> float | None:
    expires_at = value_at(session, "expires_at")
    left_s = expires_at - time.time() if isinstance(expires_at, int | float) else 0
    return left_s if left_s > 0 else None


def format_object(audio_format: AudioFormat) -> dict[str, Any]:
    if audio_format.is_g711:
        return {"type": f"audio/{audio_format.encoding}"}
    return {"type": "audio/pcm", "rate": audio_format.rate_hz}


def function_object(tool: ToolSpec) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def transcription_object(transcriber: str, language: str | None) -> dict[str, Any]:
    """OpenAI's newer transcribers take a list of languages, and the older ones a single one."""
    if language is None:
        return {"model": transcriber}
    if transcriber.startswith(("gpt-transcribe", "gpt-live-transcribe")):
        return {"model": transcriber, "languages": [base_of(language)]}
    return {"model": transcriber, "language": base_of(language)}


def instructions_and_tools(
    spec: SessionSpec, hosted_tools: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """The part of the session object that every dialect shares."""
    functions = [{"type": "function"} | function_object(tool) for tool in spec.tools]
    fields = {"instructions": spec.instructions, "tools": [*functions, *hosted_tools]}
    return {key: value for key, value in fields.items() if value}


def message_item(role: str, text: str, assistant_type: str = "output_text") -> dict[str, Any]:
    kind = assistant_type if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def output_item(call_id: str, output: Any) -> dict[str, Any]:
    text = output if isinstance(output, str) else msgspec.json.encode(output).decode()
    return {"type": "function_call_output", "call_id": call_id, "output": text}


def item_event(item: dict[str, Any]) -> dict[str, Any]:
    return {"type": "conversation.item.create", "item": item}


def history_events(history: Sequence[PastTurn], assistant_type: str) -> list[dict[str, Any]]:
    return [item_event(message_item(ROLES[t.speaker], t.text, assistant_type)) for t in history]
