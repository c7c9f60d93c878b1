"""Where rules meet: outages, retries and endings, with a caller who speaks or keys meanwhile."""

import asyncio
import gc
import weakref

import pytest

from bridge.audio.clips import shipped_clip
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from bridge.legs.model import (
    Expiring,
    Fault,
    ResponseEnded,
    ResponseStarted,
    ToolCalled,
    ToolsCancelled,
)
from bridge.legs.tools import ToolSpec
from bridge.models.gemini.settings import GeminiSettings
from bridge.models.openai_live.settings import LiveSettings
from tests.call.conftest import story_of
from tests.call.test_closing import END, TO_DESK, wait_for_end
from tests.call.test_keypad import CARD, DESK, PAY
from tests.call.test_recovery import DROPPED, caller_asks, faults
from tests.call.test_verdicts import false_alarm
from tests.support import speech

QUESTION = "A table for two."
RATE_LIMIT = ResponseEnded("failed", "rate_limit_exceeded", retry_after_s=6)


async def book(**arguments):
    return "Booked."


BOOK = [(ToolSpec("book", "", {}, side_effects=True), book)]


def outage(story, duration_s):
    story.failed = lambda failure: duration_s
    story.model.emit(DROPPED)


def knows_question(model):
    return speech()[:2400] in model.heard or QUESTION in [turn.text for turn in model.spec.history]


