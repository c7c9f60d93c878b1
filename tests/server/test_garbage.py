import asyncio
from unittest.mock import Mock

import pytest

from bridge.call.events import CallClosed, CallStarted
from bridge.server import garbage


class Call:
    pass


@pytest.mark.parametrize(("leaks", "expected"), [(False, [300]), (True, [151, 252, 300])])
async def test_a_full_collection_waits_for_an_idle_moment_unless_calls_pile_up(
    monkeypatch, leaks, expected
):
    monkeypatch.setattr(garbage, "gc", gc := Mock())
    timer, leaked, collected_after = garbage.GarbageTimer(), [], []
    for _ in range(300):
        timer.observe(Call(), CallStarted())
    for ended in range(1, 301):
        gc.collect.reset_mock()
        timer.observe(call := Call(), CallClosed())
        leaked += [call] * leaks
        await asyncio.sleep(0)
        collected_after += [ended] * gc.collect.call_count
    assert collected_after == expected
