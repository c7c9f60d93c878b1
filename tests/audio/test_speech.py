"""The speech detector alone, on made-up lines. scripts/measure_barge_in.py has real ones."""

import tracemalloc

import numpy as np
import pytest

from bridge.audio import voice
from bridge.audio.clips import shipped_clip
from bridge.audio.echo_path import EchoPath
from bridge.audio.formats import ALAW, MULAW, PCM_8K, PCM_16K, PCM_24K, pcm16
from bridge.audio.played import PlayedAudio
from bridge.audio.resample import resample_clip
from bridge.audio.speech import USUAL_LEVEL, Heard, SpeechDetector, prepare
from scripts.detection import signals
from scripts.detection.signals import RATE_HZ, at_level, dbfs, gain
from tests.support import recorded_speech

NOISES = (*signals.STEADY, signals.clicks, signals.keypad, signals.beeps, signals.breaths)
each_noise = pytest.mark.parametrize("make", NOISES, ids=lambda make: make.__name__)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def sentence():
    """Loud from its first sample to its last, at -26 dBFS."""
    return trimmed(MULAW.decode(recorded_speech()))


def trimmed(pcm):
    samples = np.frombuffer(pcm, "<i2") * 1.0
    loud = np.flatnonzero(np.abs(samples) > np.abs(samples).max() / 8)
    return at_level(samples[loud[0] : loud[-1]], dbfs(-26))


def silence(duration_s):
    return np.zeros(round(duration_s * RATE_HZ))


class Listener:
    """Plays a line to a detector, and keeps what it said after each chunk."""

    def __init__(self, audio_format=MULAW, chunk_ms=20, agent=None, caller_level=0, hiss=18):
        self._format, self._chunk_ms, self._hiss = audio_format, chunk_ms, hiss
        self._rng, self.now_ms, played = np.random.default_rng(1), 0, PlayedAudio()
        if agent is not None:
            played.add(0, signals.to_pcm(agent), PCM_8K)
        self.echo = EchoPath(played, lambda: self.now_ms / 1000)
        self.detector = SpeechDetector(audio_format, self.echo, caller_level)
        self.voice_ms, self.words_ms, self.quiet_ms = [], [], []

    def hears(self, *parts):
        samples, line = np.concatenate(parts), self._format
        pcm = signals.to_pcm(samples + self._rng.normal(0, self._hiss, len(samples)))
        audio = line.encode(resample_clip(pcm, RATE_HZ, line.rate_hz))
        size = line.byte_count(self._chunk_ms)
        for at in range(0, len(audio), size):
            self.now_ms += line.duration_ms(len(chunk := audio[at : at + size]))
            self.detector.hear(chunk)
            self.voice_ms += [self.now_ms] * bool(self.detector.heard)
            self.words_ms += [self.now_ms] * (self.detector.heard is Heard.WORDS)
            self.quiet_ms.append(self.detector.quiet_ms)
        return self


@each_noise
def test_ten_minutes_of_a_disturbance_seldom_pass_for_a_voice_or_words(rng, make):
    calls = [
        Listener().hears(silence(rng.integers(3)), make(rng, 20 * RATE_HZ) * dbfs(level_dbfs))
        for level_dbfs in np.linspace(-55, -20, 30)
    ]
    assert sum(bool(call.words_ms) for call in calls) <= (make not in signals.STEADY)
    onsets = sum(np.sum(np.diff([-100, *call.voice_ms]) > 20) for call in calls)
    assert onsets <= (1 if make in signals.STEADY else 200)  # of about 1,000 bursts


@pytest.mark.parametrize("level_dbfs", [-26, -45])
@each_noise
def test_a_voice_10_db_above_a_disturbance_is_caught(rng, sentence, make, level_dbfs):
    delays_ms = []
    for _ in range(20):
        line = make(rng, 4 * RATE_HZ) * dbfs(level_dbfs - 10)
        line[2 * RATE_HZ :] += at_level(sentence, dbfs(level_dbfs))[: 2 * RATE_HZ]
        call = Listener().hears(line)
        delays_ms.append(next(ms for ms in call.voice_ms if ms > 2000) - 2000)
        assert call.words_ms
    assert np.mean(np.array(delays_ms) <= 200) >= 0.9 and np.median(delays_ms) <= 120


@pytest.mark.parametrize("name", ["demo-interruption", "demo-question", "goodbye", "apology"])
def test_the_demos_voices_are_caught_by_their_fourth_frame(name):
    clip = trimmed(shipped_clip(name).in_format(PCM_8K))
    assert Listener(caller_level=USUAL_LEVEL).hears(silence(1), clip).voice_ms[0] <= 1080


@pytest.mark.parametrize("audio_format", [MULAW, ALAW, pcm16(11025), PCM_16K, PCM_24K], ids=str)
@pytest.mark.parametrize("chunk_ms", [5, 20, 30, 200])
def test_any_format_and_chunk_size_tells_the_caller_from_echo(sentence, audio_format, chunk_ms):
    agent = trimmed(shipped_clip("echo-greeting").in_format(PCM_8K)) * gain(6)
    line = np.concatenate([silence(0.4), agent * gain(-12)])
    line[3 * RATE_HZ :][: len(sentence)] += sentence
    call = Listener(audio_format, chunk_ms, agent, USUAL_LEVEL).hears(line)
    assert call.echo.is_known and 3000 < call.voice_ms[0] <= 3300 + chunk_ms


