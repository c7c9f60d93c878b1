"""The life of a model session's socket, which is the same for every provider."""

import asyncio
import re
import uuid
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import msgspec
import structlog
from yarl import URL

from bridge.audio.formats import RATES_HZ, AudioFormat, pcm16
from bridge.legs.model import (
    Failed,
    Fault,
    ModelEvent,
    ModelListener,
    Ready,
    ResponseEnded,
    Skipped,
)
from bridge.legs.schedule import Schedule, Timer
from bridge.models.base import retry_after
from bridge.models.base.login import LoginFailed
from bridge.models.base.settings import ModelSettings
from bridge.models.base.tool_rounds import MAX_OPEN_CALLS
from bridge.wire.messages import BAD_JSON
from bridge.wire.outgoing import ConnectFailed
from bridge.wire.websocket import Closure, Limits, WebSocket, Why

LIMITS = Limits(message_bytes=16 << 20, messages_per_s=10_000)
MAX_HELD_PROMPTS = 16
MAX_TEXT_CHARS = 20_000  # of one turn or reply; the rest is dropped
TAIL_S = 0.3  # audio of an interrupted reply can still arrive for about half this long
PCM_NAMES = ("", "pcm", "pcm16", "l16")
_MAX_DETAIL_CHARS = 300
_CANCEL_WAIT_S = 2.0
_KEPT_ONCE_CLOSED = {"traits", "is_over", "schedule", "socket"}
_HTTP_FAULTS = {
    400: Fault.REJECTED,
    401: Fault.BAD_KEY,
    402: Fault.NO_QUOTA,
    403: Fault.BAD_KEY,
    404: Fault.REJECTED,
    429: Fault.BUSY,
}
_HTTP_COME_BACK_LATER = (429, 503)

Handlers = dict[str, Callable[[Any], None] | None]  # by event type; None ignores the event

log = structlog.get_logger()


class _Typed(msgspec.Struct):
    type: str


decode_type = msgspec.json.Decoder(_Typed).decode


def with_query(url: str, **defaults: str) -> str:
    """The URL with those parameters added, unless the user has put them there."""
    parsed = URL(url)
    return str(parsed.update_query({k: v for k, v in defaults.items() if k not in parsed.query}))


def new_id() -> str:
    """For a reply, a turn or a tool call that the wire gives none."""
    return uuid.uuid4().hex[:12]


def http_failure(status: int, detail: str, retry_after_header: str, otherwise: Fault) -> Failed:
    """What a provider's HTTP refusal means. `otherwise` is for a status of no fixed meaning."""
    header = retry_after_header if status in _HTTP_COME_BACK_LATER else ""
    return Failed(_HTTP_FAULTS.get(status, otherwise), detail, retry_after.from_header(header))


def fault_named_in(text: str, faults_by_pattern: Mapping[str, Fault]) -> Fault | None:
    """For a provider whose errors have words and no code. The first pattern that is found wins."""
    faults = faults_by_pattern.items()
    return next((fault for words, fault in faults if re.search(words, text, re.IGNORECASE)), None)


def pcm_format(mime_type: str, default_rate_hz: int) -> AudioFormat | None:
    """None unless it is PCM16 at a rate that can be played."""
    kind, _, codec = (mime_type or "audio").lower().partition(";")[0].strip().partition("/")
    stated = re.search(r'rate\s*=\s*"?([0-9]{1,9})', mime_type, re.IGNORECASE)
    rate_hz = int(stated[1]) if stated else default_rate_hz
    playable = kind == "audio" and codec in PCM_NAMES and rate_hz in RATES_HZ
    return pcm16(rate_hz) if playable else None


class RunningTotal:
    """Turns a provider's totals into the increments that the call adds up."""

    def __init__(self) -> None:
        self._total = 0.0

    def increase_to(self, total: float) -> float:
        before, self._total = self._total, max(self._total, total)
        return self._total - before


