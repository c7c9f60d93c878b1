"""The raw mono formats that lines and models speak."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

import audioop


class Encoding(StrEnum):
    MULAW = "pcmu"
    ALAW = "pcma"
    PCM16 = "pcm16"  # signed, little-endian


_SILENT_SAMPLE = {Encoding.MULAW: b"\xff", Encoding.ALAW: b"\xd5", Encoding.PCM16: b"\0\0"}
_INAUDIBLE_PEAK = 64  # -54 dBFS

_Coder = Callable[[bytes, int], bytes]
EXPANDERS: dict[Encoding, _Coder] = {
    Encoding.MULAW: audioop.ulaw2lin,
    Encoding.ALAW: audioop.alaw2lin,
}
_COMPRESSORS: dict[Encoding, _Coder] = {
    Encoding.MULAW: audioop.lin2ulaw,
    Encoding.ALAW: audioop.lin2alaw,
}


@dataclass(frozen=True, slots=True)
class AudioFormat:
    encoding: Encoding
    rate_hz: int = 8000
    # Fields, since a property is slower, and every piece of audio reads these.
    sample_bytes: int = field(init=False, repr=False, compare=False)
    bytes_per_s: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "sample_bytes", len(_SILENT_SAMPLE[self.encoding]))
        object.__setattr__(self, "bytes_per_s", self.rate_hz * self.sample_bytes)

    def __str__(self) -> str:
        return f"{self.encoding}/{self.rate_hz}"

    @property
    def is_g711(self) -> bool:
        return self.encoding is not Encoding.PCM16

    def duration_ms(self, byte_count: int) -> float:
        return byte_count * 1000 / self.bytes_per_s

    def byte_count(self, duration_ms: float) -> int:
        """The size of that much audio, in whole samples."""
        return round(duration_ms * self.rate_hz / 1000) * self.sample_bytes

    def silence(self, byte_count: int) -> bytes:
        return _SILENT_SAMPLE[self.encoding] * (byte_count // self.sample_bytes)

    def has_sound(self, audio: bytes) -> bool:
        """Whether anybody could hear it. Its start nearly always settles that."""
        if len(audio) % self.sample_bytes:
            audio = audio[:-1]
        if audioop.max(self.decode(audio[:160]), 2) > _INAUDIBLE_PEAK:
            return True
        peak: int = audioop.max(self.decode(audio), 2)
        return peak > _INAUDIBLE_PEAK

    def decode(self, audio: bytes) -> bytes:
        """To PCM16 at the same rate."""
        expand = EXPANDERS.get(self.encoding)
        return expand(audio, 2) if expand else audio

    def encode(self, pcm: bytes) -> bytes:
        """From PCM16 at the same rate."""
        compress = _COMPRESSORS.get(self.encoding)
        return compress(pcm, 2) if compress else pcm


def pcm16(rate_hz: int) -> AudioFormat:
    return AudioFormat(Encoding.PCM16, rate_hz)


MULAW = AudioFormat(Encoding.MULAW)
ALAW = AudioFormat(Encoding.ALAW)
PCM_8K = pcm16(8000)
PCM_16K = pcm16(16000)
PCM_24K = pcm16(24000)

# A rate that a peer announces must be one of these: an odd one would need a huge filter.
RATES_HZ = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
