"""A caller is never left in silence by a model that fails."""

import asyncio

import pytest

from bridge.audio.clips import shipped_clip
from bridge.call.events import Answered, ModelFailed, ModelReady
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from bridge.legs.line import TransferOutcome
from bridge.legs.model import (
    Expiring,
    Failed,
    Fault,
    PastTurn,
    ResponseEnded,
    ResponseStarted,
    Resumable,
    Transcribed,
    Usage,
    Working,
)
from bridge.legs.tools import ToolSpec
from tests.call.test_closing import DESK, wait_for_end
from tests.support import speech, tone_ms

DROPPED = Failed(Fault.DROPPED)


def caller_asks(story, text="A table for two.", duration_ms=1000):
    story.caller_says(300)
    story.model.hears_speech()
    story.caller_says(duration_ms - 300)
    story.wait(500)
    story.model.ends_turn(text)


def faults(story):
    return [event.fault for event in story.seen(ModelFailed)]


def test_the_next_session_gets_what_was_heard_and_does_not_greet_again(begin):
    story = begin(speak_first=True)
    story.model.speaks(4000, "one two three four five six seven eight")
    story.wait(2000)
    caller_asks(story)
    story.model.speaks(500, "For which day?")
    story.wait(1000)
    story.model.emit(DROPPED)
    story.wait(3000)
    assert story.model.spec.history == [
        PastTurn("agent", "one two three four"),
        PastTurn("caller", "A table for two."),
        PastTurn("agent", "For which day?"),
    ]
    assert story.model.prompts == [] and set(story.model.heard) == {0xFF}
    assert not story.line.sounding


def test_a_greeting_that_never_came_is_asked_of_the_next_session(begin):
    story = begin(speak_first=True)
    story.model.emit(DROPPED)
    story.wait(10)
    assert story.model.prompts == [prompts.GREET]


def test_the_holding_sound_fills_the_gap_and_the_callers_words_are_kept(begin):
    story = begin()
    story.ready_ms = 4000
    story.model.emit(DROPPED)
    story.wait(100)
    assert story.line.sounding
    story.caller_says(speech())
    story.wait(2000)
    assert speech() in story.model.heard and story.seen(ModelReady)[1].recovered


def test_a_reply_that_was_cut_short_plays_as_far_as_it_got_and_is_continued(begin):
    story = begin()
    story.model.speaks(reply := b"\x01" * 8 * 2000, finish=False)
    story.wait(100)
    story.model.emit(DROPPED)
    story.wait(2000)
    assert story.line.heard.startswith(reply) and story.model.prompts == [prompts.RECONNECTED]


def test_the_old_session_is_not_listened_to_but_its_usage_counts(begin):
    story = begin()
    old = story.model
    old.emit(DROPPED)
    story.wait(10)
    story.line.sent.clear()
    old.speaks(1000, "Late.")
    old.emit(Usage(output_audio_tokens=5))
    assert story.line.sent == [] and story.call.usage.output_audio_tokens == 5


def test_a_mute_model_is_replaced_and_the_question_asked_again_as_audio(begin):
    story = begin()
    caller_asks(story)
    story.wait(3900)
    assert not story.line.sounding
    story.wait(4000)
    assert faults(story) == [] and story.line.sounding
    story.wait(200)
    assert faults(story) == [Fault.MUTE] and story.line.sounding
    assert speech()[:2400] in story.model.heard and story.model.spec.history == []
    story.model.hears_speech()
    story.model.ends_turn("A table for 2.")
    assert [entry.text for entry in story.call.transcript] == ["A table for 2."]


@pytest.mark.parametrize("reports_turns", [True, False])
def test_a_model_that_does_not_even_notice_speech_is_nudged_and_then_replaced(begin, reports_turns):
    story = begin(traits={"reports_turns": reports_turns})
    story.caller_says(400)
    story.wait(4000)
    assert story.model.prompts == [prompts.UNANSWERED]
    story.wait(4400)
    assert faults(story) == [Fault.MUTE]


@pytest.mark.parametrize("model_notices", [True, False])
def test_saying_hello_into_the_silence_does_not_put_the_deadline_off(begin, model_notices):
    story = begin()
    caller_asks(story)
    for _ in range(3):
        story.wait(2200)
        caller_asks(story, "Hello?", 400) if model_notices else story.caller_says(400)
    story.wait(2500)
    assert faults(story)[:1] == [Fault.MUTE]


@pytest.mark.parametrize("reports_turns", [True, False])
def test_a_long_speech_with_pauses_is_no_fault_of_the_models(begin, reports_turns):
    story = begin(traits={"reports_turns": reports_turns})
    if reports_turns:
        story.model.hears_speech()
    for _ in range(20):
        story.caller_says(1500)
        story.wait(450)
    story.wait(2500)
    assert faults(story) == [] and story.model.prompts == []


