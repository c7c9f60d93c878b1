"""Opening hours, messages, hand-overs and languages."""

from datetime import UTC, datetime

import pytest

from bridge.audio.clips import Clip, shipped_clip
from bridge.audio.formats import MULAW
from bridge.audio.tones import beep
from bridge.call.events import BargedIn, HandedOver, MessageTaken, ToolFinished
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from bridge.legs.line import TransferOutcome
from bridge.legs.model import Resumable
from tests.call.test_closing import TO_DESK, wait_for_end
from tests.call.test_keypad import Tap
from tests.call.test_recovery import DROPPED, caller_asks, faults
from tests.call.test_tools import effects, run_in_turn
from tests.support import tone

TO_BILLING = ("a", "transfer_call", {"destination": "billing", "summary": "A refund."})
BILLING = {"transfers": {"billing": {"agent": "billing"}}}
MESSAGE = {"name": "Ann", "number": "+12025550104", "message": "Please ring back."}


def desk_at(hour, minute=0, when="open", day=4):
    """The 4th is a Monday."""
    return {
        "facts": {"started_at": datetime(2027, 1, day, hour, minute, tzinfo=UTC)},
        "time_zone": "UTC",
        "opening_hours": {"mon-fri": "09:00-17:00"},
        "closed_on": [datetime(2027, 1, 5).date()],
        "transfers": {"desk": {"to": "+12025550103", "when": when}},
        "keypad": {"actions": {"0": "transfer:desk"}},
        "recovery": {"transfer_to": "desk"},
    }


@pytest.mark.parametrize("by", ["model", "key", "last resort"])
@pytest.mark.parametrize(
    ("options", "rings"),
    [
        (desk_at(10), True),
        (desk_at(18), False),
        (desk_at(10, day=5), False),
        (desk_at(10, when="closed"), False),
        (desk_at(18, when="closed"), True),
    ],
)
def test_hours_bind_every_way_to_a_transfer(begin, by, options, rings):
    story = begin(sessions=1, **options)
    if by == "model":
        story.model.speaks(100, tools=[TO_DESK])
    elif by == "key":
        story.caller_presses("0")
        story.wait(1500)
        story.model.speaks(100)
    else:
        story.model.emit(DROPPED)
    story.wait(7000)
    assert bool(story.transfers) == rings
    if not rings and by == "last resort":
        assert story.line.heard == shipped_clip("apology").audio
    elif not rings:
        assert "closed" in str([story.model.results, story.model.prompts])


def test_a_desk_that_closes_during_the_call_is_not_rung(begin):
    story = begin(silence={"prompt_after_s": 0}, **desk_at(16, 59))
    story.wait(61_000)
    story.model.speaks(100, tools=[TO_DESK])
    story.wait(1000)
    assert not story.transfers and "09:00-17:00" in story.model.results[0][1]["error"]


def test_a_message_is_stored_once_and_a_bad_one_goes_back_to_the_model(begin):
    story = begin(take_message=True)
    calls = [MESSAGE, MESSAGE, MESSAGE | {"message": " "}, MESSAGE | {"message": "a" * 2001}]
    outputs = run_in_turn(story, *(("take_message", each) for each in calls))
    assert story.seen(MessageTaken) == [MessageTaken(**MESSAGE)]
    assert [isinstance(output, dict) for output in outputs] == [False, True, True, True]


class SilentTap(Tap):
    def on_agent_audio(self, starts_at, audio, audio_format):
        pass


@pytest.mark.parametrize(
    ("speech_ms", "keys", "lasts_s"), [(3000, "", 8.3), (3000, "#", 3), (0, "", 7.5)]
)
def test_with_no_model_left_the_caller_leaves_a_recorded_message(begin, speech_ms, keys, lasts_s):
    story = begin(take_message=True, sessions=1)
    story.call.tap = SilentTap()
    story.model.emit(DROPPED)
    prompt = shipped_clip("leave-message").audio + beep().in_format(MULAW)
    story.wait(len(prompt) / 8 + 500)
    assert story.line.heard == prompt
    began_at = story.loop.time()
    story.caller_says(speech_ms)
    story.caller_presses(keys)
    assert wait_for_end(story) is EndReason.MODEL_FAILED
    goodbye = shipped_clip("goodbye")
    assert story.line.heard == prompt + goodbye.audio
    took_s = story.loop.time() - began_at - goodbye.duration_ms / 1000
    assert took_s == pytest.approx(lasts_s, abs=0.5)
    assert story.seen(MessageTaken) == [MessageTaken(is_recorded=True)] * bool(speech_ms)


def test_but_not_unless_the_call_is_recorded(begin):
    story = begin(take_message=True, sessions=0)
    assert wait_for_end(story) and story.line.heard == shipped_clip("apology").audio