class SocketSession:
    """One WebSocket to a provider: connects, keeps the deadlines and reports one failure at most.

    It starts to connect when made, and passes on no event but `Skipped` until `ready` is called.
    A subclass speaks the protocol, in `on_open` and the methods of `Model` that its provider has.
    For JSON events with a `type` it sets `decode`, `handlers` and `setup_events`; for any other
    wire it replaces `on_text`.
    """

    limits: ClassVar[Limits] = LIMITS
    close_wait_s: ClassVar[float] = 0  # how long to go on reading after `send_close_request`
    setup_events: ClassVar[tuple[str, ...]]  # the types that are read before it is ready
    decode: Callable[[bytes], Any]
    handlers: Handlers

    def __init__(
        self, settings: ModelSettings, listener: ModelListener, url: str, headers: Mapping[str, str]
    ) -> None:
        self.traits, self.listener = settings.traits, listener
        self.socket = WebSocket(self, self.limits)
        self.is_ready = False
        self.is_over = False  # closed or failed
        self._key, self._login = settings.key, settings.login
        self._loop = asyncio.get_running_loop()
        self.schedule = Schedule(self._loop, self._on_crash)  # closed when the session ends
        self.schedule.spawn(self._connect(url, headers, settings.uses_proxy))
        self._awaits_token = settings.login is not None
        timeout_s = settings.connect_timeout_s
        self._deadline = self.schedule.timer(partial(self._on_too_late, timeout_s))
        self._deadline.start(timeout_s)

    def match_line(self, inbound: AudioFormat, outbound: AudioFormat) -> None: ...
    def start_turn(self) -> None: ...
    def commit_turn(self) -> None: ...
    def clear_turn(self) -> None: ...
    def decline_turn(self) -> None: ...
    def demand_speech(self) -> None: ...
    def truncate(self, reply_id: str, heard_ms: int) -> None: ...

    @abstractmethod
    def on_open(self) -> None: ...

    def on_text(self, message: bytes) -> None:
        try:
            event = self.decode(message)
            if event.type not in self.handlers:
                self.emit(Skipped("unknown"))
            elif handler := self.handlers[event.type]:
                if self.is_ready or event.type in self.setup_events:
                    handler(event)
                else:
                    self.emit(Skipped("out_of_order"))
        except BAD_JSON:
            self.skip_undecodable(message)

    def skip_undecodable(self, message: bytes) -> None:
        """Malformed if its type has a handler. Other types may use our field names differently."""
        try:
            ours = self.handlers.get(decode_type(message).type) is not None
        except BAD_JSON:
            ours = True
        self.emit(Skipped("malformed" if ours else "unknown"))

    def on_binary(self, message: bytes) -> None:
        self.emit(Skipped("unknown"))

    def send_close_request(self) -> None:
        """Send what the provider expects last. To end the wait early, close the socket."""

    def before_end(self) -> None:
        """Runs once, on close or failure: the time to report transcripts that are half done."""

    def fault_for(self, closure: Closure) -> Fault:
        return Fault.DROPPED if self.is_ready else Fault.UNREACHABLE

    def send(self, message: Mapping[str, Any]) -> None:
        self.socket.send_text(msgspec.json.encode(message))

    def emit(self, event: ModelEvent) -> None:
        if isinstance(event, ResponseEnded) and event.detail:  # that is the provider's text
            event = replace(event, detail=self.loggable(event.detail))
        if self.is_ready or isinstance(event, Skipped):
            self.listener.on_model_event(event)

    def ready(self, input_format: AudioFormat, output_format: AudioFormat) -> None:
        if not self.is_ready and not self.is_over:
            self.is_ready = True
            self._deadline.dispose()
            self.emit(Ready(input_format, output_format))

    def fail(self, fault: Fault, detail: str, retry_after_s: float = 0) -> None:
        if self._end():
            if self._login and fault is Fault.BAD_KEY and not self._awaits_token:
                self._login.renew()  # the token may have been revoked
            self.socket.close()
            self.listener.on_model_event(Failed(fault, self.loggable(detail), retry_after_s))

    def on_too_many_tool_calls(self) -> None:
        self.fail(Fault.BAD_RESPONSE, f"over {MAX_OPEN_CALLS} tool calls at once")

    def loggable(self, text: str) -> str:
        return (text.replace(self._key, "[key]") if self._key else text)[:_MAX_DETAIL_CHARS]

    def close(self) -> None:
        if not self._end():
            return
        if self.is_ready:
            self.send_close_request()
        if self.is_ready and self.close_wait_s:
            self._deadline = Timer(self._loop, self.socket.close)
            self._deadline.start(self.close_wait_s)
        else:
            self.socket.close()

    async def wait_closed(self) -> None:
        await self.schedule.wait_closed(_CANCEL_WAIT_S)
        await self.socket.wait_closed()
        # Its parts and handlers refer back to it. Break those cycles, so that it is freed at once.
        for name in vars(self).keys() - _KEPT_ONCE_CLOSED:
            delattr(self, name)

    def on_closed(self, closure: Closure) -> None:
        self._deadline.dispose()
        code = f" with code {closure.code} {closure.reason}" if closure.why is Why.CLOSED else ""
        detail = f"socket {closure.why}{code}".strip()
        self.fail(self.fault_for(closure), detail, retry_after.from_message(closure.reason))

    def _end(self) -> bool:
        if self.is_over:
            return False
        self.is_over = True
        self._deadline.dispose()
        self.schedule.close()
        self.before_end()
        return True

    def _on_crash(self, error: BaseException) -> None:
        log.error("model session crashed", exc_info=error)
        self.fail(Fault.BAD_RESPONSE, type(error).__name__)

    def _on_too_late(self, timeout_s: float) -> None:
        what = "login failed: no token" if self._awaits_token else "not ready"
        self.fail(Fault.UNREACHABLE, f"{what} within {timeout_s:g} s")

    async def _connect(self, url: str, headers: Mapping[str, str], use_proxy: bool) -> None:
        try:
            if self._login:
                token = await self._login.token()
                self._key, self._awaits_token = token.value, False
                headers = {**headers, **token.headers}
            await self.socket.connect(url, headers, use_proxy=use_proxy)
        except LoginFailed as error:
            self.fail(error.fault, error.detail)
        except ConnectFailed as error:
            failed = http_failure(
                error.http_status, str(error), error.retry_after, Fault.UNREACHABLE
            )
            self.fail(failed.fault, failed.detail, failed.retry_after_s)
