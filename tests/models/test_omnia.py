"""Omnia's own habits and traps."""

import pytest

from bridge.audio.clips import shipped_clip
from bridge.audio.formats import MULAW
from bridge.call.events import BargedIn, ModelFailed, ModelReady
from bridge.config import ConfigError
from bridge.legs.model import Fault, Notice, ResponseEnded, Transcribed
from tests.fakes.omnia import LAST, FakeOmnia, pieces_of, write_frame
from tests.support import speech, tone, tone_ms, until, write_wav

PCM = ("pcm", 24000)


def omnia(**deployment):
    return type("Deployed", (FakeOmnia,), deployment)


async def test_a_whole_call_on_default_settings(harness):
    write_wav(harness.folder / "welcome.wav", tone(1100, 200, ("pcm", 8000)))
    agent = {"speak_first": None, "greeting": {"file": "welcome.wav"}}
    agent["silence"] = {"prompt_after_s": 0.5}
    bridge = await harness.bridge(omnia(key=None), agent=agent)
    phone, model = await bridge.call()
    await until(lambda: tone_ms(phone.played, 1100) >= 180 and bridge.transcript())
    await phone.press("1#")  # it has no way to reach the agent
    await model.end_turn("Are you open?")
    await model.speak(200, "Until six.")
    assert await bridge.ending() == "silence"
    for name in ("still-there", "goodbye"):
        assert shipped_clip(name).in_format(MULAW) in phone.played
    said = ["[recorded greeting]", "Are you open?", "Until six.", "[still there?]", "[goodbye]"]
    assert {text for _, text in bridge.transcript()} == set(said)
    assert tone_ms(phone.played, 500) >= 180 and not bridge.events((ModelFailed, Notice))
    await until(lambda: model.audio_ended and model.hung_up and model.closed)


async def test_with_no_greeting_it_waits_for_the_caller(harness):
    bridge = await harness.bridge(FakeOmnia, agent={"speak_first": None})
    phone, model = await bridge.call()
    await until(lambda: model.heard_ms >= 200)
    assert not phone.received and not bridge.events(ModelFailed)


@pytest.mark.parametrize(
    ("agent", "model", "key"),
    [
        ({"instructions": "Be brief."}, {}, "instructions"),
        ({"speak_first": True}, {}, "speak_first"),
        ({"end_call": True}, {}, "end_call"),
        ({"turns": {"ended_by": "silence"}}, {}, "turns.ended_by"),
        ({}, {"voice": "cedar"}, "voice"),
        ({}, {"options": {"speed": 1}}, "options"),
        ({}, {"audio": "opus"}, "audio"),
        ({}, {"input_rate_hz": 12345}, "input_rate_hz"),
        ({}, {"url": None}, "url"),
        ({}, {"name": None}, "name"),
        ({}, {"url": "ws://127.0.0.1/ws?agent=other"}, "url"),
        ({}, {"url": "ws://127.0.0.1/ws?resume=s-1"}, "url"),
    ],
)
async def test_what_it_cannot_honour_is_refused_by_name(harness, agent, model, key):
    with pytest.raises(ConfigError, match=rf"\.{key}\b"):
        await harness.bridge(FakeOmnia, agent=agent, model=model)


async def test_the_agent_overrules_the_rate_before_any_audio_and_again_later(harness):
    bridge = await harness.bridge(omnia(input_rate_hz=24000))
    phone, model = await bridge.call()
    assert model.proposal["sample_rate"] == 16000
    assert bridge.events(ModelReady)[0].input.rate_hz == 24000
    for rate_hz, pitch_hz in ((24000, 700), (8000, 1300)):
        await model.configure(rate_hz)
        phone.say(tone(pitch_hz, 300))
        await until(lambda p=pitch_hz: tone_ms(model.heard, p, model.input_format) >= 200)


