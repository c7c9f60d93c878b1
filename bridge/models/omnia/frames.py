"""Omnia's binary frames: a 32-byte header, JSON metadata, then the payload."""

import struct
from typing import NamedTuple

import audioop
import msgspec

from bridge.wire.messages import BAD_JSON

CHUNKED, LAST = 0x02, 0x04
MAX_PAYLOAD_BYTES = 16 << 20

# Magic, version, flags, type, metadata length, payload length, sequence, and an unused media id.
_HEADER = struct.Struct(">4sBBHIII12x")
_MAGIC, _VERSION, _MEDIA, _COMPRESSED = b"OMNI", 1, 1, 0x01
_MIN_JUDGED_BYTES = 64


class MalformedFrame(Exception):
    pass


class Metadata(msgspec.Struct, frozen=True):
    mime_type: str = ""
    total_chunks: int = 0


class Frame(NamedTuple):
    flags: int
    sequence: int
    metadata: Metadata
    payload: bytes


_decode_metadata = msgspec.json.Decoder(Metadata).decode


def pack(sequence: int, payload: bytes, metadata: bytes = b"", flags: int = 0) -> bytes:
    header = _HEADER.pack(_MAGIC, _VERSION, flags, _MEDIA, len(metadata), len(payload), sequence)
    return header + metadata + payload


def parse(message: bytes) -> Frame:
    """Raises `MalformedFrame`. Like the server, it ignores bytes beyond the stated lengths."""
    if len(message) < _HEADER.size:
        raise MalformedFrame("shorter than a header")
    magic, version, flags, kind, metadata_size, size, sequence = _HEADER.unpack_from(message)
    if magic != _MAGIC or version != _VERSION or kind != _MEDIA or flags & _COMPRESSED:
        raise MalformedFrame("not a plain media frame of version 1")
    start = _HEADER.size + metadata_size
    if start + size > len(message):
        raise MalformedFrame("shorter than its header says")
    try:
        metadata = _decode_metadata(message[_HEADER.size : start] or b"{}")
    except BAD_JSON:  # its stated length may be wrong, so the payload cannot be found
        raise MalformedFrame("unreadable metadata") from None
    return Frame(flags, sequence, metadata, bytes(message[start : start + size]))


class Reassembly:
    """Joins the pieces of a chunked payload. One that misses a piece is dropped whole."""

    def __init__(self) -> None:
        self._payload = bytearray()
        self._count = self._total = 0

    def add(self, frame: Frame) -> bytes:
        """The payload at its last piece, and until then nothing. Raises `MalformedFrame`."""
        if frame.sequence == 0:
            self.abandon()
            self._total = frame.metadata.total_chunks
        fits = len(self._payload) + len(frame.payload) <= MAX_PAYLOAD_BYTES
        if not (fits and frame.sequence == self._count < self._total):
            self.abandon()
            raise MalformedFrame("a piece is missing, or there are too many")
        self._payload += frame.payload
        self._count += 1
        if self._count < self._total:
            return b""
        payload = bytes(self._payload)
        self.abandon()
        return payload

    def abandon(self) -> None:
        self._payload, self._count, self._total = bytearray(), 0, 0


class WholeSamples:
    """Keeps PCM16 in step after a payload of odd length.

    Either the stream was cut inside a sample, or a byte was lost. The wrong guess would make all
    that follows loud noise, so the next payload is read both ways and the quieter one is right.
    """

    def __init__(self) -> None:
        self._half_sample = b""

    def feed(self, audio: bytes) -> bytes:
        if self._half_sample and not _begins_with_a_sample(audio):
            audio = self._half_sample + audio
        whole = len(audio) & ~1
        self._half_sample = audio[whole:]
        return audio[:whole]


def _begins_with_a_sample(audio: bytes) -> bool:
    size = (len(audio) - 1) & ~1
    if size < _MIN_JUDGED_BYTES:
        return False
    return bool(audioop.rms(audio[:size], 2) < audioop.rms(audio[1 : size + 1], 2))
