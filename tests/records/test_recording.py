import io
import random
from operator import itemgetter

import numpy as np
import pytest
import soundfile

from bridge.audio.formats import MULAW, PCM_16K
from bridge.call.events import BargedIn
from bridge.records.mixdown import Frames, Mixdown, Sounds
from bridge.records.recording import Recording
from tests.records.scripted import ScriptedCall
from tests.records.support import ask, caller_says, eventually, finish, get, listed
from tests.support import encode, tone, tone_ms, until

PCM = ("pcm", 8000)


def sounding_s(samples):
    loud = np.flatnonzero(np.abs(samples) > 2000) / 8000
    return loud[0], loud[-1]


def mixed(length_s, caller=(), agent=(), hides_tones=True):
    """Fed second by second, as the sounds would have come."""
    mixdown, pcm = Mixdown(0, hides_tones=hides_tones), b""
    for now_s in range(1, length_s + 1):
        heard, played = ([x for x in each if now_s - 1 <= x[0] < now_s] for each in (caller, agent))
        sounds = Sounds([Frames(MULAW, *zip(*heard, strict=True))] if heard else [], played)
        pcm += mixdown.mix(sounds, now_s, last=now_s == length_s)
    return np.frombuffer(pcm, "<i2").reshape(-1, 2).T


def frames(audio, arrival=lambda at_s: at_s):
    return [
        (arrival(end / 8000), audio[end - 160 : end]) for end in range(160, len(audio) + 1, 160)
    ]


async def test_it_holds_what_was_heard_where_the_transcript_says(harness):
    bridge = await harness.bridge(records={"audio": True})
    phone, model = await bridge.call()
    phone.say(tone(700, 300))
    await model.speak(20_000, pitch_hz=500)
    await until(lambda: phone.played_ms > 600 and phone.has_said_it)
    await caller_says(bridge, model, "Stop.")
    path = f"/api/calls/{(await listed(bridge))[0]}/recording"
    # It plays while the call is still on, and so also after a crash.
    await eventually(
        lambda: get(bridge, path.removesuffix("/recording")), itemgetter("has_recording")
    )
    await eventually(lambda: ask(bridge, "GET", path), lambda wav: len(wav) > 20_000)
    assert soundfile.info(io.BytesIO(await ask(bridge, "GET", path))).duration > 0.6
    record = await finish(bridge, phone)

    samples, rate_hz = soundfile.read(io.BytesIO(await ask(bridge, "GET", path)), dtype="int16")
    left, right = (channel.tobytes() for channel in samples.T)
    assert len(samples) / rate_hz == pytest.approx(record["duration_s"], abs=0.05)
    assert tone_ms(left, 700, PCM) >= 270 and tone_ms(left, 500, PCM) == 0
    assert tone_ms(right, 500, PCM) == pytest.approx(bridge.events(BargedIn)[0].heard_ms, abs=250)
    reply = next(line for line in record["transcript"] if line["speaker"] == "agent")
    assert sounding_s(samples.T[1]) == pytest.approx((reply["starts_s"], reply["ends_s"]), abs=0.25)
    assert len(await ask(bridge, "GET", path, 206, headers={"Range": "bytes=0-99"})) == 100


def test_audio_that_waits_for_the_disk_is_bounded(tmp_path):
    recording = Recording(ScriptedCall(lambda *event: None), tmp_path, hides_tones=False)
    for second in range(1, 301):
        recording.on_caller_audio(second, tone(700, 1000), MULAW)
    recording.ended_at = 300
    recording.take_job(300)()
    samples, _ = soundfile.read(tmp_path / recording.name, dtype="int16")
    assert len(samples) == 300 * 8000 and 100 < sounding_s(samples.T[0])[1] < 200


def test_frames_that_were_held_up_keep_their_place():
    audio = b"\xff" * 8000 + tone(700, 1000) + b"\xff" * 4000
    left, _ = mixed(3, frames(audio, lambda at_s: 2.1 if 1.4 < at_s < 2.1 else at_s))
    assert sounding_s(left) == pytest.approx((1, 2), abs=0.002)
    assert tone_ms(left.tobytes(), 700, PCM) == 1000


def test_a_line_that_sends_nothing_in_silence_leaves_a_gap():
    left, _ = mixed(4, frames(tone(700, 200), lambda at_s: at_s + 2.5))
    assert sounding_s(left) == pytest.approx((2.5, 2.7), abs=0.002)


def test_a_wideband_reply_ends_where_it_was_cut():
    reply = (0.5, tone(500, 2400, ("pcm", 16000)), PCM_16K)
    _, right = mixed(4, agent=[reply, (2.25, b"", None)])
    assert sounding_s(right) == pytest.approx((0.5, 2.25), abs=0.01)
    assert tone_ms(right.tobytes(), 500, PCM) >= 1720


@pytest.mark.parametrize("late_s", [0, 0.013, 0.07, 0.5])
@pytest.mark.parametrize("pace", [0.998, 1, 1.002])
def test_jitter_and_drift_neither_break_nor_drop_speech(late_s, pace):
    chance, audio = random.Random(1), tone(700, 8000)
    arrivals = frames(audio, lambda at_s: at_s * pace + late_s + chance.uniform(0, 0.019))
    left, _ = mixed(9, arrivals)
    assert MULAW.decode(audio) in left.tobytes()


@pytest.mark.parametrize("hides_tones", [True, False])
@pytest.mark.parametrize("starts_ms", [77, 875, 895, 965, 985])  # also across a second's end
def test_the_tones_of_keys_are_masked_like_their_digits(hides_tones, starts_ms):
    five = sum(np.frombuffer(tone(hz, 100, PCM), "<i2") for hz in (770, 1336))
    audio = encode(bytes(16 * starts_ms) + five.tobytes() + bytes(2000), ("mulaw", 8000))
    left, _ = mixed(2, frames(audio), hides_tones=hides_tones)
    assert left.any() != hides_tones
