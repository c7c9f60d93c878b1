"""Ordinary calls beside a crowd: too many callers, bursts, bad peers, or busy operators."""

import asyncio
import contextlib
import gc
import itertools
import json
import random
from collections import deque
from time import perf_counter as now

import uvloop

from .bridge import HERE, OURS, Bridge
from .call import Call
from .compare import add_config_argument, call_figures, connect, pair_with_first, start
from .phone import Clock, Phone, Score
from .realtime import OpenAI
from .sound import MULAW, tone
from .twilio import Twilio

BURST_PER_S = 50
MISBEHAVING = 5  # of each kind
GREETER = "+15555550177"
OPERATORS = 5
SCENES = ("overload", "burst", "bad-peers", "operators")


def add_arguments(parser):
    parser.add_argument("--calls", type=int, default=100, help="the ordinary calls")
    parser.add_argument("--seconds", type=float, default=24)
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=SCENES)
    add_config_argument(parser)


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
    if not await visitor.line.dial(bridge, to=GREETER):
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


async def operate(bridge, score):
    """Asks once a second for what an open console and the monitoring would."""
    while True:
        began = now()
        calls = json.loads(await timed_get(bridge, score, "/api/calls"))["calls"]
        for path in (f"/api/calls/{random.choice(calls)['id']}", "/metrics", "/health", "/console"):
            await timed_get(bridge, score, path)
        await asyncio.sleep(began + 1 - now())


async def timed_get(bridge, score, path):
    began, body = now(), await bridge.get(path)
    score.delays["request"].append((now() - began) * 1e3)
    return body


async def measure(scene, options):
    waiting, score = deque(), Score()
    calls = [Call(n, Twilio, HERE / "caller.wav", score) for n in range(options.calls)]
    async with Bridge.surroundings(lambda _: Greeter(pair_with_first(waiting))) as bridge:
        model = {"provider": "openai", "api_key": "test", "url": bridge.model_origin}
        tables = {"agents": {"greeter": {"numbers": [GREETER], "model": model}}}
        tables["server"] = {"max_calls": options.calls} if scene == "overload" else {}
        await start(bridge, OURS, "twilio", "openai", changes=[tables, *options.set])
        clock = Clock(score)
        bridge.stack.callback(asyncio.create_task(clock.run()).cancel)
        for call in calls:
            await connect(bridge, call, waiting, clock)
        gc.collect()
        gc.freeze()
        await asyncio.sleep(9)
        score.reset()
        if scene == "bad-peers":
            crowd = [
                misbehave(bridge, score, how)
                for how in ("floods", "drips", "never reads") * MISBEHAVING
            ]
        elif scene == "operators":
            crowd = [operate(bridge, score) for _ in range(OPERATORS)]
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
            "request_ms_p50": score.percentile("request", 0.5),
            "request_ms_p99": score.percentile("request", 0.99),
            **call_figures(score, calls),
        }


def run(options):
    return {scene: uvloop.run(measure(scene, options)) for scene in options.scenes}
