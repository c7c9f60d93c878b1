"""Ordinary calls, to which more and more operators listen."""

import asyncio
import gc
from collections import deque

import picows

from bridge.server.live_api import MAX_LISTENERS

from .bridge import OPERATOR, OURS, Bridge
from .call import Call
from .compare import call_figures, connect, pair_with_first, start
from .phone import Clock, Score
from .realtime import OpenAI
from .sockets import Socket
from .twilio import Twilio

AUDIENCES = 0, 1, MAX_LISTENERS, 10 * MAX_LISTENERS  # a call is filled before the next gets any


class Operator(Socket):
    def __init__(self, score):
        self.score = score

    def on_json(self, message):
        pass

    def on_binary(self, audio):
        self.score.counts["ms_overheard"] += len(audio) / 8


async def measure(options):
    """A column for each audience."""
    waiting, score, results, listeners = deque(), Score(), {}, 0
    calls = [Call(number, Twilio, options.speech, score) for number in range(options.calls)]
    async with Bridge.surroundings(lambda _: OpenAI(pair_with_first(waiting))) as bridge:
        await start(bridge, OURS, "twilio", "openai", changes=options.set)
        clock = Clock(score)
        bridge.stack.callback(asyncio.create_task(clock.run()).cancel)
        for call in calls:
            await connect(bridge, call, waiting, clock)
        call_ids = await bridge.live_call_ids(min(len(calls), AUDIENCES[-1] // MAX_LISTENERS))
        gc.collect()
        gc.freeze()
        await asyncio.sleep(options.warmup)
        for audience in AUDIENCES:
            while listeners < min(audience, len(call_ids) * MAX_LISTENERS):
                call_id, listeners = call_ids[listeners // MAX_LISTENERS], listeners + 1
                url = f"ws://127.0.0.1:{bridge.port}/api/calls/{call_id}/listen"
                await picows.ws_connect(lambda: Operator(score), url, extra_headers=OPERATOR)
            await asyncio.sleep(0.2)  # until the last of them hears something
            cpu_ms = await bridge.cpu_ms_per_s(score, options.seconds)
            heard_s = score.counts["ms_overheard"] / 1000 / max(1, listeners)
            results[f"listeners {listeners}"] = {
                "calls": len(calls),
                "cpu_ms_per_call_second": round(cpu_ms / len(calls), 2),
                **call_figures(score, calls),
                "listener_audio_delivered": round(heard_s / options.seconds, 2),
            }
    return results
