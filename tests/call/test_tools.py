"""Each tool call gets one answer, and no effect is doubled."""

import asyncio
import itertools

import pytest

from bridge.call.events import CallClosed, ModelFailed, ToolFinished
from bridge.legs import model as said
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from bridge.legs.tools import ToolError, ToolSpec
from tests.call.test_closing import DESK
from tests.call.test_recovery import caller_asks


def tool(name, takes_ms=0, fails=(), **options):
    runs = itertools.count(1)

    async def run(**arguments):
        number = next(runs)
        await asyncio.sleep(takes_ms / 1000)
        if number in fails:
            raise ToolError("No luck.")
        return {"run": number}

    return ToolSpec(name, "", {}, **options), run


def run_in_turn(story, *calls):
    for number, (name, arguments) in enumerate(calls):
        story.model.calls((f"c{number}", name, arguments))
        story.wait(100)
    return [output for _, output in story.model.results]


def test_a_tool_survives_barge_in(begin):
    story = begin(tools=[tool("find", 1000)])
    story.model.speaks(3000, tools=[("a", "find", "{}")])
    story.wait(300)
    story.model.hears_speech()
    story.wait(1000)
    assert story.model.results == [("a", {"run": 1})]


def test_a_repeated_call_id_is_run_and_answered_once(begin):
    story = begin(tools=[tool("find")])
    story.model.calls(("a", "find", {}), ("a", "find", {}))
    story.wait(100)
    assert len(story.model.results) == len(story.tool_requests) == 1


@pytest.mark.parametrize(
    "request_",
    [
        ("other", {}),
        ("find", "{"),
        ("find", "[1]"),
        ("find", "[" * 99_999),
        ("find", {"invalid": 1}),
    ],
    ids=["undeclared", "not JSON", "no object", "too deep", "against the schema"],
)
def test_a_bad_call_gets_an_error_and_runs_nothing(begin, request_):
    story = begin(tools=[tool("find")])
    (output,) = run_in_turn(story, request_)
    assert output.keys() == {"error"} and story.tool_requests == []


def test_a_slow_tool_brings_the_holding_sound_and_at_its_deadline_an_error(begin):
    story = begin(tools=[tool("find", 133_000, timeout_s=12)])
    story.model.calls(("a", "find", {}))
    story.wait(1400)
    assert not story.line.sounding
    story.wait(200)
    for _ in range(10):
        assert story.line.sounding
        story.wait(1000)
    story.wait(500)
    assert "12 s" in story.model.results[0][1]["error"] and not story.seen(ModelFailed)
    story.line.sent.clear()
    story.model.speaks(b"\x01" * 800)
    story.wait(3000)
    assert story.line.sent == [b"\x01" * 800] and story.line.heard.endswith(b"\x01" * 800)


def test_the_holding_sound_waits_for_the_agent_to_finish(begin):
    story = begin(tools=[tool("find", 9000)])
    story.model.speaks(reply := b"\x01" * 8 * 4000, tools=[("a", "find", {})])
    story.wait(4500)
    assert story.line.heard.startswith(reply) and story.line.sounding


def test_a_cancelled_call_stops_and_gets_no_answer(begin):
    story = begin(tools=[tool("find", 1000)])
    story.model.calls(("a", "find", {}), ("b", "find", {}))
    story.wait(100)
    story.model.emit(said.ToolsCancelled(["a"]))
    story.wait(2000)
    assert [call_id for call_id, _ in story.model.results] == ["b"]
    assert [event.outcome for event in story.seen(ToolFinished)] == ["cancelled", "ok"]


def effects(*names, **options):
    return [tool(name, side_effects=True, **options) for name in names]


def test_a_repeat_is_not_run_and_the_model_is_told_so_with_all_that_followed(begin):
    story = begin(tools=[*effects("book", "text"), tool("find")])
    calls = [("book", '{"a": 1, "b": 2.0}'), ("find", {}), ("text", {"to": "Ann"})]
    told = run_in_turn(story, *calls, ("book", {"b": 2, "a": 1}))[-1]
    assert [request.name for request in story.tool_requests] == ["book", "find", "text"]
    assert "do_again" in told["not_run"] and told["earlier_result"] == {"run": 1}
    assert told["side_effects_since"] == [
        {"tool": "text", "arguments": {"to": "Ann"}, "result": {"run": 1}}
    ]
    assert story.seen(ToolFinished)[-1].outcome == "repeated"


def test_one_more_cola_runs_with_do_again_which_the_tool_never_sees(begin):
    story = begin(tools=[*effects("add"), tool("find")])
    cola = {"item": "cola"}
    calls = [cola, cola | {"do_again": False}, cola | {"do_again": True}, cola]
    outputs = run_in_turn(story, *(("add", each) for each in calls))
    assert outputs[2] == outputs[3]["earlier_result"] == {"run": 2} and "not_run" in outputs[1]
    assert [request.arguments for request in story.tool_requests] == [cola, cola]
    assert len({request.idempotency_key for request in story.tool_requests}) == 2
    declared = [list(spec.parameters.get("properties", ())) for spec in story.model.spec.tools]
    assert declared[:2] == [["do_again"], []]


