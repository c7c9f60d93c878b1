"""Gemini Live's own habits."""

import asyncio
import dataclasses
import ssl

import pytest
import trustme
from aiohttp import web
from google import genai
from google.genai import types

from bridge.call.actions import Say
from bridge.call.events import BargedIn, DigitsEntered, ModelFailed, ModelReady, ToolFinished
from bridge.config import ConfigError
from bridge.legs import prompts
from bridge.legs.model import (
    Failed,
    Fault,
    Notice,
    PastTurn,
    ResponseEnded,
    Skipped,
    SpeechStarted,
    ToolCalled,
    Transcribed,
    Usage,
)
from bridge.legs.tools import ToolSpec
from bridge.models.gemini.session import GeminiSession
from tests.fakes.gemini import USAGE, FakeGemini, audio_part
from tests.fakes.provider import KEY
from tests.support import http_server, speech, tone, tone_ms, until

PCM_16K, PCM_24K = ("pcm", 16000), ("pcm", 24000)
FIND = ToolSpec("find", "Find.", {"type": "object", "properties": {"guests": {"type": "integer"}}})


async def caught_up(bridge, model):
    """Returns once all that either end has sent so far has been dealt with."""
    skipped = bridge.skipped("model")
    await model.socket.send_bytes(b"not JSON")
    await until(lambda: bridge.skipped("model") > skipped)
    if not model.manual_turns:
        heard_ms = model.heard_ms
        await until(lambda: model.heard_ms > heard_ms + 200)


def thinking(level):
    return {"options": {"generationConfig": {"thinkingConfig": {"thinkingLevel": level}}}}


async def slow_tool(harness):
    """A tool, and the event that lets it answer."""
    may_answer = asyncio.Event()

    async def backend(request):
        await may_answer.wait()
        return web.json_response([4])

    address = await harness.stack.enter_async_context(http_server(backend))
    harness.stack.callback(may_answer.set)
    return {"name": "find", "description": "Find.", "url": f"http://{address}"}, may_answer


async def test_the_vendors_client_can_talk_to_the_fake():
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    trust = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    async with FakeGemini().running(tls) as fake:
        where = {"base_url": f"https://{fake.address}", "api_version": "v1beta"}
        options = where | {"async_client_args": {"ssl": trust}}
        client = genai.Client(api_key=KEY, vertexai=False, http_options=options)
        config = {"response_modalities": ["AUDIO"], "system_instruction": "Take bookings."}
        async with client.aio.live.connect(model="gemini-3.8-live", config=config) as live:
            model, sound = await fake.session(), tone(700, 100, PCM_16K)
            blob = types.Blob(data=sound, mime_type="audio/pcm;rate=16000")
            await live.send_realtime_input(audio=blob)
            await live.send_realtime_input(text="Hello.")
            await until(lambda: model.texts)
            await model.call_tools(("a", "find", {"guests": 2}))
            await model.speak(100, "Table four.")
            said = [message async for message in live.receive()]
            result = {"id": "a", "name": "find", "response": {"output": 4}}
            await live.send_tool_response(function_responses=[result])
            await until(lambda: model.tool_results == [("a", 4)])
    assert (model.instructions, model.heard, fake.complaints) == ("Take bookings.", sound, [])
    assert said[0].tool_call.function_calls[0].args == {"guests": 2}
    assert next(message.data for message in said if message.data) == tone(500, 100, PCM_24K)
    assert said[-1].usage_metadata.response_token_count == 30


async def test_its_settings_reach_the_setup(harness):
    table = {
        "voice": "Kore",
        "resume": False,
        "turn_detection": {"silence_duration_ms": 0, "end_sensitivity": "low"},
        "hosted_tools": [{"googleSearch": {}}],
        "options": {"generationConfig": {"temperature": 0.5}},
    }
    _, model = await (await harness.bridge(FakeGemini, model=table)).call()
    setup = model.setup
    assert setup["realtimeInputConfig"]["automaticActivityDetection"] == {
        "silenceDurationMs": 0,
        "endOfSpeechSensitivity": "END_SENSITIVITY_LOW",
    }
    assert setup["generationConfig"] == {
        "responseModalities": ["AUDIO"],
        "speechConfig": {"voiceConfig": {"prebuiltVoiceConfig": {"voiceName": "Kore"}}},
        "temperature": 0.5,
    }
    assert setup["tools"][1] == {"googleSearch": {}}
    assert not {"sessionResumption", "historyConfig"} & setup.keys()


