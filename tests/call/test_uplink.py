"""The caller's audio on its way to the model, and manual turns."""

import random

import audioop
import pytest

from bridge.legs import model as said
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from tests.support import MULAW, encode, speech


def hiss(duration_ms, level, seed=0):
    noise = random.Random(seed)
    samples = (int(noise.gauss(0, level)) for _ in range(duration_ms * 8))
    return encode(b"".join(s.to_bytes(2, "little", signed=True) for s in samples), ("mulaw", 8000))


def sizes_over(story, duration_ms):
    story.model.messages.clear()
    story.wait(duration_ms)
    return {len(message) for message in story.model.messages}


def test_quiet_frames_share_messages_and_none_is_lost_or_reordered(begin):
    story = begin()
    story.caller_says(sound := hiss(4000, 30) + speech() + hiss(1000, 30, seed=1))
    story.wait(500)
    assert sound in story.model.heard
    assert max(map(len, story.model.messages)) == 3200


def test_a_very_soft_voice_ends_the_batching_at_once(begin):
    story = begin()
    story.caller_says(hiss(3030, 30))
    story.caller_says(soft := hiss(100, 90, seed=1), wait=False)
    story.wait(45)
    assert soft[:160] in story.model.heard


def test_frames_are_not_batched_while_the_model_waits_for_the_end_of_a_turn(begin):
    story = begin()
    story.model.hears_speech()
    assert sizes_over(story, 3000) == {160}


@pytest.mark.parametrize(("gain", "most_held_ms"), [(1, 100), (0.02, 0)], ids=["loud", "soft"])
def test_only_loud_speech_shares_messages_in_a_turn_and_its_end_goes_out_at_once(
    begin, gain, most_held_ms
):
    story, held_ms = begin(), []
    story.model.hears_speech()
    story.wait(210)
    story.model.messages.clear()
    voice = encode(audioop.mul(speech(("pcm", 8000))[:16_000], 2, gain), MULAW)
    story.caller_says(voice, wait=False)
    for sent_ms in range(20, 1500, 20):
        story.wait(20)
        held_ms.append(sent_ms - len(story.model.heard) / 8)
    assert max(held_ms) == most_held_ms and not any(held_ms[50:])
    assert voice in story.model.heard


def test_the_gap_after_a_word_shares_messages_only_while_it_cannot_end_the_turn(begin):
    story = begin(traits={"least_silence_s": 0.5})
    story.model.hears_speech()
    story.caller_says(speech()[:3200])
    assert 960 in sizes_over(story, 200)
    story.wait(40)
    assert sizes_over(story, 1000) == {160}


@pytest.mark.parametrize(
    "options", [{"barge_in": {"mode": "model"}}, {"line": {"flushes_promptly": False}}]
)
def test_speech_goes_frame_by_frame_while_a_pause_waits_for_the_model(begin, options):
    story = begin(**options)
    story.caller_says(1500, wait=False)
    story.wait(100)
    assert sizes_over(story, 1000) == {160}


def test_so_does_the_loud_noise_in_which_a_turn_ends(begin):
    story = begin()
    story.caller_says(hiss(8000, 600), wait=False)
    story.wait(4000)
    story.model.hears_speech()
    story.wait(1000)
    assert sizes_over(story, 2000) == {160}


@pytest.mark.parametrize("frames", range(20, 24))
def test_speech_that_was_waiting_for_a_message_is_part_of_a_committed_turn(begin, frames):
    story = begin(turns={"ended_by": "key"})
    story.caller_presses("*")
    story.model.hears_speech()
    story.caller_says(speech(), wait=False)
    story.wait(20 * frames)
    story.call.on_digit("*")
    assert story.model.turn_steps[-1] == "commit" and speech()[: 160 * frames] in story.model.heard


def test_speech_that_was_waiting_for_a_message_reaches_the_next_session(begin):
    for frames in range(20, 24):
        story = begin()
        story.model.hears_speech()
        story.caller_says(speech(), wait=False)
        story.wait(20 * frames)
        story.model.emit(said.Failed(said.Fault.DROPPED))
        story.wait(2500)
        assert speech() in story.model.heard


