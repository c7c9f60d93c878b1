"""Makes stretches of phone line out of recordings, with the truth about each frame."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.random import Generator
from numpy.typing import NDArray

from bridge.audio import voice
from bridge.audio.formats import ALAW, MULAW
from bridge.audio.spectra import spectra_of
from scripts.detection import corpus, signals
from scripts.detection.corpus import Source
from scripts.detection.signals import RATE_HZ, Samples, at_level, dbfs, gain, levels

FRAME = 160
SIZE = 150 * FRAME
_ONSET_FRAMES = 3  # the detector asks no sooner
_WORD_FRAMES = 8
_ONSET_WEIGHT = 4  # the first frames of a sound are the ones that decide a pause


class Shelf:
    """Recordings of one kind, drawn by their source's share."""

    def __init__(self, sources: Sequence[Source], root: Path) -> None:
        self._recordings = [source.read(root) for source in sources]
        shares = np.array([source.share for source in sources])
        self._shares = shares / shares.sum()

    def draw(self, rng: Generator, most_speed: float) -> Samples:
        """Up to `SIZE` of one, played a little slower or faster, so that it is somebody else."""
        recordings = self._recordings[rng.choice(len(self._shares), p=self._shares)]
        samples = recordings[rng.integers(len(recordings))]
        each = levels(samples)
        audible = np.flatnonzero(each > each.max() * gain(-25)) * 80
        start = max(0, audible[0] - 800) if rng.random() < 0.6 else rng.choice(audible)
        samples = samples[start : audible[-1] + 1600][:SIZE]
        speed = most_speed ** rng.uniform(-1, 1)
        return soxr.resample(samples, RATE_HZ * speed, RATE_HZ, "LQ").astype(np.float64)


def _track(rng: Generator, shelf: Shelf, most_speed: float) -> Samples:
    track = np.zeros(rng.integers(RATE_HZ))
    while len(track) < SIZE:
        sound = shelf.draw(rng, most_speed)
        if len(sound) > FRAME:
            sound = at_level(sound, gain(rng.uniform(-3, 3)))
            track = np.concatenate([track, sound, np.zeros(rng.integers(RATE_HZ))])
    return track[:SIZE]


def _in_a_room(rng: Generator, samples: Samples) -> Samples:
    age_s = np.arange(3200) / RATE_HZ
    tail = rng.normal(size=len(age_s)) * gain(-60 * age_s / rng.uniform(0.1, 0.7))
    tail *= gain(rng.uniform(-18, 0)) / np.linalg.norm(tail)
    tail[0] = 1
    return signals.convolved(samples, tail)


def _through_a_microphone(rng: Generator, samples: Samples) -> Samples:
    """With a colour of its own, in the phone band or wider."""
    low_hz, high_hz = rng.uniform(60, 380), rng.uniform(3000, 4200)
    colour_db = rng.normal(0, 4, 8) + np.linspace(-1, 1, 8) * rng.normal(0, 5)

    def response(hz: Samples) -> Samples:
        colour = gain(np.interp(np.sqrt(hz / 4000), np.linspace(0, 1, 8), colour_db))
        return colour / np.sqrt((1 + (low_hz / hz) ** 8) * (1 + (hz / high_hz) ** 16))

    if rng.random() < 0.25:
        samples = _in_a_room(rng, samples)
    samples = signals.filtered(samples, response)
    if rng.random() < 0.35:  # a phone that evens out the level, which brings up an "s" or a breath
        envelope = np.sqrt(np.convolve(np.square(samples), np.hanning(320) / 160, "same"))
        samples = samples / (envelope + envelope.max() / 40 + 1e-9) ** rng.uniform(0.2, 0.6)
    return samples


