"""Thousands of short calls, failed and refused ones among them: is anything left behind?"""

import asyncio
import random
import re
from collections import Counter

import uvloop

from .bridge import OURS, Bridge
from .compare import start
from .faults import Caller, Fragile, end_reasons
from .phone import Clock, Score

WAYS = ("plain", "plain", "plain", "model reset", "outage", "line reset", "no stream", "bad frame")
AT_ONCE = 150
MAX_CALLS = 170  # so that some are refused


def add_arguments(parser):
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=4, help="levels are read after each")
    parser.add_argument("--warmup", type=int, default=2500, help="calls before the first reading")


async def short_call(bridge, clock, callers, number, way):
    fault = {"model reset": "reset", "outage": "outage"}.get(way)
    caller = Caller(number, fault, 0.2 if fault else 99)
    if way == "no stream" and number % 5 == 0:  # each of these holds a slot for 15 s
        return bool(await caller.line.webhook(bridge))
    callers[key := caller.instructions] = caller
    try:
        if not await caller.line.dial(bridge):
            return False
        clock.add(caller)
        await asyncio.sleep(0.1)
        if caller.model:
            caller.model.on_response_create()
        await asyncio.sleep(0.6)
        clock.remove(caller)
        if way == "line reset":
            caller.line.socket.disconnect(graceful=False)
        elif way == "bad frame":
            caller.line.socket.underlying_transport.write(b"\xff" * 64)
        else:
            caller.line.hang_up()
        return True
    finally:
        del callers[key]


async def levels(bridge):
    for _ in range(300):
        metrics = dict(re.findall(r"^(\w+) (\S+)$", await bridge.get("/metrics"), re.MULTILINE))
        if float(metrics["callbridge_live_calls"]) == 0:
            break
        await asyncio.sleep(0.1)
    await bridge.http.close()  # our own idle connections are not the bridge's leak
    bridge.http = await bridge.stack.enter_async_context(type(bridge.http)())
    await asyncio.sleep(32)  # nor are its pooled ones to the carrier's API
    metrics = dict(re.findall(r"^(\w+) (\S+)$", await bridge.get("/metrics"), re.MULTILINE))
    return {
        "memory_mb": round(bridge.memory_mb(), 1),
        "tasks": int(float(metrics["callbridge_tasks"])),
        "descriptors": bridge.process.num_fds(),
    }


async def measure(options):
    callers, chance, results, taken = {}, random.Random(1), {}, []
    async with Bridge.surroundings(lambda _: Fragile(callers.get)) as bridge:
        await start(
            bridge,
            OURS,
            "twilio",
            "openai",
            changes=[{"server": {"max_calls": MAX_CALLS}}],
        )
        clock, room = Clock(Score()), asyncio.Semaphore(AT_ONCE)
        bridge.stack.callback(asyncio.create_task(clock.run()).cancel)

        def on_done(task):
            room.release()
            taken.append(not task.cancelled() and task.result())

        for count in (0, options.warmup, *[options.calls // options.rounds] * options.rounds):
            first = len(taken)
            async with asyncio.TaskGroup() as group:
                for number in range(first, first + count):
                    await room.acquire()
                    work = short_call(bridge, clock, callers, number, chance.choice(WAYS))
                    group.create_task(work).add_done_callback(on_done)
                    await asyncio.sleep(0.003)
            result = await levels(bridge)
            reasons = Counter(end_reasons(bridge).values())
            failed = reasons.total() - reasons["caller_hung_up"]
            results[f"{len(taken)} calls"] = result | {
                "refused": taken.count(False),
                "failed": failed,
            }
    return results


def run(options):
    return uvloop.run(measure(options))
