"""Instant barge-in: pause, then confirm or resume. test_verdicts.py has what counts as a turn."""

import pytest

from bridge.audio.clips import Clip
from bridge.audio.formats import MULAW
from bridge.call.events import BargedIn, Paused, Resumed
from bridge.legs import model as said
from bridge.legs import prompts
from tests.call.test_playout import NETWORKS, on_every_network, tolerance_ms
from tests.support import speech, tone

COUGH_MS = 200


def agent_speaking(begin, **options):
    story = begin(**options)
    story.wait(500)
    story.reply = b"".join(tone(300 + 7 * step, 100) for step in range(400))
    story.reply_id = story.model.speaks(story.reply)
    story.wait(1000)
    return story


@on_every_network
def test_the_line_falls_silent_at_once_and_the_truncate_is_where_it_did(begin, line):
    story = agent_speaking(begin, line=line)
    story.caller_says(1500, wait=False)
    story.wait(120 + 2 * (line.get("delay_ms", 0) + line.get("jitter_ms", 0)))
    assert not story.line.sounding
    story.wait(200)
    story.model.hears_words()
    heard_ms = pytest.approx(story.line.heard_ms, abs=tolerance_ms(line))
    assert story.model.truncations == [(story.reply_id, heard_ms)]
    story.wait(3000)
    assert not story.line.sounding and not story.seen(Resumed)
    assert story.seen(BargedIn)[0].delay_ms <= 120


@pytest.mark.parametrize("line", [{}, NETWORKS["150 ms"], {"frame_bytes": 160}])
def test_an_unconfirmed_pause_resumes_a_little_earlier_with_nothing_lost(begin, line):
    story = agent_speaking(begin, line=line)
    story.caller_says(COUGH_MS)
    story.wait(400)
    before = story.line.heard
    story.wait(42_000)
    after = story.line.heard.removeprefix(before)
    assert story.reply.startswith(before) and story.reply.endswith(after)
    assert (len(before) + len(after) - len(story.reply)) / 8 == pytest.approx(210, abs=12)
    assert story.model.truncations == story.model.prompts == [] and not story.model.stops


def test_a_barge_in_just_after_a_resume_counts_what_was_heard_before_it(begin):
    story = agent_speaking(begin)
    story.caller_says(COUGH_MS)
    story.wait(300)
    heard_ms = story.line.heard_ms
    for _ in range(100):
        story.wait(0 if story.seen(Resumed) else 10)
    assert story.line.sounding
    story.model.hears_words()
    assert story.model.truncations[0][1] == pytest.approx(heard_ms, abs=2)


def test_sustained_speech_is_a_barge_in_whatever_the_model_says(begin):
    story = agent_speaking(begin)
    story.caller_says(200)
    silenced_at_ms = story.line.heard_ms
    story.caller_says(3000)
    assert story.line.heard_ms == silenced_at_ms and not story.seen(Resumed)
    assert [event.cause for event in story.seen(BargedIn)] == ["speech"] and story.model.stops


def test_it_does_not_resume_in_a_gap_between_words(begin):
    story = agent_speaking(begin)
    for _ in range(4):
        story.caller_says(400)
        story.wait(300)
    assert not story.seen(Resumed) and story.seen(BargedIn)


def test_a_reply_that_begins_over_the_caller_is_held_back(begin):
    story = begin()
    story.caller_says(3000, wait=False)
    story.wait(500)
    story.model.speaks(5000)
    story.wait(2000)
    assert story.line.heard_ms == 0


@pytest.mark.parametrize(("limit", "pauses"), [(3, 3), (0, 6)])
def test_a_line_that_keeps_causing_false_pauses_falls_back_to_the_model(begin, limit, pauses):
    story = agent_speaking(begin, barge_in={"max_false_pauses": limit})
    for _ in range(6):
        story.caller_says(COUGH_MS)
        story.wait(2000)
    assert len(story.seen(Paused)) == pauses
    story.model.hears_words()
    assert story.model.truncations


