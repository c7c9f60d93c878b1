"""The agent stops for people, and for nothing else."""

import audioop
import numpy as np
import pytest

from bridge.audio.formats import MULAW, PCM_24K
from bridge.call.events import BargedIn, ModelFailed, Paused, Resumed
from bridge.legs import model as said
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from bridge.legs.tools import ToolSpec
from scripts.detection import signals
from tests.call.test_closing import END, wait_for_end
from tests.call.test_interruption import agent_speaking
from tests.support import recorded_speech, speech, tone, tone_ms

ANSWER_HZ = 3300  # no part of the reply that is interrupted
WORD_MS = 400
ONLY_SIGNALS = {"reports_turns": False}


def scaled(audio, gain_db):
    return MULAW.encode(audioop.mul(MULAW.decode(audio), 2, signals.gain(gain_db)))


def racket(duration_ms, make=signals.motor, seed=3):
    samples = make(np.random.default_rng(seed), duration_ms * 8) * 2000
    return MULAW.encode(signals.to_pcm(samples))


def false_alarm(duration_ms, make=signals.rumble):
    """A noise that starts like a voice."""
    return speech()[:480] + racket(duration_ms, make)


def takes_turn(story, sound, text, *, answer_first=True, tools=()):
    """The model reports the sound 300 ms in, ends its turn 500 ms after it, and answers it."""
    duration_ms = sound if isinstance(sound, int) else len(sound) / 8
    story.caller_says(sound, wait=False)
    story.wait(300)
    story.model.hears_speech()
    story.wait(duration_ms + 200)
    story.model.ends_turn(None if answer_first else text)
    story.wait(100)
    story.answer_id = story.model.speaks(tone(ANSWER_HZ, 1000), "Pardon?", tools)
    story.wait(200)
    if answer_first and text is not None:
        story.model.transcribes(text)
    story.wait(1)


def assert_carries_on(story):
    story.wait(42_000 - story.line.heard_ms)
    assert story.line.heard.endswith(story.reply[-8 * 30_000 :])
    assert tone_ms(story.line.heard, ANSWER_HZ) == 0
    assert story.reply_id not in dict(story.model.truncations)
    assert story.model.prompts == [] and not story.seen((BargedIn, ModelFailed))


def assert_gives_way(story):
    story.wait(3000)
    assert list(dict(story.model.truncations)) == [story.reply_id] and not story.line.sounding
    assert tone_ms(story.line.heard, ANSWER_HZ) >= 990 and not story.seen(Resumed)


@pytest.fixture
def booking():
    async def book():
        return "Booked."

    return [(ToolSpec("book", "", {}), book)]


# Backchannels and short words.


@pytest.mark.parametrize("answer_first", [True, False])
@pytest.mark.parametrize("text", ["Mm-hmm.", "Okay.", "Oh, right, I see!", "", "[cough]", "..."])
def test_a_backchannel_or_a_wordless_turn_only_pauses_the_reply(begin, text, answer_first):
    story = agent_speaking(begin)
    takes_turn(story, WORD_MS, text, answer_first=answer_first)
    assert story.line.sounding and story.model.truncations == [(story.answer_id, 0)]
    assert story.seen(Resumed) == [Resumed("backchannel" if text[:1].isalpha() else "noise")]
    assert_carries_on(story)
    assert "Pardon?" not in [entry.text for entry in story.call.transcript]


@pytest.mark.parametrize("answer_first", [True, False])
@pytest.mark.parametrize("text", ["No.", "Stop!", "Wait", "Mm-mm.", "Uh-uh", "Okay, but", "Huh?"])
def test_a_short_word_ends_the_reply_and_is_answered(begin, text, answer_first):
    story = agent_speaking(begin)
    takes_turn(story, WORD_MS, text, answer_first=answer_first)
    assert_gives_way(story)


def test_a_second_of_speech_ends_the_reply_before_any_transcript(begin):
    story = agent_speaking(begin)
    story.caller_says(1500, wait=False)
    story.wait(300)
    story.model.hears_speech()
    story.wait(600)
    assert not story.model.truncations
    story.wait(300)
    assert story.model.truncations


