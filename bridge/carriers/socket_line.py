"""What every line on a WebSocket has in common: its start, its end and its limits."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

import msgspec
from aiohttp import web

from bridge.call.call import Call
from bridge.call.facts import EndReason
from bridge.call.line import LineTraits
from bridge.wire.websocket import Closure, Limits, WebSocket, Why

LIMITS = Limits(message_bytes=256 << 10, messages_per_s=1000, unsent_bytes=512 << 10)
START_DEADLINE_S = 5
_MAX_EARLY_BYTES = 96_000

# What a message that is not the expected JSON makes msgspec raise.
BAD_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_END_REASONS = {
    Why.CLOSED: EndReason.CALLER_HUNG_UP,
    Why.LOST: EndReason.LINE_LOST,
    Why.OVERSIZED: EndReason.LINE_MALFORMED,
    Why.MALFORMED: EndReason.LINE_MALFORMED,
    Why.FLOODED: EndReason.LINE_FLOODED,
    Why.STALLED: EndReason.LINE_STALLED,
    Why.CRASHED: EndReason.INTERNAL_ERROR,
}


class SocketLine(ABC):
    """A subclass reads messages, calls `start` once and `hear` for audio, and writes messages."""

    traits: LineTraits

    def __init__(self, call: Call) -> None:
        self.call = call
        self.socket = WebSocket(self, LIMITS)
        self.started = False
        self.hear: Callable[[bytes], None] = self._hear_early
        self._early = bytearray()
        self._closed = False
        self._start_deadline = asyncio.get_running_loop().call_later(
            START_DEADLINE_S, self.end, EndReason.NO_STREAM, "the socket opened but never started"
        )
        call.claim_line(self)

    async def accept(self, request: web.Request, subprotocol: str = "") -> web.Response:
        await self.socket.accept(request, subprotocol)
        return web.Response()

    @abstractmethod
    def on_text(self, message: memoryview) -> None: ...

    def on_binary(self, message: memoryview) -> None:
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

    def start(self, traits: LineTraits) -> None:
        self.traits, self.started = traits, True
        self._start_deadline.cancel()
        self.call.attach_line(self)
        one_byte = traits.inbound.sample_bytes == 1
        self.hear = self.call.on_caller_audio if one_byte else self._hear_whole_samples
        early, self._early = bytes(self._early), bytearray()
        if early:
            self.hear(early)

    def skip(self, why: str) -> None:
        self.call.note_skipped("line", why)

    def end(self, reason: EndReason, detail: str = "") -> None:
        if not self._closed:
            self.close()
            self.call.on_line_closed(reason, detail)

    def on_closed(self, closure: Closure) -> None:
        abnormal = closure.why is Why.CLOSED and closure.code not in (0, 1000, 1001, 1005)
        if abnormal:
            self.end(EndReason.LINE_LOST, f"socket closed with code {closure.code}")
        else:
            self.end(_END_REASONS[closure.why], f"socket {closure.why}")

    def close(self) -> None:
        self._closed = True
        self._start_deadline.cancel()
        self.socket.close()

    async def wait_closed(self) -> None:
        await self.socket.wait_closed()

    def _hear_early(self, audio: bytes) -> None:
        if len(self._early) + len(audio) <= _MAX_EARLY_BYTES:
            self._early += audio
        else:
            self.skip("out_of_order")

    def _hear_whole_samples(self, audio: bytes) -> None:
        if len(audio) % 2:
            self.skip("malformed")
        else:
            self.call.on_caller_audio(audio)