def test_frames_are_not_batched_after_speech_that_a_model_without_turn_events_has_yet_to_answer(
    begin,
):
    story = begin(traits={"reports_turns": False})
    story.caller_says(1000)
    assert sizes_over(story, 3000) == {160}


def test_nor_for_a_full_duplex_model(begin):
    assert sizes_over(begin(traits={"full_duplex": True}), 3000) == {160}


@pytest.mark.parametrize("duration_ms", [2000, 2090])
def test_a_batch_goes_out_when_the_line_stops_sending(begin, duration_ms):
    story = begin()
    story.caller_says(sound := hiss(duration_ms, 30))
    story.wait(30)
    story.sends_frames = False
    story.wait(1000)
    assert sound in story.model.heard


def test_first_words_wait_for_the_model(begin):
    story = begin(ready_ms=4000)
    story.caller_says(speech())
    story.wait(2000)
    assert speech() in story.model.heard


def test_what_waits_is_bounded(begin):
    story = begin(ready_ms=60_000)
    story.caller_says(60_010)
    assert len(story.model.heard) == pytest.approx(20 * 8000, abs=960)


def test_a_line_far_ahead_of_real_time_is_ended_but_a_burst_after_a_stall_is_not(begin):
    story = begin(silence={"prompt_after_s": 0})
    story.wait(200_000)
    story.line.up.stall(20_000)
    story.wait(21_000)
    assert not story.call.ended
    for _ in range(130):
        story.call.on_caller_audio(b"\xff" * 8000)
    assert story.call.end_reason is EndReason.LINE_FLOODED


def test_silence_ends_a_manual_turn_but_a_breath_does_not(begin):
    story = begin(turns={"ended_by": "silence"})
    story.wait(2000)
    assert story.model.heard == b""
    story.caller_says(800)
    story.wait(450)
    story.caller_says(800)
    story.wait(550)
    assert story.model.turn_steps == ["start"]
    story.wait(300)
    assert story.model.turn_steps == ["start", "commit"]
    assert speech()[:6400] in story.model.heard


def test_push_to_talk(begin):
    story = begin(turns={"ended_by": "key"})
    story.model.speaks(20_000)
    story.caller_says(1000)
    assert story.line.sounding and story.model.heard == b""
    story.wait(500)
    story.caller_presses("*")
    assert not story.line.sounding
    story.caller_says(1000)
    story.wait(3000)
    story.caller_presses("*")
    story.wait(2000)
    assert story.model.turn_steps == ["start", "commit"] and story.model.prompts == []


@pytest.mark.parametrize("held_ms", [0, 3000])
def test_a_turn_with_nothing_in_it_is_cleared_and_a_cut_reply_picked_up(begin, held_ms):
    story = begin(turns={"ended_by": "key"})
    story.model.speaks(20_000)
    story.call.on_digit("*")
    story.wait(held_ms)
    story.call.on_digit("*")
    story.wait(100)
    assert story.model.turn_steps == ["start", "clear"] and story.model.prompts == [prompts.PICK_UP]


def test_a_turn_that_ends_before_the_model_is_ready_is_committed_when_it_is(begin):
    story = begin(turns={"ended_by": "silence"}, ready_ms=4000)
    story.caller_says(1000)
    story.wait(3100)
    assert story.model.turn_steps == ["start", "commit"] and speech()[:8000] in story.model.heard


def test_what_is_said_after_the_closing_key_reaches_no_later_session_either(begin):
    story = begin(turns={"ended_by": "key"})
    story.caller_presses("*")
    story.caller_says(1000)
    story.caller_presses("*")
    story.caller_says(2000)
    story.model.emit(said.Failed(said.Fault.DROPPED))
    story.wait(100)
    first, second = story.models
    assert second.turn_steps == ["start", "commit"] and second.heard == first.heard


def test_a_committed_turn_is_given_again_to_the_next_session(begin):
    story = begin(turns={"ended_by": "silence"})
    story.caller_says(1000)
    story.wait(1000)
    story.model.emit(said.Failed(said.Fault.DROPPED))
    story.wait(100)
    assert story.model.turn_steps == ["start", "commit"] and speech()[:8000] in story.model.heard
