"""Listing, search, export and deletion."""

import contextlib
import csv
import io
import json
import sqlite3
from datetime import UTC, datetime, timedelta

import pytest

from bridge.records import export, indexing, sqlite, word_index
from bridge.records.schema import calls, now_us
from bridge.server import Service
from tests.records.scripted import ScriptedCall
from tests.records.support import ask, eventually, get, listed, short_call, stored_bytes
from tests.support import until

ANNA, BEN = "+442079460001", "+12025550177"


@pytest.fixture
async def three(harness, records):
    bridge = await harness.bridge(records=records | {"audio": True})
    said = (
        (ANNA, "A Crème brûlée, please."),
        (BEN, "我想预约 a table"),
        (ANNA, "A Zeppelin table? Order 31-415 926, on 2027-03-01."),
    )
    return bridge, [(await short_call(bridge, text, caller=who))["id"] for who, text in said]


async def test_paging_filters_and_search(three):
    bridge, (first, second, third) = three
    page = await get(bridge, "/api/calls", limit=2)
    assert [call["id"] for call in page["calls"]] == [third, second]
    page = await get(bridge, "/api/calls", limit=2, before=page["next"])
    assert ([call["id"] for call in page["calls"]], page["next"]) == ([first], None)
    soon = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    for query, expected in [
        ({"q": "TABLE"}, [third, second]),
        ({"q": "tab zepp"}, [third]),
        ({"q": "creme\u00a0brulee"}, [first]),
        ({"q": "31-415 926"}, [third]),
        ({"q": "415926"}, [third]),
        ({"q": "2027-03-01"}, [third]),
        ({"q": "a " * 12 + "please"}, [first]),
        ({"q": "预约"}, [second]),
        ({"q": "7946 0001"}, [third, first]),
        ({"q": "+1 (202) 555-0177"}, [second]),
        ({"q": second[:12]}, []),
        ({"q": f" {second.upper()} "}, [second]),
        ({"q": "\"table' OR * NEAR( & !:"}, []),
        ({"q": "%"}, []),
        ({"number": "+44 20 7946 0001"}, [third, first]),
        ({"number": "+44"}, []),
        ({"agent": "other"}, []),
        ({"end_reason": "caller_hung_up", "state": "past", "until": soon}, [third, second, first]),
        ({"since": soon}, []),
        ({"state": "live"}, []),
    ]:
        assert await listed(bridge, **query) == expected, query


async def test_search_and_deletion_reach_across_the_parts_of_the_index(
    harness, records, monkeypatch
):
    monkeypatch.setattr(word_index, "CALLS_IN_A_PART", 8)
    bridge, said = await harness.bridge(records=records), {}
    for number in range(40):
        call = ScriptedCall(bridge.service.records.observe, caller=BEN if number % 3 else ANNA)
        text = f"{'kiwi k' if number % 2 else 'akiwi'} {'plum' if number % 3 else 'quince'}"
        call.says("caller", text)
        call.end()
        said[call.facts.id] = text.split()
        await bridge.service.records.flush()
    await indexing.catch_up(bridge.service.records.database)

    async def check_searches():
        for query, words in (("kiw", {"kiwi"}), ("k plu", {"k", "plum"}), ("qui", {"quince"})):
            expected = [key for key in reversed(said) if words <= set(said[key])]
            assert await listed(bridge, q=query) == expected

    await check_searches()
    assert (await ask(bridge, "DELETE", f"/api/calls?number={ANNA}"))["deleted"] == 14
    said = {key: words for key, words in said.items() if "plum" in words}
    await check_searches()
    assert [x for x in (b"uince", ANNA[5:].encode()) if x in stored_bytes(bridge)] == []


