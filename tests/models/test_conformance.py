"""The same call stories against every provider, over real sockets."""

import asyncio
import base64
import contextlib
import itertools
import json
from pkgutil import resolve_name
from unittest.mock import AsyncMock, patch

import pytest
from aiohttp import web

from bridge import models
from bridge.call.events import BargedIn, ModelFailed, ModelReady, Resumed, ToolFinished
from bridge.legs.model import Failed, Fault, Usage
from tests.support import MULAW, encode, http_server, speech, tone, tone_ms, until

FAKES = {
    "openai": "tests.fakes.openai:FakeOpenAI",
    "openai-preview": "tests.fakes.openai:FakePreview",
    "openai-live": "tests.fakes.openai_live:FakeLive",
    "azure": "tests.fakes.openai:FakeAzure",
    "xai": "tests.fakes.xai:FakeXai",
    "backboard": "tests.fakes.backboard:FakeBackboard",
    "backboard-google": "tests.fakes.backboard:FakeBackboardGoogle",
    "omnia": "tests.fakes.omnia:FakeOmnia",
    "gemini": "tests.fakes.gemini:FakeGemini",
    "elevenlabs": "tests.fakes.elevenlabs:FakeElevenLabs",
    "deepgram": "tests.fakes.deepgram:FakeDeepgram",
}


def providers(*abilities):
    fakes = {name: resolve_name(path) for name, path in FAKES.items()}
    able = {name: fake for name, fake in fakes.items() if all(getattr(fake, a) for a in abilities)}
    return pytest.mark.parametrize("provider", able.values(), ids=able.keys())


def test_every_provider_has_a_fake():
    assert set(models.PROVIDERS) - set(FAKES) <= {"echo", "local"}  # our own servers


@providers()
async def test_sound_crosses_both_ways_at_its_own_pitch(harness, provider):
    bridge = await harness.bridge(provider)
    phone, model = await bridge.call()
    phone.say(tone(700, 300))
    await model.speak(300, pitch_hz=500)
    await until(lambda: tone_ms(model.heard, 700, model.input_format) >= 280)
    await until(lambda: tone_ms(phone.played, 500) >= 280)
    await phone.hang_up()
    assert await bridge.ending() == "caller_hung_up"
    await until(lambda: model.closed)


@providers("takes_g711")
async def test_g711_passes_byte_for_byte(harness, provider):
    bridge = await harness.bridge(provider)
    phone, model = await bridge.call()
    every_code = bytes(range(256)) * 5
    phone.say(every_code)
    await until(lambda: every_code in model.heard)
    await model.begin_reply()
    await model.send_audio(every_code)
    await until(lambda: every_code in phone.received)
    assert model.input_format == model.output_format == MULAW


@providers()
async def test_first_words_wait_for_a_slow_session(harness, provider):
    bridge = await harness.bridge(provider)
    bridge.provider.may_get_ready.clear()
    phone = await bridge.carrier.ring()
    phone.say(tone(700, 200))
    await until(lambda: phone.has_said_it)
    bridge.provider.may_get_ready.set()
    model = await bridge.provider.session()
    await until(lambda: tone_ms(model.heard, 700, model.input_format) >= 180)


@providers("takes_text")
async def test_it_gets_its_instructions_and_speaks_first(harness, provider):
    agent = {"speak_first": True, "instructions": "Take bookings."}
    _, model = await (await harness.bridge(provider, agent=agent)).call()
    await until(lambda: model.responses_due == 1)
    assert model.instructions == "Take bookings."


@providers("signals_barge_in")
async def test_barge_in_after_generation_has_finished(harness, provider):
    bridge = await harness.bridge(provider)
    phone, model = await bridge.call()
    reply_id = await model.speak(20_000)
    await until(lambda: phone.played_ms > 300)
    await model.hear_speech()
    await until(lambda: phone.flushes == 1)
    heard_ms = (await bridge.event(BargedIn)).heard_ms
    assert heard_ms == pytest.approx(phone.played_ms, abs=250)
    if provider.truncates:
        assert await until(lambda: model.truncations) == [(reply_id, heard_ms)]


@providers("signals_barge_in", "sends_late_audio")
async def test_late_audio_is_dropped_and_the_next_reply_plays(harness, provider):
    bridge = await harness.bridge(provider)
    phone, model = await bridge.call()
    await model.begin_reply()
    await model.send_tone(5000, pitch_hz=500)
    await until(lambda: phone.played_ms > 100)
    await model.hear_speech()
    await model.send_tone(500, pitch_hz=900)
    await model.end_reply("Never finished.", cancelled=True)
    await model.end_turn("Wait.")
    await model.speak(200, pitch_hz=1300)
    await until(lambda: tone_ms(phone.played, 1300) >= 180)
    assert tone_ms(phone.received, 900) == 0
    assert len(model.truncations) == provider.truncates


