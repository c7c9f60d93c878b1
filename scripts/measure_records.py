"""What records, the API, the console and tools cost, at the usual size and at ten times it.

    .venv/bin/python -m scripts.measure_records [--postgres] [--records N] [PART ...]

A real bridge runs in this process, with the tests' fakes and scripted calls. CPU time is the
process's, so it includes the HTTP client and leaves out a PostgreSQL server. A stall is how late a
1 ms timer on the event loop was, counting only time in which this process was running.
It needs Chromium, and 8 GB in the temporary folder.
"""

import argparse
import asyncio
import contextlib
import copy
import gc
import itertools
import json
import random
import statistics
import string
import tempfile
import time
import tracemalloc
from pathlib import Path

import sqlalchemy as sa
import uvloop
from aiohttp import web
from playwright.async_api import async_playwright

from bridge import logs
from bridge.call import events
from bridge.legs.facts import EndReason
from bridge.records import blocks, deleting, indexing, reading, search, stored_calls, word_index
from bridge.records import database as database_module
from bridge.records import service as record_service
from bridge.records.schema import calls, now_us, timestamp
from tests.harness import ADMIN_TOKEN, Harness
from tests.records.postgres import Postgres
from tests.records.scripted import TURN_S, ScriptedCall
from tests.support import http_server, program, until

