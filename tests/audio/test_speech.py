"""The speech detector on the simulated lines that also give its published figures."""

import os
import tracemalloc

import numpy as np
import pytest

from bridge.audio.formats import ALAW, MULAW, PCM_16K, PCM_24K, pcm16
from bridge.audio.speech import SpeechDetector, prepare
from scripts import measure_barge_in as lines
from scripts.measure_barge_in import CONDITIONS, RATE_HZ, Condition

ECHO = CONDITIONS["Echo, 20 dB down"]


def tones(*frequencies_hz):
    def make(rng, agent):
        phase = 2 * np.pi * np.arange(len(agent)) / RATE_HZ
        return sum(np.sin(phase * hz) for hz in frequencies_hz)

    return Condition(make, 1000)


TONES = {"low": tones(200), "beep": tones(440), "dial": tones(350, 440), "ring": tones(440, 480)}
EVERYTHING = CONDITIONS | TONES
STEADY = [name for name in EVERYTHING if name not in ("Clicks", "Keypad tones", "Echo, 20 dB down")]


@pytest.fixture
def voice():
    folder = lines.SOUNDS / "en_US_f_Allison"
    if not folder.is_dir():
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("asterisk-core-sounds-en-wav is not installed")
    return folder


@pytest.fixture
def sentence(voice):
    """About 2 s of speech, loud from its first sample to its last."""
    samples = lines.read_samples(voice / "check-number-dial-again.wav")
    loud = np.flatnonzero(np.abs(samples) > 2000)
    return samples[loud[0] : loud[-1]]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def silence(duration_s):
    return np.zeros(round(duration_s * RATE_HZ))


def follow(rng, *parts, agent=None, hiss=30, **line):
    """The times at which the detector was speaking, and its `quiet_ms` after each chunk."""
    inbound = np.concatenate(parts)
    agent = np.zeros(len(inbound)) if agent is None else agent
    speaking_ms, quiet_ms = [], []
    for now_ms, heard in lines.listen(
        rng, inbound + lines.hiss(rng, inbound) * hiss, agent, **line
    ):
        speaking_ms += [now_ms] * heard.speaking
        quiet_ms.append(heard.quiet_ms)
    return speaking_ms, quiet_ms


@pytest.mark.parametrize("name", EVERYTHING)
def test_a_disturbance_causes_at_most_one_pause_in_ten_minutes(rng, voice, name):
    assert lines.false_pauses(rng, EVERYTHING[name], [voice], calls=30) <= 1


@pytest.mark.parametrize("is_quiet", [False, True])
@pytest.mark.parametrize("name", CONDITIONS)
def test_a_voice_10_db_above_a_disturbance_is_caught(rng, voice, name, is_quiet):
    condition = CONDITIONS[name]
    level = lines.QUIET_LEVEL if is_quiet else condition.level
    delays_ms = [lines.onset_delay_ms(rng, condition, level, [voice, voice]) for _ in range(60)]
    # Short of the published share: the sample is small, and one voice on both ends mimics echo.
    assert np.mean(np.array(delays_ms) <= 200) >= 0.85
    assert np.median(delays_ms) <= 100


@pytest.mark.parametrize("audio_format", [MULAW, ALAW, pcm16(11025), PCM_16K, PCM_24K], ids=str)
@pytest.mark.parametrize("chunk_ms", [5, 20, 30, 200])
def test_any_format_and_chunk_size_tells_the_caller_from_echo(
    rng, voice, sentence, audio_format, chunk_ms
):
    agent = lines.monologue(rng, voice, 5 * RATE_HZ) * lines.AGENT_LEVEL
    inbound = np.concatenate([silence(0.4), agent / 10])
    inbound[3 * RATE_HZ :][: len(sentence)] += sentence
    speaking_ms, _ = follow(rng, inbound, agent=agent, audio_format=audio_format, chunk_ms=chunk_ms)
    assert 3000 < speaking_ms[0] <= 3120 + chunk_ms


@pytest.mark.parametrize("lead_s", [0, 2])
def test_speech_is_followed_from_its_third_frame_to_240_ms_after_its_end(rng, sentence, lead_s):
    tone = tones(440).make(rng, silence(6)) * 8000
    speaking_ms, _ = follow(rng, silence(lead_s), sentence, silence(1), agent=tone)
    assert speaking_ms[0] == lead_s * 1000 + 60
    assert speaking_ms[-1] == pytest.approx(lead_s * 1000 + len(sentence) / 8 + 240, abs=30)
    assert set(np.diff(speaking_ms)) == {20}