async def says_over_a_reply(harness, provider, text, *, is_cancelled=False):
    """The model takes a short word for a turn, and answers it at 1,300 Hz."""
    bridge = await harness.bridge(provider)
    phone, model = await bridge.call()
    await model.begin_reply()
    await model.send_tone(3500)
    if not is_cancelled:
        await model.end_reply("We are open.")
    await until(lambda: phone.played_ms > 100)
    phone.say(speech(MULAW)[:3200])
    await until(lambda: phone.flushes and phone.has_said_it)
    await model.hear_speech()
    if is_cancelled:
        await model.end_reply("We are", cancelled=True)
    await model.end_turn(text)
    await model.speak(200, "Pardon?", pitch_hz=1300)
    return bridge, phone, model


@providers("signals_barge_in")
async def test_a_backchannel_leaves_the_reply_whole_and_its_answer_unheard(harness, provider):
    bridge, phone, model = await says_over_a_reply(harness, provider, "Mm-hmm.")
    await until(lambda: ("agent", "We are open.") in bridge.transcript() and bridge.events(Resumed))
    await until(lambda: not bridge.seen[0][0].state.agent.has_unheard_speech)
    assert tone_ms(phone.played, 500) >= 3480 and tone_ms(phone.received, 1300) == 0
    assert not bridge.events((BargedIn, ModelFailed)) and model.responses_due == 0
    assert [ms for _, ms in model.truncations] == [0] * provider.truncates


@providers("signals_barge_in")
async def test_a_short_no_ends_the_reply_and_is_answered(harness, provider):
    bridge, phone, _ = await says_over_a_reply(harness, provider, "No.")
    await until(lambda: tone_ms(phone.played, 1300) >= 180)
    assert len(bridge.events(BargedIn)) == 1 and tone_ms(phone.played, 500) < 3000


@providers("signals_barge_in", "takes_text")
async def test_a_reply_that_it_cancelled_for_a_backchannel_is_asked_for_again(harness, provider):
    bridge, phone, model = await says_over_a_reply(harness, provider, "Okay.", is_cancelled=True)
    await until(lambda: model.responses_due == 1)
    assert "Go on from where it stopped" in model.texts[-1][1]
    await model.speak(200, pitch_hz=900)
    await until(lambda: tone_ms(phone.played, 900) >= 180)
    assert tone_ms(phone.played, 500) >= 3480 and tone_ms(phone.received, 1300) == 0
    assert not bridge.events(BargedIn)


@providers()
async def test_a_reply_with_no_sound_in_it_is_not_taken_for_an_answer(harness, provider):
    bridge = await harness.bridge(provider, agent={"recovery": {"mute_s": 1}})
    phone, model = await bridge.call()
    phone.say(speech())
    await until(lambda: phone.has_said_it)
    await model.begin_reply()
    with contextlib.suppress(ConnectionError):  # the bridge may not wait for all of it
        for _ in range(27):
            await model.send_audio(encode(b"\3\0" * model.output_format[1], model.output_format))
    assert (await bridge.event(ModelFailed)).fault is Fault.MUTE


@providers()
async def test_transcripts_and_usage_have_one_shape(harness, provider):
    bridge = await harness.bridge(provider)
    phone, model = await bridge.call()
    await model.hear_speech()
    await model.end_turn("A table for two.")
    await model.speak(100, "For which day?")
    expected = [("caller", "A table for two."), ("agent", "For which day?")]
    await until(lambda: bridge.transcript() == expected)
    if provider.reports_usage:
        await bridge.event(Usage)
        await until(
            lambda: any(
                u.output_audio_tokens == 30 or u.billed_seconds for u in bridge.events(Usage)
            )
        )
    assert bridge.skipped("model") == 0 and phone.streaming


@providers("takes_text")
async def test_keys_reach_it_as_text(harness, provider):
    phone, model = await (await harness.bridge(provider)).call()
    await phone.press("42#")
    await until(lambda: model.responses_due == 1)
    assert "42#" in model.texts[-1][1]


@providers("takes_tools")
async def test_parallel_tools_get_one_answer_each_and_one_response(harness, provider):
    both_running = asyncio.Barrier(2)

    async def backend(request):
        await both_running.wait()
        return web.json_response({"table": (await request.json())["arguments"]["guests"]})

    address = await harness.stack.enter_async_context(http_server(backend))
    schema = {"type": "object", "properties": {"guests": {"type": "integer"}}}
    tool = {
        "name": "find",
        "description": "Find.",
        "parameters": schema,
        "url": f"http://{address}",
    }
    bridge = await harness.bridge(provider, agent={"tools": [tool]})
    _, model = await bridge.call()
    assert model.tool_names == ["find", "end_call"]
    await model.call_tools(("a", "find", {"guests": 2}), ("b", "find", {"guests": 3}))
    await until(lambda: len(model.tool_results) == 2 and model.responses_due)
    assert sorted(model.tool_results) == [("a", {"table": 2}), ("b", {"table": 3})]
    assert model.responses_due == 1
    assert [event.outcome for event in bridge.events(ToolFinished)] == ["ok", "ok"]


