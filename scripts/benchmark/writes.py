"""What a call asks of PostgreSQL: statements, rows, WAL, disk and connections."""

import asyncio
import statistics
from time import perf_counter as now

import psycopg
import uvloop

from .bridge import cpu_s
from .compare import add_config_argument
from .fleet import Fleet, add_fleet_arguments

IDLE_S = 20
RAMP_S = 6  # one turn, so that the calls' turns are spread evenly
_TOTALS = """
    SELECT sum(calls) AS statements,
        coalesce(sum(calls) FILTER (WHERE is_write), 0) AS write_statements,
        coalesce(sum(rows) FILTER (WHERE is_write), 0) AS rows_written,
        txid_snapshot_xmax(txid_current_snapshot()) AS write_transactions,
        (pg_current_wal_insert_lsn() - '0/0') / 1000 AS wal_kb,
        (SELECT sum(pg_total_relation_size(relid)) / 1000 FROM pg_stat_user_tables) AS disk_kb
    FROM (SELECT *, query ~* '^(WITH .*)?(INSERT|UPDATE|DELETE) ' AS is_write
          FROM pg_stat_statements WHERE query !~ 'pg_stat_(statements|activity)') AS each
"""
_CONNECTIONS = """
    SELECT count(*) AS count FROM pg_stat_activity
    WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()
"""


def add_arguments(parser):
    add_fleet_arguments(parser)
    parser.add_argument("--questions", type=int, default=28, help="28 make three minutes")
    add_config_argument(parser)


async def totals(fleet, db):
    row = await (await db.execute(_TOTALS)).fetchone()
    more = {"database_cpu_ms": cpu_s(fleet.database) * 1e3, "at": now()}
    return {name: float(value) for name, value in row.items()} | more


async def count_connections(db, counts):
    while True:
        counts.append((await (await db.execute(_CONNECTIONS)).fetchone())["count"])
        await asyncio.sleep(1)


async def timed_call(fleet, questions, after_s):
    await asyncio.sleep(after_s)
    began = now()
    caller = await fleet.call(questions)
    if caller.true_ending is None:
        raise SystemExit(f"a call did not go through: {caller.leg.ending}")
    return now() - began


async def measure(options):
    async with Fleet.running(options) as fleet:
        db = await psycopg.AsyncConnection.connect(
            fleet.database_url, autocommit=True, row_factory=psycopg.rows.dict_row
        )
        fleet.rig.stack.push_async_callback(db.close)
        await db.execute("CREATE EXTENSION pg_stat_statements")
        await asyncio.sleep(5)
        start = await totals(fleet, db)
        await asyncio.sleep(IDLE_S)
        await db.execute("CHECKPOINT")  # after one, each page that changes goes to the WAL whole
        idle, connections = await totals(fleet, db), []
        counting = asyncio.create_task(count_connections(db, connections))
        starts_s = (RAMP_S * at / options.calls for at in range(options.calls))
        lengths_s = await asyncio.gather(
            *(timed_call(fleet, options.questions, s) for s in starts_s)
        )
        await fleet.settled_records()
        counting.cancel()
        end = await totals(fleet, db)

    processes, idle_s, busy_s = (
        2 * options.workers,
        idle["at"] - start["at"],
        end["at"] - idle["at"],
    )
    results = {"a call": {}, "a worker-second": {}, "idle": {}}
    for name in start.keys() - {"at"}:
        idle_rate, used = (idle[name] - start[name]) / idle_s, end[name] - idle[name]
        results["a call"][name] = (used - idle_rate * busy_s) / options.calls
        results["a worker-second"][name] = used / busy_s / processes
        results["idle"][name] = idle_rate / processes
    results["a call"]["seconds"] = statistics.mean(lengths_s)
    results["a worker-second"]["connections"] = max(connections) / processes
    results["idle"]["connections"] = connections[0] / processes
    return {
        column: {name: round(value, 2) for name, value in sorted(figures.items())}
        for column, figures in results.items()
    }


def run(options):
    return uvloop.run(measure(options))
