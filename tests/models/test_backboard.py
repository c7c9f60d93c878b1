"""Backboard's settings, threads, formats and the end of a session."""

import inspect

import pytest
from aiohttp import web
from backboard import BackboardClient

from bridge.call.events import ModelFailed, ModelReady
from bridge.config import ConfigError
from bridge.legs.model import Expiring, Fault, Notice, PastTurn, SessionSpec, Usage
from bridge.legs.tools import ToolSpec
from bridge.models.backboard import session as backboard_session
from bridge.models.base.trial import try_session
from tests.fakes.backboard import ASSISTANT_ID, FakeBackboard, FakeBackboardGoogle
from tests.support import http_server, tone_ms, until


def backboard(**habits):
    return type("Habitual", (FakeBackboard,), habits)


def problems(bridge):
    return [(notice.kind, notice.detail) for notice in bridge.events(Notice) if not notice.routine]


def the_call(bridge):
    (call,) = bridge.service.switchboard.calls.values()
    return call


def settings_of(bridge):
    return bridge.config().agents["default"].model


@pytest.mark.parametrize(
    ("agent", "model", "key"),
    [
        ({}, {"name": "gpt-realtime-mini"}, "name"),
        ({}, {"thread_id": "t-1"}, "thread_id"),
        ({}, {"options": {"thread_id": "t-1"}}, "options.thread_id"),
        ({}, {"options": {"provider_options": {"instructions": "x"}}}, "instructions"),
        ({}, {"transcriber": True}, "transcriber"),
        ({}, {"memory": "on"}, "memory"),
        ({}, {"saved_tools": True}, "saved_tools"),
        ({}, {"memory": "Auto", "memory_pro": "Auto"}, "memory_pro"),
        ({}, {"turn_detection": {"create_response": False}}, "create_response"),
        ({}, {"name": "google/x", "transcriber": False}, "transcriber"),
        ({}, {"name": "other/x", "voice": "cedar"}, "voice"),
        ({"turns": {"ended_by": "key"}}, {"name": "google/x"}, "turns.ended_by"),
    ],
)
async def test_what_it_cannot_honour_is_refused_by_name(harness, agent, model, key):
    with pytest.raises(ConfigError, match=rf"\.{key}\b"):
        await harness.bridge(FakeBackboard, agent=agent, model=model)


async def test_native_settings_go_where_the_provider_reads_them(harness):
    options = {"provider_options": {"audio": {"output": {"speed": 1.1}}}}
    model = {"voice": "cedar", "transcriber": False, "memory": "readonly", "options": options}
    model["turn_detection"] = {"type": "semantic_vad"}
    _, session = await (await harness.bridge(FakeBackboard, model=model)).call()
    assert session.setup["memory"] == "Readonly"
    assert session.setup["provider_options"]["audio"] == {
        "input": {"transcription": None, "turn_detection": {"type": "semantic_vad"}},
        "output": {"voice": "cedar", "speed": 1.1},
    }


async def test_callers_share_nothing_by_default(harness, logs):
    agent = {"end_call": False}
    bridge = await harness.bridge(FakeBackboard, agent=agent, model={"assistant_id": "a-1"})
    for _ in range(2):  # from the same number
        phone, model = await bridge.call()
        assert model.setup["memory"] == "off" and model.setup["tools"] == []
        assert "thread_id" not in model.setup and model.texts == []
        await model.end_turn("My name is private.")
        await phone.hang_up()
    ids = [{"thread_id": f"thread-{n}", "assistant_id": "a-1"} for n in (1, 2)]
    assert [notice.data for notice in bridge.events(Notice)] == ids
    assert not [line for line in logs if line["log_level"] == "warning" or "thread-" in str(line)]


async def test_the_users_hook_continues_a_thread_for_one_call(harness):
    answers = [{"thread_id": "earlier"}, {}]

    async def hook(request):
        return web.json_response(answers.pop(0))

    address = await harness.stack.enter_async_context(http_server(hook))
    hooks = {"call_start": {"url": f"http://{address}"}}
    bridge = await harness.bridge(FakeBackboard, model={"assistant_id": "a-1"}, hooks=hooks)
    (_, first), (_, second) = await bridge.call(), await bridge.call()
    assert first.setup["thread_id"] == "earlier" and "assistant_id" not in first.setup
    assert "thread_id" not in second.setup