SPACING_US = 20_000_000  # between two stored calls
chance = random.Random(1)
WORDS = ["".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(20_000)]
ZIPF = list(itertools.accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
SENTENCES = [" ".join(chance.choices(WORDS, cum_weights=ZIPF, k=15)) for _ in range(8000)]
sentence = itertools.cycle(SENTENCES).__next__


@contextlib.asynccontextmanager
async def watching():
    """Yields a list that gets each of the event loop's stalls, in ms."""
    stalls_ms, is_watching = [0.0], True

    async def watch():
        while is_watching:
            wall_s, cpu_s = time.perf_counter(), time.process_time()
            await asyncio.sleep(0.001)
            late_s = time.perf_counter() - wall_s - 0.001
            stalls_ms.append(1000 * min(late_s, time.process_time() - cpu_s))

    watcher = asyncio.create_task(watch())
    await asyncio.sleep(0)
    yield stalls_ms
    is_watching = False
    await watcher


async def cost(work, runs=5):
    """The median CPU and wall time, and the worst stall, in ms."""
    cpu_ms, wall_ms = [], []
    async with watching() as stalls_ms:
        for _ in range(runs):
            cpu_s, wall_s = time.process_time(), time.perf_counter()
            await work()
            cpu_ms.append(1000 * (time.process_time() - cpu_s))
            wall_ms.append(1000 * (time.perf_counter() - wall_s))
    return statistics.median(cpu_ms), statistics.median(wall_ms), max(stalls_ms)


def fetching(bridge, path, method="GET", **query):
    async def fetch():
        async with bridge.request(method, path, params=query) as response:
            assert response.ok, await response.text()
            async for _ in response.content.iter_any():
                pass

    return fetch


def show(title, columns):
    """Each column has a heading, and rows of one figure or of `cost`'s three."""
    print(f"\n{title:44}" + "".join(f"{heading:>27}" for heading in columns))
    for name in next(iter(columns.values())):
        cells = ("".join(f"{x:9.{3 if x < 1 else 1}f}" for x in c[name]) for c in columns.values())
        print(f"  {name:42}" + "".join(cell.ljust(27) for cell in cells).rstrip(), flush=True)


def scripted(bridge, seconds=0):
    call = ScriptedCall(bridge.service.records.observe, sentence, made_up_number())
    for _ in range(seconds):
        call.pass_second()
    return call


def made_up_number():
    return f"+1202{chance.randrange(10**7):07}"


async def many_stored(new_bridge, options):
    bridge, columns = await new_bridge(), {}
    first_us = now_us() - 10 * options.records * SPACING_US
    originals = await store_originals(bridge)
    gc.freeze()
    for begin, end in itertools.pairwise((0, options.records, 10 * options.records)):
        await store_copies(bridge.service.records.database, originals, range(begin, end), first_us)
        columns[f"{end:,} records"] = await use_stored_calls(bridge, end, first_us)
    show("Stored calls of 120 words and 10 replies", columns)


async def store_originals(bridge):
    """Of five agents, with six endings, a tool that may fail and a review that has free text."""
    database = bridge.service.records.database
    for _ in range(1000):
        call = scripted(bridge, 4 * TURN_S)
        for _ in range(6):
            call.emit(events.Answered(round(chance.lognormvariate(6.5, 0.4))))
        outcome = chance.choices(["ok", "error"], [9, 1])[0]
        call.emit(events.ToolFinished("book", outcome, 80, {"day": "Monday"}, {}))
        call.end()
    await bridge.service.records.flush()

    def vary(db):
        for serial in db.scalars(sa.select(calls.c.serial)).all():
            outcome = {"reason": chance.choice(WORDS[:4]), "urgent": chance.random() < 0.1}
            review = {"summary": "", "outcome": outcome | {"name": chance.choice(WORDS)}}
            values = {
                "agent": chance.choice(["default", *WORDS[-4:]]),
                "end_reason": chance.choice(list(EndReason)[:6]).value,
                "review": json.dumps(review | {"review_error": None}),
            }
            db.execute(calls.update().filter_by(serial=serial).values(values))
        found = stored_calls.read(db, sa.true())
        stored_calls.read_entries(db, found, with_lines=True)
        texts = ([each.text for each in call.texts()] for call in found)
        words = [search.index_text([], ["+12025550102"], each) for each in texts]
        return list(zip(found, words, strict=True))

    originals = await database.write(vary)
    await indexing.catch_up(database)
    return originals


async def store_copies(database, originals, numbers, first_us):
    for at in range(0, len(numbers), 20_000):
        await database.maintain(store_some, originals, numbers[at:][:20_000], first_us)
    if not database.sqlite:  # as autovacuum would have by then
        await database.maintain(lambda db: db.exec_driver_sql("ANALYZE").close())


def store_some(db, originals, numbers, first_us):
    """Each has an id, a caller and a time of its own. Storing them as calls would take long."""
    rows, copies, words_by_serial = [], [], {}
    mark = "?" if db.dialect.name == "sqlite" else "%s"
    first_serial = db.scalar(sa.select(sa.func.max(calls.c.serial))) + 1
    for serial, number in enumerate(numbers, first_serial):
        original, words = originals[number % len(originals)]
        call_id, party = f"{number:020x}", made_up_number()[1:]
        copies.append(call := copy.copy(original))
        call.serial, call.started_us = serial, first_us + number * SPACING_US
        names = original.id, call_id, original.numbers[0][1:], party
        rows.append((serial, call_id, call.started_us, party, *names, original.id))
        tails = " ".join([party[at:] for at in range(9)])
        words_by_serial[serial] = f"§{number:016x} §f{number:015x} {tails} {words}"
    same = "node, agent, state, end_reason, entry_count, summary, review"
    db.exec_driver_sql(
        f"INSERT INTO calls (serial, id, started_us, party, facts, {same}) "
        f"SELECT ?, ?, ?, ?, replace(replace(facts, ?, ?), ?, ?), {same} "
        "FROM calls WHERE id = ?".replace("?", mark),
        rows,
    )
    db.exec_driver_sql(
        "INSERT INTO entries SELECT ?, kind, number, data FROM entries "
        "WHERE call_id = ? AND kind = 'line'".replace("?", mark),
        [(row[1], row[-1]) for row in rows],
    )
    word_index.add(db, words_by_serial)
    blocks.replace(db, words_by_serial, copies)
    db.execute(indexing.unindexed.delete())
    if db.dialect.name != "sqlite":
        db.exec_driver_sql(f"SELECT setval('calls_serial_seq', {serial})")


async def use_stored_calls(bridge, count, first_us):
    database, call_id = bridge.service.records.database, f"{count // 2:020x}"
    party = (await database.read(reading.stored, call_id))["party"]
    deep = {"before": f"{first_us + count // 10 * SPACING_US}-0"}
    figures = {}
    for name, query in {
        "list: first page": {"state": "past"},
        "list: a late page": deep,
        "list: live": {"state": "live"},
        "list: interrupted": {"state": "interrupted"},
        "list: one caller": {"number": party},
        "list: one caller, state and agent": {
            "number": party,
            "state": "ended",
            "agent": "default",
        },
        "list: an end reason of none, and agent": {"end_reason": "busy", "agent": "default"},
        "list: since and until": {"since": "2001-01-01", "until": "2002-01-01"},
        "search: a word in every call": {"q": WORDS[0], "state": "past"},
        "search: the same, a late page": {"q": WORDS[0]} | deep,
        "search: a word in 2%": {"q": WORDS[550], "state": "past"},
        "search: a word in no call": {"q": "zzzzzzzz", "state": "past"},
        "search: a common and a rare word": {"q": f"{WORDS[0]} {WORDS[3000]}"},
        "search: part of one number": {"q": party[-6:]},
        "search: digits in every number": {"q": "202"},
        "search: those and a word in no call": {"q": "202 zzzzzzzz"},
    }.items():
        figures[name] = await cost(fetching(bridge, "/api/calls", **query), 3)
    half = {"since": timestamp(first_us + count // 2 * SPACING_US), "time_zone": "Asia/Kathmandu"}
    for name, query in {
        "all": {},
        "half, of one agent": half | {"agent": "default"},
        "an outcome and slow replies": {"outcome": f"reason:{WORDS[0]}", "min_delay_ms": 900},
        "a failed tool": {"failed_tool": "book"},
        "one caller": {"number": party},
        "a word in 2%": {"q": WORDS[550]},
        "a word in every call": {"q": WORDS[0]},
    }.items():
        figures[f"stats: {name}"] = await cost(fetching(bridge, "/api/stats", **query), 3)
    figures["one call"] = await cost(fetching(bridge, f"/api/calls/{call_id}"))
    until_iso = timestamp(first_us + count // 20 * SPACING_US)
    for form in ("csv", "jsonl"):
        export = fetching(bridge, "/api/export", format=form, until=until_iso)
        figures[f"export 5% as {form}"] = await cost(export, 1)
    figures["delete one call"] = await cost(fetching(bridge, f"/api/calls/{call_id}", "DELETE"), 1)
    days = (now_us() - first_us - count // 100 * SPACING_US) / 86_400e6
    retention = asyncio.create_task(cost(lambda: deleting.delete_older(database, days), 1))
    waits_ms = []
    while not (await asyncio.wait([retention], timeout=0.05))[0]:
        scripted(bridge).end()
        began_s = time.perf_counter()
        await bridge.service.records.flush()
        waits_ms.append(1000 * (time.perf_counter() - began_s))
    figures["retention of 1%, while calls end"] = retention.result()
    figures["the slowest write meanwhile: wall time"] = [max(waits_ms, default=0)]
    return figures


async def long_calls(new_bridge, options):
    bridge = await new_bridge(records={"audio": True})
    columns = {f"{minutes} minutes": await long_call(bridge, minutes) for minutes in (6, 60)}
    show("One recorded call, a turn every 6 s", columns)


async def long_call(bridge, minutes):
    flush, call, figures = bridge.service.records.flush, scripted(bridge), {}

    async def next_turn():
        for _ in range(TURN_S):
            call.pass_second()
            await flush()

    for _ in range(minutes * 10 - 6):
        for _ in range(TURN_S):
            call.pass_second()
        await flush()
    figures["a late turn, with its 6 checkpoints"] = await cost(next_turn)
    tracemalloc.start()
    await next_turn()
    figures["its peak memory, MB"] = [tracemalloc.get_traced_memory()[1] / 1e6]
    tracemalloc.stop()

    async def end():
        call.end()
        await flush()

    figures["the final write"] = await cost(end, 1)
    path = f"/api/calls/{call.facts.id}"
    figures["its record from the API"] = await cost(fetching(bridge, path))
    figures["its recording from the API"] = await cost(fetching(bridge, f"{path}/recording"), 1)
    figures["its page in the console: Chromium's CPU"] = [await page_ms(bridge, call.facts.id)]
    return figures


async def page_ms(bridge, call_id):
    async with async_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        browser = await playwright.chromium.launch(executable_path=program("chromium"), args=flags)
        page = await browser.new_page()
        await page.goto(f"{bridge.service.local_url}/console#token={ADMIN_TOKEN}")
        await page.wait_for_selector("tbody tr")
        tools = await page.context.new_cdp_session(page)
        await tools.send("Performance.enable", {"timeDomain": "threadTicks"})
        await page.evaluate("id => { location.hash = `#/calls/${id}` }", call_id)
        await page.wait_for_selector("li.line")
        await asyncio.sleep(0.2)  # until it is painted
        metrics = (await tools.send("Performance.getMetrics"))["metrics"]
        await browser.close()
    return next(1000 * each["value"] for each in metrics if each["name"] == "TaskDuration")


async def live_calls(new_bridge, options):
    columns = {f"{count} live calls": await many_calls(new_bridge, count) for count in (50, 500)}
    show("Live calls", columns)


async def many_calls(new_bridge, count):
    async def take_hook(request):
        await request.read()
        return web.Response()

    figures = {}
    for name, audio in (("records", False), ("with recording", True)):
        bridge = await new_bridge(records={"audio": audio})
        live = [scripted(bridge, number % TURN_S) for number in range(count)]
        cpu_ms, stall_ms = await seconds_pass(bridge, live)
        figures[f"{name}: CPU per call-second"] = [cpu_ms / count]
        figures[f"{name}: stall"] = [stall_ms]
    board = bridge.service.switchboard
    board.calls.update((call.facts.id, call) for call in live)
    for path in ("/health", "/metrics", "/api/calls?state=live&limit=100"):
        figures[path] = await cost(fetching(bridge, path))
    board.calls.clear()
    async with http_server(take_hook) as address:
        hooks = {"call_end": {"url": f"http://{address}/"}}
        for name, tables in (("", {}), (", with webhooks", {"hooks": hooks})):
            turnover = await calls_come_and_go(await new_bridge(**tables), count // 10)
            figures |= {key + name: figure for key, figure in turnover.items()}
    return figures


async def seconds_pass(bridge, live):
    """The CPU time of a second, and the worst stall."""

    async def one_turn():
        for _ in range(TURN_S):
            for number, call in enumerate(live):
                call.pass_second()
                if number % 10 == 0:
                    await asyncio.sleep(0)
            await bridge.service.records.flush()

    await one_turn()
    cpu_s = time.process_time()
    await one_turn()
    cpu_ms = 1000 * (time.process_time() - cpu_s) / TURN_S
    return cpu_ms, (await cost(one_turn, 1))[2]


async def calls_come_and_go(bridge, at_once):
    """A tenth of the calls begin in one second, and as many of six minutes end."""
    records, began, ended = bridge.service.records, [], []
    waiting = [scripted(bridge, 360) for _ in range(4 * at_once)]
    await records.flush()

    async def begin():
        began.extend(scripted(bridge) for _ in range(at_once))
        await records.flush()

    async def end():
        for _ in range(at_once):
            ended.append(waiting.pop())  # kept, as freeing its transcript is not the records' work
            ended[-1].end()
            await asyncio.sleep(0)
        await records.flush()
        await records.send_hooks()

    await end()
    gc.collect()
    gc.disable()
    figures = {"a tenth begin": await cost(begin, 3), "a tenth end": await cost(end, 3)}
    gc.enable()
    figures["garbage objects per call"] = [gc.collect() / (3 * at_once)]
    return figures


async def tool_results(new_bridge, options):
    """Rows of digits, after the caller has keyed some in, are the most work to mask."""
    columns = {}
    for size in (1000, 64_000):
        rows = json.dumps([{"order": 1000 + number} for number in range(size // 17)])

        async def answer(request, body=rows):
            return web.Response(text=body)

        async with http_server(answer) as address:
            tool = {"name": "look_up", "url": f"http://{address}/"}
            bridge = await new_bridge(agent={"tools": [tool]})
            columns[f"{size // 1000} kB"] = {"a tool call, with the fakes": await use_tool(bridge)}
    show("Tool results", columns)


async def use_tool(bridge):
    phone, model = await bridge.call()
    await phone.press("90817263#")
    await until(lambda: model.texts)

    async def call_tool():
        done = len(model.tool_results)
        await model.call_tools((f"call-{done}", "look_up", {}))
        await until(lambda: len(model.tool_results) > done)
        await bridge.service.records.flush()

    return await cost(call_tool)


PARTS = {"stored": many_stored, "long": long_calls, "live": live_calls, "tools": tool_results}


async def main(options):
    logs.configure("error")
    record_service.WRITE_EVERY_S = 3600  # a scripted second ends with a flush instead
    database_module.WRITE_DEADLINE_S = 300  # for the copies
    print("In ms. Three figures are CPU, wall time and the event loop's worst stall.")
    for part in options.parts or PARTS:
        async with contextlib.AsyncExitStack() as stack:
            postgres = stack.enter_context(Postgres.running()) if options.postgres else None

            async def new_bridge(records=(), stack=stack, postgres=postgres, **tables):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                records = dict(records, url=postgres.new_database()) if postgres else dict(records)
                bridge = await Harness(stack, folder).bridge(records=records, **tables)
                gc.collect()
                gc.freeze()  # as `serve` does
                return bridge

            await PARTS[part](new_bridge, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--records", type=int, default=100_000, help="the usual size")
    parser.add_argument("--postgres", action="store_true", help="in place of SQLite")
    uvloop.run(main(parser.parse_args()))
