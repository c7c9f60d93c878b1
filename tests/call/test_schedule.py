import asyncio
import contextlib

import pytest

from bridge.legs.schedule import Timer, timeout
from tests.call.story import VirtualLoop


@pytest.fixture
def loop():
    with contextlib.closing(VirtualLoop()) as loop:
        yield loop


@pytest.mark.parametrize(
    ("frozen_s", "allows_grace", "fires_s"),
    [(0, True, 5), (5.1, True, 5.1), (5.5, True, 6), (15, True, 17), (15, False, 15)],
)
def test_a_timer_that_fires_late_allows_a_grace(loop, frozen_s, allows_grace, fires_s):
    began_at, fired = loop.time(), []
    Timer(loop, lambda: fired.append(loop.time() - began_at), allows_grace=allows_grace).start(5)
    loop.now += frozen_s
    loop.run_until_complete(asyncio.sleep(30))
    assert fired == [pytest.approx(fires_s, abs=0.01)]


def test_a_timeout_lets_an_answer_in_that_waited_out_a_freeze(loop):
    async def ask(answer_takes_s):
        async with timeout(5):
            loop.now += 10
            await asyncio.sleep(answer_takes_s)
        return "answered"

    assert loop.run_until_complete(ask(0.5)) == "answered"
    with pytest.raises(TimeoutError):
        loop.run_until_complete(ask(3))