def _over_a_network(rng: Generator, samples: Samples) -> bytes:
    if rng.random() < 0.2:  # a phone that suppresses what it takes for noise
        each = levels(samples, FRAME)
        is_open = np.convolve(each > np.quantile(each, rng.uniform(0.2, 0.6)), np.ones(4))[:-3] > 0
        samples = samples * np.repeat(np.where(is_open, 1, gain(rng.uniform(-50, -10))), FRAME)
    pcm = signals.to_pcm(samples)
    if rng.random() < 0.25:
        file = io.BytesIO()
        soundfile.write(file, np.frombuffer(pcm, "<i2"), RATE_HZ, "GSM610", format="WAV")
        file.seek(0)
        pcm = soundfile.read(file, SIZE, dtype="int16")[0].tobytes()
    law = MULAW if rng.random() < 0.8 else ALAW
    return law.decode(law.encode(pcm))


def _other_sound(rng: Generator, shelf: Shelf) -> Samples:
    if rng.random() < 0.2:
        sound = rng.choice(signals.DISTURBANCES)(rng, SIZE)
        sound[: rng.integers(RATE_HZ) * rng.integers(2)] = 0
    else:
        sound = _track(rng, shelf, 1.35)
    return _through_a_microphone(rng, sound)


def _within(flags: NDArray[np.bool_], frames: int) -> Samples:
    """How many of the last so many frames are set."""
    return np.convolve(flags, np.ones(frames))[: len(flags)]


def _example(rng: Generator, speech: Shelf, others: Shelf) -> tuple[NDArray, NDArray]:
    """The features of 3 s of a line. For each row, the two answers and then their weights."""
    level = dbfs(rng.uniform(-48, -14))
    floor = min(dbfs(rng.uniform(-80, -45)), level * gain(-10))
    background = rng.choice(signals.STEADY, p=(0.4, 0.5, 0.1))(rng, SIZE) * floor
    spoken = np.zeros(SIZE)
    if rng.random() < 0.5:
        spoken = at_level(_through_a_microphone(rng, _track(rng, speech, 1.18)), level)
        if rng.random() < 0.4:
            background += at_level(_other_sound(rng, others), level * gain(rng.uniform(-30, -6)))
    else:
        background += at_level(_other_sound(rng, others), level)
        if rng.random() < 0.3:
            background += at_level(_other_sound(rng, others), level * gain(rng.uniform(-25, 0)))
    pcm = _over_a_network(rng, spoken + background)

    spoken_levels, background_levels = levels(spoken, FRAME), levels(background, FRAME)
    is_plain = (spoken_levels > level * gain(-18)) & (spoken_levels > background_levels)
    is_any = spoken_levels > np.maximum(level * gain(-40), background_levels * gain(-15))
    is_loud = levels(spoken + background, FRAME) > 1.5 * floor
    is_asked = (_within(is_loud, _ONSET_FRAMES) == _ONSET_FRAMES) | (rng.random(len(is_loud)) < 0.2)
    is_voice = is_plain & (_within(is_plain, _ONSET_FRAMES) >= 2)
    has_words = _within(is_plain, voice.ROWS) >= _WORD_FRAMES
    is_onset = _within(is_plain if spoken.any() else is_loud, voice.ROWS) <= 10
    # What is neither plainly one thing nor the other has no weight.
    voice_weight = is_asked * (is_voice | (_within(is_any, 10) == 0))
    voice_weight = voice_weight * np.where(is_onset & is_loud, _ONSET_WEIGHT, 1)
    words_weight = has_words | (_within(is_any, voice.ROWS + 1) == 0)
    truth = np.stack([is_voice, has_words, voice_weight, words_weight], axis=1)[1:]
    return voice.features_of(spectra_of(pcm, RATE_HZ)).astype(np.float16), truth.astype(np.int8)


def make_examples(recordings: Path, count: int) -> tuple[NDArray, NDArray]:
    rng = np.random.default_rng(0)
    shelves = [Shelf(each, recordings) for each in (corpus.SPEECH, corpus.OTHER_SOUNDS)]
    rows, bins = spectra_of(bytes(2 * SIZE), RATE_HZ).shape
    features, truths = (
        np.empty((count, rows, bins), np.float16),
        np.empty((count, rows, 4), np.int8),
    )
    for number in range(count):
        features[number], truths[number] = _example(rng, *shelves)
    return features, truths
