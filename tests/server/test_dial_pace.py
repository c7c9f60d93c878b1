"""Queued dials keep to the carrier's rate, even when all their turns have passed in a stall."""

import asyncio
import itertools
import time

from tests.records.support import OUTBOUND, ask
from tests.support import until

DIALS, GAP_S = 5, 0.2


async def test_a_stall_is_not_followed_by_a_burst(harness, monkeypatch):
    bridge = await harness.bridge(outbound=OUTBOUND | {"calls_per_s": 1 / GAP_S})
    carrier, left_at = bridge.service.carriers["twilio"], []
    dial, stalls, thawed_at = carrier.dial, [], []

    def stall():
        time.sleep(DIALS * GAP_S)
        thawed_at.append(time.monotonic())

    def timed_dial(*arguments):
        left_at.append(time.monotonic())
        if stalls:  # just after one has left, so that the next is waiting for its turn
            asyncio.get_running_loop().call_soon(stalls.pop())
        return dial(*arguments)

    monkeypatch.setattr(carrier, "dial", timed_dial)
    orders = [{"to": f"+1202555019{number}"} for number in range(DIALS)]
    await asyncio.gather(*(ask(bridge, "POST", "/api/calls", 201, json=each) for each in orders))
    stalls.append(stall)
    await until(lambda: len(bridge.carrier.phones) == DIALS)
    # One that left at once would be held up behind the backlog, and the next would catch up.
    assert not [at for at in left_at for thaw in thawed_at if thaw < at < thaw + GAP_S]
    assert min(later - earlier for earlier, later in itertools.pairwise(left_at)) > GAP_S / 2
