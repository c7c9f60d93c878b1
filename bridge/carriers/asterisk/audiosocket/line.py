"""AudioSocket's packets: a type, a length and a payload. The far end has no queue, so we pace."""

import asyncio
import struct
from collections.abc import Callable, Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address
from typing import Protocol, cast
from uuid import UUID

import structlog

from bridge.audio.convert import Converter
from bridge.audio.formats import AudioFormat, pcm16
from bridge.carriers.base.socket_line import START_DEADLINE_S
from bridge.legs.call import Admission, Call, Refused
from bridge.legs.facts import EndReason
from bridge.legs.pacer import PacedLine, Pacer
from bridge.legs.schedule import Timer

HEADER = struct.Struct(">BH")
HANG_UP, CALL_ID, DIGIT, AUDIO_8K, ERROR = 0x00, 0x01, 0x03, 0x10, 0xFF
UUID_BYTES = 16
MAX_UNSTARTED = 200
_FORMATS = {
    AUDIO_8K + at: pcm16(rate_hz)
    for at, rate_hz in enumerate((8000, 12000, 16000, 24000, 32000, 44100, 48000))
}
_TOO_FAST = (0x17, 0x18)  # 96 and 192 kHz
_FIRST_AUDIO_WAIT_S = 0.2  # only audio tells the rate
_KEEP_ALIVE_FRAMES = 25  # Asterisk gives up after 2 s with nothing from either side
_MAX_UNSENT_BYTES = 64 << 10
_MAX_OTHER_PACKETS = 5000
_CLOSE_DEADLINE_S = 1

log = structlog.get_logger()


def is_allowed(host: str, allow: Sequence[IPv4Network | IPv6Network], carrier: str) -> bool:
    """A refusal is logged."""
    address = ip_address(host)
    address = getattr(address, "ipv4_mapped", None) or address
    if not (is_listed := any(address in network for network in allow)):
        log.warning("stream refused", carrier=carrier, why=f"{address} is not in allow")
    return is_listed


class Listener(Protocol):
    """What a connection needs of the carrier that accepted it."""

    admission: Admission
    pacer: Pacer
    unstarted: set[Connection]  # those that have no call yet

    def accepts_host(self, host: str) -> bool: ...

    def settle(self, connection: Connection) -> None:
        """It has its call, or will never have one."""

    async def admit(self, uuid: str, audio: AudioFormat) -> Call: ...


