"""From any format to any other, as a stream."""

from functools import cache

from bridge.audio.formats import AudioFormat
from bridge.audio.resample import Resampler


@cache
def _g711_table(source: AudioFormat, target: AudioFormat) -> bytes:
    return target.encode(source.decode(bytes(range(256))))


class Converter:
    """One direction of one stream. Between equal formats the bytes pass untouched."""

    __slots__ = (
        "_half_sample", "_has_wide_samples", "_passes_through", "_resampler", "_table", "source",
        "target",
    )  # fmt: skip

    def __init__(self, source: AudioFormat, target: AudioFormat) -> None:
        self.source, self.target = source, target
        self._passes_through = source == target
        self._table = _g711_table(source, target) if source.is_g711 and target.is_g711 else None
        same_rate = source.rate_hz == target.rate_hz
        self._resampler = None if same_rate else Resampler(source.rate_hz, target.rate_hz)
        self._has_wide_samples = source.sample_bytes == 2
        self._half_sample = b""

    def feed(self, audio: bytes) -> bytes:
        if self._has_wide_samples and (self._half_sample or len(audio) % 2):
            # A stream may be cut anywhere; dropping the odd byte would turn the rest into noise.
            audio = self._half_sample + audio
            whole = len(audio) - len(audio) % 2
            audio, self._half_sample = audio[:whole], audio[whole:]
        if self._passes_through:
            return audio
        if self._table:
            return audio.translate(self._table)
        pcm = self.source.decode(audio)
        return self.target.encode(self._resampler.feed(pcm) if self._resampler else pcm)

    def flush(self) -> bytes:
        """Return what was held back, and start afresh."""
        self._half_sample = b""
        return self.target.encode(self._resampler.flush()) if self._resampler else b""