async def test_deleting_a_caller_leaves_nothing_of_them(three, records):
    bridge, (first, second, third) = three
    await bridge.call(caller=BEN)
    await bridge.service.records.flush()  # so that this call has a recording too
    (live,) = await listed(bridge, state="live")
    await ask(bridge, "DELETE", f"/api/calls/{live}", 409)
    for query in ("", "?number=", "?number=%20", "?agent=default", "?number=1&until=2020-01-01"):
        await ask(bridge, "DELETE", f"/api/calls{query}", 400)
    await indexing.catch_up(bridge.service.records.database)
    assert records or b"zeppelin" in stored_bytes(bridge)
    result = await ask(bridge, "DELETE", f"/api/calls?number={ANNA}")  # its + arrives as a space
    assert result == {"deleted": 2, "still_live": 0}
    assert await listed(bridge) == [live, second]
    assert await listed(bridge, q="table") == [second]
    assert {path.stem for path in bridge.folder.rglob("*.wav")} == {live, second}
    stored = stored_bytes(bridge)
    assert [x for x in ("eppelin", ANNA[3:], first, third) if x.encode() in stored] == []
    await ask(bridge, "DELETE", f"/api/calls/{second}", 204)
    await ask(bridge, "DELETE", f"/api/calls/{second}", 404)


@contextlib.contextmanager
def failing_purge(bridge, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(word_index, "purge", lambda db, part: db.exec_driver_sql("no such thing"))
        yield 503


@contextlib.contextmanager
def open_read(bridge, monkeypatch):
    with contextlib.closing(sqlite3.connect(bridge.folder / "data/calls.db")) as other:
        other.executescript("BEGIN; SELECT * FROM calls")
        yield 204


@pytest.mark.parametrize("hindrance", [failing_purge, open_read])
async def test_a_deletion_that_was_cut_short_is_finished_at_start(harness, monkeypatch, hindrance):
    monkeypatch.setattr(sqlite, "LOCK_WAIT_S", 0.5)
    bridge = await harness.bridge()
    call = await short_call(bridge, "A zeppelin, please.")
    await indexing.catch_up(bridge.service.records.database)
    with hindrance(bridge, monkeypatch) as status:
        await ask(bridge, "DELETE", f"/api/calls/{call['id']}", status)
    assert b"eppelin" in stored_bytes(bridge)
    async with Service(bridge.config(server={"node": "b"})):
        await until(lambda: b"eppelin" not in stored_bytes(bridge))


async def test_old_calls_go_only_when_retention_is_set(three):
    bridge, (first, second, third) = three
    age = calls.update().filter_by(id=first).values(started_us=now_us() - 31 * 86_400 * 10**6)
    await bridge.service.records.database.write(lambda db: db.execute(age).close())
    async with Service(bridge.config(server={"node": "b"})):
        assert await listed(bridge) == [third, second, first]
    async with Service(bridge.config(server={"node": "b"}, records={"keep_days": 30})):
        await eventually(lambda: listed(bridge), lambda ids: ids == [third, second])
        await until(lambda: {path.stem for path in bridge.folder.rglob("*.wav")} == {second, third})


async def test_an_export_holds_every_call_and_stays_text(harness, monkeypatch):
    monkeypatch.setattr(export, "_CALLS_AT_ONCE", 2)
    monkeypatch.setattr(export, "_ENTRIES_AT_ONCE", 1)
    bridge = await harness.bridge()
    assert (await get(bridge, "/api/export")).count(b"\n") == 1
    assert await get(bridge, "/api/export", format="jsonl") == b""
    callers = ("=1+1", "02079460001", "@SUM(A1)", ANNA, " -2+3")
    ids = [(await short_call(bridge, f'"{who}",\n=é', caller=who))["id"] for who in callers]
    body = await get(bridge, "/api/export")
    rows = list(csv.DictReader(io.StringIO(body.decode("utf-8-sig"), newline="")))[::-1]
    assert body.startswith(b"\xef\xbb\xbf")
    assert [row["from"].replace(" ", "") for row in rows] == [f"'{x.strip()}" for x in callers]
    assert rows[0]["transcript"] == 'caller: "=1+1",\n=é'
    lines = (await get(bridge, "/api/export", format="jsonl", limit=3)).splitlines()
    whole = [await get(bridge, f"/api/calls/{call_id}") for call_id in ids[:1:-1]]
    assert [json.loads(line) for line in lines] == whole