@pytest.mark.parametrize(
    ("table", "named"),
    [
        ({"audio": "opus"}, "audio"),
        ({"name": "gemini-3.8-live-extended-thinking", "blocking_tools": True}, "blocking_tools"),
        ({"name": "gemini-3.1-flash-live-preview", "blocking_tools": False}, "blocking_tools"),
        ({"name": "gemini-4-live", "blocking_tools": True} | thinking("low"), "while it thinks"),
        ({"hosted_tools": [{"functionDeclarations": []}]}, "hosted_tools"),
        ({"options": {"systemInstruction": {}}}, "options.systemInstruction"),
        ({"options": {"generation_config": {"temperature": 1}}}, "generationConfig"),
        ({"options": {"generationConfig": {"response_modalities": []}}}, "responseModalities"),
    ],
)
async def test_what_it_cannot_honour_is_refused_by_name(harness, table, named):
    with pytest.raises(ConfigError, match=named):
        await harness.bridge(FakeGemini, model=table)


async def test_a_session_that_talks_is_alive_however_slow_its_pongs(harness, monkeypatch):
    assert GeminiSession.limits.ping_every_s > 30
    limits = dataclasses.replace(GeminiSession.limits, ping_every_s=0.3)
    monkeypatch.setattr(GeminiSession, "limits", limits)
    bridge = await harness.bridge(FakeGemini)
    _, model = await bridge.call()
    model.request.transport.pause_reading()
    for _ in range(50):
        await model.send({"usageMetadata": {}})
        await asyncio.sleep(0.02)
    assert not bridge.events(ModelFailed)
    assert (await bridge.event(ModelFailed)).detail == "socket stalled"
    model.drop()


async def test_one_message_may_hold_everything_and_each_part_its_own_rate(harness):
    bridge = await harness.bridge(FakeGemini)
    phone, model = await bridge.call()
    parts = [
        {"text": "Thinking.", "thought": True},
        audio_part(tone(500, 200, PCM_24K)),
        audio_part(tone(900, 200, PCM_16K), "audio/pcm; rate=16000"),
        audio_part(tone(700, 200, PCM_24K), "audio/pcm;rate=23999"),
        audio_part(tone(700, 200, PCM_24K), "image/png"),
        audio_part(tone(1300, 200, PCM_24K), "audio/pcm"),
    ]
    content = {"modelTurn": {"parts": parts}, "generationComplete": True, "turnComplete": True}
    content |= {"inputTranscription": {"text": "Bye."}, "outputTranscription": {"text": "Goodbye."}}
    usage = USAGE | {"thoughtsTokenCount": 3, "cachedContentTokenCount": 4}
    await model.emit(serverContent=content, usageMetadata=usage)
    await until(lambda: all(tone_ms(phone.played, hz) >= 180 for hz in (500, 900, 1300)))
    assert tone_ms(phone.played, 700) == 0 and bridge.skipped("model") == 2
    assert bridge.transcript() == [("caller", "Bye."), ("agent", "Goodbye.")]
    assert bridge.events(Usage) == [Usage(5, 20, 0, 4, 3, 30)]


async def test_text_that_comes_before_or_after_its_audio_stays_with_it(harness):
    bridge = await harness.bridge(FakeGemini)
    _, model = await bridge.call()
    bridge.provider.holds_turn_complete = True
    for number in ("one", "two"):
        await model.end_turn(f"Question {number}")
        await model.content(outputTranscription={"text": "Here"})
        await model.speak(100, " is")
        await model.content(inputTranscription={"text": "?"})
        await model.content(outputTranscription={"text": f" {number}."})
        await model.complete_turn()
        await until(lambda said=number: ("agent", f"Here is {said}.") in bridge.transcript())
    assert [text for _, text in bridge.transcript()] == [
        "Question one?",
        "Here is one.",
        "Question two?",
        "Here is two.",
    ]


async def test_a_prompt_waits_for_generation_and_its_interruption_is_not_the_callers(harness):
    bridge = await harness.bridge(FakeGemini, agent={"barge_in": {"mode": "model"}})
    phone, model = await bridge.call()
    bridge.provider.holds_turn_complete = True
    await model.begin_reply()
    await model.send_tone(5000)
    await until(lambda: phone.played)
    (call,) = bridge.service.switchboard.calls.values()
    call.post(Say("[A note.]"))
    await caught_up(bridge, model)
    assert model.texts == []
    await model.end_reply("A long answer.")
    await until(lambda: model.responses_due == 1)
    await model.speak(100)
    await caught_up(bridge, model)
    assert phone.flushes == 0 and model.texts == [("user", "[A note.]")]
    await model.hear_speech()
    assert (await bridge.event(BargedIn)).cause == "model"


