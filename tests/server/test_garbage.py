import asyncio
from unittest.mock import Mock

from bridge.call.events import CallClosed, CallStarted
from bridge.server import garbage


async def test_a_full_collection_waits_until_ended_calls_outnumber_live_ones(monkeypatch):
    monkeypatch.setattr(garbage, "gc", gc := Mock(get_threshold=lambda: (700, 10, 10)))
    timer, collections = garbage.GarbageTimer(), []
    for event in [CallStarted()] * 10 + [CallClosed()] * 10:
        gc.collect.reset_mock()
        timer.observe(None, event)
        await asyncio.sleep(0)
        collections.append(gc.collect.call_count)
    assert collections == [0] * 15 + [1, 0, 0, 1, 1]
