"""Calls that use a tool and hear a long answer, at a usual size and at ten times it."""

import asyncio
import json
from collections import deque
from time import perf_counter as now

import uvloop

from .bridge import OURS, Bridge, answering
from .compare import connect, pair_with_first, start
from .phone import Clock, Phone, Score
from .realtime import DELTA_MS, OpenAI
from .sound import MULAW, tone
from .twilio import Twilio

INSTRUCTION_BYTES, TOOLS, RESULT_BYTES, REPLY_S = 3000, 5, 5000, 12  # the usual size


def add_arguments(parser):
    parser.add_argument("--calls", type=int, default=100)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])


class ToolUser(OpenAI):
    def on_response_create(self):
        self.call.on_tool_result()


class Listener(Phone):
    """Says nothing, and hears the reply that follows the tool's result to its end."""

    def __init__(self, number, reply_ms, score):
        super().__init__(number, Twilio)
        self.score, self.reply_ms, self.reply_left_ms = score, reply_ms, 0
        self.model, self.paired, self.ticks = None, asyncio.Event(), 0

    def pair(self, model):
        self.model = model
        self.paired.set()
        return self

    def model_heard(self, audio):
        pass

    def use_tool(self):
        self.asked_at = now()
        self.model.call_tool("tool_0", '{"day": "2027-03-01"}')

    def on_tool_result(self):
        self.score.delays["tool"].append((now() - self.asked_at) * 1e3)
        self.model.start_reply(1)
        self.reply_left_ms = self.reply_ms

    def play(self, audio):
        self.score.counts["gaps"] += self.heard_ms > 0 and now() > self.play_until + 0.02
        super().play(audio)

    def tick(self):
        self.ticks += 1
        self.line.send_frame(tone(MULAW, 20, 0))
        if self.reply_left_ms and self.ticks % 2:  # five times faster than real time
            self.model.continue_reply()
            self.reply_left_ms -= DELTA_MS
            if not self.reply_left_ms:
                self.model.end_reply("la " * (self.reply_ms // DELTA_MS))


def agent_tables(scale, tool_url):
    parameters = {"properties": {"day": {"type": "string", "format": "date"}}}
    tool = {"description": "Looks a day up. " * 10, "url": tool_url, "parameters": parameters}
    agent = {"instructions": "Be brief. " * (scale * INSTRUCTION_BYTES // 10)}
    agent["tools"] = [tool | {"name": f"tool_{number}"} for number in range(scale * TOOLS)]
    return {"agents": {"default": agent}}


async def measure(scale, options):
    waiting, score, reply_s = deque(), Score(), scale * REPLY_S
    calls = [Listener(number, reply_s * 1000, score) for number in range(options.calls)]
    result = json.dumps([{"slot": f"{n:011}"} for n in range(scale * RESULT_BYTES // 25)])
    async with Bridge.surroundings(lambda _: ToolUser(pair_with_first(waiting))) as bridge:
        tool_url = await bridge.serve_http(answering(result))
        await start(bridge, OURS, "twilio", "openai", changes=[agent_tables(scale, tool_url)])
        clock = Clock(score)
        bridge.stack.callback(asyncio.create_task(clock.run()).cancel)
        idle_mb, idle_cpu_s = bridge.memory_mb(), bridge.cpu_s()
        for call in calls:
            score.delays["setup"].append(await connect(bridge, call, waiting, clock))
        cpu_s, began, peak_mb = bridge.cpu_s(), now(), 0
        for call in calls:
            call.use_tool()
            await asyncio.sleep(0.02)
        for _ in range(reply_s + 1):
            await asyncio.sleep(1)
            peak_mb = max(peak_mb, bridge.memory_mb())
        call_s = (now() - began) * options.calls
        return {
            "reply_s": reply_s,
            "setup_cpu_ms_per_call": round((cpu_s - idle_cpu_s) * 1e3 / options.calls, 1),
            "setup_ms_p50": score.percentile("setup", 0.5),
            "tool_ms_p50": score.percentile("tool", 0.5),
            "tool_ms_p99": score.percentile("tool", 0.99),
            "cpu_ms_per_call_second": round((bridge.cpu_s() - cpu_s) * 1e3 / call_s, 2),
            "peak_memory_mb_per_call": round((peak_mb - idle_mb) / options.calls, 2),
            "replies_heard_whole": sum(call.heard_ms == call.reply_ms for call in calls),
            "gaps": score.counts["gaps"],
            "rig_lag_ms_p99": score.percentile("rig_lag", 0.99),
        }


def run(options):
    return {f"{scale} x": uvloop.run(measure(scale, options)) for scale in options.scales}
