"""What the caller heard, on lines with delay, jitter, stalls and odd habits."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.audio.formats import ALAW, PCM_16K, PCM_24K
from bridge.call.events import ModelFailed, Underrun
from bridge.legs import model as said
from tests.call.conftest import story_of
from tests.support import tone, tone_ms

NETWORKS = {
    "loopback": {},
    "50 ms": {"delay_ms": 50},
    "150 ms": {"delay_ms": 150},
    "jitter": {"delay_ms": 80, "jitter_ms": 40},
    "marks lost in a flush": {"delay_ms": 50, "marks": "only_played"},
    "marks never return": {"delay_ms": 50, "marks": "never"},
    "no marks": {"delay_ms": 50, "has_marks": False},
}
on_every_network = pytest.mark.parametrize("line", NETWORKS.values(), ids=NETWORKS.keys())


def noise(duration_ms, seed=0):
    return random.Random(seed).randbytes(duration_ms * 8)


def interrupt(story):
    story.model.hears_words()
    story.wait(1000)


def tolerance_ms(line):
    return line.get("jitter_ms", 0) + 2


@on_every_network
def test_a_long_reply_plays_whole_with_a_bounded_lead(begin, line):
    story = begin(line=line)
    story.model.speaks(reply := noise(120_000))
    story.wait(123_000)
    assert story.line.heard == reply and story.line.gaps_ms == []
    assert story.line.most_waiting_ms <= 2400 + tolerance_ms(line)
    assert not story.call.state.agent.has_unheard_speech


@on_every_network
@pytest.mark.parametrize("after_ms", [30, 700, 3000, 9900])
def test_barge_in_after_generation_truncates_where_the_line_stopped(begin, line, after_ms):
    story = begin(line=line)
    story.wait(500)
    reply_id = story.model.speaks(10_000)
    story.wait(after_ms)
    interrupt(story)
    ((cut_id, heard_ms),) = story.model.truncations
    assert cut_id == reply_id and type(heard_ms) is int
    assert heard_ms == pytest.approx(story.line.heard_ms, abs=tolerance_ms(line))


@on_every_network
def test_barge_in_across_queued_replies(begin, line):
    story = begin(line=line)
    story.wait(500)
    _, second, third = (story.model.speaks(2000) for _ in range(3))
    story.wait(2600)
    interrupt(story)
    heard_ms = pytest.approx(story.line.heard_ms - 2000, abs=tolerance_ms(line))
    assert story.model.truncations == [(second, heard_ms), (third, 0)]
    assert [entry.status for entry in story.call.transcript][:3] == ["heard", "cut", "unplayed"]


def test_queued_replies_stand_in_the_transcript_where_they_played(begin):
    story = begin(line={"delay_ms": 150})
    story.wait(1000)
    for _ in range(2):
        story.model.speaks(2000)
    story.wait(5000)
    times_s = [at_s for entry in story.call.transcript for at_s in (entry.starts_s, entry.ends_s)]
    assert times_s == pytest.approx([1, 3, 3, 5], abs=0.01)


@on_every_network
def test_a_reply_that_was_heard_to_its_end_is_not_truncated(begin, line):
    story = begin(line=line)
    story.model.speaks(1000)
    story.wait(1100)
    interrupt(story)
    assert story.model.truncations == []


@on_every_network
def test_marks_from_before_a_flush_do_not_count_for_the_next_reply(begin, line):
    story = begin(line=line)
    story.model.speaks(8000)
    story.wait(1500)
    story.model.hears_words()
    second = story.model.speaks(tone(900, 8000))
    story.wait(1200)
    interrupt(story)
    heard_ms = pytest.approx(tone_ms(story.line.heard, 900), abs=tolerance_ms(line) + 20)
    assert story.model.truncations[-1] == (second, heard_ms)


@pytest.mark.parametrize("after_ms", [400, 1500, 5000])
def test_a_stall_on_the_way_to_the_line_is_not_counted_as_heard(begin, after_ms):
    story = begin(line={"delay_ms": 60})
    story.wait(500)
    story.line.down.stall(800)
    story.model.speaks(10_000)
    story.wait(after_ms + 800)
    interrupt(story)
    assert story.model.truncations[0][1] == pytest.approx(story.line.heard_ms, abs=20)


def test_the_lead_carries_a_reply_over_a_stall(begin):
    story = begin()
    story.model.speaks(reply := noise(6000))
    story.wait(1000)
    story.line.down.stall(1000)
    story.wait(5100)
    assert story.line.heard == reply and story.line.gaps_ms == []


def test_a_stall_on_the_way_back_neither_starves_the_line_nor_misleads_for_long(begin):
    story = begin(line={"delay_ms": 60})
    story.wait(500)
    story.model.speaks(20_000)
    story.wait(2000)
    story.line.up.stall(1500)
    story.wait(4500)
    interrupt(story)
    assert story.line.gaps_ms == []
    assert story.model.truncations[0][1] == pytest.approx(story.line.heard_ms, abs=20)


def test_time_in_which_the_model_left_the_line_dry_is_not_counted(begin):
    story = begin(line={"delay_ms": 100})
    story.wait(500)
    reply_id = story.model.speaks(500, finish=False)
    story.wait(1200)
    story.model.audio(reply_id, tone(500, 3000))
    story.wait(1000)
    interrupt(story)
    assert story.model.truncations == [(reply_id, pytest.approx(1500, abs=2))]
    assert story.seen(Underrun) == [Underrun(700)]


def test_late_audio_is_dropped_and_forgotten_by_the_model(begin):
    story = begin()
    first = story.model.speaks(1000, finish=False)
    story.wait(400)
    story.model.hears_words()
    story.model.audio(first, tone(900, 500))
    story.model.audio("same response, next item", tone(900, 500))
    story.model.speaks(tone(1300, 300), finish=False)
    story.model.audio(first, tone(900, 500))
    story.wait(2000)
    assert (tone_ms(story.line.heard, 900), tone_ms(story.line.heard, 1300)) == (0, 300)
    assert story.model.truncations == [(first, 400), ("same response, next item", 0)]


def test_the_unsent_part_of_a_cut_replys_last_frame_never_plays(begin):
    story = begin(line={"frame_bytes": 160})
    story.model.speaks(noise(1010), finish=False)
    story.wait(300)
    story.model.hears_words()
    story.line.sent.clear()
    story.model.speaks(reply := noise(200, seed=1))
    assert b"".join(story.line.sent) == reply


def test_a_resampled_reply_keeps_its_tail_and_a_cut_one_leaves_no_trace(begin):
    story = begin(reply_format=PCM_24K)
    story.model.speaks(tone(500, 1000, ("pcm", 24000)) + b"\x7f", finish=False)
    story.wait(300)
    story.model.hears_words()
    story.line.sent.clear()
    story.model.speaks(bytes(48 * 250))
    assert b"".join(story.line.sent) == b"\xff" * 8 * 250
    assert story.model.truncations[0][1] == 300


def test_each_direction_has_its_own_format(begin):
    story = begin(line={"outbound": ALAW})
    story.model.speaks(300)
    story.wait(400)
    assert tone_ms(story.line.heard, 500, ("alaw", 8000)) == 300


def test_a_line_that_finishes_its_frame_is_taken_to_have_played_it(begin):
    story = begin(line={"outbound": PCM_16K, "frame_bytes": 3200, "flushes_promptly": False})
    story.model.speaks(3000)
    story.wait(1030)
    interrupt(story)
    assert story.model.truncations[0][1] == 1100


def test_a_reply_that_comes_before_the_stream_waits_for_it(begin):
    story = begin(line=None)
    story.model.speaks(reply := noise(1000))
    story.wait(2000)
    story.connect()
    story.wait(1100)
    assert story.line.heard == reply


def test_audio_that_has_been_heard_is_let_go_and_makes_no_flood(begin):
    story = begin()
    story.sends_frames = False
    for _ in range(12):
        story.model.speaks(b"\x20" * 8000 * 60)
        story.wait(61_000)
    assert not story.seen(ModelFailed) and story.line.heard_ms == 720_000


@pytest.mark.parametrize("line", [{}, None])
def test_a_model_that_floods_is_replaced(begin, line):
    story = begin(line=line)
    flooder = story.model
    for _ in range(12):
        flooder.speaks(b"\x20" * 8000 * 60, finish=False)
    assert story.seen(ModelFailed)[0].fault is said.Fault.BAD_RESPONSE and flooder.closed


@given(
    pieces=st.lists(
        st.tuples(st.integers(1, 9000), st.integers(0, 400), st.booleans()), max_size=12
    ),
    frame_bytes=st.sampled_from([1, 160, 3200]),
    delay_ms=st.integers(0, 150),
    cut_after_ms=st.integers(0, 3000),
)
def test_any_replies_are_heard_in_order_up_to_the_truncation(
    pieces, frame_bytes, delay_ms, cut_after_ms
):
    line = {"delay_ms": delay_ms, "frame_bytes": frame_bytes, "max_send_bytes": 6400}
    with story_of(line=line, recovery={"mute_s": 60}) as story:  # so that no holding sound starts
        story.wait(400)
        model, replies = story.model, {"r0": b""}
        model.emit(said.ResponseStarted())
        for size, wait_ms, ends in pieces:
            reply_id = list(replies)[-1]
            replies[reply_id] += (audio := bytes([len(replies)]) * size)
            model.audio(reply_id, audio)
            if ends:
                model.emit(said.ReplyEnded(reply_id))
                replies[f"r{len(replies)}"] = b""
            story.wait(wait_ms)
        story.wait(cut_after_ms)
        interrupt(story)

        assert all(len(sent) % frame_bytes == 0 and len(sent) <= 6400 for sent in story.line.sent)
        heard, truncations = story.line.heard.replace(b"\xff", b""), dict(model.truncations)
        assert b"".join(replies.values()).startswith(heard)
        for number, (reply_id, audio) in enumerate(replies.items(), 1):
            believed_ms = truncations.get(reply_id, len(audio) / 8)
            assert believed_ms == pytest.approx(heard.count(number) / 8, abs=2)


@on_every_network
def test_a_reply_waits_while_the_line_is_held(begin, line):
    story = begin(line=line)
    story.model.speaks(reply := noise(5000))
    story.wait(1000)
    story.call.on_line_held(True)
    story.wait(30_000)
    assert story.line.heard_ms < 1100 and story.call.state.agent.has_unheard_speech
    story.call.on_line_held(False)
    story.wait(7000)
    assert (
        story.line.heard.endswith(reply[900 * 8 :])
        and not story.call.state.agent.has_unheard_speech
    )


def test_a_reply_that_is_cut_on_hold_was_not_heard_and_the_next_one_waits(begin):
    story = begin()
    story.call.on_line_held(True)
    story.model.speaks(noise(1000))
    story.wait(5000)
    assert story.call.state.agent.interrupt() == 0
    story.model.speaks(reply := noise(1000, seed=1))
    story.wait(5000)
    assert story.line.heard == b""
    story.call.on_line_held(False)
    story.wait(2000)
    assert story.line.heard == reply
