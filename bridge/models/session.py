"""The life of a model session's socket, which is the same for every provider."""

import asyncio
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
from yarl import URL

from bridge.audio.formats import AudioFormat
from bridge.call.model import Failed, Fault, ModelEvent, ModelListener, Ready, Skipped
from bridge.models.settings import ModelSettings
from bridge.wire.websocket import Closure, ConnectFailed, Limits, WebSocket, Why

LIMITS = Limits(message_bytes=16 << 20, messages_per_s=10_000)
_MAX_DETAIL_CHARS = 300
_HTTP_FAULTS = {
    400: Fault.REJECTED,
    401: Fault.BAD_KEY,
    402: Fault.NO_QUOTA,
    403: Fault.BAD_KEY,
    404: Fault.REJECTED,
    429: Fault.BUSY,
}

# What a message that is not the expected JSON makes msgspec raise.
BAD_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def with_query(url: str, **defaults: str) -> str:
    """The URL with those parameters added, unless the user has put them there."""
    parsed = URL(url)
    return str(parsed.update_query({k: v for k, v in defaults.items() if k not in parsed.query}))


def new_reply_id() -> str:
    return f"reply_{uuid.uuid4().hex[:12]}"


class SocketSession(ABC):
    """Connects, keeps the deadlines, and reports one failure at most.

    A subclass speaks the protocol: `on_open`, `on_text`, `on_binary` and the rest of `Model`.
    """

    limits: ClassVar[Limits] = LIMITS
    goodbye_wait_s: ClassVar[float] = 0  # how long to go on reading after `say_goodbye`

    def __init__(
        self, settings: ModelSettings, listener: ModelListener, url: str, headers: Mapping[str, str]
    ) -> None:
        self.traits, self.listener = settings.traits, listener
        self.socket = WebSocket(self, self.limits)
        self.is_ready = False
        self.is_over = False  # closed or failed
        self._key = settings.key
        self._loop = asyncio.get_running_loop()
        self._connecting = self._loop.create_task(self._connect(url, headers))
        timeout_s = settings.connect_timeout_s
        self._deadline = self._loop.call_later(
            timeout_s, self.fail, Fault.UNREACHABLE, f"not ready within {timeout_s:g} s"
        )

    @abstractmethod
    def on_open(self) -> None: ...

    @abstractmethod
    def on_text(self, message: bytes) -> None: ...

    def on_binary(self, message: bytes) -> None:
        self.emit(Skipped("unknown"))

    def say_goodbye(self) -> None:  # noqa: B027
        """Send what the provider expects last. To end the wait early, close the socket."""

    def before_end(self) -> None:  # noqa: B027
        """Runs once, on close or failure: the time to report transcripts that are half done."""

    def fault_for(self, closure: Closure) -> Fault:
        return Fault.DROPPED if self.is_ready else Fault.UNREACHABLE

    def send(self, message: Mapping[str, Any]) -> None:
        self.socket.send_text(msgspec.json.encode(message))

    def emit(self, event: ModelEvent) -> None:
        if self.is_ready or isinstance(event, Skipped):
            self.listener.on_model_event(event)

    def ready(self, input_format: AudioFormat, output_format: AudioFormat) -> None:
        if not self.is_ready and not self.is_over:
            self.is_ready = True
            self._deadline.cancel()
            self.emit(Ready(input_format, output_format))

    def fail(self, fault: Fault, detail: str) -> None:
        if self._end():
            self.socket.close()
            self.listener.on_model_event(Failed(fault, self.loggable(detail)))

    def loggable(self, text: str) -> str:
        return (text.replace(self._key, "[key]") if self._key else text)[:_MAX_DETAIL_CHARS]

    def close(self) -> None:
        if not self._end():
            return
        if self.is_ready:
            self.say_goodbye()
        if self.is_ready and self.goodbye_wait_s:
            self._deadline = self._loop.call_later(self.goodbye_wait_s, self.socket.close)
        else:
            self.socket.close()

    async def wait_closed(self) -> None:
        await asyncio.wait([self._connecting])
        await self.socket.wait_closed()

    def on_closed(self, closure: Closure) -> None:
        self._deadline.cancel()
        code = f" with code {closure.code} {closure.reason}" if closure.why is Why.CLOSED else ""
        self.fail(self.fault_for(closure), f"socket {closure.why}{code}".strip())

    def _end(self) -> bool:
        if self.is_over:
            return False
        self.is_over = True
        self._deadline.cancel()
        self._connecting.cancel()
        self.before_end()
        return True

    async def _connect(self, url: str, headers: Mapping[str, str]) -> None:
        try:
            await self.socket.connect(url, headers)
        except ConnectFailed as error:
            self.fail(_HTTP_FAULTS.get(error.http_status, Fault.UNREACHABLE), str(error))