def test_a_response_that_stalls_is_mute_but_a_hosted_tool_at_work_is_not(begin):
    story = begin()
    story.model.emit(ResponseStarted())
    story.wait(6000)
    story.model.emit(Working())
    story.wait(6000)
    assert faults(story) == []
    story.wait(2100)
    assert faults(story) == [Fault.MUTE]


def test_a_slow_hosted_tool_brings_the_holding_sound_until_the_answer(begin):
    story = begin()
    story.model.emit(ResponseStarted())
    sounding = []
    for _ in range(12):
        story.model.emit(Working())
        story.wait(450)
        sounding.append(story.line.sounding)
    assert sounding == [False] * 3 + [True] * 9
    story.model.speaks(500)
    story.wait(600)
    assert not story.line.sounding and tone_ms(story.line.heard, 500) >= 490


def test_voices_that_the_model_rightly_ignores_get_two_nudges_at_most(begin):
    story = begin(silence={"prompt_after_s": 0})
    for _ in range(5):
        asked = len(story.model.prompts)
        story.caller_says(500)
        story.wait(4000)
        if len(story.model.prompts) > asked:
            story.model.speaks(100)
        story.wait(9000)
    assert len(story.model.prompts) == 2 and faults(story) == []


@pytest.mark.parametrize("outcome", ["failed", "completed"])
def test_failed_and_empty_responses_are_retried_twice(begin, outcome):
    story = begin()
    caller_asks(story)
    for _ in range(3):
        story.models[0].emit(ResponseStarted())
        story.models[0].emit(ResponseEnded(outcome))
        story.wait(500)
        assert story.line.sounding or outcome == "completed"
    assert story.models[0].prompts == [prompts.TRY_AGAIN] * 2
    assert faults(story) == [Fault.BAD_RESPONSE]


@pytest.mark.parametrize("options", [{"sessions": 1}, {"recovery": {"reconnect": False}}])
def test_with_no_model_left_the_caller_hears_an_apology(begin, options):
    story = begin(**options)
    story.model.emit(DROPPED)
    story.caller_says(2000)
    assert wait_for_end(story) is EndReason.MODEL_FAILED
    assert story.line.heard == shipped_clip("apology").audio


def test_the_apology_waits_for_a_stream_that_has_not_opened(begin):
    story = begin(line=None, sessions=0)
    story.wait(3000)
    story.connect()
    assert wait_for_end(story) is EndReason.MODEL_FAILED
    assert story.line.heard == shipped_clip("apology").audio


@pytest.mark.parametrize(
    ("outcome", "reason"),
    [(TransferOutcome.CONNECTED, "transferred"), (TransferOutcome.BUSY, "model_failed")],
)
def test_or_is_handed_to_a_person(begin, outcome, reason):
    story = begin(sessions=1, recovery={"transfer_to": "desk"}, **DESK)
    story.model.emit(DROPPED)
    story.transfer_outcome.set_result(outcome)
    assert wait_for_end(story) == reason
    assert story.line.heard.startswith(shipped_clip("transferring").audio)


def test_a_session_is_renewed_unnoticed_at_a_quiet_moment(begin):
    story = begin(speak_first=True)
    story.model.speaks(reply := b"\x01" * 8 * 5000, "Hello.")
    story.model.emit(Resumable("handle-1"))
    story.model.emit(Expiring(50))
    story.ready_ms = 800
    story.wait(4900)
    assert len(story.models) == 1
    story.wait(3000)
    assert story.model.spec.resume_handle == "handle-1" and story.models[0].closed
    assert story.line.heard == reply and story.model.prompts == [] and faults(story) == []


def test_a_session_is_resumed_only_once_the_old_socket_has_closed(begin):
    story = begin()
    story.model.wait_closed = lambda: asyncio.sleep(1)
    story.model.emit(Resumable("handle-1"))
    story.model.emit(DROPPED)
    story.wait(900)
    assert len(story.models) == 1
    story.wait(200)
    assert story.model.spec.resume_handle == "handle-1"


def test_and_before_the_limit_if_there_is_no_quiet_moment(begin):
    story = begin()
    story.model.speaks(60_000)
    story.model.emit(Expiring(20))
    story.wait(17_100)
    assert len(story.models) == 2 and story.line.sounding and not story.line.flushes


def test_a_provider_whose_sessions_are_all_about_to_expire_does_not_cause_a_storm(begin):
    story = begin(sessions=1000, silence={"prompt_after_s": 0})
    for _ in range(1000):
        story.model.emit(Expiring(30))
        story.wait(10)
    assert len(story.models) <= 4


