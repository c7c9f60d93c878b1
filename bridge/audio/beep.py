"""Finds the beep of an answering machine."""

import numpy as np

from bridge.audio.formats import AudioFormat

_WINDOW_MS = 40
_LEAST_WINDOWS = 4  # no vowel keeps one pitch, with nothing beside it, for that long
_PITCH_HZ = (350, 2500)
_LEAST_SHARE = 0.95  # of the energy, in the peak
_LEAST_LEVEL = 100


class BeepDetector:
    """Feed it a line's audio. `hear` returns true once, when a steady pure tone has ended."""

    def __init__(self, audio_format: AudioFormat) -> None:
        self._format, self._pending = audio_format, b""
        self._window_bytes = audio_format.byte_count(_WINDOW_MS)
        self._taper = np.hanning(audio_format.rate_hz * _WINDOW_MS // 1000)
        self._peak = self._windows = 0  # of the tone that is sounding

    def hear(self, audio: bytes) -> bool:
        self._pending += audio
        has_ended = False
        while len(self._pending) >= self._window_bytes:
            peak = self._pure_peak(self._pending[: self._window_bytes])
            self._pending = self._pending[self._window_bytes :]
            if peak and abs(peak - self._peak) <= 1:
                self._windows += 1
            else:
                has_ended |= self._windows >= _LEAST_WINDOWS
                self._peak, self._windows = peak, int(peak > 0)
        return has_ended

    def _pure_peak(self, window: bytes) -> int:
        """Its bin in the spectrum, or 0 if the window holds anything but one tone."""
        samples = np.frombuffer(self._format.decode(window), "<i2") * 1.0
        power = np.abs(np.fft.rfft(samples * self._taper)) ** 2
        peak = int(power.argmax())
        is_in_range = _PITCH_HZ[0] <= peak * 1000 / _WINDOW_MS <= _PITCH_HZ[1]
        is_pure = is_in_range and power[peak - 2 : peak + 3].sum() > _LEAST_SHARE * power.sum()
        return peak if is_pure and samples.std() > _LEAST_LEVEL else 0
