"""However a response ends, the caller is not left with half a sentence, and the record says why."""

import pytest

from bridge.audio.clips import shipped_clip
from bridge.legs import prompts
from bridge.legs.model import Fault, Notice, ResponseEnded, ResponseStarted
from tests.call.story import Story
from tests.call.test_recovery import caller_asks, faults

RATE_LIMIT = ResponseEnded("failed", "rate_limit_exceeded", retry_after_s=6)


def breaks_off(story, outcome, detail=""):
    story.model.speaks(1000, "Your appointment is on", finish=False)
    story.model.emit(ResponseEnded(outcome, detail))
    story.wait(1500)


def notices(story):
    return [(notice.kind, notice.detail) for notice in story.seen(Notice)]


@pytest.mark.parametrize(
    ("outcome", "detail", "prompt"),
    [
        ("incomplete", "max_output_tokens", prompts.broke_off("max_output_tokens")),
        ("incomplete", "content_filter", prompts.broke_off("content_filter")),
        ("failed", "server_error", prompts.carry_on("Your appointment is on")),
        ("cancelled", "", prompts.carry_on("Your appointment is on")),
    ],
)
def test_a_reply_that_breaks_off_is_finished(begin, outcome, detail, prompt):
    story = begin()
    caller_asks(story)
    breaks_off(story, outcome, detail)
    assert story.model.prompts == [prompt] and notices(story) == [(f"response_{outcome}", detail)]


@pytest.mark.parametrize("outcome", ["incomplete", "failed", "cancelled"])
def test_a_model_without_text_asks_the_caller_to_repeat(begin, outcome):
    story = begin(traits={"takes_text": False})
    breaks_off(story, outcome)
    story.wait(8000)
    assert story.line.heard.endswith(shipped_clip("say-again").audio)


@pytest.mark.parametrize("outcome", ["incomplete", "failed", "cancelled"])
def test_a_model_that_breaks_off_again_and_again_is_replaced(begin, outcome):
    story = begin()
    for _ in range(3):
        assert faults(story) == []
        breaks_off(story, outcome)
    assert faults(story) == [Fault.BAD_RESPONSE] and story.model.prompts == [prompts.RECONNECTED]


def test_a_response_that_is_cancelled_before_any_sound_for_no_turn_is_asked_for_again(begin):
    story = begin()
    caller_asks(story)
    story.model.emit(ResponseStarted())
    story.model.emit(ResponseEnded("cancelled"))
    story.wait(1100)
    assert story.model.prompts == [prompts.TRY_AGAIN]


def test_the_text_that_ran_ahead_of_a_broken_reply_does_not_count_as_heard(begin):
    story = begin()
    story.model.speaks(500, "The first words, and many more that were never spoken", finish=False)
    story.model.emit(ResponseEnded("incomplete", "content_filter"))
    story.wait(1000)
    (entry,) = story.call.transcript
    assert (entry.status, entry.heard_text) == ("cut", "The first")


def test_a_stated_rate_limit_is_waited_out_with_the_holding_sound(begin):
    story = begin()
    caller_asks(story)
    story.model.emit(RATE_LIMIT)
    for _ in range(11):
        story.wait(500)
        assert story.line.sounding and story.model.prompts == []
    story.wait(1600)
    assert story.model.prompts == [prompts.TRY_AGAIN] and faults(story) == []


def test_but_not_for_longer_than_retry_s(begin):
    story = begin(recovery={"retry_s": 15})
    for _ in range(3):
        assert faults(story) == []
        story.model.emit(RATE_LIMIT)
        story.wait(7100)
    assert faults(story) == [Fault.BUSY]


def test_nor_when_there_is_a_fallback(begin, monkeypatch):
    monkeypatch.setattr(Story, "has_fallback", True)
    story = begin()
    story.model.emit(RATE_LIMIT)
    story.wait(10)
    assert faults(story) == [Fault.BUSY]
    assert story.model.prompts == [prompts.RECONNECTED]
