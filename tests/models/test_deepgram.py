"""Deepgram's Voice Agent: what is sent to it, its own habits, and its SDK against the fake."""

import pytest
from deepgram import AsyncDeepgramClient
from deepgram.agent.v1 import types
from deepgram.environment import DeepgramClientEnvironment
from pydantic import ValidationError

from bridge.audio.formats import ALAW, PCM_16K
from bridge.legs import model
from bridge.legs.model import Fault, SessionSpec
from bridge.legs.tools import ToolSpec
from bridge.models.deepgram.session import DeepgramSession
from bridge.models.deepgram.settings import DeepgramSettings
from tests.fakes.deepgram import FakeDeepgram
from tests.fakes.provider import KEY
from tests.models.probe import Probe
from tests.support import until

WITH_A_TOOL = {"tools": [ToolSpec("find", "Find.", {"type": "object"})]}
HOSTED = {"name": "hours", "endpoint": {"url": "http://127.0.0.1/never-called", "method": "post"}}


def settings(**table):
    base = {"provider": "deepgram", "api_key": KEY, "url": "ws://127.0.0.1:1"}
    return DeepgramSettings.model_validate(base | table)


async def test_the_sdk_holds_a_conversation_with_the_fake_on_our_settings(harness):
    fake = await harness.fake(FakeDeepgram)
    history = [model.PastTurn("caller", "Hello?")]
    spec = WITH_A_TOOL | {"instructions": "Take bookings.", "history": history}
    ours = (await Probe.open(harness, fake, spec, voice="aura-2-thalia-en")).server.settings
    ws, http = f"ws://{fake.address}", f"http://{fake.address}"
    loopback = DeepgramClientEnvironment(base=http, production=ws, agent=ws, agent_rest=http)
    async with AsyncDeepgramClient(api_key=KEY, environment=loopback).agent.v1.connect() as sdk:
        await sdk.send_settings(types.AgentV1Settings.model_validate(ours))
        server = await fake.session(1)
        await sdk.send_media(b"\1\2")
        await sdk.send_keep_alive()
        await sdk.send_inject_user_message(types.AgentV1InjectUserMessage(content="A table."))
        await until(lambda: server.responses_due)
        await server.call_tools(("a", "find", {}))
        result = types.AgentV1SendFunctionCallResponse(id="a", name="find", content="4")
        await sdk.send_function_call_response(result)
        await until(lambda: server.tool_results)
        await server.speak(20)
        events = [await sdk.recv() for _ in range(11)]
    assert server.settings == ours and server.heard == b"\1\2" and server.keep_alives == 1
    assert [type(event).__name__.removeprefix("AgentV1") for event in events] == [
        *("Welcome", "SettingsApplied", "UserStartedSpeaking", "ConversationText"),
        *("ConversationHistoryMessage", "FunctionCallRequest", "bytes", "ConversationText"),
        *("ConversationHistoryMessage", "LatencyReport", "AgentAudioDone"),
    ]


@pytest.mark.parametrize(
    ("name", "maker", "text_model"),
    [
        ("claude-haiku-4-5", "anthropic", "claude-haiku-4-5"),
        ("gemini-2.5-flash", "google", "gemini-2.5-flash"),
        ("openai/gpt-4.1", "open_ai", "gpt-4.1"),
        ("groq/openai/gpt-oss-20b", "groq", "openai/gpt-oss-20b"),
    ],
)
async def test_the_name_chooses_the_text_model(session, name, maker, text_model):
    p = await session(FakeDeepgram, name=name)
    assert p.server.settings["agent"]["think"] == {"provider": {"type": maker, "model": text_model}}


async def test_voice_turns_tools_and_options_reach_it(session):
    p = await session(
        FakeDeepgram,
        WITH_A_TOOL,
        voice="flux-kit-en",
        turn_detection={"eot_timeout_ms": 2000},
        hosted_tools=[HOSTED],
        options={"agent": {"speak": {"provider": {"speed": 1.1}}}},
    )
    agent = p.server.settings["agent"]
    flux = {"type": "deepgram", "version": "v2"}
    assert agent["speak"]["provider"] == flux | {"model": "flux-kit-en", "speed": 1.1}
    assert agent["listen"]["provider"]["eot_timeout_ms"] == 2000
    ours, hosted = agent["think"]["functions"]
    assert ours["defer_until_eot"] and hosted == HOSTED and "greeting" not in agent
    assert p.server.settings["mip_opt_out"] and p.model.traits.turn_patience_s == 2


@pytest.mark.parametrize(
    ("table", "listening"),
    [
        ({}, {"version": "v2", "model": "flux-general-multi", "language_hints": ["es"]}),
        ({"transcriber": "nova-3"}, {"version": "v1", "model": "nova-3", "language": "es"}),
    ],
)
async def test_the_language_reaches_the_transcriber_and_needs_a_voice(session, table, listening):
    p = await session(FakeDeepgram, {"language": "es-MX"}, **table)
    assert p.server.settings["agent"]["listen"]["provider"] == {"type": "deepgram"} | listening
    spec = SessionSpec(language="es-MX")
    assert (await settings().inspect(spec, None)).fails_calls
    assert await settings(voice="aura-2-sirio-es").inspect(spec, None) is None


async def test_another_makers_voice_comes_by_options(session):
    voice = {"type": "cartesia", "model_id": "sonic-2", "voice": {"mode": "id", "id": "v-1"}}
    p = await session(FakeDeepgram, options={"agent": {"speak": {"provider": voice}}})
    assert p.server.settings["agent"]["speak"] == {"provider": voice}