@pytest.mark.parametrize("transcribes", [True, False])
@pytest.mark.parametrize(
    ("speech_ms", "check"), [(400, assert_carries_on), (800, assert_gives_way)]
)
def test_with_no_transcript_the_length_decides(begin, transcribes, speech_ms, check):
    story = agent_speaking(begin, traits={"transcribes_caller": transcribes})
    takes_turn(story, speech_ms, None)
    assert story.line.sounding != transcribes
    check(story)


def test_a_no_whose_transcript_comes_too_late_is_answered_after_all(begin):
    story = agent_speaking(begin)
    takes_turn(story, WORD_MS, None)
    story.wait(2000)
    assert story.line.sounding
    story.model.transcribes("No.")
    story.wait(1)
    assert not story.line.sounding and story.model.prompts == [prompts.ANSWER_AFTER_ALL]


def test_the_transcript_of_an_earlier_turn_is_no_evidence_on_this_one(begin):
    story = begin()
    takes_turn(story, 1500, None)
    question_id = story.model._turn_id
    story.model.speaks(20_000)
    story.wait(1500)
    story.caller_says(WORD_MS)
    story.model.hears_speech()
    story.model.emit(said.Transcribed("caller", question_id, "When are you open?"))
    story.wait(500)
    story.model.ends_turn("Okay.")
    story.wait(1)
    assert story.line.sounding and not story.seen(BargedIn)


def test_the_start_of_a_backchannel_is_not_taken_for_a_word(begin):
    story = agent_speaking(begin)
    story.caller_says(WORD_MS)
    story.model.hears_words("All")
    assert not story.model.truncations
    story.model.emit(said.Transcribed("caller", story.model._turn_id, "All wrong", is_whole=False))
    assert story.model.truncations


@pytest.mark.parametrize(
    ("text", "check"), [("Sí, VALE.", assert_carries_on), ("Okay", assert_gives_way)]
)
def test_a_key_sets_other_backchannels(begin, text, check):
    story = agent_speaking(begin, barge_in={"backchannels": ["sí", "vale"]})
    takes_turn(story, WORD_MS, text)
    check(story)


def test_backchannels_are_no_false_pauses(begin):
    story = agent_speaking(begin)
    for _ in range(5):
        takes_turn(story, WORD_MS, "Yeah.")
        story.wait(1000)
    story.caller_says(200)
    assert not story.line.sounding


@pytest.mark.parametrize(
    ("text", "after_ms", "is_answer"),
    [
        ("We are open from nine to five, on every day of the week but Sunday.", 7300, True),
        ("We are open from nine to five, on every day of the week but Sunday.", 4500, False),
        ("Would Tuesday morning suit you? We also have some room on Friday.", 4500, True),
        ("Would Tuesday morning suit you? We also have some room on Friday.", 1500, False),
        ("Tuesday? We have room from nine to five, and then again on Friday.", 5000, False),
    ],
)
def test_yeah_is_an_answer_in_the_last_second_or_after_a_question(begin, text, after_ms, is_answer):
    story = begin()
    story.model.speaks(8000, text)
    story.wait(after_ms)
    takes_turn(story, WORD_MS, "Yeah.")
    story.wait(9000)
    assert bool(tone_ms(story.line.heard, ANSWER_HZ)) == is_answer


def test_a_caller_who_goes_on_after_a_backchannel_gets_one_answer(begin):
    story = agent_speaking(begin)
    takes_turn(story, WORD_MS, None)
    first_answer_id = story.answer_id
    takes_turn(story, WORD_MS, "But why?")
    story.wait(3000)
    assert tone_ms(story.line.heard, ANSWER_HZ) in (990, 1000)
    assert dict(story.model.truncations).keys() == {story.reply_id, first_answer_id}


@pytest.mark.parametrize(
    ("text", "check"), [("Okay.", assert_carries_on), ("No.", assert_gives_way)]
)
def test_manual_turns_are_weighed_in_the_same_way(begin, text, check):
    story = agent_speaking(begin, turns={"ended_by": "silence"})
    story.caller_says(WORD_MS)
    story.wait(900)
    story.model.speaks(tone(ANSWER_HZ, 1000))
    story.model.emit(said.Transcribed("caller", "t", text))
    check(story)