def test_a_transcript_that_comes_after_the_reply_stands_before_it(begin):
    story = begin(traits={"reports_turns": False})
    story.wait(1000)
    story.caller_says(1000)
    story.wait(600)
    story.model.speaks(500, "Answer.")
    story.wait(1000)
    story.model.emit(Transcribed("caller", "t", "Question?"))
    question, answer = story.call.transcript
    assert (question.text, answer.text) == ("Question?", "Answer.")
    assert (question.starts_s, question.ends_s) == pytest.approx((1, 2), abs=0.15)


def test_a_reply_that_stalls_brings_the_holding_sound_and_can_go_on(begin):
    story = begin()
    reply_id = story.model.speaks(1000, finish=False)
    story.wait(4100)
    assert story.line.sounding
    story.model.audio(reply_id, b"\x01" * 8 * 3000)
    story.wait(500)
    story.model.hears_words()
    assert story.model.truncations == [(reply_id, pytest.approx(1500, abs=2))]


def test_so_does_a_model_that_stalls_during_the_callers_turn(begin):
    story = begin()
    story.model.hears_speech()
    story.caller_says(1000)
    story.wait(4400)
    assert story.line.sounding


def test_so_does_a_reply_that_stalls_in_the_middle_of_a_frame(begin):
    story = begin(line={"frame_bytes": 160})
    story.model.speaks(1010, finish=False)
    story.wait(4400)
    assert story.line.sounding


def test_a_nudged_model_has_time_to_answer_before_the_holding_sound(begin):
    story = begin()
    story.caller_says(400)
    story.wait(5000)
    assert story.model.prompts == [prompts.UNANSWERED] and story.line.sent == []
    story.wait(1000)
    assert story.line.sounding


def test_a_cough_during_a_reply_brings_no_nudge_and_is_not_timed_as_a_question(begin):
    story = begin()
    story.model.speaks(1500, finish=False)
    story.wait(300)
    story.caller_says(300)
    story.wait(1000)
    story.model.emit(ResponseEnded())
    story.wait(10_000)
    story.model.speaks(500)
    assert story.model.prompts == [] and not story.seen(Answered)


def test_a_reply_that_began_under_the_callers_voice_and_was_dropped_is_picked_up(begin):
    story = begin()
    story.caller_says(2000, wait=False)
    story.wait(400)
    story.model.speaks(3000)
    story.wait(6000)
    assert story.model.prompts == [prompts.PICK_UP]


@pytest.mark.parametrize("keys", ["", "*"])
def test_with_push_to_talk_only_a_turn_is_given_to_the_next_session(begin, keys):
    story = begin(turns={"ended_by": "key"})
    story.caller_says(1500, wait=False)
    story.wait(300)
    story.caller_presses(keys)
    story.wait(1500)
    story.caller_presses(keys)
    story.model.emit(DROPPED)
    story.wait(100)
    assert story.model.turn_steps == (["start", "commit"] if keys else [])
    assert bool(story.model.heard) == bool(keys)


def test_scraps_of_speech_do_not_put_the_nudge_off_until_the_model_counts_as_mute(begin):
    story = begin()
    for _ in range(3):
        story.caller_says(300)
        story.wait(2200)
    assert story.model.prompts == [prompts.UNANSWERED] and faults(story) == []


def test_a_long_result_is_shortened_before_any_turn_leaves_the_history(begin):
    async def find():
        return "a" * 17_000

    story = begin(tools=[(ToolSpec("find", "", {}), find)])
    story.model.speaks(500, "Good morning.")
    story.wait(1000)
    story.model.calls(("a", "find", {}))
    story.wait(100)
    story.model.emit(Failed(Fault.DROPPED))
    greeting, note = (turn.text for turn in story.model.spec.history)
    assert greeting == "Good morning." and 10_000 < len(note) < 16_000


def test_no_session_is_failed_for_being_mute_while_there_is_none(begin):
    story = begin()
    story.failed = lambda failure: 15
    story.model.speaks(9000)
    story.caller_says(600)
    story.wait(400)
    story.model.emit(DROPPED)
    story.wait(15_100)
    assert faults(story) == [Fault.DROPPED] and len(story.models) == 2


@pytest.mark.parametrize("acknowledges", [True, False])
def test_a_prompt_that_is_ignored_is_given_once_more(begin, acknowledges):
    story = begin(speak_first=True, traits={"acknowledges_prompts": acknowledges})
    story.wait(7500)
    assert story.model.prompts == [prompts.GREET] * (1 if acknowledges else 2)
    story.model.speaks(500)
    story.wait(5000)
    assert faults(story) == [] and len(story.model.prompts) <= 2


def test_a_stream_that_starts_after_the_end_is_closed(begin):
    story = begin(line=None)
    story.call.end(EndReason.NO_STREAM)
    story.connect()
    assert story.line.closed and story.call.line is None
