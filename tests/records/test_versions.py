import asyncio
import contextlib
import sqlite3
from pathlib import Path

import sqlalchemy as sa

from bridge.records import finding, indexing, reading, schema, stats, writing
from bridge.records.database import Database
from bridge.records.selection import Selection
from bridge.records.settings import RecordSettings
from tests.records.support import (
    OUTBOUND,
    ask,
    get,
    health,
    listed,
    other_node,
    short_call,
    stored_bytes,
)


def make_version_1(folder, then=""):
    (folder / "data").mkdir()
    with contextlib.closing(sqlite3.connect(folder / "data/calls.db")) as db:
        db.executescript(Path(__file__).with_name("version_1.sql").read_text() + then)


async def test_a_database_of_version_1_still_serves(harness):
    make_version_1(harness.folder)
    bridge = await harness.bridge(outbound=OUTBOUND)
    new = await short_call(bridge, "Another bicycle.")
    (old_id,) = set(await listed(bridge, q="bicycle")) - {new["id"]}
    old = await get(bridge, f"/api/calls/{old_id}")
    assert (old["transcript"][0]["text"], old.keys()) == ("About my bicycle.", new.keys())
    order = {"json": {"to": "+12025550199"}, "headers": {"Idempotency-Key": "order-1"}}
    repeated = await ask(bridge, "POST", "/api/calls", 200, **order)
    assert await listed(bridge, state="interrupted") == [repeated["id"]]


async def test_old_calls_are_counted_at_once_and_indexed_anew(harness, monkeypatch):
    monkeypatch.setattr(finding, "MAX_READ_WHOLE", 0)
    make_version_1(harness.folder)
    database = Database(RecordSettings(), harness.folder / "data")

    async def found(q):
        totals = await database.read(stats.totals, Selection(q=q, state="past"))
        return totals["calls"], totals["pending"]

    assert [await found(q) for q in ("", "bicycle")] == [(1, 1), (1, 1)]
    id_start = (await reading.page(database, Selection(q="bicycle")))["calls"][0]["id"][:6]
    assert await found(id_start) == (1, 1)
    await indexing.catch_up(database)
    assert [await found(q) for q in ("", "bicycle", id_start)] == [(1, 0), (1, 0), (0, 0)]
    await database.close()


async def test_the_first_search_index_is_converted(harness):
    make_version_1(
        harness.folder,
        "DROP TABLE word_index_000000; ALTER TABLE call_words RENAME TO plain;"
        "CREATE VIRTUAL TABLE call_words USING fts5(words, tokenize=ascii, detail=none);"
        "INSERT INTO call_words (rowid, words) SELECT rowid, words FROM plain;"
        "PRAGMA secure_delete = ON; DROP TABLE plain;",
    )
    bridge = await harness.bridge()
    found = await listed(bridge, q="bicycle")
    assert len(found) == 1
    await ask(bridge, "DELETE", f"/api/calls/{found[0]}", 204)
    assert b"bicycle" not in stored_bytes(bridge)


VERSION_2_TABLES = ("calls", "entries", "call_words", "traces", "dial_keys")


def back_to_version_2(db):
    if db.dialect.name == "sqlite":
        for change in ("insert", "update", "delete"):
            db.exec_driver_sql(f"DROP TRIGGER queue_call_on_{change}")
    else:
        db.exec_driver_sql("DROP FUNCTION queue_call CASCADE")
    for column in ("agent", "state"):
        db.exec_driver_sql(f"CREATE INDEX calls_by_{column} ON calls ({column})")
    for table in schema.metadata.tables.keys() - VERSION_2_TABLES:
        db.exec_driver_sql(f"DROP TABLE {table}")
    columns = [column["name"] for column in sa.inspect(db).get_columns("calls")]
    added = columns[columns.index("review") :]
    for index in sa.inspect(db).get_indexes("calls"):
        if set(added) & set(index["column_names"]):
            db.exec_driver_sql(f"DROP INDEX {index['name']}")
    for column in added:
        db.exec_driver_sql(f"ALTER TABLE calls DROP COLUMN {column}")
    db.exec_driver_sql("UPDATE alembic_version SET version_num = '2'")


async def test_a_database_of_version_2_is_upgraded(harness, records):
    bridge = await harness.bridge(records=records | {"audio": True})
    old = await short_call(bridge, "About my bicycle.")
    totals = await get(bridge, "/api/stats")
    await bridge.service.records.database.write(back_to_version_2)
    async with other_node(bridge):
        assert (await get(bridge, "/api/stats"))["agents"] == totals["agents"]
        assert await listed(bridge, q="bi-cycle") == [old["id"]]
        assert await get(bridge, f"/api/calls/{old['id']}") == old
        await ask(bridge, "DELETE", f"/api/calls/{old['id']}", 204)
    assert list(harness.folder.rglob("*.wav")) == []


async def test_a_newer_database_is_left_alone(harness):
    make_version_1(harness.folder, "UPDATE alembic_version SET version_num = '999';")
    assert "newer version" in (await health(await harness.bridge(), bool))[1]


async def test_nodes_that_start_together_make_the_tables_that_the_code_expects(records, tmp_path):
    databases = [Database(RecordSettings(**records), tmp_path) for _ in range(3)]
    await asyncio.gather(*(database.write(writing.ping) for database in databases))
    for table in schema.metadata.tables.values():
        rows = await databases[0].read(lambda db, t: db.execute(sa.select(t)).all(), table)
        assert rows == ([(0, 0)] if table is schema.queue_state else [])
    await asyncio.gather(*(database.close() for database in databases))
