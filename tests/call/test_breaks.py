"""What a call was in the middle of when its stream broke or its process died."""

from functools import partial

import pytest

from bridge.call.call import Call
from bridge.call.events import MessageTaken, TakenOver
from bridge.call.past import Past, SideEffect
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from tests.call import story as stories
from tests.call.test_closing import wait_for_end
from tests.call.test_machines import LEAVES, MESSAGE


@pytest.fixture
def after_crash(begin, monkeypatch):
    def take_back(story, **options):
        call = story.call
        lines = [entry for entry in call.transcript if not entry.from_bridge]
        checkpoint = call.checkpoint(with_content=True)
        past = Past(checkpoint, call.epoch + 1, call.elapsed_s, lines)
        monkeypatch.setattr(stories, "Call", partial(Call, past=past))
        return begin(**options)

    return take_back


def test_a_voicemail_that_was_cut_off_is_left_again(begin):
    facts = {"outbound": True, "answered_by": "machine", "is_greeting_over": True}
    story = begin(facts=facts | {"asks_again": True}, **LEAVES)
    story.wait(500)
    story.call.on_line_broken(EndReason.LINE_LOST)
    assert not story.call.ended
    story.connect()
    assert wait_for_end(story, 2200) is EndReason.LEFT_MESSAGE
    assert story.line.heard == MESSAGE.audio


def test_a_caller_who_has_heard_nothing_is_still_greeted(begin, after_crash):
    story = after_crash(begin(speak_first=True), speak_first=True)
    assert story.model.prompts == [prompts.GREET]


def test_the_agent_learns_of_a_take_over_that_a_crash_ended(begin, after_crash):
    story = begin(speak_first=True)
    story.call.post(TakenOver())
    story = after_crash(story, speak_first=True)
    assert [turn.text for turn in story.model.spec.history] == [prompts.TAKEN_OVER]
    assert story.model.prompts == [prompts.LINE_DROPPED]


def test_a_message_is_not_stored_twice(begin, after_crash):
    message = ("take_message", {"name": "", "number": "1", "message": "Ring me."})
    story = begin(take_message=True)
    story.model.calls(("c1", *message))
    assert story.seen(MessageTaken)
    story = after_crash(story, take_message=True)
    story.model.calls(("c2", *message))
    assert not story.seen(MessageTaken)


def test_a_second_crash_repeats_no_warning(begin, after_crash):
    story = begin()
    story.call._tools.repeats.restore([SideEffect("digest", "book", is_in_doubt=True)])
    story = after_crash(after_crash(story))
    assert [turn.text for turn in story.model.spec.history] == [prompts.tool_in_doubt("book")]