@pytest.mark.parametrize("lead_s", [0, 2])
def test_speech_is_followed_from_its_onset_to_240_ms_after_its_end(sentence, lead_s):
    call = Listener().hears(silence(lead_s), sentence, silence(1))
    assert call.voice_ms[0] <= lead_s * 1000 + 80 and call.words_ms[0] <= lead_s * 1000 + 300
    assert call.voice_ms[-1] == pytest.approx(lead_s * 1000 + len(sentence) / 8 + 240, abs=30)
    assert call.detector.sound.words_ms > 0.6 * len(sentence) / 8


def test_a_minute_of_speech_is_never_taken_for_noise(sentence):
    call = Listener().hears(*[sentence] * 25)
    assert len(call.voice_ms) > 0.97 * len(call.quiet_ms)


@pytest.mark.parametrize("is_trusted", [False, True])
@each_noise
def test_speech_ends_although_a_disturbance_follows_it(rng, sentence, make, is_trusted):
    call = Listener()
    if is_trusted:
        call.detector.trust()
    call.hears(sentence, make(rng, 5 * RATE_HZ) * dbfs(-30))
    first_gap = np.argmax(np.diff([*call.voice_ms, np.inf]) > 300)
    assert 0 < call.voice_ms[first_gap] - len(sentence) / 8 < 1600


@pytest.mark.parametrize("lead_s", [0, 2])
@pytest.mark.parametrize("make", signals.STEADY)
def test_quiet_grows_on_steady_noise(rng, make, lead_s):
    call = Listener().hears(silence(lead_s), make(rng, 10 * RATE_HZ) * 1000)
    assert np.mean(np.array(call.quiet_ms[-400:]) >= 800) > 0.85


@pytest.mark.parametrize("audio_format", [MULAW, ALAW, PCM_24K], ids=str)
def test_digital_silence_is_quiet_from_the_start(audio_format):
    call = Listener(audio_format, hiss=0).hears(silence(2))
    assert (call.voice_ms, call.quiet_ms[-1]) == ([], 2000)


@pytest.mark.parametrize(("hiss", "level"), [(0, 15), (30, 45), (1000, 1500)])
def test_a_very_soft_speaker_ends_the_quiet_until_the_caller_is_known(sentence, hiss, level):
    call = Listener(hiss=hiss, caller_level=USUAL_LEVEL)
    quiet_ms = call.hears(silence(2), at_level(sentence, level)).quiet_ms
    assert quiet_ms[99] > 1500 and 0 in quiet_ms[100:105]


@pytest.mark.parametrize(("below_db", "is_heard"), [(10, True), (30, False)])
@pytest.mark.parametrize("caller_dbfs", [-18, -40])
def test_a_voice_is_faint_by_comparison_with_this_caller(sentence, caller_dbfs, below_db, is_heard):
    call = Listener(hiss=0).hears(at_level(sentence, dbfs(caller_dbfs)), silence(1))
    call.detector.confirm(call.detector.sound)
    call.voice_ms.clear()
    call.hears(at_level(sentence, dbfs(caller_dbfs - below_db)))
    assert bool(call.voice_ms) == is_heard == (call.quiet_ms[-1] < 800)


def test_noise_that_stops_does_not_hide_a_quiet_voice(rng, sentence):
    call = Listener().hears(rng.normal(0, 2000, 2 * RATE_HZ), silence(0.5), sentence / 10)
    assert 2500 < call.voice_ms[0] <= 2700


def test_a_line_at_rest_never_asks_the_classifier(rng, monkeypatch):
    call = Listener(hiss=300).hears(silence(1))
    monkeypatch.delattr(voice, "judge")
    assert call.hears(silence(60)).quiet_ms[-1] > 0


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_extreme_audio_is_heard_without_error(rng):
    def extreme():
        size = 2 * int(rng.integers(12000))
        pattern = (b"\0\0", b"\0\x80", b"\xff\x7f\0\x80", rng.bytes(74))[rng.integers(4)]
        return (pattern * size)[:size]

    prepare()
    played = PlayedAudio()
    detector = SpeechDetector(PCM_8K, EchoPath(played, lambda: played.until))
    for second in range(0, 600, 2):
        played.add(second, audio := extreme(), PCM_8K)
        played.forget_old(second)
        detector.hear(extreme() if second % 6 else (np.frombuffer(audio, "<i2") // 4).tobytes())
        detector.strain()
    detector.hear(b"")
    detector.hear(bytes(16000))
    assert not detector.heard


def test_a_line_that_echoes_keeps_only_a_few_kilobytes(sentence):
    prepare()
    call = Listener(agent=sentence * 4)
    tracemalloc.start()
    assert call.hears(silence(0.2), sentence).echo.is_known
    held, _ = tracemalloc.get_traced_memory()
    call.detector = call.echo = None
    freed = held - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 2000 < freed < 12_000