def test_a_repeat_waits_for_the_first_if_that_is_still_running(begin):
    story = begin(tools=effects("book", takes_ms=1000))
    run_in_turn(story, ("book", {}), ("book", {}))
    story.wait(2000)
    first, second = (output for _, output in story.model.results)
    assert first == second["earlier_result"] and second["side_effects_since"] == []


def test_a_hang_up_lets_a_side_effect_finish_and_cancels_the_rest(begin):
    story = begin(tools=[*effects("book", takes_ms=15_000, timeout_s=20), tool("find", 2000)])
    story.model.calls(
        ("a", "book", {"day": 1}), ("b", "find", {"day": 2}), ("c", "book", {"day": 1})
    )
    story.wait(500)
    story.call.end(EndReason.CALLER_HUNG_UP)
    story.wait(14_000)
    assert not story.seen(CallClosed) and story.model.closed
    story.wait(1000)
    finished = [(e.name, e.outcome, e.arguments["day"]) for e in story.seen(ToolFinished)]
    assert finished == [("find", "cancelled", 2), ("book", "cancelled", 1), ("book", "ok", 1)]
    assert isinstance(story.events[-1], CallClosed)


def test_but_no_longer_than_its_timeout(begin):
    story = begin(tools=effects("book", takes_ms=99_000, timeout_s=3))
    story.model.calls(("a", "book", {}))
    story.wait(500)
    story.call.end(EndReason.CALLER_HUNG_UP)
    story.wait(2600)
    assert story.seen(ToolFinished)[0].outcome == "timeout" and story.seen(CallClosed)


def test_a_side_effect_that_the_provider_withdraws_finishes_and_is_reported(begin):
    story = begin(tools=effects("book", takes_ms=1000))
    story.model.calls(("a", "book", {}))
    story.wait(100)
    story.model.emit(said.ToolsCancelled(["a"]))
    story.wait(1000)
    assert story.model.results == [] and '{"run": 1}' in story.model.prompts[0]


def test_a_failed_booking_is_tried_again_under_the_same_key(begin):
    story = begin(tools=[tool("book", fails=[1], side_effects=True)])
    assert run_in_turn(story, ("book", {}), ("book", {})) == [{"error": "No luck."}, {"run": 2}]
    assert len({request.idempotency_key for request in story.tool_requests}) == 1


def test_a_tool_without_side_effects_runs_every_time(begin):
    story = begin(tools=[tool("find")])
    assert run_in_turn(story, ("find", {}), ("find", {})) == [{"run": 1}, {"run": 2}]


def test_too_many_at_once_are_refused(begin):
    story = begin(tools=[tool("find", 1000)])
    story.model.calls(*((f"c{number}", "find", {}) for number in range(20)))
    story.wait(2000)
    assert len(story.tool_requests) == 16 and len(story.model.results) == 20


def test_a_result_reaches_the_session_that_took_over_and_the_tool_is_not_run_twice(begin):
    story = begin(tools=[tool("book", 1000, side_effects=True)])
    story.model.calls(("a", "book", {}))
    story.wait(100)
    story.model.emit(said.Failed(said.Fault.DROPPED))
    story.wait(1000)
    assert "still running" in story.model.spec.history[-1].text
    assert story.model.results == [] and '{"run": 1}' in story.model.prompts[0]
    assert run_in_turn(story, ("book", {}))[0]["earlier_result"] == {"run": 1}


@pytest.mark.parametrize("can", [True, False])
def test_digits_are_sent_where_the_line_allows_it(begin, can):
    story = begin(keypad={"send": True}, line={"sends_digits": can})
    outputs = run_in_turn(
        story, ("send_digits", {"digits": "12#"}), ("send_digits", {"digits": "x"})
    )
    assert story.line.digits == ("12#" if can else "")
    assert [isinstance(output, dict) for output in outputs] == [not can, True]


def test_a_model_that_goes_mute_after_sending_digits_is_not_at_fault(begin):
    story = begin(keypad={"send": True}, line={"sends_digits": True})
    run_in_turn(story, ("send_digits", {"digits": "1"}))
    story.wait(10_000)
    assert not story.seen(ModelFailed)


def test_a_slow_tool_after_a_quick_one_does_not_make_the_model_mute(begin):
    story = begin(tools=[tool("quick"), tool("slow", 9500)])
    story.model.speaks(0, tools=[("a", "quick", {})], finish=False)
    story.wait(200)
    story.model.emit(said.ToolCalled("b", "slow", {}))
    story.model.emit(said.ResponseEnded())
    story.wait(9500 + 7000)
    assert len(story.models[0].results) == 2 and not story.seen(ModelFailed)
    story.wait(1100)
    assert story.seen(ModelFailed)


