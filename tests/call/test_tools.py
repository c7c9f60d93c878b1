"""Each tool call gets one answer, and no effect is doubled."""

import asyncio
import itertools

import pytest

from bridge.call.events import ModelFailed, ToolFinished
from bridge.legs import model as said
from bridge.legs.tools import ToolError, ToolSpec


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


def test_the_same_booking_is_made_once(begin):
    story = begin(tools=[tool("book", side_effects=True), tool("find")])
    calls = [("book", '{"a": 1, "b": 2}'), ("find", {}), ("book", {"b": 2, "a": 1})]
    assert run_in_turn(story, *calls) == [{"run": 1}] * 3


def test_bookings_that_were_made_together_are_each_made_once(begin):
    story = begin(tools=[tool("book", side_effects=True)])
    for attempt in "ab":
        story.model.calls(*((attempt + day, "book", {"day": day}) for day in ("Mon", "Tue")))
        story.wait(100)
    assert [output["run"] for _, output in story.model.results] == [1, 2, 1, 2]


def test_a_change_that_is_changed_back_runs_again(begin):
    story = begin(tools=[tool("move", side_effects=True)])
    outputs = run_in_turn(story, *(("move", {"to": day}) for day in ("Mon", "Tue", "Mon")))
    assert [output["run"] for output in outputs] == [1, 2, 3]


@pytest.mark.parametrize("by_key", [False, True])
def test_all_that_one_turn_caused_is_done_once_when_a_barge_in_has_it_repeated(begin, by_key):
    story = begin(tools=[tool(name, side_effects=True) for name in ("book", "text", "mail")])
    for attempt, names in enumerate(["book text", "book text mail", "book text mail"]):
        if by_key:
            story.caller_presses("1")
        else:
            story.model.hears_speech()
            story.model.ends_turn()
        for name in names.split():
            story.model.calls((f"{name}{attempt}", name, {}))
            story.wait(100)
    assert len(story.model.results) == 8 and len(story.tool_requests) == 3


def test_what_was_booked_together_with_a_cancellation_can_be_cancelled(begin):
    story = begin(tools=[tool("book", side_effects=True), tool("cancel", side_effects=True)])
    story.model.calls(("a", "cancel", {}), ("b", "book", {}))
    story.wait(100)
    assert run_in_turn(story, ("cancel", {}))[-1] == {"run": 2}


def test_booking_again_after_a_cancellation_in_a_later_turn_books_again(begin):
    story = begin(tools=[tool("book", side_effects=True), tool("cancel", side_effects=True)])
    for call_id, name in enumerate(("book", "cancel", "book")):
        story.model.hears_speech()
        story.model.ends_turn()
        story.model.calls((str(call_id), name, {}))
        story.wait(100)
    assert [request.name for request in story.tool_requests] == ["book", "cancel", "book"]


def test_also_while_the_first_is_still_running(begin):
    story = begin(tools=[tool("book", 1000, side_effects=True)])
    run_in_turn(story, ("book", {}), ("book", {}))
    story.wait(2000)
    assert story.model.results == [("c0", {"run": 1}), ("c1", {"run": 1})]


def test_book_cancel_book_books_again_under_a_new_key(begin):
    story = begin(tools=[tool("book", side_effects=True), tool("cancel", side_effects=True)])
    assert run_in_turn(story, ("book", {}), ("cancel", {}), ("book", {}))[2] == {"run": 2}
    assert len({request.idempotency_key for request in story.tool_requests}) == 3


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
    assert run_in_turn(story, ("book", {})) == [{"run": 1}]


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
