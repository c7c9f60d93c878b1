"""Hears which keys are pressed, on a line that carries them only as tones."""

from functools import cache

import audioop
import numpy as np
from numpy.typing import NDArray

from bridge.audio.formats import AudioFormat
from bridge.audio.tones import COLUMN_HZ, KEYS, ROW_HZ

_WINDOW_MS = 20  # each overlaps the last by half
_PRESS_WINDOWS = 2  # the shortest press, 40 ms, fills this many
_PAUSE_WINDOWS = 5  # the shortest pause, 40 ms, spoils this many, and a lost packet fewer
_MIN_RMS = 150  # -47 dBFS
_MIN_SHARE = 0.85  # of a window's power, in the two tones
_MIN_TONE_SHARE = 0.08  # in the weaker one
# A tone may be 1.5% off its pitch. One that is 3.5% off is no key, so the outer probes refuse it.
_DETUNINGS = (0.962, 0.987, 1.0, 1.013, 1.038)


@cache
def _probes(rate_hz: int) -> NDArray[np.float32]:
    """Cosines and sines, scaled so that a pure tone's squares add up to its energy."""
    size = rate_hz * _WINDOW_MS // 1000
    pitches_hz = np.outer(ROW_HZ + COLUMN_HZ, _DETUNINGS)
    phases = 2 * np.pi * np.outer(pitches_hz, np.arange(size) / rate_hz)
    return np.asarray(np.vstack((np.cos(phases), np.sin(phases))) * (2 / size) ** 0.5, np.float32)


class KeyDetector:
    """Takes a stream in pieces of any size, and returns each key once, as its press begins."""

    def __init__(self, audio_format: AudioFormat) -> None:
        self._decode, self._probes = audio_format.decode, _probes(audio_format.rate_hz)
        self._window_bytes = 2 * self._probes.shape[1]
        self._pcm = b""
        self._held = self._latest = ""
        self._latest_windows = self._windows_since_held = 0

    def feed(self, audio: bytes) -> str:
        pcm, size, pressed = self._pcm + self._decode(audio), self._window_bytes, ""
        while len(pcm) >= size:
            pressed += self._step(self._key_in(pcm[:size]))
            pcm = pcm[size // 2 :]
        self._pcm = pcm
        return pressed

    def _step(self, key: str) -> str:
        self._latest_windows = self._latest_windows + 1 if key == self._latest else 1
        self._latest = key
        self._windows_since_held = 0 if key == self._held else self._windows_since_held + 1
        if self._windows_since_held >= _PAUSE_WINDOWS:
            self._held = ""
        if key and key != self._held and self._latest_windows >= _PRESS_WINDOWS:
            self._held, self._windows_since_held = key, 0
            return key
        return ""

    def _key_in(self, window: bytes) -> str:
        if audioop.rms(window, 2) < _MIN_RMS:
            return ""
        samples = np.frombuffer(window, "<i2").astype(np.float32)
        squares = np.square(self._probes @ samples).reshape(2, 2, -1)
        rows, columns = ((squares[0] + squares[1]) / (samples @ samples)).tolist()
        low, high = max(rows), max(columns)
        if low + high < _MIN_SHARE or min(low, high) < _MIN_TONE_SHARE:
            return ""
        row, row_probe = divmod(rows.index(low), len(_DETUNINGS))
        column, column_probe = divmod(columns.index(high), len(_DETUNINGS))
        is_off_pitch = {row_probe, column_probe} & {0, len(_DETUNINGS) - 1}
        return "" if is_off_pitch else KEYS[4 * row + column]