@pytest.mark.parametrize(
    "options", [{"barge_in": {"mode": "model"}}, {"line": {"flushes_promptly": False}}]
)
@pytest.mark.parametrize(
    ("text", "check"), [("Okay.", assert_carries_on), ("No.", assert_gives_way)]
)
def test_so_are_turns_that_only_the_model_pauses_for(begin, options, text, check):
    story = agent_speaking(begin, **options)
    takes_turn(story, WORD_MS, text)
    check(story)


@pytest.mark.parametrize("signals_it", [True, False])
@pytest.mark.parametrize(
    ("text", "check"), [("Okay.", assert_carries_on), ("No.", assert_gives_way)]
)
def test_so_are_those_of_a_model_that_reports_no_turns(begin, signals_it, text, check):
    story = agent_speaking(begin, traits=ONLY_SIGNALS)
    story.caller_says(WORD_MS)
    if signals_it:
        story.model.emit(said.SpeechStarted())
    story.wait(300)
    story.model.emit(said.Transcribed("caller", "t", text, is_whole=False))
    story.wait(900)
    story.model.speaks(tone(ANSWER_HZ, 1000))
    check(story)


# What the model does meanwhile.


@pytest.mark.parametrize(("text", "runs"), [("Mm-hm.", 0), ("Book it.", 1)])
def test_the_answer_to_a_backchannel_runs_no_tool(begin, booking, text, runs):
    story = agent_speaking(begin, tools=booking)
    takes_turn(story, WORD_MS, text, tools=[("c1", "book", {})])
    story.wait(100)
    assert len(story.tool_requests) == runs and len(story.model.results) == 1


@pytest.mark.parametrize(("text", "runs"), [("Mm-hm.", 1), ("No, wait.", 0)])
def test_a_paused_reply_calls_its_tool_only_if_it_goes_on(begin, booking, text, runs):
    story = begin(tools=booking)
    story.model.speaks(5000, finish=False)
    story.wait(1000)
    story.caller_says(WORD_MS)
    story.model.hears_speech()
    story.model.emit(said.ToolCalled("c1", "book", {}))
    story.model.emit(said.ResponseEnded())
    story.wait(500)
    assert not story.tool_requests
    story.model.ends_turn(text)
    story.wait(100)
    assert len(story.tool_requests) == runs and len(story.model.results) == 1


def test_a_response_that_also_carries_a_tools_result_is_not_dropped(begin, booking):
    story = begin(tools=booking)
    story.model.speaks(5000, tools=[("c1", "book", {})])
    story.wait(1000)
    takes_turn(story, WORD_MS, "Okay.")
    story.wait(6000)
    assert tone_ms(story.line.heard, ANSWER_HZ) >= 990 and not story.model.truncations


@pytest.mark.parametrize("traits", [{}, ONLY_SIGNALS])
def test_a_model_that_cancels_its_own_reply_is_asked_for_the_rest(begin, traits):
    story = begin(traits=traits)
    story.model.speaks(5000, "We are open from", finish=False)
    story.wait(1000)
    story.caller_says(WORD_MS)
    story.model.hears_speech()
    story.model.emit(said.ResponseEnded("cancelled"))
    story.wait(500)
    if not traits:
        story.model.ends_turn(None)
    story.model.speaks(tone(ANSWER_HZ, 1000))
    story.model.transcribes("Mm-hm.")
    story.wait(300)
    assert story.model.prompts == [prompts.carry_on("We are open from")]
    story.model.speaks(tone(900, 1000))
    story.wait(6000)
    assert tone_ms(story.line.heard, 500) >= 5000 and tone_ms(story.line.heard, 900) >= 990
    assert tone_ms(story.line.heard, ANSWER_HZ) == 0 and not story.seen(ModelFailed)


