"""A paced line keeps time on a busy event loop."""

import asyncio
import contextlib
from unittest.mock import Mock

import pytest

from bridge.audio.formats import MULAW
from bridge.legs.pacer import PacedLine, Pacer
from tests.call.story import VirtualLoop


class CountingLine(PacedLine):
    frames = 0

    def send_frame(self, frame):
        self.frames += 1


def frames_in_two_seconds(stalls_at_s, stall_s, call=None, reply_ms=0):
    with contextlib.closing(VirtualLoop()) as loop:

        def stall():
            loop.now += stall_s

        line = CountingLine(Pacer(loop), MULAW, MULAW, call)
        line.play(bytes(8 * reply_ms))
        for at_s in stalls_at_s:
            loop.call_later(at_s, stall)
        loop.run_until_complete(asyncio.sleep(2))
        return line.frames


def test_late_timers_do_not_add_up():
    every_30_ms = [0.03 * number for number in range(60)]
    assert frames_in_two_seconds(every_30_ms, 0.015) == pytest.approx(100, abs=1)


@pytest.mark.parametrize(("stall_s", "frames"), [(0.12, 100), (1, 58)])
def test_a_stall_is_made_up_for_but_only_with_a_short_burst(stall_s, frames):
    assert frames_in_two_seconds([0.5], stall_s) == pytest.approx(frames, abs=1)


@pytest.mark.parametrize(
    ("stall_s", "reply_ms", "gaps_ms"), [(0.12, 1000, [100]), (0.04, 1000, []), (0.12, 200, [])]
)
def test_a_long_stall_in_a_reply_counts_as_an_underrun(stall_s, reply_ms, gaps_ms):
    frames_in_two_seconds([0.505], stall_s, call := Mock(), reply_ms)
    assert [each.args[0] for each in call.on_underrun.call_args_list] == gaps_ms
