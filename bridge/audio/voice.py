"""Judges whether a moment of sound is a voice, once the line's noise and echo are taken out.

This is the costly half of speech detection. It keeps no state, so all calls share it.
The thresholds were set with `scripts/measure_barge_in.py --voices tuning`.
"""

import audioop
import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bridge.audio.formats import PCM_8K
from bridge.audio.tones import has_keypad_tone

Floats = NDArray[np.float32]

FRAME_MS = 20
JUDGED_FRAMES = 3  # which make two spectra, as each spectrum covers two frames
FORECAST_FRAMES = 5

_FFT_MS = 64  # at any rate, so that a bin is always 15.625 Hz wide
_BINS = slice(224)  # up to 3.5 kHz
_PHONE_BINS = slice(19, None)  # from 300 Hz: an echo may have lost what lies below
_PITCH_LAGS = slice(18, 115)  # 444 to 70 Hz, in samples at 8 kHz
_SMOOTHING = (np.bartlett(47) / 23).astype(np.float32)  # wider than the gaps between harmonics
_LOWEST_TONE_BIN = 21  # a network's two-tone signals start at 350 Hz
_TONE_REACH_BINS = 4

_MIN_HARMONICITY = 0.18  # of the two spectra together; noise scores about 0.08
_MIN_HARMONICITY_OF_EACH = 0.1
_STEEPEST_FALL = 0.12  # of a voice's level within the judged frames

_MAX_ECHO_GAIN = 0.35  # 9 dB down
_PLAIN_ECHO_LIKENESS = 0.7
_POSSIBLE_ECHO_LIKENESS = 0.45
_MIN_SHARE_BEYOND_ECHO = 0.1


class Echo(NamedTuple):
    """Sound that is plainly the agent's own."""

    gain: float
    coming_level: float  # the most that it should reach in the next `FORECAST_FRAMES`


def judge(
    pcm: bytes, rate_hz: int, noise_pcm: bytes, played_pcm: bytes, echo_gain: float
) -> bool | Echo:
    """Whether the last `JUDGED_FRAMES` of `pcm` are a voice. Earlier frames help to place an echo.

    `noise_pcm` is a sample of the line at rest, and `echo_gain` that of its echoes so far, if any.
    `played_pcm` is the agent's audio at 8 kHz, from the longest echo delay before `pcm` until now.
    """
    judged = pcm[-JUDGED_FRAMES * len(_window(rate_hz)) :]
    if _dies_away(judged):
        return False
    noise, smooth_noise, noise_power = _noise_spectrum(noise_pcm, rate_hz)
    may_echo = audioop.max(played_pcm, 2) * _MAX_ECHO_GAIN > audioop.max(judged, 2) * 0.7
    heard = np.maximum(_spectra(pcm if may_echo else judged, rate_hz) - noise, 0)
    clear = np.maximum(heard - noise, 0)  # twice the noise leaves little of its chance peaks
    new, sound = clear[-2:], heard[-2:]
    if may_echo:
        played = _spectra(played_pcm, PCM_8K.rate_hz)
        last, likeness = _align(clear, played)
        if likeness > _PLAIN_ECHO_LIKENESS:
            return _measure_echo(clear, played, last)
        if echo_gain:
            # The true delay lies between rows, so each takes in its neighbours.
            near = played[last - 2 : last + 2] * echo_gain
            echo = np.array([near[:3].max(axis=0), near[1:].max(axis=0)])
            sound, new = np.maximum(sound - echo, 0), np.maximum(new - 2 * echo, 0)
            if (_power(new) < _MIN_SHARE_BEYOND_ECHO * _power(clear[-2:])).any():
                return False
        elif likeness > _POSSIBLE_ECHO_LIKENESS and _power(played[: last + 2]).argmax() > last - 4:
            return False  # nothing as loud has played before, so this may be the first echo
    return (
        _has_harmonics(sound, smooth_noise)
        and not any(_is_tones(spectrum, noise_power) for spectrum in new)
        and not _is_hum(judged, rate_hz)
        and not has_keypad_tone(judged, rate_hz)  # a short one is too smeared for `_is_tones`
    )


@cache
def _window(rate_hz: int) -> Floats:
    """Two frames long, and scaled so that a spectrum's power is the square of the sound's RMS."""
    window = np.hanning(round(rate_hz * FRAME_MS / 1000) * 2 + 2)[1:-1]
    scale = np.sqrt(np.square(window).sum() * rate_hz * _FFT_MS / 1000 / 2)
    return np.array(window / scale, np.float32)