async def test_a_key_cuts_a_running_reply_and_is_answered(harness):
    bridge = await harness.bridge(FakeGemini)
    phone, model = await bridge.call()
    await model.begin_reply()
    await model.send_tone(5000)
    await until(lambda: phone.played)
    await phone.press("4")
    await bridge.event(BargedIn)
    await model.send_tone(200, pitch_hz=900)
    await phone.press("#")
    await until(lambda: model.responses_due == 1)
    await model.speak(200, pitch_hz=1300)
    await until(lambda: tone_ms(phone.played, 1300) >= 180)
    assert tone_ms(phone.received, 900) == 0 and len(bridge.events(BargedIn)) == 1


async def test_voice_activity_stops_audio_that_outlasts_the_turn(harness):
    bridge = await harness.bridge(FakeGemini)
    phone, model = await bridge.call()
    await model.speak(5000)
    await until(lambda: phone.played)
    await model.emit(voiceActivity={"type": "ACTIVITY_START", "audioOffset": "1.2s"})
    await until(lambda: phone.flushes == 1)


async def test_a_short_answer_that_it_misses_is_brought_to_its_notice(harness, monkeypatch):
    monkeypatch.setattr("bridge.call.rules.answer_watchdog._NUDGE_AFTER_S", 0.1)
    phone, model = await (await harness.bridge(FakeGemini)).call()
    phone.say(speech()[:3200])
    assert await until(lambda: model.texts) == [("user", prompts.UNANSWERED)]


@pytest.mark.parametrize(
    ("details", "notice"),
    [({}, "response_empty"), ({"turnCompleteReason": "RESPONSE_REJECTED"}, "response_failed")],
)
async def test_a_greeting_that_never_comes_is_asked_for_again(harness, details, notice):
    bridge = await harness.bridge(FakeGemini, agent={"speak_first": True})
    _, model = await bridge.call()
    await until(lambda: model.responses_due == 1)
    await model.complete_turn(**details)
    await until(lambda: model.texts[-1] == ("user", prompts.TRY_AGAIN))
    assert [event.kind for event in bridge.events(Notice)] == [notice]


async def test_a_cancelled_tool_gets_no_answer(harness):
    tool, _ = await slow_tool(harness)
    bridge = await harness.bridge(FakeGemini, agent={"tools": [tool]})
    _, model = await bridge.call()
    await model.call_tools(("a", "find", {}))
    await model.cancel_tools("a")
    assert (await bridge.event(ToolFinished)).outcome == "cancelled"
    await caught_up(bridge, model)
    assert model.tool_results == []


async def test_keys_wait_for_a_blocking_tool_and_neither_cancel_it_nor_seem_mute(
    harness, monkeypatch
):
    monkeypatch.setattr("bridge.models.base.hosted.WORKING_EVERY_S", 0.1)
    tool, may_answer = await slow_tool(harness)
    bridge = await harness.bridge(FakeGemini, agent={"tools": [tool], "recovery": {"mute_s": 0.8}})
    phone, model = await bridge.call()
    await model.call_tools(("a", "find", {}))
    await caught_up(bridge, model)
    await phone.press("4#")
    await bridge.event(DigitsEntered)
    until_ms = model.heard_ms + 1200
    await until(lambda: model.heard_ms > until_ms)
    may_answer.set()
    assert await until(lambda: model.texts) == [("user", prompts.keyed("4#"))]
    assert model.tool_results == [("a", [4])] and not bridge.events(ModelFailed)


async def test_tools_that_do_not_block_still_bring_one_reply(harness):
    tool, may_answer = await slow_tool(harness)
    table = {"blocking_tools": False}
    _, model = await (await harness.bridge(FakeGemini, agent={"tools": [tool]}, model=table)).call()
    await model.call_tools(("a", "missing", {}), ("b", "find", {}))
    may_answer.set()
    await until(lambda: len(model.results) == 2)
    assert [result.scheduling for result in model.results] == ["SILENT", "WHEN_IDLE"]
    assert model.results[0].response == {"error": "There is no such tool."}