def test_a_minute_of_speech_is_never_taken_for_noise(rng, sentence):
    speaking_ms, quiet_ms = follow(rng, *[sentence] * 30)
    assert len(speaking_ms) == len(quiet_ms) - 2


def test_a_held_vowel_is_speech_to_its_end(rng):
    pitch_hz = 130 + 2 * np.sin(np.arange(4 * RATE_HZ) / 400)
    phase = 2 * np.pi * np.cumsum(pitch_hz) / RATE_HZ
    speaking_ms, quiet_ms = follow(rng, sum(2000 / n * np.sin(n * phase) for n in range(1, 15)))
    assert len(speaking_ms) == len(quiet_ms) - 2


@pytest.mark.parametrize("name", EVERYTHING)
def test_speech_ends_although_a_disturbance_follows_it(rng, voice, sentence, name):
    condition = EVERYTHING[name]
    noise, agent = lines.disturbed_line(rng, condition, condition.level, voice, 7)
    speaking_ms, _ = follow(rng, sentence, noise[len(sentence) :], agent=agent)
    assert 0 < speaking_ms[-1] - len(sentence) / 8 < (900 if name in STEADY else 2000)


@pytest.mark.parametrize("lead_s", [0, 2])
@pytest.mark.parametrize("name", STEADY)
def test_quiet_grows_on_steady_noise(rng, name, lead_s):
    condition = EVERYTHING[name]
    _, quiet_ms = follow(rng, silence(lead_s), condition.make(rng, silence(10)) * condition.level)
    assert np.mean(np.array(quiet_ms[-400:]) >= 800) > 0.85


@pytest.mark.parametrize("audio_format", [MULAW, ALAW, PCM_24K], ids=str)
def test_digital_silence_is_quiet_from_the_start(rng, audio_format):
    speaking_ms, quiet_ms = follow(rng, silence(2), hiss=0, audio_format=audio_format)
    assert (speaking_ms, quiet_ms[-1]) == ([], 2000)


@pytest.mark.parametrize(("hiss", "level"), [(0, 15), (30, 45), (1000, 1500)])
def test_a_very_soft_speaker_ends_the_quiet(rng, sentence, hiss, level):
    soft = sentence * level / lines.speech_level(sentence)
    _, quiet_ms = follow(rng, silence(2), soft, hiss=hiss)
    assert quiet_ms[99] > 1500
    assert 0 in quiet_ms[100:105]
    assert max(quiet_ms[105:]) < 800


def test_noise_that_stops_does_not_hide_a_quiet_voice(rng, sentence):
    speaking_ms, _ = follow(rng, rng.normal(0, 2000, 2 * RATE_HZ), silence(0.5), sentence / 20)
    assert 2500 < speaking_ms[0] <= 2600


def test_a_line_at_rest_never_asks_what_played(rng):
    asked = []
    detector = SpeechDetector(MULAW, lambda duration_ms: asked.append(duration_ms) or b"")
    detector.hear(MULAW.encode(lines.to_pcm(rng.normal(0, 300, RATE_HZ))))
    asked.clear()
    detector.hear(MULAW.encode(lines.to_pcm(rng.normal(0, 300, 60 * RATE_HZ))))
    assert asked == []


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_extreme_audio_is_heard_without_error(rng):
    def played(duration_ms):
        assert duration_ms <= 1500
        size = duration_ms * 16
        return (b"", bytes(size), b"\0\x80" * (size // 2), rng.bytes(size))[rng.integers(4)]

    prepare()
    detector = SpeechDetector(pcm16(8000), played)
    for _ in range(300):
        size = 2 * int(rng.integers(12000))
        pattern = (b"\0\0", b"\0\x80", b"\xff\x7f\0\x80", rng.bytes(74))[rng.integers(4)]
        detector.hear((pattern * size)[:size])
    detector.hear(b"")
    detector.hear(bytes(16000))
    assert not detector.speaking


def test_a_line_that_echoes_keeps_only_a_few_kilobytes(rng, voice):
    echo, agent = lines.disturbed_line(rng, ECHO, ECHO.level, voice, 5)
    tracemalloc.start()
    *_, (_, detector) = lines.listen(rng, echo, agent)
    detector._played = None  # the simulation's audio
    held, _ = tracemalloc.get_traced_memory()
    del detector, _
    freed = held - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 2000 < freed < 10_000
