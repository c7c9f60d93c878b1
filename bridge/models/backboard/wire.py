"""Backboard's events and their usage, and what it passes through in its provider's own words."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from math import isfinite
from typing import Any

import msgspec
from msgspec import Struct

from bridge.legs.model import PastTurn, ResponseEnded, SessionSpec, Usage
from bridge.models.base.session import RunningTotal
from bridge.models.gemini import wire as gemini_wire
from bridge.models.realtime import wire as realtime_wire

OPENAI, XAI, GOOGLE = "openai", "xai", "google"


class Format(Struct):
    encoding: str
    sample_rate: int
    channels: int = 1


class Event(Struct):
    type: str
    data: str | None = None
    encoding: str | None = None
    sample_rate: int | None = None
    channels: int | None = None
    item_id: str | None = None
    response_id: str | None = None
    role: str | None = None
    text: str | None = None
    tool_call_id: str | None = None
    tool_call_ids: list[str] | None = None
    name: str | None = None
    hosted: bool | None = None
    thread_id: str | None = None
    assistant_id: str | None = None
    input_format: Format | None = None
    output_format: Format | None = None
    # The vendor does not give the shape of these, and a surprise must not cost the event.
    arguments: Any = None
    generated_media: Any = None
    event: Any = None
    status: Any = None
    code: Any = None
    message: Any = None
    usage: Any = None
    billing: Any = None


decode_event = msgspec.json.Decoder(Event).decode


class UsageMeter:
    """Turns the usage and billing of any event into increments."""

    def __init__(self) -> None:
        self._charged_usd = RunningTotal()
        self._counted: deque[str] = deque(maxlen=16)

    def read(self, event: Event) -> Usage:
        return self._tokens(event) + Usage(charged_usd=self._newly_charged_usd(event.billing))

    def _tokens(self, event: Event) -> Usage:
        is_total = event.type == "session.ended" and bool(self._counted)
        if not event.usage or is_total or event.response_id in self._counted:
            return Usage()
        try:
            as_openai = msgspec.convert(event.usage, realtime_wire.TokenUsage)
            as_google = msgspec.convert(event.usage, gemini_wire.TokenUsage)
        except msgspec.ValidationError:
            return Usage()
        if event.role == "user":
            return as_openai.of_transcription()
        self._counted.append(event.response_id or "")
        return as_google.of_turn() if as_google.of_turn() != Usage() else as_openai.of_response()

    def _newly_charged_usd(self, billing: Any) -> float:
        with suppress(TypeError, KeyError, ValueError, OverflowError):
            if isfinite(total := float(billing["charged_usd"])):
                return self._charged_usd.increase_to(total)
        return 0


def ending_of(response: Any) -> ResponseEnded | None:
    """Reads the status of a Realtime response object. None if it has none that can be read."""
    try:
        return msgspec.convert(response, realtime_wire.Response).ending()
    except msgspec.ValidationError:
        return None


def provider_failure(event: Any) -> ResponseEnded | None:
    """The ending, if that event of the provider's own says that a response has broken off."""
    match event:
        case {"type": "response.done", "response": response}:
            ended = ending_of(response)
            return ended if ended and ended.outcome in ("incomplete", "failed") else None
        case {"serverContent": {"turnCompleteReason": str(reason)}}:
            if gemini_wire.Content(turn_complete=True, turn_complete_reason=reason).broke_off:
                return ResponseEnded("incomplete", reason)
    return None


def turns_to_load(spec: SessionSpec) -> Sequence[PastTurn]:
    """A thread keeps what was said, but not what the bridge noted while no session was open."""
    if spec.resume_handle:
        return [turn for turn in spec.since_handle if turn.text.startswith("[")]  # as prompts do
    return spec.history


def history_events(upstream: str, history: Sequence[PastTurn]) -> list[dict[str, Any]]:
    """Backboard's own text message would get a reply for each turn; these get none."""
    if upstream == GOOGLE:
        return [gemini_wire.history_message(history, complete=False)]
    if assistant_type := {OPENAI: "output_text", XAI: "text"}.get(upstream):
        return realtime_wire.history_events(history, assistant_type)
    return []