def test_one_that_cannot_be_asked_goes_on_by_answering(begin):
    story = begin(traits=ONLY_SIGNALS | {"takes_text": False})
    story.model.speaks(5000, finish=False)
    story.wait(1000)
    story.caller_says(WORD_MS)
    story.model.hears_speech()
    story.model.emit(said.ResponseEnded("cancelled"))
    story.wait(500)
    story.model.transcribes("Mm-hm.")
    story.model.speaks(tone(ANSWER_HZ, 1000))
    story.wait(6000)
    assert tone_ms(story.line.heard, 500) >= 5000 and tone_ms(story.line.heard, ANSWER_HZ) >= 990


def test_a_session_that_drops_during_a_pause_leaves_nothing_stuck(begin):
    story = agent_speaking(begin)
    story.caller_says(racket(100, signals.clicks) + speech()[:800])
    story.model.hears_speech()
    story.model.emit(said.Failed(said.Fault.DROPPED))
    story.wait(3000)
    assert story.line.sounding


def test_a_model_that_never_ends_the_turn_does_not_hold_the_pause_for_ever(begin):
    story = agent_speaking(begin)
    story.caller_says(WORD_MS)
    story.model.hears_speech()
    story.wait(3000)
    assert story.line.sounding or story.seen(BargedIn)


# Noise.


@pytest.mark.parametrize("make", [signals.motor, signals.beeps, signals.breaths])
@pytest.mark.parametrize("traits", [{}, ONLY_SIGNALS])
def test_a_sound_that_merely_lasts_ends_nothing(begin, make, traits):
    story = agent_speaking(begin, traits=traits)
    story.caller_says(false_alarm(5000, make))
    assert story.seen(Paused) and story.line.sounding
    assert_carries_on(story)


def test_nor_if_the_model_takes_it_for_speech(begin):
    story = agent_speaking(begin)
    takes_turn(story, racket(5000), "")
    assert story.line.heard_ms > 5500
    assert_carries_on(story)


@pytest.mark.parametrize("is_reported", [True, False])
def test_a_noise_in_the_silence_gets_no_answer(begin, is_reported):
    story = begin()
    if is_reported:
        takes_turn(story, racket(2000), "")
    else:
        story.caller_says(false_alarm(2000))
    story.wait(10_000)
    assert story.line.heard == b"" and not story.model.prompts and not story.seen(ModelFailed)


def test_words_that_we_took_for_a_noise_are_answered(begin):
    story = agent_speaking(begin)
    takes_turn(story, racket(800, signals.rumble), "Please stop.")  # a whisper
    story.wait(2000)
    assert tone_ms(story.line.heard, ANSWER_HZ) >= 990 and story.seen(BargedIn)


def test_the_answer_to_speech_never_waits_for_its_transcript(begin):
    story = begin()
    takes_turn(story, WORD_MS, None)
    assert story.line.heard_ms == pytest.approx(201, abs=2)


def test_a_noise_does_not_excuse_a_model_that_owes_an_answer(begin):
    story = begin(traits=ONLY_SIGNALS)
    story.caller_says(1500)
    story.wait(500)
    story.caller_says(false_alarm(4000))
    assert story.model.prompts == [prompts.UNANSWERED]


def test_a_noise_does_not_take_the_place_of_an_outbound_greeting(begin):
    story = begin(speak_first=True, facts={"outbound": True})
    story.caller_says(false_alarm(3000))
    assert story.model.prompts == [prompts.GREET]


@pytest.mark.parametrize("text", ["", "Mm-hm."])
def test_only_a_turn_cancels_a_hang_up(begin, text):
    story = begin()
    story.model.speaks(4000, tools=[END])
    story.wait(1000)
    takes_turn(story, WORD_MS, text)
    assert wait_for_end(story, 4000) is EndReason.AGENT_HUNG_UP


# Faint voices.


def test_a_faint_voice_in_the_room_pauses_nothing_and_hides_nobody(begin):
    story = begin()
    room = scaled(recorded_speech(), -30)
    takes_turn(story, recorded_speech()[:12_000], "Hello.")
    story.model.speaks(20_000)
    story.model.messages.clear()
    story.caller_says(room * 4)
    assert not story.seen(Paused) and len(story.model.messages) < len(room) * 4 / 160 / 5
    story.caller_says(120)
    assert not story.line.sounding


