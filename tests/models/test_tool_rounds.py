"""Rounds of tool calls, and the response that must speak instead of calling more."""

import contextlib

import pytest

from bridge.legs.model import Failed, Fault, SpeechStarted, ToolCalled
from bridge.legs.tools import ToolSpec
from bridge.models.base.tool_rounds import MAX_OPEN_CALLS, ToolRounds
from tests.fakes.backboard import FakeBackboard
from tests.fakes.openai import FakeAzure, FakeOpenAI, FakePreview
from tests.fakes.openai_live import FakeLive
from tests.models.test_conformance import providers
from tests.support import until

WITH_A_TOOL = {"tools": [ToolSpec("find", "Find.", {"type": "object"})]}
can_forbid_tools = pytest.mark.parametrize(
    "provider", [FakeOpenAI, FakePreview, FakeAzure, FakeLive, FakeBackboard]
)


def rounds_of(**calls):
    rounds = ToolRounds(pytest.fail)
    for call_id, round_id in calls.items():
        assert rounds.add(call_id, round_id)
    return rounds


def test_a_reply_is_due_once_when_the_whole_round_is_answered():
    rounds = rounds_of(a="first", b="first", c="second")
    assert rounds.answer("a", reply=True) and not rounds.close_answered()
    assert rounds.answer("b", reply=False) and not rounds.close_answered(running="first")
    assert rounds.close_answered() and not rounds.close_answered()
    assert rounds.has_open_calls


def test_results_that_want_no_reply_get_none():
    rounds = rounds_of(a="")
    assert not rounds.is_answered
    assert rounds.answer("a", reply=False) and rounds.is_answered
    assert not rounds.close_answered() and not rounds.is_answered


def test_a_call_is_opened_once_and_answered_once_unless_cancelled():
    rounds = rounds_of(a="", b="")
    assert not rounds.add("a")
    rounds.cancel(["b", "unknown"])
    assert [rounds.answer(call_id, reply=True) for call_id in "aab"] == [True, False, False]


@providers("takes_tools")
async def test_too_many_unanswered_calls_end_the_session(session, provider):
    p = await session(provider, WITH_A_TOOL)
    await p.server.call_tools(*((f"c{n}", "find", {}) for n in range(MAX_OPEN_CALLS)))
    await p.caught_up()
    assert len(p.of(ToolCalled)) == MAX_OPEN_CALLS and not p.of(Failed)
    with contextlib.suppress(ConnectionError):
        await p.server.call_tools(("one more", "find", {}))
    assert (await p.event(Failed)).fault is Fault.BAD_RESPONSE


async def answer_a_call(p, call_id, *, demanding=False):
    responses = p.server.responses_due
    await p.server.call_tools((call_id, "find", {}))
    await p.caught_up()
    if demanding:
        p.model.demand_speech()
    p.model.send_tool_result(call_id, "find", {"table": 4}, reply=True)
    await until(lambda: p.server.responses_due > responses)


@can_forbid_tools
async def test_only_the_response_after_a_demand_may_call_no_tool(session, provider):
    p = await session(provider, WITH_A_TOOL)
    await answer_a_call(p, "a")
    await answer_a_call(p, "b", demanding=True)
    await p.server.speak(100)
    await answer_a_call(p, "c")
    assert p.server.tool_choices == ["auto", "none", "auto"]


@providers("takes_tools")
async def test_a_demand_sends_nothing_that_the_provider_would_refuse(session, provider):
    p = await session(provider, WITH_A_TOOL)
    await answer_a_call(p, "a", demanding=True)
    await p.server.speak(100)
    await until(lambda: p.audio)
    assert not p.server.provider.complaints and not p.of(Failed)


@pytest.mark.parametrize("provider", [FakeOpenAI, FakeBackboard])
async def test_a_demand_waits_with_its_prompt_for_the_running_response(session, provider):
    p = await session(provider, WITH_A_TOOL)
    await p.server.begin_reply()
    await p.server.send_tone(100)
    await p.caught_up()
    p.model.demand_speech()
    p.model.prompt("Speak.")
    await p.server.end_reply("Well.")
    assert await until(lambda: p.server.tool_choices) == ["none"]


async def test_a_demand_survives_a_request_that_has_to_be_repeated(session):
    p = await session(FakeOpenAI, WITH_A_TOOL)
    await answer_a_call(p, "a", demanding=True)
    await p.server.refuse_request("conversation_already_has_active_response")
    await until(lambda: p.server.responses_due == 2)
    assert p.server.tool_choices == ["none", "none"]


@can_forbid_tools
async def test_a_demand_lapses_when_the_caller_speaks(session, provider):
    p = await session(provider, WITH_A_TOOL)
    p.model.demand_speech()
    await p.server.hear_speech()
    await p.server.end_turn("Look again.")
    await p.event(SpeechStarted)
    await until(lambda: getattr(p.server, "tool_choice", "auto") == "auto")
    await answer_a_call(p, "a")
    assert p.server.tool_choices == ["auto"]


@pytest.mark.parametrize(
    ("provider", "options"),
    [
        (FakeLive, {"delegation": {"responses": {"tool_choice": "required"}}}),
        (FakeBackboard, {"provider_options": {"tool_choice": "required"}}),
    ],
)
async def test_the_configured_tool_choice_is_put_back(session, provider, options):
    p = await session(provider, WITH_A_TOOL, options=options)
    await answer_a_call(p, "a", demanding=True)
    await answer_a_call(p, "b")
    assert p.server.tool_choices == ["none", "required"]