@providers("takes_tools")
async def test_the_goodbye_is_heard_before_the_leg_ends(harness, provider, monkeypatch):
    monkeypatch.setattr("bridge.call.rules.last_words._CONTINUATION_S", 0.1)
    monkeypatch.setattr("bridge.call.rules.last_words._PAUSE_IN_SPEECH_S", 0.1)
    bridge = await harness.bridge(provider)
    phone, model = await bridge.call()
    await model.speak(400, "Goodbye.")
    await model.call_tools(("a", "end_call", {}))
    assert await bridge.ending() == "agent_hung_up"
    assert phone.hung_up_by_bridge and phone.played_ms >= 380 and phone.flushes == 0


@providers("takes_manual_turns")
async def test_the_bridge_can_end_turns_by_silence(harness, provider):
    turns = {"ended_by": "silence", "silence_ms": 400}
    phone, model = await (await harness.bridge(provider, agent={"turns": turns})).call()
    assert model.manual_turns
    phone.say(speech()[:4800])
    await until(lambda: model.committed_ms and model.responses_due == 1)
    assert len(model.committed_ms) == 1 and model.committed_ms[0] >= 600


@pytest.mark.parametrize("name", ["openai", "xai", "backboard", "gemini"])
async def test_a_long_wait_for_the_end_of_a_turn_is_declared(harness, name):
    patient = {"turn_detection": {"silence_duration_ms": 4000}}
    bridge = await harness.bridge(resolve_name(FAKES[name]), model=patient)
    assert bridge.config().agents["default"].model.traits.turn_patience_s == 4


@providers()
async def test_malformed_messages_cost_only_themselves(harness, provider):
    bridge = await harness.bridge(provider)
    phone, model = await bridge.call()
    junk = [
        "",
        "{",
        "[]",
        "null",
        '{"type": 7}',
        '{"type": "no.such.event", "delta": [1]}',
        "[" * 5000,
    ]
    for text in junk:
        await model.socket.send_str(text)
    await model.speak(100)
    await until(lambda: tone_ms(phone.played, 500) >= 80)
    assert bridge.skipped("model") == len(junk)
    assert not bridge.events(ModelFailed)


@providers()
async def test_audio_that_is_not_base64_costs_only_its_message(harness, provider):
    bridge = await harness.bridge(provider)
    phone, model = await bridge.call()
    await model.begin_reply()
    audio = tone(500, 20, model.output_format)
    with patch.object(model, "socket", AsyncMock()) as socket:
        await model.send_audio(audio)
    sent = [each.args[0] for each in socket.method_calls]
    sent = [each.decode("latin-1") if type(each) is bytes else json.dumps(each) for each in sent]
    encoded = base64.b64encode(audio).decode()
    sent = [text for text in sent if encoded in text]  # none if its audio is binary
    for text, junk in itertools.product(sent, ("not base64!", "ÄÖÜß")):
        await model.socket.send_str(text.replace(encoded, junk))
    await model.send_tone(200)
    await until(lambda: tone_ms(phone.played, 500) >= 160)
    assert bridge.skipped("model") == 2 * len(sent)
    assert not bridge.events(ModelFailed)


@providers()
async def test_a_dropped_session_is_replaced_and_told_what_was_heard(harness, provider):
    bridge = await harness.bridge(provider)
    phone, first = await bridge.call()
    await first.hear_speech()
    await first.end_turn("A table for two.")
    await first.speak(100, "For which day?")
    await until(lambda: len(bridge.transcript()) == 2)
    first.drop()
    assert (await bridge.event(ModelReady, 1)).recovered
    second = await bridge.provider.session(1)
    if provider.takes_history:
        history = [("user", "A table for two."), ("assistant", "For which day?")]
        await until(lambda: second.texts[:2] == history)
    await second.speak(200, pitch_hz=1300)
    await until(lambda: tone_ms(phone.played, 1300) >= 180)


@pytest.mark.parametrize("name", ["openai", "xai", "backboard"])
async def test_a_session_is_renewed_ahead_of_a_limit_that_comes_unannounced(
    harness, name, monkeypatch
):
    monkeypatch.setattr("bridge.call.rules.recovery._RENEW_FROM_S", 3 * 3600)
    monkeypatch.setattr("bridge.call.rules.recovery._MIN_SESSION_S", 0.3)
    bridge = await harness.bridge(resolve_name(FAKES[name]))
    await bridge.carrier.ring()
    assert not (await bridge.event(ModelReady, 1)).recovered


@providers()
async def test_a_close_that_gives_no_reason_is_a_drop(session, provider):
    p = await session(provider)
    await p.server.socket.close()
    assert (await p.event(Failed)).fault is Fault.DROPPED


@providers()
async def test_a_bad_key_is_not_tried_again(harness, provider):
    bridge = await harness.bridge(provider)
    bridge.provider.refusal = 401
    phone = await bridge.carrier.ring()
    await until(lambda: phone.played)  # the apology
    assert [event.fault for event in bridge.events(ModelFailed)] == [Fault.BAD_KEY]