def test_instant_barge_in_returns_a_minute_after_the_false_pauses(begin):
    story = agent_speaking(begin, silence={"prompt_after_s": 0})
    for _ in range(4):
        story.caller_says(COUGH_MS)
        story.wait(2000)
    story.wait(60_000)
    story.model.speaks(5000)
    story.caller_says(COUGH_MS)
    assert len(story.seen(Paused)) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"barge_in": {"mode": "model"}},
        {"traits": {"full_duplex": True}},
        {"line": {"flushes_promptly": False}},
    ],
)
def test_no_instant_pause_where_it_would_do_harm(begin, options):
    story = agent_speaking(begin, **options)
    story.caller_says(1500 if "line" not in options else 800)
    assert story.line.sounding and not story.line.flushes


@pytest.mark.parametrize("says_nothing", ["an empty response", "no response"])
def test_the_agent_picks_up_when_the_model_has_no_answer_to_an_interruption(begin, says_nothing):
    story = agent_speaking(begin)
    story.caller_says(COUGH_MS)
    story.model.hears_speech()
    story.wait(600)
    story.model.ends_turn("No.")
    if says_nothing == "an empty response":
        story.model.speaks(0)
    story.wait(4000)
    assert story.model.prompts == [prompts.PICK_UP]


def test_the_agent_picks_up_with_a_model_that_only_signals_interruptions(begin):
    story = agent_speaking(begin, traits={"reports_turns": False})
    story.model.emit(said.SpeechStarted())
    story.wait(5500)
    assert story.model.prompts == [prompts.PICK_UP]


@pytest.mark.parametrize(("speech_ms", "is_barge_in"), [(COUGH_MS, False), (800, True)])
def test_a_minimum_duration_overrules_the_model(begin, speech_ms, is_barge_in):
    story = agent_speaking(begin, barge_in={"min_speech_ms": 600})
    story.caller_says(speech_ms)
    story.model.hears_speech()
    story.wait(500)
    story.model.ends_turn("No.")
    story.wait(500)
    assert bool(story.model.truncations) == is_barge_in != story.line.sounding


def test_a_protected_greeting_is_not_cut_and_the_model_hears_none_of_the_echo(begin):
    story = begin(speak_first=True, greeting={"protected": True})
    story.caller_says(300)
    story.model.speaks(3000)
    story.caller_says(2000)
    story.model.hears_speech()
    story.wait(1100)
    assert story.line.heard_ms == 3000 and set(story.model.heard) == {0xFF}
    story.caller_says(500)
    assert speech()[:3200] in story.model.heard


def test_a_protected_notice_is_played_exactly_and_the_greeting_after_it_can_be_cut(begin):
    notice = tone(900, 2000)
    greeting = {"file": Clip(notice, MULAW), "protected": True}
    story = begin(speak_first=True, greeting=greeting)
    story.model.speaks(5000)
    story.caller_says(1500)
    story.caller_presses("5")
    story.wait(800)
    story.caller_says(300)
    assert story.line.heard.startswith(notice) and not story.line.sounding


def test_barge_in_can_be_off(begin):
    story = agent_speaking(begin, barge_in={"mode": "off"})
    story.caller_says(2000)
    story.model.hears_speech()
    assert story.line.sounding and not story.model.truncations


@pytest.mark.parametrize("duration_ms", [500, 1600])
def test_with_manual_turns_a_real_interruption_is_no_false_pause(begin, duration_ms):
    story = begin(turns={"ended_by": "silence"})
    for number in range(4):
        story.model.speaks(5000)
        story.wait(1000)
        story.caller_says(duration_ms)
        story.wait(1000)
        story.model.emit(said.Transcribed("caller", f"t{number}", "No."))
    assert len(story.seen(Paused)) == len(story.seen(BargedIn)) == 4 and not story.seen(Resumed)


@pytest.mark.parametrize(
    "options",
    [{"barge_in": {"mode": "off"}}, {"speak_first": True, "greeting": {"protected": True}}],
)
def test_the_talk_key_cuts_nothing_that_speech_could_not(begin, options):
    story = agent_speaking(begin, turns={"ended_by": "key"}, **options)
    story.caller_presses("*")
    story.caller_says(500)
    story.caller_presses("*")
    assert story.line.sounding and not story.model.truncations
