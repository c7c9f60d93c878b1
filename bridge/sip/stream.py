"""A leg's RTP packets, both ways."""

import secrets
import socket
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from aiortp import RtpPacket

from bridge.audio.keypad import KeyDetector
from bridge.legs.pacer import FRAME_MS
from bridge.legs.schedule import Schedule
from bridge.sip.codecs import FRAME_BYTES, decoder, encoder
from bridge.sip.dtmf import DtmfReader
from bridge.sip.owner import Owner
from bridge.sip.reorder import Reorderer
from bridge.sip.sdp import Terms
from bridge.sip.srtp import Decrypter, Encrypter

_HEADER = struct.Struct("!BBHII")
_PLAIN = 0x80  # version 2, with no padding, extension or list of sources
_MARKER = 0x80
_RTCP_TYPES = range(64, 96)  # RFC 5761, 4
_COMFORT_NOISE = 13
_MAX_PACKET_BYTES = 2048
_MAX_PACKETS_A_FRAME = 2
_MAX_EARLY_PACKETS = 1000
_SETTLING_TICKS = 25  # for so long, packets of a stream that has moved may still arrive


class RtpStream:
    """Sends frames, and gives its owner the peer's audio and keys. Call `tick` every 20 ms.

    `format` stays that of the first terms, so a later change of codec is converted here.
    """

    __slots__ = (
        "__weakref__", "_decoders", "_decrypter", "_destination", "_encode", "_encrypter",
        "_fast_decode", "_fast_path_type", "_idle_ticks", "_is_joined", "_keys", "_marker",
        "_old_source", "_on_no_media", "_owner", "_schedule", "_sequence", "_skip", "_socket",
        "_source", "_ssrc", "_timeout_ticks", "_tones", "format", "reorderer", "terms", "timestamp",
    )  # fmt: skip

    def __init__(
        self,
        schedule: Schedule,
        owner: Owner,
        port: socket.socket,
        terms: Terms,
        timeout_s: float,
        on_no_media: Callable[[], None],
    ) -> None:
        self._schedule, self._socket, self._on_no_media = schedule, port, on_no_media
        self.terms, self.format = terms, terms.codec.format
        self._owner, self._is_joined = owner, False
        self._skip = partial(owner.note_skipped, "line")
        self.reorderer = Reorderer(self.format, owner.on_caller_audio, self._skip)
        self._keys = DtmfReader()
        self._tones: KeyDetector | None = KeyDetector(self.format)
        self._ssrc, self._sequence, self.timestamp = map(secrets.randbits, (32, 15, 31))
        self._marker = _MARKER
        self._source: Any = None  # the one address whose packets count
        self._old_source: Any = None
        self._destination: tuple[Any, ...] = terms.destination
        self._idle_ticks, self._timeout_ticks = 0, timeout_s * 1000 / FRAME_MS
        self._encrypter: Encrypter | None = None
        self._decrypter: Decrypter | None = None
        self._start_codecs()
        self.apply_terms(terms)
        schedule.loop.add_reader(port.fileno(), self._read)

    def apply_terms(self, terms: Terms) -> None:
        old, self.terms = self.terms, terms
        if terms != old:
            moved = terms.destination != old.destination
            self._old_source, self._source = self._source if moved else None, None
            self._destination = terms.destination if moved else self._destination
            self._idle_ticks = 0
        if (terms.codec, terms.codecs) != (old.codec, old.codecs):
            self._start_codecs()
        # An unchanged key keeps its session, which counts how often the sequence has wrapped.
        ours, theirs = terms.our_crypto, terms.peer_crypto
        if not (ours and self._encrypter and ours.key == self._encrypter.key):
            self._encrypter = Encrypter(ours) if ours else None
        if not (theirs and self._decrypter and theirs.key == self._decrypter.key):
            self._decrypter = Decrypter(theirs) if theirs else None
        self._route_audio()

    def give_to(self, owner: Owner) -> None:
        self._owner = owner
        self._skip = self.reorderer.skip = partial(owner.note_skipped, "line")
        self._route_audio()

    def pass_everything(self) -> None:
        """From now on a person listens, so music on hold and keypad tones pass as they are."""
        self._is_joined, self._tones = True, None
        self._route_audio()

    def discard_early_media(self) -> None:
        for _ in range(_MAX_EARLY_PACKETS):
            try:
                packet = self._socket.recv(_MAX_PACKET_BYTES)
            except OSError:
                return
            if self._decrypter:  # it has to see the sequence wrap
                self._decrypter.decrypt(packet)

    def on_info_key(self, key: str) -> None:
        self._tones = None
        self._route_audio()
        if not self._keys.is_duplicate_info(key):
            self._owner.on_digit(key)

    def close(self) -> None:
        self._schedule.loop.remove_reader(self._socket.fileno())
        self._tones = None
        self._route_audio()  # or the reorderer would refer to us

    def _start_codecs(self) -> None:
        terms = self.terms
        self._decoders = {n: decoder(codec, self.format) for n, codec in terms.codecs.items()}
        self._encode = encoder(self.format, terms.codec)

    def _route_audio(self) -> None:
        terms = self.terms
        self._fast_path_type = terms.audio_type if terms.peer_listens or self._is_joined else -1
        self._fast_decode = self._decoders[terms.audio_type]
        has_tones = self._tones and terms.key_type is None
        self.reorderer.on_audio = self._hear_tones if has_tones else self._owner.on_caller_audio

    def tick(self) -> None:
        self._idle_ticks += 1
        if self._idle_ticks > self._timeout_ticks:
            self._idle_ticks = 0
            self._on_no_media()
        if self.reorderer.is_starving:  # after a stall of ours, timers run before sockets are read
            for _ in range(_MAX_PACKETS_A_FRAME):
                self._read()
        self.reorderer.tick()

    # To the peer.

    def send_frame(self, frame: bytes) -> None:
        if self._encode is None:
            self._send(self._marker | self.terms.audio_type, self.timestamp, frame)
        else:
            for payload in self._encode(frame):
                self._send(self._marker | self.terms.audio_type, self.timestamp, payload)

    def send_event(self, key_type: int, began: int, event: bytes) -> None:
        """In place of a frame. `began` is the `timestamp` at which the key went down."""
        self._send(key_type | (_MARKER if began == self.timestamp else 0), began, event)

    def _send(self, kind: int, timestamp: int, payload: bytes) -> None:
        self.timestamp = (self.timestamp + FRAME_BYTES) & 0xFFFFFFFF
        if not self.terms.peer_listens:
            self._marker = _MARKER
            return
        self._marker, self._sequence = 0, (self._sequence + 1) & 0xFFFF
        packet = _HEADER.pack(_PLAIN, kind, self._sequence, timestamp, self._ssrc) + payload
        if self._encrypter:
            packet = self._encrypter.encrypt(packet)
        try:
            self._socket.sendto(packet, self._destination)
        except OSError:  # late audio is of no use, so it is not kept
            self._skip("unsent")

    # From the peer.

    def _read(self) -> None:
        try:
            packet, source = self._socket.recvfrom(_MAX_PACKET_BYTES)
        except OSError:
            return
        try:
            if self._decrypter:
                if (decrypted := self._decrypter.decrypt(packet)) is None:
                    if not _is_rtcp(packet):
                        self._skip("unauthentic")
                    return
                packet = decrypted
            if source == self._source and len(packet) > 12:
                first, kind, sequence, timestamp, ssrc = _HEADER.unpack_from(packet)
                if first == _PLAIN and kind & 0x7F == self._fast_path_type:
                    self._idle_ticks = 0
                    self.reorderer.add(ssrc, sequence, timestamp, packet[12:], self._fast_decode)
                    return
            self._read_slow_path(packet, source)
        except Exception as error:
            self._schedule.on_crash(error)

    def _read_slow_path(self, data: bytes, source: Any) -> None:
        if _is_rtcp(data):
            return
        try:
            packet = RtpPacket.parse(data)
        except ValueError:
            self._skip("malformed")
            return
        kind, terms, audio = packet.payload_type, self.terms, b""
        known = kind in terms.codecs or kind in terms.key_types or kind == _COMFORT_NOISE
        if source != self._source and not (known and self._latch(source, packet.ssrc)):
            self._skip("stranger")
            return
        self._idle_ticks = 0
        if kind in terms.key_types:
            self._read_key(packet)
        elif not known:
            self._skip("unknown")
        elif kind in terms.codecs and (terms.peer_listens or self._is_joined):
            audio = packet.payload  # else it is music on hold
        if audio or packet.ssrc == self.reorderer.ssrc:
            counts = (packet.ssrc, packet.sequence_number, packet.timestamp)
            self.reorderer.add(*counts, audio, self._decoders.get(kind))

    def _read_key(self, packet: RtpPacket) -> None:
        try:
            key = self._keys.read(packet, self._schedule.now())
        except ValueError:
            self._skip("malformed")
            return
        if key:
            self._tones = None
            self._route_audio()
            self._owner.on_digit(key)

    def _hear_tones(self, audio: bytes) -> None:
        for key in self._tones.feed(audio) if self._tones else "":
            self._keys.latest_key = key
            self._owner.on_digit(key)
        self._owner.on_caller_audio(audio)

    def _latch(self, source: Any, ssrc: int) -> bool:
        """The address in the SDP always wins. Until it is heard, NAT may have changed it."""
        if source[:2] != self.terms.destination:
            settled = self._idle_ticks >= _SETTLING_TICKS
            if self._source:  # a NAT may give the same stream a new port, and tell nobody
                is_open = settled and ssrc == self.reorderer.ssrc
            else:
                is_open = settled or source != self._old_source
            if not is_open or source[0] not in self.terms.source_hosts:
                return False
        self._source = self._destination = source
        return True


def _is_rtcp(packet: bytes) -> bool:
    return len(packet) > 1 and packet[1] & 0x7F in _RTCP_TYPES
