"""A bridge that starts with a backlog of calls to review."""

import asyncio
import itertools
import json
from time import perf_counter as now

import sqlalchemy as sa
from aiohttp import web

from bridge.records import indexing, writing
from bridge.records.database import Database
from bridge.records.journal import Journal
from bridge.records.schema import calls
from bridge.records.settings import RecordSettings
from tests.records.scripted import ScriptedCall

from .bridge import OURS, Bridge
from .command import peak_mb
from .compare import start
from .conversation import ANSWER, QUESTION
from .crowd import timed_get
from .phone import Score
from .realtime import OpenAI

PROBES = 150
FIELDS = {"required": ["reason"], "properties": {"reason": {"enum": ["booking", "other"]}}}
REVIEW = {"summary": "The caller asked for a visit.", "outcome": {"reason": "booking"}}
COMPLETION = {"choices": [{"message": {"content": json.dumps(REVIEW)}}]}


def finished_call(minutes):
    lines = (line for n in itertools.count() for line in (QUESTION.format(n), ANSWER))
    events = []
    call = ScriptedCall(lambda _, event: events.append(event), lines.__next__)
    for _ in range(60 * minutes):
        call.pass_second()
    call.end()
    journal = Journal(call, "earlier", RecordSettings())
    journal.wants_review = True
    for event in events:
        journal.note(event)
    return journal.take_change()


def store_copies(db, change, count):
    """In SQL, since storing each as a call would take minutes."""
    writing.store(db, [change], with_hook=False)
    row = dict(db.execute(sa.select(calls)).one()._mapping)
    copies = [row | {"serial": row["serial"] + n, "id": f"{n:020}"} for n in range(1, count)]
    db.execute(calls.insert(), copies)
    db.exec_driver_sql(
        "INSERT INTO entries SELECT id, kind, number, data FROM calls CROSS JOIN entries "
        "WHERE call_id = ?1 AND id <> ?1",
        (row["id"],),
    )
    db.execute(indexing.unindexed.delete())  # or indexing the backlog would count as reviewing


async def measure(minutes, options):
    answered = []

    async def complete(request):
        await request.read()
        await asyncio.sleep(options.model_s)
        answered.append(request.path)
        return web.json_response(COMPLETION)

    async with Bridge.surroundings(lambda _: OpenAI(None)) as bridge:
        database = Database(RecordSettings(), bridge.folder)
        await database.maintain(store_copies, finished_call(minutes), options.backlog)
        await database.close()
        review = {"url": await bridge.serve_http(complete), "api_key": "test", "fields": FIELDS}
        tables = {"agents": {"default": {"review": review}}}
        await start(bridge, OURS, "twilio", "openai", changes=[tables])
        began, cpu_s, first = now(), bridge.cpu_s(), len(answered)
        await asyncio.sleep(options.seconds)
        count, cpu_s, elapsed_s = len(answered) - first, bridge.cpu_s() - cpu_s, now() - began
        score = Score()
        for _ in range(PROBES):  # a call's frame would wait for the event loop likewise
            await timed_get(bridge, score, "/ready")
            await asyncio.sleep(0.01)
        if not count or json.loads(await bridge.get("/health"))["status"] != "ok":
            bridge.give_up("the reviews failed")
        if len(answered) == options.backlog:
            raise SystemExit("the backlog ran out: give a larger --backlog")
        figures = {
            "per_s": round(count / elapsed_s, 1),
            "cpu_ms_each": round(cpu_s * 1e3 / count, 1),
            "request_ms_p50": score.percentile("request", 0.5),
            "request_ms_p99": score.percentile("request", 0.99),
            "bridge_peak_mb": round(peak_mb(bridge.process.pid)),
        }
        return {f"reviews of {minutes} min": figures}