@pytest.mark.parametrize(
    ("deployment", "settings"),
    [
        ({"sends_config": False}, {"input_rate_hz": 24000}),
        ({"has_binary": False}, {}),
        ({"output_rate_hz": 16000, "mime_type": "audio/pcm;rate=16000"}, {}),
        ({"output_rate_hz": 16000}, {"output_rate_hz": 16000}),
    ],
)
async def test_other_deployments_keep_their_pitch(harness, deployment, settings, monkeypatch):
    monkeypatch.setattr("bridge.models.omnia.session._CONFIG_WAIT_S", 0.2)
    phone, model = await (await harness.bridge(omnia(**deployment), model=settings)).call()
    phone.say(tone(700, 200))
    await model.speak(200)
    await until(lambda: tone_ms(model.heard, 700, model.input_format) >= 180)
    await until(lambda: tone_ms(phone.played, 500) >= 180)


async def test_audio_that_is_not_pcm_is_never_played_or_sent(harness):
    bridge = await harness.bridge(omnia(mime_type="audio/opus"))
    _, model = await bridge.call()
    await model.send_tone(100)
    _, model = await bridge.call()
    await model.configure(48000, codec="opus")
    await bridge.event(ModelFailed, 1)
    assert [event.fault for event in bridge.events(ModelFailed)] == [Fault.REJECTED] * 2
    assert all(tone_ms(phone.received, 500) == 0 for phone in bridge.carrier.phones)


async def test_a_chunked_reply_is_joined(harness):
    bridge = await harness.bridge(FakeOmnia)
    phone, model = await bridge.call()
    await model.send_audio(tone(900, 300, PCM) + tone(500, 22_000, PCM))
    await until(lambda: tone_ms(phone.received, 500) >= 200)
    assert tone_ms(phone.received, 900) >= 280 and bridge.skipped("model") == 0


async def test_damaged_frames_leave_later_audio_clean(harness):
    bridge = await harness.bridge(FakeOmnia)
    phone, model = await bridge.call()
    wrong = write_frame(tone(1300, 100, PCM))
    pieces = pieces_of(tone(1300, 100, PCM), size=1601)
    damaged = [b"", b"INMO" + wrong[4:], wrong[:-1], pieces[0], pieces[2]]
    damaged.append(write_frame(tone(1300, 100, PCM), mime_type="image/png"))
    audio = tone(500, 200, PCM)
    one_byte_short, cut_in_a_sample = [audio[:-1]], [audio[:1001], audio[1001:]]
    for frame in [*damaged, *map(write_frame, one_byte_short + cut_in_a_sample)]:
        await model.socket.send_bytes(frame)
    await model.socket.send_bytes(write_frame(audio, LAST))
    await model.end_reply("Still here.")
    await until(lambda: tone_ms(phone.played, 500) >= 560)
    assert tone_ms(phone.received, 1300) == 0 and bridge.skipped("model") == 5
    assert not bridge.events(ModelFailed)


async def test_what_follows_an_interrupt_is_a_new_reply(harness):
    bridge = await harness.bridge(FakeOmnia)
    phone, model = await bridge.call()
    await model.send_tone(5000)
    await until(lambda: phone.played_ms > 100)
    await model.hear_speech()
    await model.speak(200, pitch_hz=1300)
    await until(lambda: tone_ms(phone.played, 1300) >= 180)
    assert tone_ms(phone.played, 500) < 4000


async def test_the_bridge_can_cut_a_stalled_reply_of_a_runtime_that_ends_its_own(harness):
    bridge = await harness.bridge(FakeOmnia)
    phone, model = await bridge.call()
    await model.hear_speech()
    await model.speak(100)
    await until(lambda: bridge.transcript())
    await until(lambda: tone_ms(phone.played, 500) >= 80)
    await model.send_tone(10_000, pitch_hz=700)
    await until(lambda: tone_ms(phone.played, 700))
    phone.say(speech())
    assert (await bridge.event(BargedIn)).cause == "speech"
    phone.fall_silent()
    phone.say(b"\xff" * 3200)
    await model.send_tone(200, pitch_hz=900)
    await model.end_reply("Never heard.")
    await until(lambda: phone.has_said_it)
    await model.speak(200, pitch_hz=1300)
    await until(lambda: tone_ms(phone.played, 1300) >= 180)
    assert tone_ms(phone.received, 900) == 0


