"""Ordinary calls beside a crowd: too many callers, bursts of new ones, or peers that misbehave."""

import asyncio
import contextlib
import gc
import itertools
from collections import deque
from time import perf_counter as now

import uvloop

from .bridge import HERE, OURS, Bridge
from .call import Call
from .compare import call_figures, connect, pair_with_first, start
from .phone import Clock, Phone, Score
from .realtime import OpenAI
from .sound import MULAW, tone
from .twilio import Twilio

BURST_PER_S = 50
MISBEHAVING = 5  # of each kind


def add_arguments(parser):
    parser.add_argument("--calls", type=int, default=100, help="the ordinary calls")
    parser.add_argument("--seconds", type=float, default=24)


class Greeter(OpenAI):
    def on_response_create(self):
        self.start_reply(0)
        self.continue_reply()
        self.end_reply("la")


class Visitor(Phone):
    def __init__(self, number):
        super().__init__(number, Twilio)
        self.greeted = asyncio.Event()

    def play(self, audio):
        self.greeted.set()

    def tick(self):
        self.line.send_frame(tone(MULAW, 20, 0))


async def visit(bridge, clock, score, number):
    visitor, began = Visitor(number), now()
    if not await visitor.line.dial(bridge, to="+15555550177"):
        score.counts["refused"] += 1
        return
    clock.add(visitor)
    await asyncio.wait_for(visitor.greeted.wait(), 15)
    score.delays["greeting"].append((now() - began) * 1e3)
    await asyncio.sleep(2)
    clock.remove(visitor)
    visitor.line.hang_up()


async def keep_ringing(bridge, clock, score, per_s):
    async with asyncio.TaskGroup() as group:
        began = now()
        for count in itertools.count():
            group.create_task(visit(bridge, clock, score, count))
            await asyncio.sleep(began + count / per_s - now())


async def misbehave(bridge, score, how):
    """Again and again, each time until the bridge puts an end to it."""
    while True:
        if how == "drips":
            reader, writer = await asyncio.open_connection("127.0.0.1", bridge.port)
            with contextlib.suppress(ConnectionError), contextlib.closing(writer):
                writer.write(b"POST /twilio/voice HTTP/1.1\r\nX: ")
                while not reader.at_eof():
                    writer.write(b"a")
                    await writer.drain()
                    await asyncio.sleep(0.1)
        elif await (line := Visitor(0).line).dial(bridge):
            if how == "never reads":
                line.socket.underlying_transport.pause_reading()
            while line.open:
                for _ in range(100 if how == "floods" else 1):
                    line.send_frame(tone(MULAW, 20))
                await asyncio.sleep(0.02)
        score.counts["peers_cut_off"] += 1
        await asyncio.sleep(1)


async def measure(scene, options):
    waiting, score = deque(), Score()
    calls = [Call(n, Twilio, HERE / "caller.wav", score) for n in range(options.calls)]
    async with Bridge.surroundings(lambda _: Greeter(pair_with_first(waiting))) as bridge:
        greeter = 'agents.greeter = { numbers = ["+15555550177"], model = %s }'
        model = f'{{ provider = "openai", api_key = "test", url = "{bridge.model_origin}" }}'
        limit = f"server.max_calls = {options.calls if scene == 'overload' else 5000}"
        await start(bridge, OURS, "twilio", "openai", changes=[greeter % model, limit])
        clock = Clock(score)
        bridge.stack.callback(asyncio.create_task(clock.run()).cancel)
        for call in calls:
            await connect(bridge, call, waiting, clock)
        gc.collect()
        gc.freeze()
        await asyncio.sleep(9)
        score.reset()
        if scene == "bad peers":
            crowd = [
                misbehave(bridge, score, how)
                for how in ("floods", "drips", "never reads") * MISBEHAVING
            ]
        else:  # in an overload, as many callers again as the limit ring every two seconds
            per_s = BURST_PER_S if scene == "burst" else options.calls / 2
            crowd = [keep_ringing(bridge, clock, score, per_s)]
        cpu_s = bridge.cpu_s()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*crowd), options.seconds)
        return {
            "bridge_busy": round((bridge.cpu_s() - cpu_s) / options.seconds, 2),
            "refused": score.counts["refused"],
            "peers_cut_off": score.counts["peers_cut_off"],
            "greeted": len(score.delays["greeting"]),
            "greeting_ms_p50": score.percentile("greeting", 0.5),
            "greeting_ms_p99": score.percentile("greeting", 0.99),
            **call_figures(score, calls),
        }


def run(options):
    return {
        scene: uvloop.run(measure(scene, options)) for scene in ("overload", "burst", "bad peers")
    }