class Connection(asyncio.Protocol):
    """Reads one connection. Its UUID comes first, and the first audio then admits the call."""

    def __init__(self, carrier: Listener, read_already: bytes = b"") -> None:
        self._carrier, self._loop = carrier, asyncio.get_running_loop()
        self._unread, self._uuid = read_already, ""
        self._call: Call | None = None
        self._line: AudioSocketLine | None = None
        self._audio_kind = -1  # of the packets that are in the call's inbound format
        self._converter: Converter | None = None
        self._other_packets = 0
        self._admitting = self._closed = False
        self._timer = Timer(self._loop, self.close)
        self._timer.start(START_DEADLINE_S)
        self.gone = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        peer = transport.get_extra_info("peername")
        if peer and self._carrier.accepts_host(peer[0]):
            self._carrier.unstarted.add(self)
            self.transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)
            self._loop.call_soon(self.data_received, b"")
        else:
            self._closed = True
            self._carrier.settle(self)
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        data, at = self._unread + data, 0
        while len(data) - at >= HEADER.size and not self._admitting:
            kind, size = HEADER.unpack_from(data, at)
            end = at + HEADER.size + size
            if end > len(data) or self._closed:
                break
            if kind == self._audio_kind and self._call and not size % 2:
                self._call.on_caller_audio(data[end - size : end])
            elif self._uuid and not self._call and kind in _FORMATS:
                self._begin(kind)  # this packet waits for its call
                break
            else:
                self._on_packet(kind, data[end - size : end])
            at = end
        self._unread = b"" if self._closed else data[at:]

    def pause_writing(self) -> None:
        self._loop.call_soon(self._end, EndReason.LINE_STALLED, "Asterisk stopped reading")

    def connection_lost(self, error: Exception | None) -> None:
        # Asterisk closes without a word, and with a reset if some of our audio is unread.
        hung_up = error is None or isinstance(error, ConnectionResetError | BrokenPipeError)
        self._end(EndReason.CALLER_HUNG_UP if hung_up else EndReason.LINE_LOST)
        self._timer.dispose()
        self.gone.set()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._carrier.settle(self)
        self._timer.dispose()
        if self._line:
            self._line.stop_pacing()
            self._line = None  # it refers back to us
        if not self.transport.is_closing():
            # Asterisk closes first: a reset from us would end the call instead of its stream.
            self.transport.write(HEADER.pack(HANG_UP, 0))
            self.transport.resume_reading()
            self._replace_timer(_CLOSE_DEADLINE_S, self.transport.abort)

    def _end(self, reason: EndReason, detail: str = "") -> None:
        if not self._closed:
            self.close()
            if self._call:
                self._call.on_line_closed(reason, detail)

    def _on_packet(self, kind: int, payload: bytes) -> None:
        call = self._call
        if kind == HANG_UP:
            self._end(EndReason.CALLER_HUNG_UP)
        elif kind == ERROR:
            self._end(EndReason.LINE_LOST, "Asterisk reported an error")
        elif kind in _TOO_FAST:
            self._end(EndReason.LINE_MALFORMED, "audio above 48 kHz is not supported")
        elif not self._uuid:
            self._on_first_packet(kind, payload)
        elif call and kind in _FORMATS and not len(payload) % 2:
            self._convert_audio(call, _FORMATS[kind], payload)
        elif self._other_packets >= _MAX_OTHER_PACKETS:
            self._end(EndReason.LINE_FLOODED)
        else:
            self._other_packets += 1
            if call and kind == DIGIT:
                call.on_digit(payload.decode(errors="replace"))
            elif call:
                call.note_skipped("line", "malformed" if kind in _FORMATS else "unknown")

    def _on_first_packet(self, kind: int, payload: bytes) -> None:
        if kind != CALL_ID or len(payload) != UUID_BYTES:
            self.close()
            return
        self._uuid = str(UUID(bytes=payload))
        self._replace_timer(_FIRST_AUDIO_WAIT_S, lambda: self._begin(AUDIO_8K))

    def _replace_timer(self, delay_s: float, callback: Callable[[], None]) -> None:
        self._timer.dispose()
        self._timer = Timer(self._loop, callback)
        self._timer.start(delay_s)

    def _convert_audio(self, call: Call, audio_format: AudioFormat, audio: bytes) -> None:
        if self._converter is None or self._converter.source is not audio_format:
            self._converter = Converter(audio_format, _FORMATS[self._audio_kind])
        call.on_caller_audio(self._converter.feed(audio))

    def _begin(self, audio_kind: int) -> None:
        self._timer.dispose()
        self._audio_kind, self._admitting = audio_kind, True
        self.transport.pause_reading()
        self._carrier.admission.spawn(self._admit())

    async def _admit(self) -> None:
        try:
            call = await self._carrier.admit(self._uuid, _FORMATS[self._audio_kind])
        except Refused:
            self.close()
            return
        except BaseException:
            self.close()  # it is not being read and has no deadline, so nothing else would
            raise
        finally:
            self._admitting = False
        if self._closed:
            call.end(EndReason.CALLER_HUNG_UP)
            return
        self._carrier.settle(self)
        self._call = call
        self._line = AudioSocketLine(self._carrier.pacer, self, self._audio_kind, call)
        self.transport.resume_reading()
        call.attach_line(self._line)
        self.data_received(b"")


class AudioSocketLine(PacedLine):
    """Writes one connection: a frame every 20 ms, or a keep-alive while the agent is silent."""

    def __init__(self, pacer: Pacer, connection: Connection, audio_kind: int, call: Call) -> None:
        audio = _FORMATS[audio_kind]
        super().__init__(pacer, audio, audio, call)
        self._connection, self._transport = connection, connection.transport
        self._header = HEADER.pack(audio_kind, self.traits.frame_bytes)
        self._silence = audio.silence(self.traits.frame_bytes)
        self._idle_frames = 0

    def send_frame(self, frame: bytes | None) -> None:
        if frame is None:
            self._idle_frames += 1
            if self._idle_frames < _KEEP_ALIVE_FRAMES:
                return
        self._idle_frames = 0
        if not self._transport.is_closing():
            # In one write: a payload that lags its header by 5 ms ends the call.
            self._transport.write(self._header + (frame or self._silence))

    def send_digits(self, digits: str) -> None:
        """Never called, since `sends_digits` is false."""

    def close(self) -> None:
        self._connection.close()

    async def wait_closed(self) -> None:
        await self._connection.gone.wait()