def test_nor_does_it_in_the_greeting(begin):
    story = agent_speaking(begin)
    story.caller_says(scaled(recorded_speech(), -30) * 4)
    assert not story.seen(Paused)
    assert_carries_on(story)


def test_a_louder_one_that_the_model_ignores_pauses_it_once_or_twice(begin):
    story = agent_speaking(begin)
    story.caller_says(scaled(recorded_speech(), -19) * 3)
    assert 1 <= len(story.seen(Paused)) <= 2
    assert_carries_on(story)


def test_a_quiet_caller_is_heard_at_once_after_their_first_turn(begin):
    story = agent_speaking(begin)
    quiet = scaled(recorded_speech(), -30)
    takes_turn(story, quiet, "Hello.")
    assert story.seen(BargedIn)
    story.model.speaks(9000)
    story.wait(2000)
    story.caller_says(quiet[:1600])
    assert not story.line.sounding


def test_with_manual_turns_a_much_softer_speaker_is_heard_once_asked_for(begin):
    story = begin(turns={"ended_by": "silence"})
    story.caller_says(recorded_speech())
    story.wait(1000)
    story.model.speaks(500)
    story.wait(16_000)
    assert story.model.prompts == [prompts.STILL_THERE]
    story.model.speaks(500)
    story.wait(1000)
    story.caller_says(scaled(recorded_speech(), -28))
    story.wait(1000)
    assert story.model.turn_steps.count("commit") == 2


# Echo.


def echoing(begin, gain_db=-8, delay_ms=250, **options):
    story = begin(**options)
    story.echo = (signals.gain(gain_db), delay_ms)
    story.reply = recorded_speech() * 12
    story.reply_id = story.model.speaks(story.reply, "He was not an ill-disposed young man.")
    return story


@pytest.mark.parametrize("gain_db", [-8, -14])
@pytest.mark.parametrize("delay_ms", [60, 250, 600])
def test_the_agents_echo_pauses_nothing_and_never_reaches_the_model(begin, gain_db, delay_ms):
    story = echoing(begin, gain_db, delay_ms)
    story.wait(len(story.reply) / 8 + 5000)
    assert story.line.heard == story.reply and story.model.prompts == []
    loud = signals.levels(np.frombuffer(MULAW.decode(story.model.heard), "<i2") * 1.0) > 100
    assert loud.sum() * 10 <= 100


def test_a_model_that_takes_the_echo_for_the_caller_all_the_same_is_ignored(begin):
    story = echoing(begin)
    for _ in range(5):
        story.wait(1000)
        takes_turn(story, b"\xff" * 8000, "Not an ill-disposed")
    story.wait(len(story.reply) / 8)
    assert story.line.heard == story.reply
    assert [entry.text for entry in story.call.transcript if entry.speaker == "caller"] == [""] * 5


@pytest.mark.parametrize("after_ms", [5000, 5700, 6400])
def test_a_caller_gets_through_the_echo_with_their_first_word_whole(begin, after_ms):
    story = echoing(begin)
    story.wait(after_ms)
    story.model.messages.clear()
    takes_turn(story, 500, "No.")
    assert_gives_way(story)
    heard, word = (
        np.frombuffer(MULAW.decode(a), "<i2") * 1.0 for a in (story.model.heard, speech()[:800])
    )
    assert np.correlate(heard, word).max() / word.dot(word) > 0.8


def test_an_echo_that_begins_in_the_middle_of_a_call_pauses_it_once_at_most(begin):
    story = echoing(begin, gain_db=-100)
    story.wait(10_000)
    story.echo = (signals.gain(-10), 300)
    story.wait(len(story.reply) / 8)
    assert len(story.seen(Paused)) <= 1 and not story.seen(BargedIn) and not story.model.prompts


def test_a_line_that_has_stopped_echoing_is_no_longer_muted(begin):
    story = echoing(begin)
    story.wait(5000)
    story.echo = None
    story.wait(3300)
    takes_turn(story, WORD_MS, "Okay.")
    story.wait(500)
    story.caller_says(whisper := scaled(racket(200, signals.hiss), -25))
    story.wait(300)
    assert story.line.sounding and whisper in story.model.heard


