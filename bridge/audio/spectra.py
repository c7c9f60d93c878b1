"""Short spectra of phone-band sound, on one scale whatever the sample rate."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

FRAME_MS = 20
BIN_HZ = 25  # since a spectrum spans two frames
LOWEST_HZ, HIGHEST_HZ = 100, 3500
_BINS = slice(LOWEST_HZ // BIN_HZ, HIGHEST_HZ // BIN_HZ)


@cache
def _window(rate_hz: int) -> Floats:
    """Two frames long, and scaled so that a spectrum's power is the square of the sound's RMS."""
    window = np.hanning(round(rate_hz * FRAME_MS / 1000) * 2 + 2)[1:-1]
    return np.array(window / np.sqrt(np.square(window).sum() / 2), np.float32)


def spectra_of(pcm: bytes, rate_hz: int) -> Floats:
    """Magnitudes, a row for each pair of neighbouring frames."""
    window = _window(rate_hz)
    frame_bytes = len(window)
    shape = (len(pcm) // frame_bytes - 1, len(window))
    pairs = np.ndarray(shape, "<i2", pcm, 0, (frame_bytes, 2)).astype(np.float32, order="C")
    pairs *= window
    # With its default `norm`, numpy works in double precision and takes twice as long.
    spectra: Floats = np.abs(np.fft.rfft(pairs, norm="ortho")[:, _BINS])
    return spectra


def power_of(spectra: Floats) -> Floats:
    power: Floats = np.vecdot(spectra, spectra)
    return power