def _spectra(pcm: bytes, rate_hz: int) -> Floats:
    """Magnitudes, a row for each pair of neighbouring frames."""
    window = _window(rate_hz)
    frame_bytes = len(window)
    shape = (len(pcm) // frame_bytes - 1, len(window))
    pairs: NDArray[np.int16] = np.ndarray(shape, "<i2", pcm, 0, (frame_bytes, 2))
    spectra: Floats = np.abs(np.fft.rfft(pairs * window, rate_hz * _FFT_MS // 1000)[:, _BINS])
    return spectra


def _power(spectra: Floats) -> Floats:
    power: Floats = np.vecdot(spectra, spectra)
    return power


def _smooth(spectrum: Floats) -> Floats:
    return np.correlate(spectrum, _SMOOTHING, "same")


@lru_cache(64)
def _noise_spectrum(pcm: bytes, rate_hz: int) -> tuple[Floats, Floats, float]:
    """The noise with its peaks (hum) but without its chance dips, its outline, and its power."""
    spectra = _spectra(pcm, rate_hz)
    noise = np.sqrt(_power(spectra.T) / len(spectra))
    outline = _smooth(noise)
    return np.maximum(noise, outline), outline, float(_power(noise))


def _dies_away(pcm: bytes) -> bool:
    """Whether the level falls as steeply as after a click, which two in a row would disguise."""
    size, highest = len(pcm) // 8 * 2, 0
    for at in range(0, 4 * size, size):
        level = audioop.rms(pcm[at : at + size], 2)
        if level < _STEEPEST_FALL * highest:
            return True
        highest = max(highest, level)
    return False


def _align(heard: Floats, played: Floats) -> tuple[int, float]:
    """The row of `played` that the last row of `heard` most likely echoes, and their likeness.

    It goes by where the harmonics lie, which no path that an echo takes can change.
    """
    rows = len(heard)
    heard, played = _ripple(heard), _ripple(played)
    products = played @ heard.T
    down, across = products.strides
    shape = (len(played) - rows + 1, rows)
    diagonals: Floats = np.ndarray(shape, products.dtype, products, 0, (down, down + across))
    norms = np.sqrt(np.correlate(_power(played), np.ones(rows, np.float32)))
    heard_norm = math.sqrt(_power(heard.ravel()) + 1e-3)
    # Playback too soft to have caused this sound cannot win by a chance likeness.
    matches = diagonals.sum(axis=1) / np.maximum(norms, heard_norm / math.sqrt(_MAX_ECHO_GAIN))
    first = int(matches.argmax())
    return first + rows - 1, float(matches[first]) / heard_norm


def _measure_echo(heard: Floats, played: Floats, last: int) -> Echo:
    played_power = _power(played[:, _PHONE_BINS])
    source_power = played_power[last + 1 - len(heard) : last + 1].sum()
    gain = math.sqrt(_power(heard[:, _PHONE_BINS]).sum() / source_power)
    coming_power = played_power[last : last + FORECAST_FRAMES + 1].max()
    return Echo(gain, 1.5 * gain * math.sqrt(coming_power))


def _ripple(spectra: Floats) -> Floats:
    roots = np.sqrt(spectra[:, _PHONE_BINS])
    return roots[:, 4:] - roots[:, :-4]


def _has_harmonics(spectra: Floats, smooth_noise: Floats) -> bool:
    """Whether both spectra have evenly spaced peaks, at the same pitch."""
    outline = np.array([_smooth(spectrum) for spectrum in spectra])
    # Levels the strong bands, so that coloured noise scores no higher than white.
    weight = 1 / (outline + smooth_noise + (outline.max(axis=1, keepdims=True) + 1e-3))
    correlation = np.fft.irfft((spectra - outline) * weight, 512)[:, _PITCH_LAGS]
    first, second = correlation * (256 / (np.vecdot(outline, weight)[:, None] + 1e-3))
    lag = (first + second).argmax()
    return bool(
        first[lag] + second[lag] > 2 * _MIN_HARMONICITY
        and min(first[lag], second[lag]) > _MIN_HARMONICITY_OF_EACH
    )


def _is_tones(spectrum: Floats, noise_power: float) -> bool:
    """Whether one or two peaks are all there is, as in every signal that a phone network makes."""
    rest = spectrum.copy()
    for nth in range(2):
        peak = int(rest.argmax())
        if nth and min(peak, int(spectrum.argmax())) < _LOWEST_TONE_BIN:
            break  # the pair is a voice's lowest harmonics
        rest[max(0, peak - _TONE_REACH_BINS) : peak + _TONE_REACH_BINS + 1] = 0
    return bool(_power(rest) < 0.002 * _power(spectrum) + 0.01 * noise_power)


def _is_hum(pcm: bytes, rate_hz: int) -> bool:
    """Whether the last frame repeats the one a mains cycle earlier as well as it repeats any."""
    samples = np.frombuffer(pcm, "<i2").astype(np.float32)
    size = len(samples) // JUDGED_FRAMES  # which is one cycle at 50 Hz
    frame, earlier = samples[-size:], samples[-2 * size : -size // 8]
    energy = np.correlate(earlier * earlier, np.ones(size, np.float32))
    likeness = np.correlate(earlier, frame) / np.sqrt(energy * _power(frame) + 1)
    at_mains = max(likeness[0], likeness[round(size - rate_hz / 60)])
    return bool(at_mains > 0.5 and 1 - at_mains < 1.3 * (1 - likeness.max()) + 0.03)
