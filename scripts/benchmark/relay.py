"""The CPU that a call takes when its stream reaches its own node, and when it reaches another."""

import asyncio
import copy
import gc
from collections import deque
from time import perf_counter as now

import uvloop
from aiohttp.test_utils import unused_port

from .bridge import HERE, OURS, Bridge
from .call import Call
from .compare import connect, pair_with_first, start
from .lines import LINES
from .models import MODELS
from .phone import Clock, Score

WARMUP_S = 6


def add_arguments(parser):
    parser.add_argument("--calls", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=24)


async def measure(options, is_relayed):
    waiting, score = deque(), Score()
    calls = [Call(at, LINES["twilio"], HERE / "caller.wav", score) for at in range(options.calls)]
    find_call = pair_with_first(waiting, calls)
    async with Bridge.surroundings(lambda _: MODELS["openai"](find_call)) as owner:
        other = copy.copy(owner)
        other.port, other.folder = unused_port(), owner.folder / "b"
        other.folder.mkdir()
        for name, node in (("a", owner), ("b", other)):
            server = {"node": name, "data_dir": str(owner.folder), "max_lag_ms": 60_000}
            await start(node, OURS, "twilio", "openai", changes=[{"server": server}])
        other.post = owner.post  # so that only the streams go there
        clock = Clock(score)
        owner.stack.callback(asyncio.create_task(clock.run()).cancel)
        for call in calls:
            await connect(other if is_relayed else owner, call, waiting, clock)
        gc.collect()
        gc.freeze()
        await asyncio.sleep(WARMUP_S)
        began, cpu_s = now(), (owner.cpu_s(), other.cpu_s())
        await asyncio.sleep(options.seconds)
        per_call_second = 1e3 / (now() - began) / options.calls
        return {
            "owner_cpu_ms_per_call_second": round((owner.cpu_s() - cpu_s[0]) * per_call_second, 2),
            "other_cpu_ms_per_call_second": round((other.cpu_s() - cpu_s[1]) * per_call_second, 2),
            "calls_dropped": sum(not call.is_up for call in calls),
        }


def run(options):
    return {name: uvloop.run(measure(options, name == "relayed")) for name in ("direct", "relayed")}
