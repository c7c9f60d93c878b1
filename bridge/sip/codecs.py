"""The codecs of an RTP stream. In each, a byte of payload is one step of the RTP timestamp."""

from collections.abc import Callable
from typing import NamedTuple

from bridge.audio.convert import Converter
from bridge.audio.formats import ALAW, MULAW, PCM_16K, AudioFormat
from bridge.audio.g722 import G722Coder
from bridge.legs.pacer import FRAME_MS

CLOCK_HZ = 8000  # for G.722 too, by an error that RFC 3551 keeps
FRAME_BYTES = CLOCK_HZ * FRAME_MS // 1000

Decode = Callable[[bytes], bytes]


class Codec(NamedTuple):
    name: str
    static_type: int
    format: AudioFormat  # in which a call gets its audio


PCMU, PCMA, G722 = Codec("PCMU", 0, MULAW), Codec("PCMA", 8, ALAW), Codec("G722", 9, PCM_16K)
CODECS = {codec.name: codec for codec in (PCMU, PCMA, G722)}


def decoder(codec: Codec, target: AudioFormat) -> Decode | None:
    """For the payloads of one stream, in order. None if they are in that format as they come."""
    convert = Converter(codec.format, target).feed
    if codec is G722:
        decode = G722Coder().decode
        return lambda payload: convert(decode(payload))
    return None if codec.format == target else convert


class Framer:
    """Converts a stream that comes in pieces of any size, and cuts it into frames of 20 ms."""

    def __init__(self, source: AudioFormat, target: AudioFormat) -> None:
        self._convert, self._size = Converter(source, target).feed, target.byte_count(FRAME_MS)
        self._pending = b""

    def feed(self, audio: bytes) -> list[bytes]:
        audio, size = self._pending + self._convert(audio), self._size
        whole = len(audio) - len(audio) % size
        self._pending = audio[whole:]
        return [audio[at : at + size] for at in range(0, whole, size)]


def encoder(source: AudioFormat, codec: Codec) -> Callable[[bytes], list[bytes]] | None:
    """From one stream's audio to payloads. None if its frames are payloads as they are."""
    cut = Framer(source, codec.format).feed
    if codec is G722:
        encode = G722Coder().encode
        return lambda audio: [*map(encode, cut(audio))]
    return None if codec.format == source else cut
