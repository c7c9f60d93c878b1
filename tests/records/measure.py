"""Times the call list over HTTP with many records: python -m tests.records.measure [COUNT]"""

import contextlib
import itertools
import json
import random
import statistics
import string
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from bridge import logs
from bridge.records import deleting, reading, writing
from bridge.records.journal import Change
from bridge.records.schema import now_us
from tests.harness import Harness
from tests.records.postgres import Postgres
from tests.records.support import get, short_call

LINES, WORDS_A_LINE, RUNS = 10, 12, 9
chance = random.Random(1)
VOCABULARY = ["".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(20_000)]
ZIPF = list(itertools.accumulate(1 / rank for rank in range(1, len(VOCABULARY) + 1)))


def made_up_call(template, started_us):
    call_id, party = f"{chance.getrandbits(80):020x}", f"1202{chance.randrange(10**7):07}"
    facts = json.loads(template["facts"]) | {"id": call_id, "from": f"+{party}"}
    row = {"id": call_id, "party": party, "started_us": started_us, "facts": json.dumps(facts)}
    lines = []
    for number in range(LINES):
        text = " ".join(chance.choices(VOCABULARY, cum_weights=ZIPF, k=WORDS_A_LINE))
        line = {"speaker": "caller", "starts_s": number, "status": "heard", "text": text}
        lines.append(
            {"call_id": call_id, "kind": "line", "number": number, "data": json.dumps(line)}
        )
    return Change(template | row | {"entry_count": LINES}, lines, is_last=True, size_bytes=0)


async def measure(harness, records, count):
    bridge = await harness.bridge(records=records)
    database = bridge.service.records.database
    template = await database.read(reading.stored, (await short_call(bridge))["id"])
    del template["serial"]
    first_us = now_us() - count * 60_000_000
    for start in range(0, count, 1000):
        calls = [
            made_up_call(template, first_us + n * 60_000_000) for n in range(start, start + 1000)
        ]
        await database.chore(writing.store, calls, with_hook=False)
    if records:  # as autovacuum would have done by then
        await database.chore(lambda db: db.exec_driver_sql("ANALYZE").close())
    deep = {"before": f"{first_us + 100 * 60_000_000}-0"}
    for name, query in {
        "first page": {},
        "past calls": {"state": "past"},
        "live calls": {"state": "live"},
        "last page but one": deep,
        "one caller": {"number": calls[0].call["party"]},
        "end reason of none": {"end_reason": "busy"},
        "part of a number": {"q": calls[0].call["party"][-6:]},
        "word in every call": {"q": VOCABULARY[0], "state": "past"},
        "the same, deep": {"q": VOCABULARY[0]} | deep,
        "three common words": {"q": " ".join(VOCABULARY[:3])},
        "rare word": {"q": VOCABULARY[-1], "state": "past"},
        "word in no call": {"q": "zzzzzzzz", "state": "past"},
        "word in 2%": {"q": VOCABULARY[550], "state": "past"},
        "word in 5%": {"q": VOCABULARY[220], "state": "past"},
        "two letters": {"q": "ab"},
        "two digits": {"q": "12"},
        "three digits": {"q": "202"},
    }.items():
        took_ms = []
        for _ in range(RUNS):
            began = time.perf_counter()
            page = await get(bridge, "/api/calls", **query)
            took_ms.append((time.perf_counter() - began) * 1000)
        figures = f"median {statistics.median(took_ms):6.1f} ms, worst {max(took_ms):6.1f} ms"
        print(f"  {name:20} {figures}, {len(page['calls'])} calls", flush=True)
    began = time.perf_counter()
    await deleting.delete_call(database, calls[0].call["id"])
    print(f"  deleting a call takes {time.perf_counter() - began:.2f} s", flush=True)


async def main(count):
    logs.configure("error")
    with Postgres.running() as postgres:
        for name, records in (("SQLite", {}), ("PostgreSQL", {"url": postgres.new_database()})):
            print(name, flush=True)
            async with contextlib.AsyncExitStack() as stack:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                await measure(Harness(stack, folder), records, count)


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]) if sys.argv[1:] else 100_000))
