"""Judges whether a moment of sound is a voice, once the line's noise and echo are taken out.

This is the costly half of speech detection. Its thresholds and those in `echo_path` were set with
`scripts/measure_barge_in.py --voices tuning`.
"""

import audioop
from functools import lru_cache

import numpy as np

from bridge.audio.echo_path import MAX_ECHO_GAIN, EchoPath
from bridge.audio.formats import PCM_8K
from bridge.audio.spectra import FRAME_MS, Floats, outline_of, power_of, spectra_of
from bridge.audio.tones import has_keypad_tone

JUDGED_FRAMES = 3  # which make two spectra

_PITCH_LAGS = slice(18, 115)  # 444 to 70 Hz, in samples at 8 kHz
_LOWEST_TONE_BIN = 21  # a network's two-tone signals start at 350 Hz
_TONE_REACH_BINS = 4

_MIN_HARMONICITY = 0.15  # a perfect comb of harmonics would score 1
_STEEPEST_FALL = 0.12  # of a voice's level within the judged frames


def is_voice(pcm: bytes, rate_hz: int, noise_pcm: bytes, played_pcm: bytes, path: EchoPath) -> bool:
    """Whether the last `JUDGED_FRAMES` of `pcm` are a voice. Earlier frames help to place an echo.

    `noise_pcm` is a sample of the line at rest. `played_pcm` is the agent's audio at 8 kHz, from
    the longest echo delay before `pcm` until now.
    """
    judged = pcm[-JUDGED_FRAMES * 2 * round(rate_hz * FRAME_MS / 1000) :]
    if _dies_away(judged):
        return False
    low_noise, high_noise, noise_power = _noise_spectrum(noise_pcm, rate_hz)
    peak = audioop.max(judged, 2)
    may_echo = audioop.max(played_pcm, 2) * MAX_ECHO_GAIN > peak * 0.7
    spectra = spectra_of(pcm if may_echo else judged, rate_hz)
    heard, clear = np.maximum(spectra - low_noise, 0), np.maximum(spectra - high_noise, 0)
    if may_echo:
        remains = path.remove(heard, clear, spectra_of(played_pcm, PCM_8K.rate_hz))
        if remains is None:
            return False
        heard, clear = remains
    return (
        _has_harmonics(heard)
        and (not any(_is_tones(each, noise_power) for each in clear) or _is_murmur(clear, judged))
        and not _is_hum(judged, rate_hz)
        # A short key press is too smeared for `_is_tones`.
        and not has_keypad_tone(audioop.mul(judged, 2, 10000 / peak), rate_hz)
    )


@lru_cache(64)
def _noise_spectrum(pcm: bytes, rate_hz: int) -> tuple[Floats, Floats, float]:
    """A low and a high estimate of the noise's spectrum, and its power.

    Taking away the low one removes hum but leaves enough hiss that its chance peaks do not stand
    out like harmonics. Taking away the high one leaves almost nothing.
    """
    spectra = spectra_of(pcm, rate_hz)
    noise = np.sqrt(power_of(spectra.T) / len(spectra))
    outline = outline_of(noise)
    filled = np.maximum(noise, outline)
    return np.subtract(filled, outline / 2), filled * 2, float(power_of(noise))


def _dies_away(pcm: bytes) -> bool:
    """Whether the level falls as steeply as after a click, which two in a row would disguise."""
    size, highest = len(pcm) // 8 * 2, 0
    for at in range(0, 4 * size, size):
        level = audioop.rms(pcm[at : at + size], 2)
        if level < _STEEPEST_FALL * highest:
            return True
        highest = max(highest, level)
    return False


def _has_harmonics(spectra: Floats) -> bool:
    """Whether both spectra have evenly spaced peaks, at the same pitch."""
    ripple = spectra - [outline_of(spectrum) for spectrum in spectra]
    correlation = np.fft.irfft(ripple, 512)[:, _PITCH_LAGS]
    first, second = correlation * (256 / (spectra.sum(axis=1, keepdims=True) + 1e-3))
    return bool((first + second + 2 * np.minimum(first, second)).max() > 4 * _MIN_HARMONICITY)


def _is_murmur(spectra: Floats, pcm: bytes) -> bool:
    """Whether this is a low sound that changes: all that noise leaves of a voice's "m" or "oo"."""
    first, second = spectra
    first_5_ms = pcm[: len(pcm) // 24 * 2]
    return bool(
        max(first.argmax(), second.argmax()) < _LOWEST_TONE_BIN
        and power_of(first - second) > 0.03 * power_of(first)
        and audioop.rms(first_5_ms, 2) > audioop.rms(pcm, 2) / 2  # else a tone's start would count
    )


def _is_tones(spectrum: Floats, noise_power: float) -> bool:
    """Whether one or two peaks are all there is, as in every signal that a phone network makes."""
    median = np.sort(spectrum)[len(spectrum) // 2]  # noise that has yet to be learnt
    rest = np.maximum(spectrum - 2.5 * median, 0)
    for nth in range(2):
        peak = int(rest.argmax())
        if nth and min(peak, int(spectrum.argmax())) < _LOWEST_TONE_BIN:
            break  # the pair is a voice's lowest harmonics
        rest[max(0, peak - _TONE_REACH_BINS) : peak + _TONE_REACH_BINS + 1] = 0
    return bool(power_of(rest) < 0.002 * power_of(spectrum) + 0.01 * noise_power)


def _is_hum(pcm: bytes, rate_hz: int) -> bool:
    """Whether the last frame repeats the one a mains cycle earlier as well as it repeats any."""
    samples = np.frombuffer(pcm, "<i2").astype(np.float32)
    size = len(samples) // JUDGED_FRAMES  # which is one cycle at 50 Hz
    frame, earlier = samples[-size:], samples[-2 * size : -size // 8]
    energy = np.correlate(earlier * earlier, np.ones(size, np.float32))
    likeness = np.correlate(earlier, frame) / np.sqrt(energy * power_of(frame) + 1)
    at_mains = max(likeness[0], likeness[round(size - rate_hz / 60)])
    return bool(at_mains > 0.35 and 1 - at_mains < 1.3 * (1 - likeness.max()) + 0.03)
