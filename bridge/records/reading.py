"""Calls as the API, the webhook and the commands give them."""

from operator import itemgetter
from typing import Any

import sqlalchemy as sa
from msgspec.json import decode

from bridge.legs.machine import split_name
from bridge.legs.model import Usage
from bridge.records import stored_calls
from bridge.records.database import Database
from bridge.records.excerpts import excerpt
from bridge.records.finding import Finder, Matches
from bridge.records.schema import Row, calls, entries, timestamp
from bridge.records.search import Query
from bridge.records.selection import Selection
from bridge.records.worker import throttled

_ENTRIES_AT_ONCE = 200

_BY_ID = sa.select(calls).where(calls.c.id == sa.bindparam("id"))
_ENTRIES = sa.select(entries.c.call_id, entries.c.kind, entries.c.data)
_ENTRIES = _ENTRIES.where(entries.c.call_id.in_(sa.bindparam("ids", expanding=True)))
_ENTRIES = _ENTRIES.order_by(*entries.primary_key)
_BY_SERIAL = sa.select(calls).where(calls.c.serial.in_(sa.bindparam("serials", expanding=True)))

_LACKED_BY_OLD_RECORDS: Row = {
    "forwarded_from": None,
    "verification": None,
    "headers": {},
    "messages": [],
    "line_quality": None,
}
NOTHING_SAID: Row = {  # the `summary` column of a call that never began
    **dict.fromkeys(("answered_by", "model", "mean_delay_ms", "cost_usd")),
    **dict.fromkeys(("duration_s", "turns", "barge_ins", "recoveries"), 0),
    "end_detail": "",
    "usage": vars(Usage()),
    "unpriced": [],
}
_NO_REVIEW: Row = {"summary": None, "outcome": None, "review_error": None}


def has_id(call_id: str) -> sa.ColumnElement[bool]:
    return calls.c.id == as_id(call_id)


def as_id(text: str) -> str:
    return text if text.isprintable() else ""  # PostgreSQL would refuse a NUL


def page_rows(db: sa.Connection, wanted: Selection) -> tuple[list[Row], Row]:
    """The newest calls first, and the page's place among all that are wanted."""
    finder, limit = Finder(db, wanted), wanted.limit
    newer, older = Matches.of(finder).split(wanted.before)
    shown, previous = older.newest(limit), "" if wanted.before else None
    if newer.size > limit:
        previous = newer.oldest(limit + 1).cursor(limit)
    return rows_of(db, shown), {
        "total": newer.size + older.size,
        "offset": newer.size,
        "next": shown.cursor(-1) if older.size > limit else None,
        "previous": previous,
        "pending": finder.pending,
    }


def rows_of(db: sa.Connection, matches: Matches) -> list[Row]:
    """In order. A call deleted since is left out, even if SQLite has reused its serial."""
    keys = list(zip(matches.serials.tolist(), matches.started_us.tolist(), strict=True))
    rows = _rows(db.execute(_BY_SERIAL, {"serials": matches.serials.tolist()}))
    by_key = {(row["serial"], row["started_us"]): row for row in rows}
    return [by_key[key] for key in keys if key in by_key]


async def page(database: Database, wanted: Selection) -> Row:
    def read(db: sa.Connection) -> tuple[list[Row], list[Row], Row]:
        rows, place = page_rows(db, wanted)
        records = [overview(row) for row in throttled(rows)]
        if wanted.q.strip():
            _add_excerpts(db, records, Query(wanted.q))
        return rows, records, place

    is_quick = wanted.state == "live" and not wanted.q  # and an operator may be about to hang up
    rows, records, place = await (database.read if is_quick else database.search)(read)
    await confirm_recordings(database, rows, records)
    return {"calls": records} | place


def _add_excerpts(db: sa.Connection, records: list[Row], query: Query) -> None:
    found = stored_calls.read(db, calls.c.id.in_([record["id"] for record in records]))
    stored_calls.read_entries(db, found, with_lines=True)
    excerpts = {call.id: excerpt(call, query) for call in throttled(found)}
    for record in records:
        record["match"] = excerpts.get(record["id"])


async def one(database: Database, call_id: str) -> Row | None:
    def read(db: sa.Connection) -> tuple[list[Row], list[Row]]:
        row = stored(db, call_id)
        return ([row], whole(db, [row])) if row else ([], [])

    rows, records = await database.read(read)
    await confirm_recordings(database, rows, records)
    return records[0] if records else None


async def playable_recordings(database: Database, rows: list[Row]) -> set[str]:
    """The names of those whose files exist, since a row only says where a file should be."""
    playable = await database.audio.playable(row["recording"] for row in rows)
    elsewhere = [row for row in rows if row["recording"] not in playable]
    return playable | await database.other_disks.playable(elsewhere)


async def confirm_recordings(database: Database, rows: list[Row], records: list[Row]) -> None:
    playable = await playable_recordings(database, rows)
    for row, record in zip(rows, records, strict=True):
        record["has_recording"] = row["recording"] in playable


def stored(db: sa.Connection, call_id: str) -> Row | None:
    return next(iter(_rows(db.execute(_BY_ID, {"id": as_id(call_id)}))), None)


def _rows(result: sa.Result[Any]) -> list[Row]:
    names = list(result.keys())
    return [dict(zip(names, row, strict=True)) for row in throttled(result)]


def overview(row: Row) -> Row:
    node, worker = split_name(row["node"]) if row["node"] else (None, None)  # a dial that waits
    return {
        **_LACKED_BY_OLD_RECORDS,
        "agents": [row["agent"]],
        **decode(row["facts"]),
        "node": node,
        "worker": worker,
        "state": row["state"],
        "started_at": timestamp(row["started_us"]),
        "end_reason": row["end_reason"],
        **decode(row["summary"]),
        "has_recording": row["recording"] is not None,
        "review": row["review_state"],
        **(decode(row["review"]) if row.get("review") else _NO_REVIEW),
        "webhook": row.get("hook_state"),
    }


def whole(db: sa.Connection, rows: list[Row]) -> list[Row]:
    found: dict[str, dict[str, list[Row]]] = {row["id"]: {"line": [], "event": []} for row in rows}
    for some in throttled(db.execute(_ENTRIES, {"ids": list(found)}).partitions(_ENTRIES_AT_ONCE)):
        for call_id, kind, data in some:
            found[call_id][kind].append(decode(data))
    records = []
    for row in throttled(rows):
        lines, events = found[row["id"]]["line"], found[row["id"]]["event"]
        records.append(
            overview(row)
            | {
                "complete": len(lines) + len(events) >= row["entry_count"],
                "transcript": sorted(lines, key=itemgetter("starts_s")),
                "events": events,
            }
        )
    return records