@pytest.mark.parametrize("arguments", ['{"name": "\\ud83d"}', '{"amount": NaN}'])
def test_arguments_that_no_endpoint_could_be_sent_go_back_to_the_model(begin, arguments):
    story = begin(tools=[tool("find")])
    assert run_in_turn(story, ("find", arguments)) == [
        {"error": "The arguments are not valid JSON."}
    ]


def test_a_reply_that_stalls_while_a_tool_runs_brings_the_holding_sound(begin):
    story = begin(tools=[tool("find", 11_000, timeout_s=12)])
    story.model.speaks(2000, tools=[("a", "find", {})], finish=False)
    story.wait(3700)
    for _ in range(7):
        assert story.line.sounding
        story.wait(1000)


@pytest.mark.parametrize("arguments", [{}, {"invalid": 1}], ids=["runs", "errors"])
def test_after_ten_rounds_in_one_turn_the_model_must_speak(begin, arguments):
    story = begin(tools=[tool("find")])
    caller_asks(story)
    sounding = []
    for number in range(11):
        story.wait(350)
        assert story.model.demands == (number == 10)
        story.model.calls((f"c{number}", "find", arguments))
        story.wait(1)
        sounding.append(story.line.sounding)
    assert len(story.tool_requests) == (0 if arguments else 10)
    assert "Speak to the caller" in story.model.results[-1][1]["error"]
    assert sounding == [False] * 3 + [True] * 8  # from 1.5 s after the last word
    story.model.speaks(500)
    story.wait(1000)
    caller_asks(story)
    story.model.calls(("next", "find", {}))
    story.wait(1)
    assert story.seen(ToolFinished)[-1].outcome == "ok"


@pytest.mark.parametrize("says_ms", [0, 200])
def test_a_model_that_goes_on_calling_tools_even_so_is_replaced(begin, says_ms):
    story = begin(tools=[tool("find")])
    for number in range(14):
        assert not story.seen(ModelFailed)
        story.model.speaks(says_ms, tools=[(f"c{number}", "find", {})])
        story.wait(350)
    assert len(story.tool_requests) == 10 and len(story.models) == 2


def test_one_quick_tool_brings_no_holding_sound(begin):
    story = begin(tools=[tool("find", 300)])
    caller_asks(story)
    story.wait(1500)
    story.model.calls(("a", "find", {}))
    story.wait(1000)
    assert story.line.sent == []


def test_a_result_that_came_during_a_reconnection_is_known_to_every_later_session(begin):
    story = begin(tools=effects("book", takes_ms=500))
    story.model.calls(("a", "book", {}))
    story.ready_ms = 1000
    for _ in range(2):  # the first of them never gets ready
        story.model.emit(said.Failed(said.Fault.DROPPED))
        story.wait(700)
    story.wait(500)
    assert '{"run": 1}' not in str(story.model.spec.history)
    assert '{"run": 1}' in story.model.prompts[0]
    story.model.emit(said.Failed(said.Fault.DROPPED))
    story.wait(1100)
    assert '{"run": 1}' in story.model.spec.history[-1].text
    assert story.model.prompts == [prompts.RECONNECTED]


def test_a_resumed_session_is_told_what_its_handle_is_too_old_for(begin):
    story = begin(tools=effects("book"))
    story.model.speaks(500, "Good morning.")
    story.wait(2000)
    story.model.emit(said.Resumable("old"))
    caller_asks(story, "Book it.")
    run_in_turn(story, ("book", {}))
    for _ in range(2):
        story.model.emit(said.Failed(said.Fault.DROPPED))
        story.wait(2000)
        request, result = (turn.text for turn in story.model.spec.since_handle)
        assert request == "Book it." and '{"run": 1}' in result
        story.model.emit(said.Resumable("from before it was told"))


@pytest.mark.parametrize("cut_by", ["words", "key"])
@pytest.mark.parametrize("has_spoken", [True, False])
@pytest.mark.parametrize(
    "request_",
    [
        ("end_call", {}),
        ("transfer_call", {"destination": "desk"}),
        ("send_digits", {"digits": "1"}),
        ("book", {"day": 1}),
    ],
    ids=lambda request: request[0],
)
def test_a_response_that_was_talked_over_does_not_act(begin, request_, has_spoken, cut_by):
    story = begin(tools=effects("book"), keypad={"send": True}, line={"sends_digits": True}, **DESK)
    story.model.speaks(3000 * has_spoken, finish=False)
    story.wait(500)
    story.model.hears_words() if cut_by == "words" else story.caller_presses("1")
    story.model.emit(said.ToolCalled("a", *request_))
    story.model.emit(said.ResponseEnded("cancelled"))
    if cut_by == "words":
        story.model.ends_turn("Wait, no.")
    story.wait(1500)
    story.model.speaks(500)
    story.wait(3000)
    assert not (story.call.ended or story.transfers or story.tool_requests or story.line.digits)
    assert "Not run" in story.model.results[0][1]["error"]
    (finished,) = story.seen(ToolFinished)
    assert (finished.name, finished.arguments, finished.outcome) == (*request_, "cancelled")
