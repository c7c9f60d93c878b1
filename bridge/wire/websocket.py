"""A WebSocket that delivers each message in a plain call, within bounds and deadlines."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any, Protocol, cast

import picows
import structlog
from aiohttp import web
from picows import WSCloseCode, WSFrame, WSMsgType, WSTransport

from bridge.legs.schedule import Timer
from bridge.wire import upgrade
from bridge.wire.outgoing import ConnectFailed, open_websocket

_TEXT, _BINARY = WSMsgType.TEXT, WSMsgType.BINARY
_CLOSE_DEADLINE_S = 1.0
_RATE_WINDOW_S = 5.0
_READ_BUFFER_BYTES = 2048  # at first; it grows with the messages
_HEADER_ROOM_BYTES = 14
_HEADER_ROOM = bytearray(_HEADER_ROOM_BYTES)

log = structlog.get_logger()
# Given a plain logger, picows makes another for each socket.
_PICOWS_LOG = logging.LoggerAdapter(logging.getLogger("picows"))


@dataclass(frozen=True)
class Limits:
    message_bytes: int
    messages_per_s: int
    unsent_bytes: int = 4 << 20
    ping_every_s: float = 10.0  # a peer has until the next ping to answer
    slow_pongs: bool = False  # if set, any message from the peer counts as its answer


class Why(StrEnum):
    """Why a socket closed."""

    CLOSED = "closed"  # by either end, with a close frame
    LOST = "lost"
    OVERSIZED = "oversized"
    MALFORMED = "malformed"
    FLOODED = "flooded"
    STALLED = "stalled"
    CRASHED = "crashed"  # our own handler raised


@dataclass(frozen=True)
class Closure:
    why: Why
    code: int = 0
    reason: str = ""


class Receiver(Protocol):
    def on_open(self) -> None: ...
    def on_text(self, message: bytes) -> None: ...
    def on_binary(self, message: bytes) -> None: ...
    def on_closed(self, closure: Closure) -> None:
        """Comes once, as soon as the socket is of no more use."""


class Wiretap(Protocol):
    """Sees the messages of a socket, and never its URL or headers."""

    def on_sent(self, message: bytes, *, is_text: bool) -> None: ...
    def receiving(
        self, message: bytes, *, is_text: bool
    ) -> contextlib.AbstractContextManager[None]:
        """The receiver handles the message inside it."""

    def on_closed(self, closure: Closure) -> None: ...


wiretap = ContextVar[Wiretap | None]("wiretap", default=None)  # for sockets that `connect` opens


class _Tapped:
    """Stands between a socket and its receiver, so that a socket with no tap pays nothing."""

    def __init__(self, socket: WebSocket, receiver: Receiver, tap: Wiretap) -> None:
        self._socket, self._receiver, self._tap = socket, receiver, tap

    def on_open(self) -> None:
        socket = self._socket
        socket.send_text = partial(self._send, socket.send_text, True)
        socket.send_binary = partial(self._send, socket.send_binary, False)
        self._receiver.on_open()

    def on_text(self, message: bytes) -> None:
        with self._tap.receiving(message, is_text=True):
            self._receiver.on_text(message)

    def on_binary(self, message: bytes) -> None:
        with self._tap.receiving(message, is_text=False):
            self._receiver.on_binary(message)

    def on_closed(self, closure: Closure) -> None:
        self._tap.on_closed(closure)
        self._receiver.on_closed(closure)

    def _send(self, send: Callable[[bytes], None], is_text: bool, message: bytes) -> None:
        self._tap.on_sent(message, is_text=is_text)
        send(message)


def _discard(message: bytes) -> None:
    """What is sent before a socket has opened or after it has closed."""


def _send(transport: WSTransport, kind: WSMsgType, message: bytes) -> None:
    """With a plain `send`, each socket would keep a buffer as large as its largest message."""
    transport.send_reuse_external_bytearray(kind, _HEADER_ROOM + message, _HEADER_ROOM_BYTES)


class WebSocket(picows.WSListener):
    """One connection, opened by `connect` or `accept`, that reports to its `Receiver`.

    Sending never blocks or raises, and does nothing unless the socket is open. A peer that breaks
    one of the `Limits` is closed. After `on_closed`, no reference to the receiver is left.
    """

    __slots__ = (
        "_allowance", "_awaiting_pong", "_fragments", "_limits", "_loop", "_receiver",
        "_refilled_at", "_timer", "_traffic_at_ping", "_transport", "send_binary", "send_text",
    )  # fmt: skip

    def __init__(self, receiver: Receiver, limits: Limits) -> None:
        self._receiver: Receiver | None = receiver
        self._limits = limits
        self._loop = asyncio.get_running_loop()
        self._transport: WSTransport | None = None
        self.send_text: Callable[[bytes], None] = _discard
        self.send_binary: Callable[[bytes], None] = _discard
        self._timer: Timer | None = None  # for the next ping, or the end of the closing handshake
        self._awaiting_pong = False
        self._traffic_at_ping = (0, 0.0)
        self._fragments: tuple[WSMsgType, bytearray] | None = None
        self._refill_allowance()

    @property
    def _options(self) -> dict[str, Any]:
        return {
            "enable_auto_pong": False,
            "max_frame_size": self._limits.message_bytes,
            "read_buffer_init_size": _READ_BUFFER_BYTES,
        }

    @property
    def violation(self) -> Closure | None:
        """Set if picows has begun to close, on a frame that breaks the protocol or the size limit.

        It goes on reading for a moment, so the peer's goodbye can arrive before `on_closed`.
        """
        handshake = self._transport.close_handshake if self._transport else None
        if self._receiver is None or handshake is None or handshake.sent is None:
            return None
        too_big = handshake.sent.code == WSCloseCode.MESSAGE_TOO_BIG
        return Closure(Why.OVERSIZED if too_big else Why.MALFORMED)

    async def connect(
        self,
        url: str,
        headers: Mapping[str, str],
        *,
        use_proxy: bool,
        over: socket.socket | None = None,
    ) -> None:
        """Open as a client, or raise `ConnectFailed`. The caller sets the deadline."""
        if (tap := wiretap.get()) and self._receiver:
            self._receiver = _Tapped(self, self._receiver, tap)
        await open_websocket(
            self,
            url,
            headers,
            use_proxy=use_proxy,
            over=over,
            logger_name=_PICOWS_LOG,
            **self._options,
        )
        if self._transport is None:
            raise ConnectFailed("the connection closed during the handshake")

    async def accept(self, request: web.BaseRequest, subprotocol: str = "") -> None:
        """Open as a server. The handler must still return a response, which goes nowhere."""
        if request.transport is None or request.transport.is_closing():
            self._finish(Closure(Why.LOST))
            return
        await upgrade.pass_to_picows(
            request, subprotocol, self, logger=_PICOWS_LOG, **self._options
        )
        if self._transport is None:
            self._finish(Closure(Why.MALFORMED))

    def send_binary_pieces(self, data: bytes, size: int) -> None:
        """Many messages of 126 to 65,535 bytes in one write. Only a server's go unmasked."""
        if self._receiver and self._transport and not self._transport.is_close_frame_sent:
            header = b"\x82\x7e" + size.to_bytes(2)  # RFC 6455, section 5.2
            pieces = [data[at : at + size] for at in range(0, len(data), size)]
            self._transport.underlying_transport.write(header + header.join(pieces))

    def close(self) -> None:
        self._finish(Closure(Why.CLOSED))

    async def wait_closed(self) -> None:
        if self._transport is not None:
            with contextlib.suppress(picows.WSError):
                await self._transport.wait_disconnected()

    # What follows is called by picows.

    def on_ws_connected(self, transport: WSTransport) -> None:
        self._transport = transport
        if self._receiver is None:  # closed while it was opening
            transport.disconnect(graceful=False)
            return
        self.send_text = partial(_send, transport, _TEXT)
        self.send_binary = partial(_send, transport, _BINARY)
        transport.underlying_transport.set_write_buffer_limits(self._limits.unsent_bytes)
        self._set_timer(self._limits.ping_every_s, self._ping)
        self._receiver.on_open()

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        receiver, kind = self._receiver, frame.msg_type
        self._allowance -= 1
        if receiver is None:
            if kind == WSMsgType.CLOSE or self._allowance < 0:
                transport.disconnect(graceful=False)
            return
        try:
            if self._allowance < 0:
                self._check_rate()
            if kind is _TEXT and frame.fin:
                receiver.on_text(frame.get_payload_as_bytes())
            elif kind is _BINARY and frame.fin:
                receiver.on_binary(frame.get_payload_as_bytes())
            else:
                self._on_other_frame(receiver, transport, frame)
        except Exception:
            log.exception("socket handler crashed")
            self._finish(Closure(Why.CRASHED), WSCloseCode.INTERNAL_ERROR)

    def on_ws_disconnected(self, transport: WSTransport) -> None:
        self._finish(Closure(Why.LOST))
        if self._timer:
            self._timer.dispose()

    def pause_writing(self) -> None:
        # Not at once: this comes from inside a send.
        self._loop.call_soon(self._finish, Closure(Why.STALLED), WSCloseCode.POLICY_VIOLATION)

    def resume_writing(self) -> None:
        pass

    def _on_other_frame(self, receiver: Receiver, transport: WSTransport, frame: WSFrame) -> None:
        match frame.msg_type:
            case WSMsgType.PING:
                transport.send_pong(frame.get_payload_as_bytes())
            case WSMsgType.PONG:
                self._awaiting_pong = False
            case WSMsgType.CLOSE:
                code = cast(int, frame.get_close_code())  # an IntEnum, or a bare int
                self._finish(Closure(Why.CLOSED, int(code), frame.get_close_reason() or ""))
                transport.disconnect()
            case WSMsgType.CONTINUATION if self._fragments:
                kind, message = self._fragments
                message += frame.get_payload_as_bytes()
                if len(message) > self._limits.message_bytes:
                    self._finish(Closure(Why.OVERSIZED), WSCloseCode.MESSAGE_TOO_BIG)
                elif frame.fin:
                    self._fragments = None
                    (receiver.on_text if kind == _TEXT else receiver.on_binary)(bytes(message))
            case WSMsgType.TEXT | WSMsgType.BINARY if not self._fragments:
                self._fragments = (frame.msg_type, bytearray(frame.get_payload_as_bytes()))
            case _:
                self._finish(Closure(Why.MALFORMED), WSCloseCode.PROTOCOL_ERROR)

    def _set_timer(self, delay_s: float, callback: Callable[[], None]) -> None:
        self._timer = Timer(self._loop, callback)
        self._timer.start(delay_s)

    def _refill_allowance(self) -> None:
        self._allowance = int(self._limits.messages_per_s * _RATE_WINDOW_S)
        self._refilled_at = self._loop.time()

    def _check_rate(self) -> None:
        if self._loop.time() - self._refilled_at < _RATE_WINDOW_S:
            self._finish(Closure(Why.FLOODED), WSCloseCode.POLICY_VIOLATION)
        else:
            self._refill_allowance()

    def _ping(self) -> None:
        """Kernel buffers hide for minutes that a peer has stopped reading; a ping does not."""
        traffic = (self._allowance, self._refilled_at)
        is_talking, self._traffic_at_ping = traffic != self._traffic_at_ping, traffic
        if self._awaiting_pong and not (is_talking and self._limits.slow_pongs):
            self._finish(Closure(Why.STALLED), WSCloseCode.POLICY_VIOLATION)
            return
        self._awaiting_pong = True
        assert self._transport is not None
        self._transport.send_ping()
        self._set_timer(self._limits.ping_every_s, self._ping)

    def _finish(self, closure: Closure, code: WSCloseCode = WSCloseCode.OK) -> None:
        closure = self.violation or closure
        receiver, self._receiver = self._receiver, None
        if receiver is None:
            return
        self.send_text = self.send_binary = _discard
        self._fragments = None
        if self._timer:
            self._timer.dispose()
        transport = self._transport
        if transport is not None and not transport.is_disconnected:
            # Dropping the connection before the peer's close frame could lose our last messages.
            transport.send_close(code)
            self._set_timer(_CLOSE_DEADLINE_S, partial(transport.disconnect, graceful=False))
        receiver.on_closed(closure)