async def test_done_may_wait_until_the_reply_has_played(harness):
    bridge = await harness.bridge(FakeOmnia, agent={"recovery": {"mute_s": 0.5}})
    phone, model = await bridge.call()
    await model.send_tone(20_000)
    await until(lambda: phone.played_ms > 1200)
    assert not bridge.events(ModelFailed)


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (("RATE_LIMITED", "audio session limit reached"), Fault.BUSY),
        (("MEDIA_NOT_ENABLED", "no audio"), Fault.REJECTED),
        (("INVALID_MESSAGE", "audio session start failed: no runtime"), Fault.UNREACHABLE),
    ],
)
async def test_an_audio_session_that_cannot_open_is_hung_up(harness, error, fault):
    bridge = await harness.bridge(omnia(start_error=error))
    await bridge.carrier.ring()
    assert (await bridge.event(ModelFailed)).fault == fault
    await until(lambda: bridge.provider.sessions[0].hung_up)
    assert not bridge.events(ModelReady)


async def test_a_passing_error_is_reported_once(harness):
    bridge = await harness.bridge(FakeOmnia)
    phone, model = await bridge.call()
    for _ in range(3):
        await model.error("RATE_LIMITED", "too fast")
    await model.speak(100)
    await until(lambda: tone_ms(phone.played, 500) >= 80)
    assert [notice.detail for notice in bridge.events(Notice)] == ["RATE_LIMITED"]


async def test_a_drop_is_followed_by_a_new_session_since_a_resumed_one_is_deaf(harness):
    bridge = await harness.bridge(FakeOmnia)
    phone, first = await bridge.call()
    first.drop()
    second = await bridge.provider.session(1)
    assert "resume" not in second.request.query
    phone.say(tone(700, 200))
    await until(lambda: tone_ms(second.heard, 700, second.input_format) >= 160)


@pytest.mark.parametrize("sends_done", [False, True])
async def test_a_reply_ends_when_its_audio_stops_and_keeps_its_words(session, sends_done):
    probe = await session(omnia(sends_done=sends_done))
    await probe.server.emit("chunk", content="One")
    await probe.server.send_tone(100)
    await probe.event(ResponseEnded)
    if sends_done:
        await probe.server.end_reply(", and late.")
    await probe.server.emit("chunk", content="Two")
    await probe.server.speak(100, ".")
    await probe.event(ResponseEnded, 1)
    assert probe.responses() == ["started", "completed"] * 2
    texts = {said.id: said.text for said in probe.of(Transcribed)}
    assert [texts[reply_id] for reply_id in probe.audio] == [
        "One, and late." if sends_done else "One",
        "Two.",
    ]


@pytest.mark.parametrize("speech_bytes", [3200, None], ids=["one word", "a sentence"])
async def test_the_answer_to_a_barge_in_is_heard_with_no_done_or_interrupt(harness, speech_bytes):
    bridge = await harness.bridge(omnia(sends_done=False, sends_interrupt=False))
    phone, model = await bridge.call()
    await model.speak(20_000)
    await until(lambda: phone.played)
    phone.say(speech()[:speech_bytes] + b"\xff" * 4800)
    await until(lambda: phone.has_said_it)
    await model.end_turn("Stop.")
    await model.speak(200, "All right.", pitch_hz=1300)
    await until(lambda: tone_ms(phone.played, 1300) >= 180)
    assert len(bridge.events(BargedIn)) == 1 and not bridge.events(ModelFailed)


async def test_an_answer_that_comes_before_the_callers_transcript_is_heard(harness):
    bridge = await harness.bridge(omnia(sends_done=False, sends_interrupt=False))
    phone, model = await bridge.call()
    await model.speak(20_000)
    await until(lambda: phone.played)
    phone.say(speech()[:3200] + b"\xff" * 4800)
    await until(lambda: phone.has_said_it)
    await model.speak(200, "All right.", pitch_hz=1300)
    await model.end_turn("Stop.")
    await until(lambda: tone_ms(phone.played, 1300) >= 180)
    assert len(bridge.events(BargedIn)) == 1