@pytest.mark.parametrize(
    ("line", "formats"),
    [(ALAW, [("alaw", 8000)] * 2), (PCM_16K, [("pcm", 16000), ("pcm", 24000)])],
)
async def test_the_formats_follow_the_line(session, line, formats):
    p = await session(FakeDeepgram, {"line_inbound": line, "line_outbound": line})
    assert [p.server.input_format, p.server.output_format] == formats


@pytest.mark.parametrize(
    ("table", "advice"),
    [
        ({"name": "llama"}, "with its provider"),
        ({"voice": "Rachel"}, "options.agent.speak"),
        (
            {"voice": "flux-kit-en", "options": {"agent": {"speak": {"provider": {"type": "x"}}}}},
            "remove one",
        ),
        ({"transcriber": "nova-3", "turn_detection": {"eot_threshold": 0.8}}, "needs a Flux"),
        ({"options": {"agent": {"greeting": "Hi."}}}, "greeting.text"),
        ({"options": {"agent": "a-stored-agent"}}, "belongs to the bridge"),
        ({"hosted_tools": [{"name": "find"}]}, "needs a name and an endpoint"),
    ],
)
def test_what_it_cannot_do_is_refused_with_advice(table, advice):
    with pytest.raises(ValidationError, match=advice):
        settings(**table)


async def test_instructions_that_it_would_cut_fail_the_check_and_are_noticed(session):
    long = {"instructions": "x" * 25_001}
    assert (await settings().inspect(SessionSpec(**long), None)).fails_calls
    own_model = settings(options={"agent": {"think": {"endpoint": {"url": "http://127.0.0.1"}}}})
    assert await own_model.inspect(SessionSpec(**long), None) is None
    p = await session(FakeDeepgram, long)
    assert (await p.event(model.Notice)).detail == "PROMPT_TOO_LONG"


@pytest.mark.parametrize(("transcriber", "ends"), [("flux-general-en", 1), ("nova-3", 0)])
async def test_a_turn_that_resumes_is_one_turn(session, transcriber, ends):
    p = await session(FakeDeepgram, transcriber=transcriber)
    await p.server.hear_speech()
    await p.server.hear_speech()
    await p.server.end_turn("Two, no, three.")
    await p.caught_up()
    (said,) = p.of(model.Transcribed)
    assert {started.turn_id for started in p.of(model.SpeechStarted)} == {said.id}
    assert len(p.of(model.SpeechStopped)) == ends == p.model.traits.reports_turns


async def test_the_sentences_of_a_reply_are_joined_and_those_of_a_cut_one_dropped(session):
    p = await session(FakeDeepgram)
    await p.server.say("assistant", "Never spoken.")
    await p.server.hear_speech()
    await p.server.end_turn("Wait.")
    await p.server.say("assistant", "Yes.")
    await p.server.speak(100, "For when?")
    await p.caught_up()
    assert p.of(model.Transcribed)[-1] == model.Transcribed("agent", *p.audio, "Yes. For when?")


async def test_a_thought_signature_goes_back_with_its_result(session):
    p = await session(FakeDeepgram, WITH_A_TOOL)
    await p.server.call_tools(("a", "find", {}), thought_signature="c2ln")
    await p.event(model.ToolCalled)
    p.model.send_tool_result("a", "find", 4, reply=True)
    assert (await until(lambda: p.server.results))[0]["thought_signature"] == "c2ln"


async def test_a_function_that_it_runs_itself_is_waited_for(session):
    p = await session(FakeDeepgram, hosted_tools=[HOSTED])
    await p.server.call_tools(("a", "hours", {}), client_side=False)
    await p.server.send({"type": "FunctionCallResponse", "name": "hours", "content": "9 to 5"})
    await p.server.speak(100)
    await p.caught_up()
    assert p.of(model.Working) and not p.of(model.ToolCalled)
    assert p.responses() == ["started", "completed"]


async def test_a_function_of_its_own_that_gets_no_answer_ends_its_response(session, monkeypatch):
    monkeypatch.setattr("bridge.models.base.cascade.STALLED_AUDIO_GAP_S", 0.05)
    p = await session(FakeDeepgram, hosted_tools=[HOSTED])
    await p.server.call_tools(("a", "hours", {}), client_side=False)
    await p.server.send({"type": "FunctionCallResponse", "name": "hours", "content": "9 to 5"})
    assert await p.event(model.ResponseEnded) == model.ResponseEnded("completed")


async def test_it_is_kept_alive_and_billed_while_no_audio_flows(session, monkeypatch):
    monkeypatch.setattr(DeepgramSession, "beat_s", 0.02)
    p = await session(FakeDeepgram)
    await until(lambda: p.server.keep_alives >= 2)
    assert (await p.event(model.Usage)).billed_seconds > 0


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("FAILED_TO_THINK", Fault.BAD_RESPONSE),
        ("FAILED_TO_SPEAK", Fault.BAD_RESPONSE),
        ("MAXIMUM_SESSION_LENGTH_REACHED", Fault.DROPPED),
    ],
)
async def test_an_error_ends_the_session(session, code, fault):
    p = await session(FakeDeepgram)
    await p.server.error(code, "It went wrong.")
    assert await p.event(model.Failed) == model.Failed(fault, f"{code}: It went wrong.")


async def test_refused_settings_are_final_and_are_not_quoted(harness):
    fake = await harness.fake(FakeDeepgram)
    fake.setup_error = ("UNPARSABLE_CLIENT_MESSAGE", 'No match: {"authorization": "secret"}')
    failure = model.Failed(Fault.REJECTED, "UNPARSABLE_CLIENT_MESSAGE: No match")
    assert (await Probe.open(harness, fake)).events == [failure]
