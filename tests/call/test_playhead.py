"""Which marks count, and for how long one is awaited."""

import pytest

from bridge.call.media.playhead import Playhead

SECOND = 8000  # in bytes


def test_neither_a_mark_from_before_a_flush_nor_a_strange_one_stands_for_a_new_one():
    head = Playhead(SECOND)
    head.advance(0, SECOND)
    old = head.new_mark(0)
    head.restart(0)
    head.advance(0, SECOND)
    new = head.new_mark(0)
    for name in (old, "never sent"):
        head.on_mark(0.1, name)
    assert head.wait_s(1.2, SECOND) > 0
    head.on_mark(1.2, new)
    assert head.wait_s(1.21, SECOND) <= 0


@pytest.mark.parametrize("length_s", [1, 10])
def test_a_mark_is_awaited_until_a_little_after_its_audio_is_due_to_end(length_s):
    head = Playhead(SECOND)
    head.advance(0, length_s * SECOND)
    head.new_mark(0)
    assert head.wait_s(length_s + 1, head.sent) > 0 >= head.wait_s(length_s + 3, head.sent)
