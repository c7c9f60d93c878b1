"""A call's RTP stream, both ways."""

import secrets
import socket
import struct
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from aiortp import RtpPacket

from bridge.audio.convert import Converter
from bridge.audio.tones import keypad_tone
from bridge.legs.call import Call
from bridge.legs.pacer import FRAME_MS, PacedLine, Pacer
from bridge.sip.dtmf import KEY_FRAMES, PAUSE_FRAMES, DtmfReader, dtmf_payloads
from bridge.sip.reorder import FRAME_BYTES, Reorderer
from bridge.sip.sdp import Terms

_HEADER = struct.Struct("!BBHII")
_PLAIN = 0x80  # version 2, with no padding, extension or list of sources
_MARKER = 0x80
_RTCP_TYPES = range(64, 96)  # RFC 5761, 4
_COMFORT_NOISE = 13
_MAX_PACKET_BYTES = 2048
_MAX_PACKETS_A_FRAME = 2
_MAX_WAITING_KEYS = 128
_MAX_EARLY_PACKETS = 1000
_SETTLING_TICKS = 25  # for so long, packets of a stream that has moved may still arrive


class RtpLine(PacedLine):
    """Sends a packet every 20 ms, speech or not: peers and NATs take a pause for a dead call."""

    def __init__(
        self,
        pacer: Pacer,
        call: Call,
        media: socket.socket,
        terms: Terms,
        timeout_s: float,
        on_no_media: Callable[[], None],
    ) -> None:
        super().__init__(pacer, terms.format, terms.format, call, sends_digits=True)
        self._socket, self._format = media, terms.format
        self._silence = self._format.silence(FRAME_BYTES)
        self._skip = partial(call.note_skipped, "line")
        self._reorderer = Reorderer(self._format, call.on_caller_audio, self._skip)
        self.keys = DtmfReader()
        self._presses: deque[Iterator[bool]] = deque()
        self._ssrc, self._sequence, self._timestamp = map(secrets.randbits, (32, 15, 31))
        self._marker = _MARKER
        self._source: Any = None  # the one address whose packets count
        self._old_source: Any = None
        self._destination: tuple[Any, ...] = terms.destination
        self._idle_ticks, self._timeout_ticks = 0, timeout_s * 1000 / FRAME_MS
        self._on_no_media = on_no_media
        self._closed = False
        self._terms = terms
        self.apply_terms(terms)
        if call.facts.outbound:  # the model must not take a ringing tone for the callee
            self._discard_early_media()
        call.schedule.loop.add_reader(media.fileno(), self._read)

    def apply_terms(self, terms: Terms) -> None:
        """The call keeps its first format, so a later change of codec is converted here."""
        old, self._terms = self._terms, terms
        if terms != old:
            moved = terms.destination != old.destination
            self._old_source, self._source = self._source if moved else None, None
            self._destination = terms.destination if moved else self._destination
            self._idle_ticks = 0
        self._from_peer = {n: Converter(each, self._format) for n, each in terms.formats.items()}
        self._to_peer = (
            None if terms.format == self._format else Converter(self._format, terms.format)
        )
        self._fast_path_type = -1 if self._to_peer or not terms.peer_listens else terms.audio_type

    def send_digits(self, digits: str) -> None:
        self._presses.extend(map(self._press, digits[: _MAX_WAITING_KEYS - len(self._presses)]))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.stop_pacing()
            self._presses.clear()
            self._call.schedule.loop.remove_reader(self._socket.fileno())
            self._socket.close()

    async def wait_closed(self) -> None:
        pass

    # Every 20 ms.

    def tick(self) -> None:
        if self._closed:
            return
        try:
            if not self._presses or not self._terms.peer_listens:
                super().tick()
            elif not next(self._presses[0]):  # speech waits until the keys are out
                self._presses.popleft()
            self._timestamp = (self._timestamp + FRAME_BYTES) & 0xFFFFFFFF
            self._idle_ticks += 1
            if self._idle_ticks > self._timeout_ticks:
                self._idle_ticks = 0
                self._on_no_media()
            if self._reorderer.is_starving:
                self._catch_up()
            self._reorderer.tick()
        except Exception as error:
            self._call.schedule.on_crash(error)

    def send_frame(self, frame: bytes | None) -> None:
        frame = frame or self._silence
        if self._to_peer:
            frame = self._to_peer.feed(frame)
        self._send(self._marker | self._terms.audio_type, self._timestamp, frame)

    def _send(self, kind: int, timestamp: int, payload: bytes) -> None:
        if not self._terms.peer_listens:
            self._marker = _MARKER
            return
        self._marker, self._sequence = 0, (self._sequence + 1) & 0xFFFF
        header = _HEADER.pack(_PLAIN, kind, self._sequence, timestamp, self._ssrc)
        try:
            self._socket.sendto(header + payload, self._destination)
        except OSError:  # late audio is of no use, so it is not kept
            self._skip("unsent")

    def _press(self, key: str) -> Iterator[bool]:
        """Each step sends one packet, and says whether another follows."""
        key_type, began = self._terms.key_type, self._timestamp
        if key_type is None:
            tone = keypad_tone(key, KEY_FRAMES * FRAME_MS).in_format(self._format)
            for at in range(0, len(tone), FRAME_BYTES):
                self.send_frame(tone[at : at + FRAME_BYTES])
                yield True
        else:
            for at, event in enumerate(dtmf_payloads(key)):
                self._send(key_type | (0 if at else _MARKER), began, event)
                yield True
        for left in reversed(range(PAUSE_FRAMES)):
            self.send_frame(None)
            yield left > 0

    def _catch_up(self) -> None:
        """After a stall of our own, timers run before sockets are read."""
        for _ in range(_MAX_PACKETS_A_FRAME):
            self._read()

    # From the peer.

    def _read(self) -> None:
        try:
            packet, source = self._socket.recvfrom(_MAX_PACKET_BYTES)
        except OSError:
            return
        try:
            if source == self._source and len(packet) > 12:
                first, kind, sequence, timestamp, ssrc = _HEADER.unpack_from(packet)
                if first == _PLAIN and kind & 0x7F == self._fast_path_type:
                    self._idle_ticks = 0
                    self._reorderer.add(ssrc, sequence, timestamp, packet[12:])
                    return
            self._read_slow_path(packet, source)
        except Exception as error:
            self._call.schedule.on_crash(error)

    def _read_slow_path(self, data: bytes, source: Any) -> None:
        if len(data) > 1 and data[1] & 0x7F in _RTCP_TYPES:
            return
        try:
            packet = RtpPacket.parse(data)
        except ValueError:
            self._skip("malformed")
            return
        kind, terms, audio = packet.payload_type, self._terms, b""
        known = kind in terms.formats or kind in terms.key_types or kind == _COMFORT_NOISE
        if source != self._source and not (known and self._latch(source, packet.ssrc)):
            self._skip("stranger")
            return
        self._idle_ticks = 0
        if kind in terms.key_types:
            self._read_key(packet)
        elif not known:
            self._skip("unknown")
        elif kind in terms.formats and terms.peer_listens:  # else it is music on hold
            audio = self._from_peer[kind].feed(packet.payload)
        if audio or packet.ssrc == self._reorderer.ssrc:
            self._reorderer.add(packet.ssrc, packet.sequence_number, packet.timestamp, audio)

    def _read_key(self, packet: RtpPacket) -> None:
        try:
            key = self.keys.read(packet.ssrc, packet.timestamp, packet.payload)
        except ValueError:
            self._skip("malformed")
            return
        if key:
            self._call.on_digit(key)

    def _latch(self, source: Any, ssrc: int) -> bool:
        """The address in the SDP always wins. Until it is heard, NAT may have changed it."""
        if source[:2] != self._terms.destination:
            settled = self._idle_ticks >= _SETTLING_TICKS
            if self._source:  # a NAT may give the same stream a new port, and tell nobody
                is_open = settled and ssrc == self._reorderer.ssrc
            else:
                is_open = settled or source != self._old_source
            if not is_open or source[0] not in self._terms.source_hosts:
                return False
        self._source = self._destination = source
        return True

    def _discard_early_media(self) -> None:
        for _ in range(_MAX_EARLY_PACKETS):
            try:
                self._socket.recv(1)
            except OSError:
                return
