"""What every line on a WebSocket has in common: its start, its end and its limits."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import msgspec
import structlog
from aiohttp import web

from bridge.legs.call import Call
from bridge.legs.facts import EndReason
from bridge.legs.line import LineTraits
from bridge.legs.schedule import Timer
from bridge.wire.messages import BAD_JSON
from bridge.wire.websocket import Closure, Limits, WebSocket, Why

# Audio is a sign of life, since a carrier or a proxy on the way may not answer pings.
LIMITS = Limits(
    message_bytes=256 << 10, messages_per_s=1000, unsent_bytes=512 << 10, slow_pongs=True
)
START_DEADLINE_S = 5
_GOING_AWAY = 1001  # a proxy that is reloaded closes its streams with this
_MAX_EARLY_BYTES = 96_000

decode_object = msgspec.json.Decoder(dict[str, Any]).decode

_END_REASONS = {
    Why.CLOSED: EndReason.CALLER_HUNG_UP,
    Why.LOST: EndReason.LINE_LOST,
    Why.OVERSIZED: EndReason.LINE_MALFORMED,
    Why.MALFORMED: EndReason.LINE_MALFORMED,
    Why.FLOODED: EndReason.LINE_FLOODED,
    Why.STALLED: EndReason.LINE_STALLED,
    Why.CRASHED: EndReason.INTERNAL_ERROR,
}

log = structlog.get_logger()


def _ending(closure: Closure) -> tuple[EndReason, str]:
    if closure.why is Why.CLOSED and closure.code not in (0, 1000, 1001, 1005):
        return EndReason.LINE_LOST, f"socket closed with code {closure.code}"
    return _END_REASONS[closure.why], f"socket {closure.why}"


def _ignore(audio: bytes) -> None:
    """`on_audio` of a closed line. A bound method there would be a reference cycle."""


class SocketLine(ABC):
    """A `Line` on a WebSocket. A subclass translates the carrier's messages in both directions.

    It calls `start` once it knows the audio format, and `on_audio` for the caller's audio, which
    is buffered until then. However the socket ends, the call is told once, with a reason.
    """

    traits: LineTraits
    call: Call
    on_stopped: Callable[[Call], None] | None = None  # called first on a clean stop

    def __init__(self, call: Call | None) -> None:
        """Pass None if only the stream's first message names the call, and `bind` it later."""
        self.socket = WebSocket(self, LIMITS)
        self.started = False
        self.on_audio: Callable[[bytes], None] = self._buffer_early_audio
        self._early: list[bytes] = []
        self._early_bytes = 0
        self.closed = self._bound = False
        self._start_deadline = Timer(asyncio.get_running_loop(), self._on_no_start)
        self._start_deadline.start(START_DEADLINE_S)
        if call:
            self.bind(call)

    def bind(self, call: Call) -> None:
        self.call, self._bound = call, True
        call.claim_line(self)

    async def accept(self, request: web.Request, subprotocol: str = "") -> web.Response:
        await self.socket.accept(request, subprotocol)
        return web.Response()

    @abstractmethod
    def on_event(self, event: dict[str, Any]) -> None:
        """Handle one decoded message. Raising `msgspec.ValidationError` skips it."""

    def on_text(self, message: bytes) -> None:
        try:
            self.on_event(self.decode(message))
        except BAD_JSON:
            self.skip("malformed")

    def decode(self, message: bytes) -> dict[str, Any]:
        return decode_object(message)

    def on_binary(self, message: bytes) -> None:
        self.skip("unknown")

    def on_open(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def play(self, audio: bytes) -> None: ...

    @abstractmethod
    def mark(self, name: str) -> None: ...

    @abstractmethod
    def flush(self) -> None: ...

    def send_digits(self, digits: str) -> None:  # noqa: B027
        """Only used where the traits say `sends_digits`."""

    def stop_start_deadline(self) -> None:
        self._start_deadline.dispose()

    def start(self, traits: LineTraits) -> None:
        self.traits, self.started = traits, True
        self._start_deadline.dispose()
        on_audio = self.call.attach_line(self)
        if not self.closed:  # else the call has ended meanwhile
            self.on_audio = on_audio if traits.inbound.sample_bytes == 1 else self._on_pcm
        early, self._early = self._early, []
        for audio in early:
            self.on_audio(audio)

    def skip(self, why: str) -> None:
        if self._bound:
            self.call.note_skipped("line", why)

    def refuse_format(self, stated: str) -> None:
        self.end(EndReason.LINE_MALFORMED, f"the audio format is not supported: {stated[:60]}")

    def end(self, reason: EndReason, detail: str = "", *, is_broken: bool = False) -> None:
        if self.closed:
            return
        if violation := self.socket.violation:  # it came before whatever ends the line now
            reason, detail, is_broken = *_ending(violation), False
        self.close()
        if self._bound:
            if self.on_stopped and reason is EndReason.CALLER_HUNG_UP:
                self.on_stopped(self.call)
            (self.call.on_line_broken if is_broken else self.call.on_line_closed)(reason, detail)
        else:
            log.warning("stream ended before its call began", reason=reason, detail=detail)

    def on_closed(self, closure: Closure) -> None:
        reason, detail = _ending(closure)
        is_lost = reason in (EndReason.LINE_LOST, EndReason.LINE_STALLED)
        self.end(reason, detail, is_broken=is_lost or closure.code == _GOING_AWAY)

    def close(self) -> None:
        self.closed, self.on_audio = True, _ignore
        self._start_deadline.dispose()
        self.socket.close()

    async def wait_closed(self) -> None:
        await self.socket.wait_closed()

    def on_digit(self, digit: str) -> None:
        if self.started:
            self.call.on_digit(digit)
        else:
            self.skip("out_of_order")

    def on_mark(self, name: str) -> None:
        if self.started:
            self.call.on_mark(name)
        else:
            self.skip("out_of_order")

    def _on_no_start(self) -> None:
        self.end(EndReason.NO_STREAM, "the socket opened but never started")

    def _buffer_early_audio(self, audio: bytes) -> None:
        if self._early_bytes + len(audio) <= _MAX_EARLY_BYTES and audio:
            self._early.append(audio)
            self._early_bytes += len(audio)
        else:
            self.skip("out_of_order")

    def _on_pcm(self, audio: bytes) -> None:
        if len(audio) % 2:
            self.skip("malformed")
        else:
            self.call.on_caller_audio(audio)
