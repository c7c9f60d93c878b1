"""Greetings, goodbyes, transfers, and the timers that end a call."""

import pytest

from bridge.audio.clips import Clip, shipped_clip
from bridge.audio.formats import MULAW
from bridge.call.events import ModelFailed
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from bridge.legs.line import ControlError, TransferOutcome
from bridge.legs.model import Failed, Fault
from tests.call.test_playout import on_every_network
from tests.support import tone

END = ("a", "end_call", {})
DESK = {"transfers": {"desk": {"to": "+12025550103"}}}
TO_DESK = ("a", "transfer_call", {"destination": "desk", "summary": "Wants a\r\nrefund."})


def wait_for_end(story, most_ms=60_000):
    for _ in range(most_ms // 10):
        if story.call.ended:
            break
        story.wait(10)
    return story.call.end_reason


def test_the_greeting_is_asked_for_before_the_stream_opens(begin):
    story = begin(line=None, speak_first=True, greeting={"text": "Harbour Dental."})
    assert story.model.prompts == [prompts.greet_with("Harbour Dental.")]


def test_a_model_that_takes_no_text_is_not_asked_to_greet(begin):
    story = begin(speak_first=True, traits={"takes_text": False})
    story.wait(10_000)
    assert story.model.prompts == [] and not story.seen(ModelFailed)


@pytest.mark.parametrize("says_hello", [True, False])
def test_whoever_answers_our_call_may_speak_first(begin, says_hello):
    story = begin(speak_first=True, facts={"outbound": True})
    story.wait(500)
    story.caller_says(500 * says_hello)
    story.wait(2000)
    assert story.model.prompts == ([] if says_hello else [prompts.GREET])


@pytest.mark.parametrize("answered_by", ["machine", "screener", "unknown"])
def test_no_model_is_opened_until_a_call_of_ours_is_answered_nor_for_voicemail(begin, answered_by):
    story = begin(line=None, facts={"outbound": True})
    story.wait(30_000)
    assert story.models == []
    story.call.facts.answered_by = answered_by
    story.call.answered()
    if answered_by == "machine":
        assert story.call.end_reason is EndReason.MACHINE and story.models == []
    else:
        assert answered_by in story.model.spec.instructions


@on_every_network
def test_the_goodbye_is_heard_to_its_end(begin, line):
    story = begin(line=line)
    story.wait(500)
    story.model.speaks(4000, tools=[END])
    assert wait_for_end(story, 6500) is EndReason.AGENT_HUNG_UP
    assert story.line.heard_ms == 4000 and story.model.prompts == []
    story.wait(10)
    assert story.hang_ups == 1 and story.line.closed


def test_a_goodbye_that_was_not_said_is_asked_for(begin):
    story = begin()
    story.model.calls(END)
    story.wait(1000)
    assert story.model.prompts == [prompts.GOODBYE] and not story.call.ended
    story.model.speaks(1000)
    assert wait_for_end(story) and story.line.heard_ms == 1000


def test_a_model_that_goes_on_by_itself_is_given_time_for_its_goodbye(begin):
    story = begin(traits={"continues_after_tools": True})
    story.model.calls(END)
    story.wait(1500)
    story.model.speaks(1000)
    assert wait_for_end(story) and story.line.heard_ms == 1000 and story.model.prompts == []


def test_the_caller_can_cancel_the_hang_up_by_speaking(begin):
    story = begin()
    story.model.speaks(2000, tools=[END])
    story.wait(1850)
    story.caller_says(500)
    story.model.hears_speech()
    story.model.ends_turn("One more thing.")
    story.model.speaks(1000)
    story.wait(10_000)
    assert not story.call.ended


def test_a_cough_does_not_cancel_it(begin):
    story = begin()
    story.model.speaks(2000, tools=[END])
    story.wait(1000)
    story.caller_says(200)
    assert wait_for_end(story, 3000) is EndReason.AGENT_HUNG_UP


def test_a_goodbye_that_never_ends_is_capped(begin):
    story = begin()
    story.model.speaks(120_000, tools=[END])
    assert wait_for_end(story, 46_000) is EndReason.AGENT_HUNG_UP


def test_a_model_that_drops_during_its_goodbye_is_not_brought_back(begin):
    story = begin()
    story.model.speaks(2000, tools=[END])
    story.model.emit(Failed(Fault.DROPPED))
    assert wait_for_end(story, 2500) is EndReason.AGENT_HUNG_UP
    assert story.line.heard_ms == 2000


def test_a_silent_caller_is_prompted_and_then_bid_goodbye(begin):
    story = begin()
    story.model.speaks(10_000)
    story.wait(24_900)
    assert story.model.prompts == []
    story.wait(200)
    story.model.speaks(1000)
    story.wait(16_100)
    assert story.model.prompts == [prompts.STILL_THERE, prompts.GOODBYE_SILENT]
    story.model.speaks(1000)
    assert wait_for_end(story) is EndReason.SILENCE and story.line.heard_ms == 12_000


def test_a_caller_who_answers_the_prompt_starts_afresh(begin):
    story = begin()
    for _ in range(3):
        story.wait(15_300)
        story.model.speaks(100)
        story.model.hears_speech()
        story.model.ends_turn("Yes.")
        story.model.speaks(100)
    assert story.model.prompts == [prompts.STILL_THERE] * 3


def test_recordings_stand_in_for_a_model_that_takes_no_text(begin):
    story = begin(traits={"takes_text": False})
    assert wait_for_end(story) is EndReason.SILENCE
    assert story.line.heard == shipped_clip("still-there").audio + shipped_clip("goodbye").audio


def test_nothing_blocks_the_time_limit(begin):
    story = begin(silence={"prompt_after_s": 0}, recovery={"mute_s": 9999})
    story.sends_frames = False
    story.wait(3_591_000)
    assert story.model.prompts == [prompts.GOODBYE_FORCED]
    story.model.speaks(60_000, finish=False)
    story.model.hears_speech()
    story.wait(9100)
    assert story.call.end_reason is EndReason.TIME_LIMIT


def test_a_forced_goodbye_is_waited_for_and_heard_to_its_end(begin):
    story = begin()
    story.call.end_politely(EndReason.SHUTDOWN)
    story.wait(1500)
    assert not story.call.ended
    story.model.speaks(2000)
    assert wait_for_end(story) is EndReason.SHUTDOWN and story.line.heard_ms == 2000


def test_a_stream_that_never_comes_ends_the_call(begin):
    story = begin(line=None)
    assert wait_for_end(story, 15_100) is EndReason.NO_STREAM and story.model.closed


def test_the_announcement_plays_out_and_a_transferred_call_is_not_hung_up(begin):
    story = begin(**DESK)
    story.model.speaks(2000, tools=[TO_DESK])
    story.wait(1900)
    assert story.transfers == []
    story.wait(200)
    assert story.transfers[0].summary == "Wants a refund."
    story.call.on_line_closed(EndReason.CALLER_HUNG_UP)
    story.wait(24_000)
    story.transfer_outcome.set_result(TransferOutcome.CONNECTED)
    assert wait_for_end(story) is EndReason.TRANSFERRED
    story.wait(100)
    assert story.hang_ups == 0 and story.model.prompts == []


def test_if_nobody_answers_the_caller_returns_to_an_agent_who_knows_why(begin):
    story = begin(**DESK)
    story.model.speaks(100, tools=[TO_DESK])
    story.wait(200)
    story.call.on_line_closed(EndReason.CALLER_HUNG_UP)
    story.wait(25_000)
    story.transfer_outcome.set_result(TransferOutcome.NO_ANSWER)
    story.wait(10)
    assert "no answer" in story.model.prompts[0]
    story.model.speaks(1000)
    story.connect()
    story.wait(1100)
    assert story.line.heard_ms == 1000 and len(story.models) == 1
    story.caller_says(question := tone(700, 300))
    story.wait(100)
    assert question in story.model.heard


@pytest.mark.parametrize("fault", ["refused", "no outcome"])
def test_a_transfer_that_the_carrier_botches_counts_as_failed(begin, fault):
    story = begin(**DESK)
    story.model.speaks(100, tools=[TO_DESK])
    if fault == "refused":
        story.transfer_outcome.set_exception(ControlError("HTTP 500"))
    story.wait(200 if fault == "refused" else 48_200)
    assert "failed" in story.model.prompts[0] and not story.call.ended


def test_only_named_destinations_can_be_reached(begin):
    story = begin(**DESK)
    story.model.speaks(100, tools=[("a", "transfer_call", {"destination": "+19005550100"})])
    story.wait(1000)
    assert "desk" in story.model.results[0][1]["error"] and story.transfers == []


def test_a_greeting_file_takes_the_models_place(begin):
    story = begin(speak_first=None, greeting={"file": Clip(notice := tone(900, 1000), MULAW)})
    story.wait(2000)
    assert story.line.heard == notice and story.model.prompts == []


def test_end_call_does_not_take_the_place_of_a_transfer(begin):
    story = begin(**DESK)
    story.model.speaks(1000, tools=[TO_DESK, ("b", "end_call", {})])
    story.transfer_outcome.set_result(TransferOutcome.CONNECTED)
    assert wait_for_end(story) is EndReason.TRANSFERRED


@pytest.mark.parametrize("reports_turns", [True, False])
def test_a_turn_that_a_transfer_cuts_short_brings_no_nudge_and_no_fault(begin, reports_turns):
    story = begin(traits={"reports_turns": reports_turns}, **DESK)
    story.model.calls(TO_DESK)
    story.model.speaks(2000)
    story.wait(1000)
    story.model.hears_words()
    story.wait(300)
    story.call.on_line_closed(EndReason.CALLER_HUNG_UP)
    story.wait(20_000)
    assert story.transfers and not story.seen(ModelFailed)
    assert story.model.prompts == [prompts.ANNOUNCE_TRANSFER]


def test_speaking_cancels_the_hang_up_on_a_model_that_reports_no_turns(begin):
    story = begin(traits={"reports_turns": False, "continues_after_tools": True})
    story.model.speaks(500, tools=[END])
    story.wait(800)
    story.caller_says(1000)
    story.wait(800)
    story.model.speaks(1000, "Of course, what is it?")
    story.wait(5000)
    assert not story.call.ended


def test_and_with_manual_turns(begin):
    story = begin(turns={"ended_by": "silence"}, barge_in={"mode": "model"})
    story.model.speaks(1000, tools=[END])
    story.wait(500)
    story.caller_says(1000)
    story.wait(2000)
    assert not story.call.ended and story.model.turn_steps == ["start", "commit"]


def test_a_caller_comes_back_from_a_transfer_with_no_turn_open(begin):
    story = begin(turns={"ended_by": "key"}, **DESK)
    story.model.calls(TO_DESK)
    story.model.speaks(2000)
    story.caller_presses("*")
    story.wait(5000)
    story.transfer_outcome.set_result(TransferOutcome.BUSY)
    story.wait(100)
    assert story.model.turn_steps == ["start", "clear"]
    assert story.model.prompts == [
        prompts.ANNOUNCE_TRANSFER,
        prompts.transfer_failed("desk", "busy"),
    ]


@pytest.mark.parametrize("tool", [END, TO_DESK])
def test_a_model_that_only_repeats_its_tool_is_asked_for_last_words_once(begin, tool):
    story = begin(**DESK)
    story.transfer_outcome.set_result(TransferOutcome.CONNECTED)
    story.model.calls(tool)
    story.model.calls(("again", *tool[1:]))
    assert wait_for_end(story, 5000) and len(story.model.prompts) == 1
    assert story.line.heard == shipped_clip("goodbye" if tool is END else "transferring").audio


def test_a_call_that_ends_for_silence_says_so_though_the_model_calls_end_call(begin):
    story = begin(silence={"prompts": 0})
    story.wait(15_100)
    story.model.speaks(1000, tools=[END])
    assert wait_for_end(story) is EndReason.SILENCE


def test_a_forced_goodbye_overrules_one_that_the_caller_could_cancel(begin):
    story = begin()
    story.model.speaks(5000, tools=[END])
    story.call.end_politely(EndReason.SHUTDOWN)
    story.model.speaks(2000)
    story.caller_says(1500)
    assert wait_for_end(story, 1000) is EndReason.SHUTDOWN


def test_a_carrier_that_is_slow_to_take_a_transfer_brings_the_holding_sound(begin):
    story = begin(**DESK)
    story.model.speaks(1000, tools=[TO_DESK])
    story.wait(2400)
    assert story.transfers and not story.line.sounding
    for _ in range(8):
        story.wait(1000)
        assert story.line.sounding


def test_recordings_announce_a_transfer_and_its_failure_for_a_model_without_text(begin):
    story = begin(traits={"takes_text": False}, keypad={"actions": {"0": "transfer:desk"}}, **DESK)
    story.transfer_outcome.set_result(TransferOutcome.BUSY)
    story.caller_presses("0")
    story.wait(12_000)
    clips = [shipped_clip(name).audio for name in ("transferring", "transfer-failed")]
    assert story.line.heard == b"".join(clips) and not story.call.ended


def test_a_shutdown_during_a_transfer_that_fails_is_not_forgotten(begin):
    story = begin(**DESK)
    story.model.speaks(100, tools=[TO_DESK])
    story.wait(500)
    story.call.end_politely(EndReason.SHUTDOWN)
    story.transfer_outcome.set_result(TransferOutcome.BUSY)
    story.wait(100)
    story.model.speaks(500)
    assert wait_for_end(story, 1000) is EndReason.SHUTDOWN


@pytest.mark.parametrize(("options", "heard_ms"), [({}, 3000), ({"protected": False}, 500)])
def test_a_recorded_greeting_is_protected_unless_the_config_says_not(begin, options, heard_ms):
    story = begin(greeting={"file": Clip(tone(900, 3000), MULAW)} | options)
    story.wait(500)
    story.model.hears_words("Hello?")
    story.wait(3000)
    assert story.line.heard_ms == pytest.approx(heard_ms, abs=5)


@pytest.mark.parametrize("stall_ms", [3000, 10_000])
def test_a_line_that_stalls_as_the_goodbye_starts_still_plays_all_of_it(begin, stall_ms):
    story = begin()
    story.wait(1000)
    story.line.down.stall(stall_ms)
    story.model.speaks(2000, tools=[END])
    assert wait_for_end(story) is EndReason.AGENT_HUNG_UP and story.line.heard_ms == 2000


def test_a_freeze_fails_no_model_whose_answer_was_waiting(begin):
    story = begin(speak_first=True)
    story.loop.now += 15
    story.wait(100)
    story.model.speaks(1000)
    story.wait(5000)
    assert not story.seen(ModelFailed) and story.line.heard_ms == 1000
