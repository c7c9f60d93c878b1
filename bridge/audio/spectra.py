"""Short spectra of phone-band sound, on one scale whatever the sample rate."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

FRAME_MS = 20
_FFT_MS = 64  # so that a bin is 15.625 Hz wide
_BINS = slice(224)  # up to 3.5 kHz
_SMOOTHING = (np.bartlett(31) / 15).astype(np.float32)  # 470 Hz wide


@cache
def _window(rate_hz: int) -> Floats:
    """Two frames long, and scaled so that a spectrum's power is the square of the sound's RMS."""
    window = np.hanning(round(rate_hz * FRAME_MS / 1000) * 2 + 2)[1:-1]
    scale = np.sqrt(np.square(window).sum() * rate_hz * _FFT_MS / 1000 / 2)
    return np.array(window / scale, np.float32)


def spectra_of(pcm: bytes, rate_hz: int) -> Floats:
    """Magnitudes, a row for each pair of neighbouring frames."""
    window = _window(rate_hz)
    frame_bytes = len(window)
    shape = (len(pcm) // frame_bytes - 1, len(window))
    pairs: NDArray[np.int16] = np.ndarray(shape, "<i2", pcm, 0, (frame_bytes, 2))
    spectra: Floats = np.abs(np.fft.rfft(pairs * window, rate_hz * _FFT_MS // 1000)[:, _BINS])
    return spectra


def power_of(spectra: Floats) -> Floats:
    power: Floats = np.vecdot(spectra, spectra)
    return power


def outline_of(spectrum: Floats) -> Floats:
    """The spectrum with its harmonics smoothed away."""
    return np.correlate(spectrum, _SMOOTHING, "same")
