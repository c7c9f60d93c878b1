"""Calls on two nodes behind HAProxy, while a worker or a whole node is killed every ten seconds."""

import asyncio
import itertools
import random
import sys
from collections import Counter
from time import perf_counter as now

import uvloop

from .compare import add_config_argument
from .fleet import Fleet, add_fleet_arguments

RAMP_S = 10
QUESTIONS = range(4, 13)  # a call lasts from about 30 to 80 s


def add_arguments(parser):
    add_fleet_arguments(parser)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--every-s", type=float, default=10)
    parser.add_argument("--down-s", type=float, default=2, help="until a node is started again")
    parser.add_argument("--seed", type=int, default=1)
    add_config_argument(parser)


async def keep_calling(fleet, chance, after_s, is_over):
    await asyncio.sleep(after_s)
    while not is_over.is_set():
        await fleet.call(chance.choice(QUESTIONS))
        await asyncio.sleep(chance.uniform(0.1, 1))


async def keep_killing(fleet, chance, options):
    """Any worker that has calls, and a whole node, in turn.

    A kill is put off while a node is still starting, since with both down no call can be saved.
    """
    a, b = fleet.nodes
    victims = itertools.cycle([None, a, None, b])
    await asyncio.sleep(RAMP_S)
    for node in itertools.islice(victims, options.kills):
        await asyncio.sleep(max(fleet.kills_at, default=now()) + options.every_s - now())
        if node:
            fleet.score.counts["nodes_killed"] += 1
            fleet.kills_at.append(now())
            await asyncio.to_thread(node.kill)
            await asyncio.sleep(options.down_s)
            node.start()
            await fleet.until_ready(node)
            fleet.score.delays["down"].append(now() - fleet.kills_at[-1])
        elif workers := await asyncio.to_thread(lambda: a.busy_workers() + b.busy_workers()):
            fleet.score.counts["workers_killed"] += 1
            fleet.kills_at.append(now())
            chance.choice(workers).kill()


async def measure(options):
    chance, is_over = random.Random(options.seed), asyncio.Event()
    async with Fleet.running(options) as fleet:
        async with asyncio.TaskGroup() as group:
            for at in range(options.calls):
                group.create_task(keep_calling(fleet, chance, RAMP_S * at / options.calls, is_over))
            await keep_killing(fleet, chance, options)
            is_over.set()
        return figures(fleet, await fleet.settled_records())


def faults_of(caller, records, webhooks):
    """The figures that this call counts against."""
    if caller.leg.ending == "refused":
        yield "calls_refused"
        return
    if caller.true_ending is None:
        yield "calls_lost"
    if len(records) != 1:
        yield "not_one_record"
    elif caller.true_ending and records[0]["end_reason"] != caller.true_ending:
        yield "wrong_ending"
    if len({webhook_id for webhook_id, _ in webhooks}) != 1:
        yield "not_one_webhook"
    elif len(webhooks) > 1:
        yield "webhooks_resent"


def figures(fleet, records):
    score, faults = fleet.score, Counter()
    for caller in fleet.callers:
        sid = caller.leg.sid
        if found := list(faults_of(caller, records[sid], fleet.webhooks[sid])):
            faults.update(found)
            reasons = [(record["id"], record["end_reason"]) for record in records[sid]]
            after_s = min((caller.leg.ended_at - at for at in fleet.kills_at), key=abs, default=0)
            how = f"{caller.leg.ending}, {after_s:+.2f} s from a kill"
            print(sid, *found, f"({how}; records: {reasons})", file=sys.stderr)
    keys, shares = fleet.bookings.values(), {"p50": 0.5, "p99": 0.99, "max": 1}
    return {
        "calls": len(fleet.callers),
        **{name: score.counts[name] for name in ("workers_killed", "nodes_killed")},
        "node_down_s_max": score.percentile("down", 1),
        **{name: faults[name] for name in ("calls_lost", "calls_refused")},
        "callers_brought_back": len(score.delays["agent"]),
        **{
            f"back_{name}_ms_{label}": score.percentile(delay, share)
            for name, delay in (("on_stream", "stream"), ("with_agent", "agent"))
            for label, share in shares.items()
        },
        "second_greetings": score.counts["second_greetings"],
        **{
            f"history_{x}": score.counts[f"history_{x}"] for x in ("whole", "but_last", "with_gaps")
        },
        "bookings": len(keys),
        "bookings_made_twice": sum(len(set(each)) > 1 for each in keys),
        "bookings_resent": sum(len(each) > len(set(each)) for each in keys),
        **{
            name: faults[name]
            for name in ("not_one_record", "wrong_ending", "not_one_webhook", "webhooks_resent")
        },
        "rig_lag_ms_p99": score.percentile("rig_lag", 0.99),
    }


def run(options):
    return {"kills": uvloop.run(measure(options))}
