"""A bad day, a scene at a time: does it cost any calls?"""

import asyncio
import itertools
import re
import shlex
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path
from time import perf_counter as now

import uvloop
from aiohttp import web

from .bridge import HERE, OURS, Bridge
from .strained import FALLBACK_PATH, Provider, Stage, Talker
from .twilio import DIALLED, SECRET

MANY_CALLS, SOME_CALLS, FEW_CALLS = 80, 20, 5
SHORT_CALLS = 2000  # their log lines fill the pipe, and the bridge's own queue too
DIALS = 25
LOOKUP_CACHE_S = 10
HANG_S = 3600
EXIT_DEADLINE_S = 10
JITTER_S = 0.05  # two dials that left a second apart can arrive this much closer


async def unread_log(stage):
    """Standard error is a pipe that nobody reads."""
    await stage.start(stderr=subprocess.PIPE)
    await stage.fill(SOME_CALLS)
    taken = missed = 0
    while taken < SHORT_CALLS and missed < FEW_CALLS:
        visitor = Talker(MANY_CALLS + taken)
        if await stage.dial(visitor):
            taken, missed = taken + 1, 0
            asyncio.get_running_loop().call_later(0.1, visitor.line.hang_up)
            await asyncio.sleep(0.01)
        else:
            stage.refused, missed = stage.refused + 1, missed + 1
            await asyncio.sleep(1)
    figures = await stage.finish()
    metrics = await stage.get("/metrics") or ""
    dropped = re.search(r"^callbridge_dropped_log_lines_total (\S+)", metrics, re.MULTILINE)
    process, began = stage.bridge.process, now()
    process.terminate()
    while process.poll() is None and now() < began + EXIT_DEADLINE_S:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return figures | {
        "short_calls_taken": taken,
        "log_lines_dropped": int(float(dropped[1])) if dropped else "unknown",
        "exit_after_sigterm_s": "never" if process.poll() is None else round(now() - began, 1),
    }


async def slow_lookup(stage):
    """Sessions are reset while a name look-up takes 150 ms, and other calls use a tool."""
    bridge = stage.bridge
    library, lookups = bridge.folder / "slow_lookup.so", bridge.folder / "lookups"
    compile_it = ["cc", "-shared", "-fPIC", "-o", library, HERE / "slow_lookup.c", "-ldl"]
    await asyncio.to_thread(subprocess.run, compile_it, check=True)
    by_name = {"url": bridge.model_origin.replace("127.0.0.1", "localhost")}
    tables = [await stage.tool_tables(), {"agents": {"default": {"model": by_name}}}]
    await stage.start(tables, env={"LD_PRELOAD": str(library), "LOOKUP_LOG": str(lookups)})
    struck, others = await stage.fill(MANY_CALLS), await stage.fill(FEW_CALLS)
    await asyncio.sleep(LOOKUP_CACHE_S)
    lookups.touch()
    for talker in struck:
        talker.reset()
    await asyncio.sleep(0.1)
    for talker in others:
        talker.use_tool()
    await asyncio.sleep(12)
    return await stage.finish() | tool_figures(others) | {"lookups": lookups.stat().st_size}


async def session_limit(stage):
    """Sessions are reset, and the provider takes 20 new ones a second."""
    await stage.start()
    talkers = await stage.fill(MANY_CALLS)
    stage.provider.sessions_per_s = 20
    for talker in talkers:
        talker.reset()
    await asyncio.sleep(10)
    return await stage.finish()


async def outage(stage):
    """The only provider drops its sessions and answers 503 for 8 s, while more callers ring."""
    await stage.start()
    talkers = await stage.fill(SOME_CALLS)
    stage.provider.down_until = now() + 8
    for talker in talkers:
        talker.reset()
    await stage.ring(8, every_s=1)
    await asyncio.sleep(4)
    return await stage.finish()


async def rate_limit(stage):
    """For 6 s every response fails, and says when the limit lifts."""
    await stage.start()
    await stage.fill(SOME_CALLS)
    stage.provider.limited_until = now() + 6
    await asyncio.sleep(10)
    return await stage.finish()