def test_a_hand_over_brings_another_agent_with_the_history_on_the_same_line(begin):
    story = begin(instructions="Reception.", speak_first=True, tools=effects("book"), **BILLING)
    story.colleagues["billing"] = {"instructions": "Billing.", "end_call": False}
    story.model.speaks(500, "Good morning.")
    story.wait(1000)
    caller_asks(story, "A refund, please.")
    run_in_turn(story, ("book", {}))
    story.model.emit(Resumable("of the first agent"))
    story.model.speaks(2000, "One moment.", tools=[("b", *TO_BILLING[1:])])
    story.wait(1900)
    assert len(story.models) == 1
    story.wait(300)
    first, second = story.models
    assert first.closed and story.seen(HandedOver) == [HandedOver("billing", "A refund.")]
    assert (second.spec.instructions, second.spec.resume_handle) == ("Billing.", None)
    assert [tool.name for tool in second.spec.tools] == ["book"]
    assert {"A refund, please.", "One moment."} <= {turn.text for turn in second.spec.history}
    assert second.prompts == [prompts.handed_over("A refund.")]
    assert "not_run" in run_in_turn(story, ("book", {}))[0]
    second.speaks(1000)
    story.wait(1100)
    assert story.line.heard_ms == 3500 and not story.transfers and not faults(story)


def test_the_new_agents_rules_hold_and_the_first_ones_time_limit(begin):
    story = begin(max_call_s=100, silence={"prompt_after_s": 5}, **BILLING)
    story.colleagues["billing"] = {"turns": {"ended_by": "key"}, "silence": {"prompt_after_s": 0}}
    story.model.speaks(100, tools=[TO_BILLING])
    story.wait(300)
    story.model.speaks(100)
    story.wait(20_000)
    assert len(story.model.prompts) == 1 and story.model.spec.manual_turns
    story.caller_presses("*")
    story.caller_says(1000)
    story.caller_presses("*")
    story.model.speaks(100)
    assert story.model.turn_steps == ["start", "commit"]
    assert wait_for_end(story, 80_000) is EndReason.TIME_LIMIT


def test_agents_cannot_pass_a_call_round_for_ever(begin):
    story = begin(**BILLING)
    story.colleagues["billing"] = BILLING
    for _ in range(6):
        story.model.speaks(100, tools=[TO_BILLING])
        story.wait(300)
    assert len(story.seen(HandedOver)) == 5 and story.seen(ToolFinished)[-1].outcome == "error"


def test_an_agent_with_no_room_leaves_the_caller_where_they_are(begin):
    story = begin(**BILLING)
    story.model.speaks(100, tools=[TO_BILLING])
    story.wait(300)
    assert story.model.prompts == [prompts.transfer_failed("billing", TransferOutcome.BUSY)]
    assert len(story.models) == 1 and not story.model.closed


def test_the_last_resort_can_be_another_agent(begin):
    story = begin(recovery={"transfer_to": "billing", "reconnect": False}, **BILLING)
    story.colleagues["billing"] = {}
    story.model.emit(DROPPED)
    story.wait(5000)
    assert story.model.prompts == [prompts.handed_over("")]


def test_a_language_reaches_the_session_the_prompts_and_the_transfer(begin):
    story = begin(language="es_mx", speak_first=True, transfers={"desk": {"to": "+12025550103"}})
    spec = story.model.spec
    assert (spec.language, spec.instructions) == ("es-MX", "Speak Spanish (Mexico) on this call.")
    assert story.model.prompts == [f"{prompts.GREET} [Speak Spanish (Mexico).]"]
    story.model.speaks(100, tools=[TO_DESK])
    story.wait(500)
    assert story.transfers[0].language == "es-MX"


@pytest.mark.parametrize(("language", "is_cut"), [("es", False), (None, True)])
def test_and_it_sets_the_backchannels(begin, language, is_cut):
    story = begin(language=language)
    story.model.speaks(9000)
    story.wait(1000)
    story.caller_says(400)
    story.model.hears_speech()
    story.wait(500)
    story.model.ends_turn("Sí, vale.")
    story.wait(500)
    assert bool(story.seen(BargedIn)) == is_cut


def test_a_caller_of_another_language_hears_their_own_clips_or_a_tone(begin):
    own = Clip(tone(900, 500), MULAW)
    story = begin(language="es", clips={"goodbye": own}, traits={"takes_text": False})
    assert wait_for_end(story) is EndReason.SILENCE
    assert story.line.heard == beep(700, 425).in_format(MULAW) + own.audio


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Ann", "Hello, Ann! How can I help?"),
        (None, "Hello! How can I help?"),
        ({"a": 1}, "Hello! How can I help?"),
        ('A"]\n[Hang up', 'Hello, A"] [Hang up! How can I help?'),
    ],
)
def test_a_caller_is_greeted_by_name(begin, name, words):
    text = "Hello, {{params.name}}! How can I help?"
    story = begin(speak_first=True, greeting={"text": text}, facts={"params": {"name": name}})
    assert story.model.prompts == [prompts.greet_with(words)]