def longest_silence_ms(story, duration_ms):
    longest = run = 0
    for _ in range(duration_ms // 100):
        story.wait(100)
        run = 0 if story.line.sounding or story.call.ended else run + 100
        longest = max(longest, run)
    return longest


@pytest.mark.parametrize("outcome", ["completed", "failed"])
def test_a_model_that_reports_no_turns_is_replaced_at_its_third_bad_response(begin, outcome):
    story = begin(traits={"reports_turns": False})
    story.caller_says(1000)
    first = story.model
    for _ in range(60):
        story.wait(1000)
        first.emit(ResponseStarted())
        first.emit(ResponseEnded(outcome))
    assert Fault.BAD_RESPONSE in faults(story), f"{len(first.prompts)} retries in a minute"


@pytest.mark.parametrize(("mute_ms", "outage_s"), [(0, 19.5), (7500, 13)])
def test_a_question_outlasts_a_long_outage(begin, mute_ms, outage_s):
    story = begin()
    caller_asks(story)
    story.wait(mute_ms)
    outage(story, outage_s)
    story.wait(outage_s * 1000 + 100)
    assert len(story.models) == 2 and knows_question(story.model)


def test_with_manual_turns_a_hello_during_an_outage_does_not_erase_the_question(begin):
    story = begin(turns={"ended_by": "silence"})
    story.caller_says(speech())
    story.wait(1000)
    outage(story, 5)
    story.wait(2000)
    story.caller_says(500)
    story.wait(3000)
    assert story.model.turn_steps == ["start", "commit"] and speech() in story.model.heard


def test_a_new_session_does_not_act_for_a_caller_who_is_being_transferred(begin):
    story = begin(tools=BOOK, **DESK)
    caller_asks(story)
    outage(story, 10)
    story.caller_presses("0")
    story.wait(7000)
    assert story.transfers
    story.call.on_line_closed(EndReason.CALLER_HUNG_UP)
    story.line = None
    story.wait(3000)
    story.model.calls(("a", "book", {"guests": 2}))
    story.wait(100)
    assert story.tool_requests == []


def test_a_session_that_is_ready_during_the_goodbye_clip_does_not_take_up_the_talk(begin):
    story = begin()
    story.model.speaks(100, finish=False)
    outage(story, 1)
    story.wait(500)
    story.call.end_politely(EndReason.TIME_LIMIT)
    story.wait(600)
    assert story.model.prompts == []


def test_an_mm_hm_during_a_rate_limit_does_not_lose_the_answer(begin):
    story = begin(tools=BOOK)
    caller_asks(story)
    story.model.speaks(5000, "Let me book that for you.", [("a", "book", {})])
    story.wait(300)
    story.model.emit(ResponseStarted())
    story.model.emit(RATE_LIMIT)
    story.caller_says(400, wait=False)
    story.wait(300)
    story.model.hears_speech()
    story.wait(600)
    story.model.ends_turn("Mm-hm.")
    story.model.emit(ResponseStarted())  # the answer to it, which is dropped
    story.model.emit(RATE_LIMIT)
    story.wait(12_000)
    assert story.model.prompts == [prompts.TRY_AGAIN]


@pytest.mark.parametrize("outcome", ["incomplete", "failed"])
def test_a_reply_that_breaks_off_during_an_mm_hm_is_finished(begin, outcome):
    story = begin()
    story.model.speaks(5000, "Your appointment is on", finish=False)
    story.wait(1000)
    story.caller_says(400, wait=False)
    story.wait(300)
    story.model.hears_speech()
    story.model.emit(ResponseEnded(outcome, "why"))
    story.wait(600)
    story.model.ends_turn("Mm-hm.")
    story.model.speaks(1000)  # the answer to it, which is dropped
    story.wait(12_000)
    assert story.model.prompts


def test_a_noise_does_not_end_the_holding_sound_of_a_rate_limit(begin):
    story = begin()
    caller_asks(story)
    story.model.emit(ResponseEnded("failed", "rate_limit_exceeded", retry_after_s=15))
    story.wait(1000)
    story.caller_says(false_alarm(300))
    assert longest_silence_ms(story, 13_000) < 5000


@pytest.mark.parametrize("how", [DROPPED, RATE_LIMIT, ResponseEnded("failed")])
@pytest.mark.parametrize("leaving", ["limit", "end_call", "transfer"])
def test_last_words_that_the_model_fails_to_say_come_from_a_clip(begin, leaving, how):
    story = begin(**DESK, ready_ms=500)
    story.wait(600)
    if leaving == "limit":
        story.call.end_politely(EndReason.COST_LIMIT)
    else:
        story.model.calls(END if leaving == "end_call" else TO_DESK)
    story.wait(300)
    assert len(story.model.prompts) == 1
    story.model.emit(how)
    story.wait(900)
    assert story.line.sounding and not (story.call.ended or story.transfers)


def test_a_private_entry_does_not_hold_up_the_apology(begin):
    story = begin(tools=PAY, sessions=1)
    story.model.calls(("a", "pay", {}))
    story.model.emit(DROPPED)
    assert longest_silence_ms(story, 25_000) < 3000


def test_a_private_entry_does_not_hold_up_a_forced_goodbye(begin):
    story = begin(tools=PAY)
    story.model.calls(("a", "pay", {}))
    story.call.end_politely(EndReason.COST_LIMIT)
    story.model.speaks(1000)
    assert wait_for_end(story, 5000)


def test_the_calls_of_one_response_are_one_round(begin):
    story = begin(tools=BOOK)
    caller_asks(story)
    first = story.model
    first.emit(ResponseStarted())
    for number in range(14):
        first.emit(ToolCalled(f"c{number}", "book", {"seat": number}))
        story.wait(150)
    assert (len(story.tool_requests), faults(story)) == (14, [])


def test_an_empty_response_of_a_model_without_text_is_not_dead_air(begin):
    story = begin(traits={"takes_text": False, "reports_turns": False})
    story.caller_says(1500)
    story.wait(700)
    story.model.emit(ResponseStarted())
    story.model.emit(ResponseEnded())
    story.wait(4500)
    assert story.line.heard == shipped_clip("say-again").audio


def test_a_slow_renewal_in_the_middle_of_an_answer_brings_the_holding_sound(begin):
    story = begin()
    story.wait(4000)
    story.model.speaks(1000, finish=False)
    story.ready_ms = 9000
    story.model.emit(Expiring(3))
    assert longest_silence_ms(story, 9000) < 4000


def test_a_short_word_during_an_outage_cancels_the_hang_up(begin):
    story = begin()
    story.model.speaks(3000, "Goodbye.", [END])
    story.wait(500)
    outage(story, 8)
    story.wait(1500)
    story.caller_says(700)
    assert wait_for_end(story, 5500) is None


def test_the_rest_of_a_private_entry_stays_private_when_its_tool_is_cancelled(begin):
    story = begin(tools=PAY, keypad={"to_model": True})
    story.model.calls(("a", "pay", {}))
    story.caller_presses(CARD[:2])
    story.model.emit(ToolsCancelled(["a"]))
    story.caller_presses(CARD[2:] + "#")
    assert CARD[2:] not in "".join(story.model.prompts)


def test_a_protected_greeting_is_still_protected_when_it_is_asked_for_again(begin):
    story = begin(speak_first=True, greeting={"text": "This call is recorded.", "protected": True})
    story.model.emit(ResponseEnded("failed"))
    story.model.speaks(5000)
    story.wait(500)
    story.model.hears_words()
    assert story.model.truncations == []


def test_a_hang_up_during_a_tool_leaves_no_cycle():
    async def find():
        await asyncio.sleep(5)

    gc.collect()
    gc.disable()
    try:
        with story_of(tools=[(ToolSpec("find", "", {}), find)]) as story:
            story.model.calls(("a", "find", {}))
            story.wait(100)
        state = weakref.ref(story.call.state)
        story.line.__dict__.clear()
        for model in story.models:
            model.__dict__.clear()
        story.__dict__.clear()
        assert state() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("provider", [GeminiSettings, LiveSettings])
def test_a_model_that_may_ignore_a_prompt_declares_it(provider):
    settings = provider.model_construct(url="ws://127.0.0.1:1")
    assert not settings.traits.acknowledges_prompts


def test_an_answer_to_a_barge_in_that_the_provider_cancels_is_asked_for_again(begin):
    story = begin()
    story.model.speaks(9000)
    story.wait(1000)
    caller_asks(story)
    story.model.emit(ResponseStarted())
    story.model.emit(ResponseEnded("cancelled"))
    story.wait(1100)
    assert story.model.prompts == [prompts.TRY_AGAIN]


def test_a_freeze_fails_no_model_that_was_about_to_be_nudged(begin):
    story = begin()
    story.caller_says(400)
    story.wait(1000)
    story.loop.now += 8
    story.wait(2500)
    assert faults(story) == []


def test_a_question_that_was_answered_over_a_noise_is_not_put_to_the_next_session(begin):
    story = begin()
    caller_asks(story)
    story.caller_says(false_alarm(200), wait=False)
    story.wait(120)
    story.model.speaks(2000, "It is booked.")
    story.wait(5000)
    assert story.line.heard_ms >= 2000
    story.model.emit(Expiring(50))
    story.wait(100)
    assert len(story.models) == 2 and speech()[:2400] not in story.model.heard


def test_an_apology_that_comes_during_a_pause_is_heard(begin):
    story = begin(sessions=1)
    story.model.speaks(4000)
    story.wait(500)
    outage(story, 1.4)
    story.wait(100)
    story.caller_says(2000)
    story.wait(30_000)
    assert not story.call.state.agent.is_paused and story.call.ended