@pytest.mark.parametrize(
    ("table", "level", "behavior"),
    [
        ({"name": "gemini-3.8-live-extended-thinking"}, "LOW", "NON_BLOCKING"),
        ({"name": "gemini-3.8-live-extended-thinking"} | thinking("HIGH"), "HIGH", "NON_BLOCKING"),
        ({"name": "models/gemini-4-live"} | thinking("LOW"), "LOW", "NON_BLOCKING"),
        ({"name": "gemini-4-live"} | thinking("MINIMAL"), "MINIMAL", "BLOCKING"),
        ({"name": "gemini-4-live"}, None, "BLOCKING"),
        ({"name": "gemini-3.1-flash-live-preview"} | thinking("LOW"), "LOW", None),
    ],
)
async def test_each_model_takes_its_setup_and_a_tools_result(session, table, level, behavior):
    probe = await session(FakeGemini, {"tools": [FIND]}, **table)
    assert not probe.of(Failed)
    server = probe.server
    await server.call_tools(("a", "find", {}))
    await probe.event(ToolCalled)
    probe.model.send_tool_result("a", "find", 4, reply=True)
    await until(lambda: server.responses_due or probe.of(Failed))
    assert server.tool_results == [("a", 4)]
    assert server.setup["generationConfig"].get("thinkingConfig", {}).get("thinkingLevel") == level
    assert server.setup["tools"][0]["functionDeclarations"][0].get("behavior") == behavior


async def test_the_model_sees_a_tools_parameters(session):
    probe = await session(FakeGemini, {"tools": [FIND]})
    guests = {"type": "OBJECT", "properties": {"guests": {"type": "INTEGER"}}}
    assert probe.server.parameters == {"find": guests}


@pytest.mark.parametrize("voice", ["voice_a1b2", "voicekey_c3d4"])
async def test_a_custom_voice_is_not_asked_for_as_a_prebuilt_one(session, voice):
    setup = (await session(FakeGemini, voice=voice)).server.setup
    assert setup["generationConfig"]["speechConfig"] == {"voiceConfig": {"voice": voice}}


async def test_empty_messages_are_not_unknown_but_new_fields_are(session):
    probe = await session(FakeGemini)
    await probe.server.speak(300)
    await probe.server.socket.send_bytes(b"{\n}\n")
    await probe.server.send({"somethingNew": {}})
    await probe.server.send({"usageMetadata": USAGE})
    await probe.event(Usage, 1)
    assert probe.of(Skipped) == [Skipped("unknown")]


async def test_a_turn_that_ends_after_its_tools_result_is_no_empty_answer(session):
    probe = await session(FakeGemini, {"tools": [FIND]}, name="gemini-live-2.5-flash")
    await probe.server.call_tools(("a", "find", {}))
    await probe.event(ToolCalled)
    probe.model.send_tool_result("a", "find", 4, reply=True)
    await until(lambda: probe.server.responses_due)
    await probe.caught_up()
    assert probe.responses() == ["started", "completed"]
    await probe.server.complete_turn()  # this one is
    await probe.event(ResponseEnded, 1)


def agent_texts(probe):
    return list({said.id: said.text for said in probe.of(Transcribed)}.values())


async def test_words_that_got_no_audio_stay_out_of_the_next_reply(session):
    probe = await session(FakeGemini)
    await probe.server.end_reply("Never spoken.")
    await probe.server.speak(100, "Spoken.")
    await probe.caught_up()
    assert agent_texts(probe) == ["Spoken."]


async def test_words_that_lead_their_audio_after_a_tool_call_stay_out_of_the_last_reply(session):
    table = {"name": "gemini-2.5-flash-native-audio-latest", "blocking_tools": False}
    probe = await session(FakeGemini, {"tools": [FIND]}, **table)
    await probe.server.speak(100, "Hello.")
    await probe.server.emit(toolCall={"functionCalls": [{"id": "a", "name": "find"}]})
    await probe.server.content(outputTranscription={"text": "One"})
    await probe.server.speak(100, " moment.")
    await probe.caught_up()
    assert agent_texts(probe) == ["Hello.", "One moment."]


