"""Which model a call tries, and when, in virtual time."""

import asyncio
from types import SimpleNamespace

import pytest

from bridge.legs.model import Failed, Fault, SessionSpec
from bridge.switchboard.model_choices import ModelChoices
from bridge.switchboard.models import ModelPool


def model(name, voice=""):
    fields = {"provider": "p", "url": "", "key": "", "max_sessions": None, "voice": voice}
    fields["login"] = None
    return SimpleNamespace(name=name, label=name, open=lambda *_: name, **fields)


class Caller:
    def __init__(self, pool, models, agent="a", retry_s=20):
        self.now = 0.0
        self.source = ModelChoices(pool, agent, models, retry_s, lambda: self.now)

    def open(self):
        return self.source.open(SessionSpec(), None)

    def fail(self, fault, retry_after_s=0):
        self.now += self.source.failed(Failed(fault, "", retry_after_s))

    def tries(self, fault, retry_after_s=0):
        """When it opens which model, if each fails like that."""
        tries = []
        while name := self.open():
            tries.append((self.now, name))
            self.fail(fault, retry_after_s)
        return tries


@pytest.fixture
async def pool():
    yield (pool := ModelPool())
    await pool.stop()


@pytest.mark.parametrize("fault", [Fault.UNREACHABLE, Fault.BUSY, Fault.BAD_RESPONSE])
@pytest.mark.parametrize("names", ["x", "xy"])
async def test_the_last_models_are_tried_for_retry_s(pool, fault, names):
    tries = Caller(pool, [*map(model, names)]).tries(fault)
    assert 17 <= tries[-1][0] <= 20 and 7 <= len(tries) / len(names) <= 17


async def test_a_stated_wait_is_honoured_and_callers_do_not_return_together(pool):
    seconds = [Caller(pool, [model("x")]).tries(Fault.BUSY, 6)[1][0] for _ in range(80)]
    assert 6 <= min(seconds) < max(seconds) - 0.5 < 6.5


@pytest.mark.parametrize(
    ("fault", "retry_after_s"), [(Fault.BUSY, 21), (Fault.BAD_KEY, 0), (Fault.REJECTED, 0)]
)
async def test_what_will_not_mend_in_time_is_not_waited_for(pool, fault, retry_after_s):
    assert Caller(pool, [model("x")]).tries(fault, retry_after_s) == [(0, "x")]


@pytest.mark.parametrize(
    ("fault", "order"), [(Fault.UNREACHABLE, "xyx"), (Fault.BUSY, "xy"), (Fault.DROPPED, "xxy")]
)
async def test_a_fallback_is_tried_with_no_pause(pool, fault, order):
    tries = Caller(pool, [model("x"), model("y")]).tries(fault)
    assert tries[: len(order)] == [(0, name) for name in order]


async def test_a_drop_long_after_a_silent_recovery_is_a_new_outage(pool):
    caller = Caller(pool, [model("x")])
    for _ in range(5):
        assert caller.open()
        caller.source.opened()
        caller.now += 60
        caller.fail(Fault.DROPPED)
    assert caller.now == 300


async def test_live_sessions_that_talk_on_do_not_clear_failures_to_connect(pool):
    models = [model("x"), model("y")]
    pool.configure({"a": models})
    live = Caller(pool, models)
    live.open()
    for _ in range(3):
        new = Caller(pool, models)
        assert new.open() == "x"
        new.fail(Fault.UNREACHABLE)
        live.source.succeeded()
    assert pool.summary() == {"x": "unreachable", "y": "up"}
    assert Caller(pool, models).open() == "y"
    last_resort = Caller(pool, models[:1])
    last_resort.open()
    last_resort.source.opened()
    await asyncio.sleep(0)
    assert pool.summary()["x"] == "up"


async def test_a_refused_voice_takes_the_model_out_for_that_agent_alone(pool):
    models = {"a": [model("x", "odd"), model("y")], "b": [model("x"), model("y")]}
    pool.configure(models)
    for _ in range(3):
        caller = Caller(pool, models["a"])
        caller.open()
        caller.fail(Fault.REJECTED)
    assert pool.summary() == {"x": "up", "y": "up", "x for a": "rejected"}
    assert [Caller(pool, models[agent], agent).open() for agent in "ab"] == ["y", "x"]


@pytest.mark.parametrize("fault", [Fault.MUTE, Fault.BAD_RESPONSE, Fault.BUSY])
async def test_so_is_any_failure_of_a_session_that_has_outlasted_the_retries(pool, fault):
    caller = Caller(pool, [model("x")])
    caller.open()
    caller.fail(Fault.DROPPED)
    caller.open()
    caller.source.opened()
    caller.now = 120  # the line was on hold, so nobody spoke
    caller.fail(fault)
    assert caller.open() == "x"


async def test_a_model_that_is_down_does_not_come_before_one_that_is_busy_for_a_second(pool):
    caller = Caller(pool, [model("x"), spare := model("y")])
    pool.state(spare).down = Fault.UNREACHABLE
    caller.open()
    caller.fail(Fault.BUSY, 1)
    assert caller.open() == "x"