# Nobody there.


@pytest.mark.parametrize("answers", [True, False])
@pytest.mark.parametrize("music", [racket(3000), speech()], ids=["played", "sung"])
def test_wordless_turns_do_not_keep_a_call_up(begin, music, answers):
    story = begin()
    takes_turn(story, 1000, "Hold on.")
    answered = 0
    while not story.call.ended and story.call.elapsed_s < 90:
        if answers:
            takes_turn(story, music, "")
        else:
            story.caller_says(music, wait=False)
            story.model.hears_speech()
            story.wait(3500)
            story.model.ends_turn("")
        story.wait(1500)
        if len(story.model.prompts) > answered:
            answered = len(story.model.prompts)
            story.model.speaks(1000)
    assert story.call.end_reason is EndReason.SILENCE and not story.seen(ModelFailed)
    assert story.model.prompts[:2] == [prompts.STILL_THERE, prompts.GOODBYE_SILENT]


def test_nor_does_one_that_never_ends(begin):
    story = begin()
    story.caller_says(racket(5000, signals.beeps) * 24, wait=False)
    story.wait(1500)
    story.model.hears_speech()
    assert wait_for_end(story, 100_000) is EndReason.SILENCE


@pytest.mark.parametrize("text", ["Yes.", None])
def test_turns_with_words_or_with_no_transcript_do(begin, text):
    story = begin()
    for _ in range(8):
        takes_turn(story, WORD_MS, text)
        story.wait(12_000)
    assert story.model.prompts == []


# A reply with no sound in it.


def near_zero(duration_ms):
    return MULAW.encode(signals.to_pcm(np.random.default_rng(0).integers(-9, 10, duration_ms * 8)))


def streams(story, audio, text):
    model = story.model
    reply_id = model.speaks(audio[:1600], text, finish=False)
    for at in range(1600, len(audio), 1600):
        story.wait(40)
        model.audio(reply_id, audio[at : at + 1600])
    model.emit(said.ResponseEnded())


def test_a_long_reply_with_no_sound_is_a_mute_model(begin):
    story = begin()
    story.caller_says(1000)
    story.model.hears_speech()
    story.model.ends_turn("Hello?")
    streams(story, near_zero(27_000), "Good morning.")
    assert [event.fault for event in story.seen(ModelFailed)] == [said.Fault.MUTE]
    assert [e.status for e in story.call.transcript if e.speaker == "agent"] == ["unplayed"]
    assert "Good morning." not in [turn.text for turn in story.model.spec.history]
    assert story.line.heard.count(0xFF) < 8 * 3000 and story.successes == 0


def test_a_short_one_is_asked_for_again(begin):
    story = begin()
    streams(story, near_zero(1000), "Yes.")
    story.wait(1500)
    assert story.model.prompts == [prompts.TRY_AGAIN]
    assert [entry.status for entry in story.call.transcript] == ["unplayed"]


def test_one_that_loses_its_sound_is_cut_there(begin):
    story = begin()
    streams(story, tone(500, 2000) + near_zero(25_000), "We are open from nine to five. " * 10)
    story.wait(3000)
    (entry,) = story.call.transcript
    assert (entry.status, entry.heard_ms) == ("cut", 2000) and story.seen(ModelFailed)
    assert story.model.prompts == [prompts.RECONNECTED]


def test_silence_may_end_in_half_a_sample(begin):
    story = begin(reply_format=PCM_24K)
    reply_id = story.model.speaks(bytes(4801), finish=False)
    story.model.audio(reply_id, b"\0" + tone(500, 300, ("pcm", 24000)))
    story.wait(500)
    assert tone_ms(story.line.heard, 500) >= 280


def test_pauses_in_a_reply_are_played_as_they_are(begin):
    story = begin()
    streams(story, reply := near_zero(1000) + (tone(500, 400) + near_zero(3000)) * 2, "One. Two.")
    story.wait(8000)
    assert story.line.heard == reply and not story.seen(ModelFailed) and not story.model.prompts
    assert [entry.status for entry in story.call.transcript] == ["heard"]