@pytest.mark.parametrize(
    ("name", "reports"), [("gemini-3.8-live", 1), ("gemini-live-2.5-flash", 2)]
)
async def test_an_interruption_is_speech_only_if_speech_is_not_announced(session, name, reports):
    probe = await session(FakeGemini, name=name)
    await probe.server.hear_speech()
    await probe.server.complete_turn()
    await probe.server.content(interrupted=True)
    await probe.caught_up()
    assert len(probe.of(SpeechStarted)) == reports


@pytest.mark.parametrize("name", ["gemini-3.8-live", "gemini-2.5-flash-native-audio-latest"])
async def test_history_is_not_answered(session, name):
    probe = await session(FakeGemini, {"history": [PastTurn("caller", "Hello?")]}, name=name)
    assert await until(lambda: probe.server.texts) == [("user", "Hello?")]
    assert probe.server.responses_due == 0


async def test_a_goodbye_that_follows_the_tool_is_heard_without_waiting_for_the_turn(harness):
    bridge = await harness.bridge(FakeGemini)
    phone, model = await bridge.call()
    bridge.provider.holds_turn_complete = True
    await model.call_tools(("a", "end_call", {}))
    await until(lambda: model.tool_results)
    await model.speak(300, "Goodbye.")
    assert await bridge.ending() == "agent_hung_up"
    assert tone_ms(phone.played, 500) >= 280 and model.turn_open


async def test_an_abandoned_turn_never_reaches_it(harness):
    bridge = await harness.bridge(FakeGemini, agent={"turns": {"ended_by": "key"}})
    phone, model = await bridge.call()
    for sound in (bytes([255]) * 3200, speech()[:4800]):
        await phone.press("*")
        phone.say(sound)
        await until(lambda: phone.has_said_it)
        await phone.press("*")
    await until(lambda: model.committed_ms)
    assert model.activities == model.responses_due == 1
    assert model.committed_ms[0] == model.heard_ms >= 560


async def test_after_go_away_it_resumes_at_a_quiet_moment_with_the_last_good_handle(
    harness, monkeypatch
):
    monkeypatch.setattr("bridge.call.rules.recovery._MIN_SESSION_S", 0.1)
    bridge = await harness.bridge(FakeGemini, agent={"speak_first": True})
    phone, first = await bridge.call()
    await until(lambda: first.responses_due)
    await first.give_handle("older")
    await first.emit(goAway={"timeLeft": "50.5s"})
    await first.speak(600)
    await first.give_handle("newer")
    await first.emit(sessionResumptionUpdate={"newHandle": "", "resumable": False})
    await bridge.event(ModelReady, 1)
    assert phone.played_ms > 500
    second = await bridge.provider.session(1)
    await caught_up(bridge, second)
    assert (second.handle, second.texts, bridge.events(ModelFailed)) == ("newer", [], [])


async def test_a_refused_handle_is_given_up_for_the_history(harness):
    bridge = await harness.bridge(FakeGemini)
    _, first = await bridge.call()
    await first.speak(100, "For which day?")
    await first.give_handle("stale")
    bridge.provider.handles.clear()
    await first.close(1011, "Deadline expired before operation could complete.")
    await bridge.event(ModelReady, 1)
    last = bridge.provider.sessions[-1]
    assert await until(lambda: last.texts) == [("assistant", "For which day?")]
    assert last.handle is None and last.responses_due == 0


@pytest.mark.parametrize(
    ("code", "reason", "fault"),
    [
        (1007, f"API key not valid: {KEY}", Fault.BAD_KEY),
        (1007, "Unknown name in the setup.", Fault.REJECTED),
        (1008, "models/none is not found.", Fault.REJECTED),
        (1011, "Your prepayment credits are depleted.", Fault.NO_QUOTA),
        (1011, "You exceeded your current quota.", Fault.BUSY),
        (1011, "Internal error encountered.", Fault.UNREACHABLE),
    ],
)
async def test_a_close_after_the_setup_says_what_is_wrong(harness, code, reason, fault):
    bridge = await harness.bridge(FakeGemini)
    bridge.provider.close_at_setup = (code, reason)
    await bridge.carrier.ring()
    failure = await bridge.event(ModelFailed)
    assert failure.fault == fault and reason.replace(KEY, "[key]") in failure.detail


async def test_a_refusal_in_the_middle_of_a_call_costs_only_the_session(harness):
    bridge = await harness.bridge(FakeGemini)
    _, model = await bridge.call()
    await model.close(1008, "Operation is not implemented, or supported, or enabled.")
    assert (await bridge.event(ModelReady, 1)).recovered
