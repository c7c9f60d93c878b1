"""Sound as arrays at 8 kHz: levels, filters and made-up disturbances.

Every level is an RMS on the 16-bit scale. A disturbance is made at a level of 1.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from bridge.audio.clips import read_clip
from bridge.audio.formats import PCM_8K
from bridge.audio.tones import KEYS, keypad_tone

Samples = NDArray[np.float64]

RATE_HZ = 8000


def read_samples(path: Path) -> Samples:
    samples = np.frombuffer(read_clip(path).in_format(PCM_8K), "<i2")
    return samples - samples.mean()


def to_pcm(samples: Samples) -> bytes:
    return np.minimum(np.maximum(np.rint(samples), -32768), 32767).astype("<i2").tobytes()


def gain(db: float) -> float:
    return 10 ** (db / 20)


def dbfs(db: float) -> float:
    return 32768 * gain(db)


def rms(samples: Samples) -> float:
    return float(np.sqrt(np.mean(np.square(samples)))) + 1e-9


def levels(samples: Samples, size: int = 80) -> Samples:
    """The RMS of each stretch of that size."""
    return np.sqrt(np.square(samples[: len(samples) // size * size]).reshape(-1, size).mean(axis=1))


def active_level(samples: Samples) -> float:
    """The RMS without the pauses, which are whatever lies 16 dB or more below the overall RMS."""
    each = levels(samples) + 1e-6
    return rms(each[each > rms(each) * gain(-16)])


def at_level(samples: Samples, level: float) -> Samples:
    return samples * (level / active_level(samples))


def filtered(samples: Samples, response: Callable[[Samples], Samples]) -> Samples:
    size = 1 << (len(samples) + 800).bit_length()
    spectrum = np.fft.rfft(samples, size) * response(np.fft.rfftfreq(size, 1 / RATE_HZ) + 1e-6)
    return np.fft.irfft(spectrum)[: len(samples)]


def phone_band(hz: Samples) -> Samples:
    return 1 / np.sqrt((1 + (300 / hz) ** 8) * (1 + (hz / 3400) ** 16))


def convolved(samples: Samples, response: Samples) -> Samples:
    size = 1 << (len(samples) + len(response)).bit_length()
    return np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(response, size))[: len(samples)]


def echo_response(rng: Generator, voice: Samples) -> Samples:
    """A path that rings for up to 8 ms, in the phone band. That voice keeps its level."""
    ringing = rng.normal(size=64) * np.exp(-np.arange(64) / rng.uniform(1, 12))
    response = filtered(np.pad(ringing, 32), phone_band)
    return response * rms(voice) / rms(convolved(voice, response))


def wander(rng: Generator, size: int, every: float) -> Samples:
    """A line through random points, that many samples apart."""
    points = rng.normal(size=int(size / every) + 2)
    return np.interp(np.arange(size) / every, np.arange(len(points)), points)


def hiss(rng: Generator, size: int) -> Samples:
    return rng.normal(size=size)


def rumble(rng: Generator, size: int) -> Samples:
    """From white noise to the inside of a car."""
    slope = rng.uniform(0, 1)
    noise = filtered(hiss(rng, size), lambda hz: phone_band(hz) / hz**slope)
    return noise / rms(noise)


def _harmonics(rng: Generator, cycles: Samples, numbers: range) -> Samples:
    slope, phase = rng.uniform(0.3, 1.5), np.linspace(0, 2 * np.pi, 4096)
    cycle = sum(
        np.sin(n * phase + rng.uniform(0, 2 * np.pi)) * rng.uniform(0.3, 1) / n**slope
        for n in numbers
    )
    return np.interp(cycles % 1 * 2 * np.pi, phase, cycle) / rms(cycle)


def hum(rng: Generator, size: int) -> Samples:
    """Mains: all its harmonics, the odd ones, or the even ones that a rectifier makes."""
    first, step = ((1, 1), (1, 2), (2, 2))[rng.integers(3)]
    mains_hz = rng.choice([50, 60]) + rng.uniform(-0.1, 0.1)
    return _harmonics(rng, np.arange(size) * mains_hz / RATE_HZ, range(first, 40, step))


def motor(rng: Generator, size: int) -> Samples:
    """An engine, a drill or a siren, whose pitch drifts."""
    drift = rng.uniform(0, 0.25) * wander(rng, size, rng.uniform(3000, 16000))
    pitch_hz = np.exp(rng.uniform(np.log(60), np.log(1100)) + drift)
    numbers = range(1, max(2, int(3900 / pitch_hz.max())))
    return _harmonics(rng, np.cumsum(pitch_hz) / RATE_HZ, numbers)


def clicks(rng: Generator, size: int) -> Samples:
    """Three a second at random, each a snap or a ringing knock; the level is that over 20 ms."""
    track, age = np.zeros(size), np.arange(400)
    for at in rng.integers(size - len(age), size=3 * size // RATE_HZ):
        ring = np.cos(2 * np.pi * rng.uniform(300, 3000) * age / RATE_HZ)
        click = ring if rng.random() < 0.5 else rng.normal(size=len(age))
        click *= np.exp(-age / rng.uniform(2, 50))
        track[at : at + len(age)] += click / rms(click[:160]) * rng.uniform(0.3, 1.5)
    return track


def _now_and_then(rng: Generator, size: int, make: Callable[[], Samples]) -> Samples:
    track = np.zeros(0)
    while len(track) < size:
        sound = make()
        track = np.concatenate([track, np.zeros(rng.integers(400, 6400)), sound / rms(sound)])
    return track[:size]


def keypad(rng: Generator, size: int) -> Samples:
    """Keys held for 40 to 300 ms."""

    def press() -> Samples:
        pcm = keypad_tone(rng.choice(list(KEYS)), int(rng.integers(40, 300))).audio
        return np.frombuffer(pcm, "<i2").astype(np.float64)

    return _now_and_then(rng, size, press)


def beeps(rng: Generator, size: int) -> Samples:
    """One or two sine waves, as in every signal that a phone network makes."""

    def beep() -> Samples:
        phase = 2 * np.pi * np.arange(rng.integers(600, 12000)) / RATE_HZ
        pitch_hz = np.exp(rng.uniform(np.log(180), np.log(2500)))
        second = rng.integers(2) * np.sin(phase * (pitch_hz + rng.uniform(20, 200)))
        return np.sin(phase * pitch_hz) + second

    return _now_and_then(rng, size, beep)


def breaths(rng: Generator, size: int) -> Samples:
    """Swells of noise with a few resonances: breath, wind or cloth on the microphone."""

    def breath() -> Samples:
        length, peaks_hz = rng.integers(800, 8000), rng.uniform(150, 3200, (3, 1))
        widths_hz = rng.uniform(80, 500, (3, 1))
        noise = filtered(
            hiss(rng, length), lambda hz: (1 / (1 + ((hz - peaks_hz) / widths_hz) ** 2)).sum(axis=0)
        )
        return noise * np.hanning(length) ** rng.uniform(0.2, 1.5)

    return _now_and_then(rng, size, breath)


STEADY = (hiss, rumble, hum)
DISTURBANCES = (*STEADY, motor, clicks, keypad, beeps, breaths)