@pytest.mark.parametrize("expires", [True, False])
async def test_a_call_goes_on_in_its_own_thread(harness, expires, monkeypatch):
    monkeypatch.setattr("bridge.call.rules.recovery._MIN_SESSION_S", 0)
    bridge = await harness.bridge(FakeBackboard, agent={"instructions": "Take bookings."})
    _, first = await bridge.call()
    await first.end_turn("A table for two.")
    await until(lambda: first.heard)
    if expires:
        the_call(bridge).on_model_event(Expiring(0))
    else:
        await first.emit("session.ended")
    second = await bridge.provider.session(1)
    assert second.setup == first.setup | {"thread_id": first.thread_id}
    assert first.stopped == expires and second.texts == [("user", "A table for two.")]


async def test_without_a_transcriber_the_thread_is_not_relied_on(harness):
    bridge = await harness.bridge(FakeBackboard, model={"transcriber": False})
    _, first = await bridge.call()
    await first.speak(100, "For which day?")
    await until(bridge.transcript)
    first.drop()
    second = await bridge.provider.session(1)
    await until(lambda: second.texts == [("assistant", "For which day?")])
    assert "thread_id" not in second.setup


@pytest.mark.parametrize("provider", [FakeBackboard, FakeBackboardGoogle])
async def test_another_models_history_is_loaded_without_a_reply(harness, provider):
    bridge = await harness.bridge(provider)
    history = [PastTurn("caller", "A table."), PastTurn("agent", "When?")]
    await try_session(settings_of(bridge), SessionSpec(history=history))
    model = await bridge.provider.session()
    assert model.texts == [("user", "A table."), ("assistant", "When?")]
    assert model.responses_due == 0


@pytest.mark.parametrize(
    ("habits", "fault"),
    [
        ({"setup_error": {"code": "insufficient_credits", "message": "Pay."}}, Fault.NO_QUOTA),
        ({"setup_error": {"code": "billing_hard_limit_reached"}}, Fault.NO_QUOTA),
        ({"setup_error": {"message": "Unknown model."}}, Fault.REJECTED),
        ({"begin_changes": {"input_format": None}}, Fault.REJECTED),
        *(
            ({"begin_changes": {"output_format": stated}}, Fault.REJECTED)
            for stated in (
                {"encoding": "opus", "sample_rate": 24000},
                {"encoding": "pcm16", "sample_rate": 24001},
                {"encoding": "pcm16", "sample_rate": 24000, "channels": 2},
            )
        ),
    ],
)
async def test_a_session_that_cannot_work_fails_at_once(harness, habits, fault):
    bridge = await harness.bridge(backboard(**habits))
    assert (await try_session(settings_of(bridge), SessionSpec())).fault == fault


async def test_a_delta_is_played_at_the_rate_that_it_states(harness):
    bridge = await harness.bridge(FakeBackboard)
    phone, model = await bridge.call()
    model.output_format = ("pcm", 16000)
    await model.speak(200)
    await until(lambda: tone_ms(phone.played, 500) >= 180)


async def test_what_follows_the_stop_still_reaches_the_observers(harness):
    bridge = await harness.bridge(FakeBackboard)
    phone, model = await bridge.call()
    model.last_words = [
        ("transcript.final", {"role": "user", "item_id": "u", "text": "Thanks, bye."}),
        ("transcript.failed", {}),
        ("error", {"code": "history_incomplete", "message": "Not saved."}),
        ("error", {"code": "billing_pending", "billing": {"charged_usd": "0.25"}}),
    ]
    await phone.hang_up()
    assert await bridge.ending() == "caller_hung_up"
    assert bridge.transcript() == [("caller", "Thanks, bye.")]
    errors = [("model_error", "history_incomplete"), ("model_error", "billing_pending")]
    assert problems(bridge) == [("transcript_failed", ""), *errors]
    assert bridge.events(Usage) == [Usage(charged_usd=0.25)] and not bridge.events(ModelFailed)


async def test_the_wait_for_its_last_event_is_bounded(harness, monkeypatch, logs):
    monkeypatch.setattr(backboard_session.BackboardSession, "close_wait_s", 0.1)
    bridge = await harness.bridge(backboard(answers_stop=False))
    phone, model = await bridge.call()
    await phone.hang_up()
    await bridge.ending()
    await until(lambda: model.stopped and model.closed)
    assert "clean-up failed" not in [line["event"] for line in logs]