async def hung_sessions(stage):
    """Live sessions talk on, new ones never get ready, and the fallback is healthy."""
    fallback = {"provider": "openai", "name": "fallback", "api_key": "test"}
    fallback["url"] = stage.bridge.model_origin + FALLBACK_PATH
    await stage.start([{"agents": {"default": {"fallbacks": [fallback]}}}])
    await stage.fill(SOME_CALLS)
    stage.provider.ready_after_s = HANG_S
    newcomers = await stage.ring(30, every_s=1)
    figures = await stage.finish()
    waits_s = [talker.ready_at - talker.rang_at for talker in newcomers]
    return figures | {
        "new_calls_kept_waiting": f"{sum(wait_s > 1 for wait_s in waits_s)} of {len(waits_s)}",
        "session_wait_s_p50": round(statistics.median(waits_s), 2),
        "session_wait_s_max": round(max(waits_s), 2),
    }


async def freeze(stage, seconds):
    """The process is stopped while tools run, sessions open and dials wait for their turn."""
    bridge, dialled_at = stage.bridge, []

    async def carrier_api(request):
        if request.path.endswith("/Calls.json"):
            dialled_at.append(now())
        return web.json_response({"sid": f"CA{len(dialled_at):032}"})

    bridge.rest_url = await bridge.serve_http(carrier_api)
    outbound = {"outbound": {"allow": ["+1555"], "from": DIALLED}}
    await stage.start([await stage.tool_tables(answers_after_s=2), outbound])
    talkers = await stage.fill(SOME_CALLS)
    for number in range(DIALS):
        login = {"Authorization": f"Bearer {SECRET}"}
        await bridge.post("/api/calls", json={"to": f"+1555900{number:04}"}, headers=login)
    for talker in (tool_users := talkers[::2]):
        talker.use_tool()
    stage.provider.ready_after_s = 2
    await stage.ring(FEW_CALLS)
    await asyncio.sleep(0.2)
    bridge.process.suspend()
    stage.provider.ready_after_s = 0
    await asyncio.sleep(seconds)
    bridge.process.resume()
    await asyncio.sleep(10)
    figures = await stage.finish()
    bursts = [sum(at <= each < at + 1 - JITTER_S for each in dialled_at) for at in dialled_at]
    return (
        figures
        | tool_figures(tool_users)
        | {
            "sessions_given_up": bridge.log_path.read_text().count('"model failed"'),
            "dials_in_busiest_second": max(bursts),
            "dial_gap_s_min": round(min(b - a for a, b in itertools.pairwise(dialled_at)), 2),
        }
    )


def tool_figures(talkers):
    waits_s = [talker.tool_wait_s for talker in talkers if talker.tool_wait_s is not None]
    return {
        "tools_failed": f"{sum(not talker.tool_worked for talker in talkers)} of {len(talkers)}",
        "tool_wait_s_max": round(max(waits_s), 2) if waits_s else "never",
    }


SCENES = {
    "unread-log": unread_log,
    "slow-lookup": slow_lookup,
    "session-limit": session_limit,
    "outage": outage,
    "rate-limit": rate_limit,
    "hung-sessions": hung_sessions,
    "freeze-7": partial(freeze, seconds=7),
    "freeze-15": partial(freeze, seconds=15),
}


def add_arguments(parser):
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=SCENES)
    parser.add_argument("--source", type=Path, help="a folder with another version of bridge/")


async def measure(scene, options):
    print(f"running {scene}", file=sys.stderr)
    provider = Provider()
    command = f"env -C {shlex.quote(str(options.source))} {OURS}" if options.source else OURS
    async with Bridge.surroundings(provider.on_upgrade) as bridge:
        return await SCENES[scene](Stage(bridge, provider, command))


def run(options):
    if options.source and not (options.source / "bridge").is_dir():
        raise SystemExit(f"{options.source} has no bridge/")
    return {scene: uvloop.run(measure(scene, options)) for scene in options.scenes}
