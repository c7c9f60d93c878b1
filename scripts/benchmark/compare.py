"""Runs the same calls through each target, and prints the figures side by side."""

import asyncio
import gc
import statistics
import sys
import tomllib
from collections import deque
from time import perf_counter as now
from time import process_time

import uvloop

from bridge.models.base.settings import merged

from . import peers
from .bridge import HERE, OURS, Bridge
from .call import Call
from .lines import LINES
from .models import MODELS
from .phone import Clock, Score


def add_arguments(parser):
    add_call_arguments(parser)
    parser.add_argument("--calls", type=int, default=100)
    parser.add_argument("--runs", type=int, default=1, help="print the median of this many")


def add_call_arguments(parser):
    parser.add_argument(
        "targets",
        nargs="+",
        help="ours, agents, pipecat, floor, NAME=COMMAND, or ours on another path: "
        "plivo, xai/opus, sip/gemini (a line, a model and its audio, in any order)",
    )
    parser.add_argument("--seconds", type=float, default=12, help="12 s is one whole script")
    parser.add_argument("--warmup", type=float, default=9)
    parser.add_argument("--audio", choices=("auto", "pcm16"), default="auto")
    parser.add_argument("--speech", default=HERE / "caller.wav", help="8 kHz mono 16-bit WAV")
    parser.add_argument("--room", action="store_true", help="a faint voice between the turns")
    add_config_argument(parser)


def add_config_argument(parser):
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        type=tomllib.loads,
        metavar="TOML",
        help="added to our config",
    )


def run(options):
    plans = {target.partition("=")[0]: (target, options) for target in options.targets}
    return medians(plans, options.runs)


def medians(plans, count):
    """Runs each target with its options in turn, so that the machine's drift falls on all alike."""
    runs = {name: [] for name in plans}
    for _ in range(count):
        for name, (target, options) in plans.items():
            print(f"measuring {name} with {options.calls} calls", file=sys.stderr)
            runs[name].append(uvloop.run(measure(target, options)))
    return {
        name: {key: _median([result[key] for result in results]) for key in results[0]}
        for name, results in runs.items()
    }


def _median(values):
    return values[0] if None in values else statistics.median_low(values)


def _plan(target, options):
    """The command, the line, the provider and its audio setting."""
    if "=" in target or target in peers.NAMES:
        return target.partition("=")[2] or peers.command(target), "twilio", "openai", options.audio
    parts = [part for part in target.split("/") if part != "ours"]
    line = next((part for part in parts if part in LINES), "twilio")
    provider = next((part for part in parts if part in MODELS), "openai")
    return (
        OURS,
        line,
        provider,
        next((p for p in parts if p not in (line, provider)), options.audio),
    )


async def start(bridge, command, line, provider, audio="auto", changes=(), **process_options):
    model = {
        "provider": provider,
        "url": bridge.model_origin + MODELS[provider].path,
        "api_key": "test",
    }
    model |= {"name": MODELS[provider].name} if MODELS[provider].name else {}
    agent = {"speak_first": False, "model": model | ({} if audio == "auto" else {"audio": audio})}
    agent |= {} if provider == "omnia" else {"instructions": "{{caller}}"}  # names a session
    tables = LINES[line].tables(bridge) | {"agents": {"default": agent}}
    for change in changes:
        tables = merged(tables, change)
    await bridge.start(command, tables, **process_options)


async def connect(bridge, call, waiting, clock):
    """Returns how long it took until the model had audio, in milliseconds."""
    began = now()
    waiting.append(call)
    if not await call.line.dial(bridge):
        bridge.give_up(f"call {call.number + 1} was refused")
    clock.add(call)
    try:
        await asyncio.wait_for(call.paired.wait(), 15)
    except TimeoutError:
        bridge.give_up(f"call {call.number + 1} never reached the model")
    return (now() - began) * 1e3


def pair_with_first(waiting, renewing=()):
    """A session that is renewed in a long call is known by its instructions."""
    by_instructions = {call.instructions: call for call in renewing}

    def find_call(model):
        call = waiting.popleft() if waiting else by_instructions.get(model.instructions)
        return call and call.pair(model)

    return find_call


async def measure(target, options):
    command, line, provider, audio = _plan(target, options)
    waiting, score = deque(), Score()
    script = LINES[line], options.speech, score, options.room
    calls = [Call(number, *script) for number in range(options.calls)]
    find_call = pair_with_first(waiting, calls)
    async with Bridge.surroundings(lambda _: MODELS[provider](find_call)) as bridge:
        await start(bridge, command, line, provider, audio, options.set)
        clock = Clock(score)
        bridge.stack.callback(asyncio.create_task(clock.run()).cancel)
        setups, one_call_mb = [], 0.0
        for call in calls:
            setups.append(await connect(bridge, call, waiting, clock))
            one_call_mb = one_call_mb or bridge.memory_mb()
        gc.collect()
        gc.freeze()  # a full collection in the rig would count as the bridge's delay
        await asyncio.sleep(options.warmup)
        began, cpu_s, rig_cpu_s = now(), bridge.cpu_s(), process_time()
        score.reset()
        await asyncio.sleep(options.seconds)
        bridge.check_alive()
        elapsed_s, rig_cpu_s = now() - began, process_time() - rig_cpu_s
        cpu_s, memory_mb = bridge.cpu_s() - cpu_s, bridge.memory_mb()
        return {
            "calls": options.calls,
            "model_audio": "/".join(map(str, calls[0].model.heard)),
            "cpu_ms_per_call_second": round(cpu_s * 1e3 / elapsed_s / options.calls, 2),
            "memory_mb": round(memory_mb),
            "memory_mb_per_call": round((memory_mb - one_call_mb) / max(1, options.calls - 1), 2),
            "setup_ms_p50": round(statistics.median(setups), 1),
            **call_figures(score, calls),
            "rig_busy": round(rig_cpu_s / elapsed_s, 2),
        }


def call_figures(score, calls):
    counts = score.counts
    delays = (
        "listen",
        "speech_frame",
        "other_frame",
        "reply",
        "talk_over",
        "truncate_error",
        "reply_lost",
    )
    totals = ("replies", "replies_with_gaps", "barge_ins", "barge_ins_without_truncate")
    return {
        **{f"{x}_ms_p{p}": score.percentile(x, p / 100) for x in delays for p in (50, 99)},
        "frame_late_ms_p99": score.percentile("frame_late", 0.99),
        **{name: counts[name] for name in totals},
        "caller_audio_delivered": round(counts["ms_delivered"] / max(1, counts["ms_sent"]), 3),
        "calls_dropped": sum(not call.is_up for call in calls),
        "rig_lag_ms_p99": score.percentile("rig_lag", 0.99),
    }