async def test_totals_are_not_counted_twice_and_odd_usage_costs_nothing(harness):
    bridge = await harness.bridge(FakeBackboard)
    _, model = await bridge.call()
    tokens = {"input_tokens": 7, "output_tokens": 9}
    for charged in ("0.25", "NaN", None):
        await model.emit("usage", usage=tokens, response_id="r", billing={"charged_usd": charged})
    await model.emit("response.done", usage={"input_tokens": "many"}, billing=[1])
    await model.emit("session.ended", usage=tokens, billing={"charged_usd": "0.75"})
    await bridge.event(ModelReady, 1)
    total = Usage(input_audio_tokens=7, output_audio_tokens=9, charged_usd=0.75)
    assert sum(bridge.events(Usage), Usage()) == total


async def test_media_is_passed_on_and_an_error_is_survived(harness, logs):
    bridge = await harness.bridge(FakeBackboard)
    phone, model = await bridge.call()
    made = {"tool_call_id": "a", "generated_media": [{"url": "https://example.com/private.png"}]}
    await model.emit("media.generated", **made)
    await model.emit("error", message="Could not use 'private words'.")
    await model.speak(100)
    await until(lambda: tone_ms(phone.played, 500) >= 80)
    assert [n.data for n in bridge.events(Notice) if n.kind == "media_generated"] == [made]
    assert problems(bridge) == [("model_error", "")] and "private" not in str(logs)


async def test_the_catalogue_is_consulted(harness):
    bridge = await harness.bridge(FakeBackboard)

    async def verdict():
        finding = await settings_of(bridge).inspect(SessionSpec(), bridge.http)
        assert not finding.fails_calls  # the session is the better witness
        return finding.text

    assert "has it" in await verdict() and "google/gemini-3.8-live" in await verdict()
    bridge.provider.catalogue = ["openai/gpt-realtime-mini"]
    assert 'catalogue; did you mean "openai/gpt-realtime-mini"?' in await verdict()
    bridge.provider.refusal = 401
    assert "could not be read (HTTP 401)" in await verdict()


async def test_the_catalogue_says_what_the_model_can_do(harness):
    bridge = await harness.bridge(backboard(capabilities={"voices": ["cedar"]}))
    finding = await settings_of(bridge).inspect(SessionSpec(), bridge.http)
    assert 'It can do: {"voices":["cedar"]}' in finding.text


async def test_the_transcriber_is_not_left_to_a_default_that_ends(session):
    assert (await session(FakeBackboard)).server.transcriber == "gpt-transcribe"


async def test_it_has_as_long_to_connect_as_its_sdk_gives_it(harness):
    sdk_s = inspect.signature(BackboardClient.connect_realtime).parameters["timeout"].default
    assert settings_of(await harness.bridge(FakeBackboard)).connect_timeout_s == sdk_s


def saved(*names):
    functions = [{"name": name, "parameters": {"type": "object"}} for name in names]
    return backboard(saved_tools=[{"type": "function", "function": each} for each in functions])


WITH_SAVED_TOOLS = {"assistant_id": ASSISTANT_ID, "saved_tools": True}


async def test_a_saved_tool_is_run_by_the_agents_tool_of_that_name(harness):
    async def backend(request):
        return web.json_response([4])

    address = await harness.stack.enter_async_context(http_server(backend))
    agent = {"tools": [{"name": "find", "description": "Find.", "url": f"http://{address}"}]}
    bridge = await harness.bridge(saved("find", "book"), agent=agent, model=WITH_SAVED_TOOLS)
    _, model = await bridge.call()
    assert model.tool_names == ["find", "book"]
    await model.call_tools(("a", "find", {}))
    assert await until(lambda: model.tool_results) == [("a", [4])]


async def test_saved_tools_are_compared_with_the_agents(harness):
    bridge = await harness.bridge(saved("find", "book"), model=WITH_SAVED_TOOLS)

    async def finding(*names, **changes):
        spec = SessionSpec(tools=[ToolSpec(name, "", {}) for name in names])
        return await settings_of(bridge).model_copy(update=changes).inspect(spec, bridge.http)

    assert not (await finding("find", "book")).fails_calls
    unequal = await finding("find", "end_call")
    assert unequal.fails_calls
    assert "no tool to run the saved book" in unequal.text and "end_call" in unequal.text
    assert "tools could not be read (HTTP 404)" in (await finding(assistant_id="a/../b")).text
