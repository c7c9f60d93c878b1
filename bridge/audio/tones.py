"""Sounds made of sine waves: keypad tones and the holding sound."""

from functools import cache

import audioop
import numpy as np
from numpy.typing import NDArray

from bridge.audio.clips import Clip
from bridge.audio.formats import PCM_8K

KEYS = "123A456B789C*0#D"
ROW_HZ, COLUMN_HZ = (697, 770, 852, 941), (1209, 1336, 1477, 1633)  # ITU-T Q.23
_WINDOW_MS = 10
_MIN_SHARE = 0.7  # of a window's energy, in the two tones
_FLOOR_LEVEL = 50  # counted as part of that energy, so that faint sound is never a key


def _clip(samples: NDArray[np.float64]) -> Clip:
    return Clip(samples.astype("<i2").tobytes(), PCM_8K)


def keypad_tone(key: str, duration_ms: int = 100) -> Clip:
    row, column = divmod(KEYS.index(key), 4)
    phase = 2 * np.pi * np.arange(duration_ms * 8) / 8000
    return _clip(6000 * (np.sin(phase * ROW_HZ[row]) + np.sin(phase * COLUMN_HZ[column])))


@cache
def _keypad_basis(rate_hz: int) -> NDArray[np.complex128]:
    seconds = np.arange(rate_hz * _WINDOW_MS // 1000) / rate_hz
    return np.asarray(np.exp(2j * np.pi * np.outer(seconds, ROW_HZ + COLUMN_HZ)), np.complex128)


def has_keypad_tone(pcm: bytes, rate_hz: int) -> bool:
    """Most frames are too faint for one, even with all their energy in one window."""
    window_count = len(pcm) / 2 / len(_keypad_basis(rate_hz))
    if audioop.rms(pcm, 2) ** 2 * window_count < _FLOOR_LEVEL**2 * _MIN_SHARE / (1 - _MIN_SHARE):
        return False
    return bool(keypad_tones(pcm, rate_hz).any())


def keypad_tones(pcm: bytes, rate_hz: int) -> NDArray[np.bool_]:
    """For each 10 ms of this audio, whether it is mostly one row tone and one column tone."""
    basis = _keypad_basis(rate_hz)
    size = len(basis)
    samples = np.frombuffer(pcm, "<i2", len(pcm) // 2 // size * size).reshape(-1, size) * 1.0
    energy = np.square(samples).sum(axis=1, keepdims=True) + size * _FLOOR_LEVEL**2
    shares = np.abs(samples @ basis) ** 2 * 2 / size / energy
    row, column = shares[:, :4].max(axis=1), shares[:, 4:].max(axis=1)
    is_tone: NDArray[np.bool_] = (row + column > _MIN_SHARE) & (np.minimum(row, column) > 0.1)
    return is_tone


@cache
def beep(duration_ms: int = 400, pitch_hz: int = 1000) -> Clip:
    return _clip(6000 * np.sin(2 * np.pi * pitch_hz * np.arange(duration_ms * 8) / 8000))


@cache
def holding_sound() -> Clip:
    """Two soft notes that die away, made to be repeated."""
    seconds = np.arange(12000) / 8000
    samples = np.zeros(len(seconds))
    for starts_s, pitch_hz in ((0.0, 523.25), (0.35, 659.25)):
        age_s = np.maximum(0, seconds - starts_s)
        envelope = np.minimum(age_s / 0.01, 1) * np.exp(-4 * age_s)
        samples += 3000 * envelope * np.sin(2 * np.pi * pitch_hz * age_s)
    return _clip(samples * np.minimum(1, (seconds[-1] - seconds) / 0.05))
