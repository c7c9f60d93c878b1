"""Calls as the API, the webhook and the commands give them."""

from collections.abc import Iterator
from datetime import UTC, datetime
from operator import itemgetter
from typing import Annotated, Any, Literal

import sqlalchemy as sa
from msgspec.json import decode
from pydantic import BeforeValidator, Field

from bridge.legs.facts import EndReason
from bridge.records import search, word_index
from bridge.records.database import Database
from bridge.records.schema import Row, calls, entries, microseconds, party_of, timestamp
from bridge.records.times import parse_time
from bridge.records.worker import throttled
from bridge.settings import Table

MAX_PAGE = 500
_PRINTABLE = r"^[^\x00-\x1f]*$"

_ENTRIES_AT_ONCE = 200

_BY_ID = sa.select(calls).where(calls.c.id == sa.bindparam("id"))
_ENTRIES = sa.select(entries.c.call_id, entries.c.kind, entries.c.data)
_ENTRIES = _ENTRIES.where(entries.c.call_id.in_(sa.bindparam("ids", expanding=True)))
_ENTRIES = _ENTRIES.order_by(*entries.primary_key)


def _typed_time(text: object) -> object:
    return parse_time(text, datetime.now(UTC)) if isinstance(text, str) else text


Moment = Annotated[datetime, BeforeValidator(_typed_time)]
_LACKED_BY_OLD_RECORDS: Row = {
    "forwarded_from": None,
    "verification": None,
    "headers": {},
    "messages": [],
    "line_quality": None,
}
_NO_REVIEW: Row = {"summary": None, "outcome": None, "review_error": None}


class Selection(Table):
    """Which calls. `before` is the `next` of the page before."""

    q: str = Field("", max_length=200)
    number: str | None = Field(None, min_length=1, max_length=255)
    agent: str | None = Field(None, max_length=255, pattern=_PRINTABLE)
    state: Literal["live", "past", "ended", "interrupted"] | None = None
    end_reason: EndReason | None = None
    since: Moment | None = None
    until: Moment | None = None
    before: str | None = Field(None, pattern=r"^[0-9]{1,18}-[0-9a-zA-Z]{1,64}$")
    limit: int = Field(50, ge=1, le=MAX_PAGE)


def has_id(call_id: str) -> sa.ColumnElement[bool]:
    return calls.c.id == as_id(call_id)


def as_id(text: str) -> str:
    return text if text.isprintable() else ""  # PostgreSQL would refuse a NUL


def _with_selectivity(
    db: sa.Connection, share: float, test: sa.ColumnElement[bool]
) -> sa.ColumnElement[bool]:
    """Tell SQLite what share of rows pass: it has no statistics to choose an index by."""
    is_sqlite = db.dialect.name == "sqlite"
    return sa.func.likelihood(test, sa.literal_column(str(share))) if is_sqlite else test


def _conditions(db: sa.Connection, wanted: Selection) -> Iterator[sa.ColumnElement[bool]]:
    call, is_active = calls.c, calls.c.state.in_(("ringing", "live"))
    if wanted.q.strip():
        terms = search.terms(wanted.q)
        yield word_index.has_all(db, terms) if terms else sa.false()
    if wanted.number:
        yield _with_selectivity(db, 0.0001, call.party == party_of(wanted.number))
    if wanted.agent:
        yield _with_selectivity(db, 0.3, call.agent == wanted.agent)
    if wanted.end_reason:
        yield _with_selectivity(db, 0.1, call.end_reason == wanted.end_reason.value)
    if wanted.since:
        yield call.started_us >= microseconds(wanted.since)
    if wanted.until:
        yield call.started_us < microseconds(wanted.until)
    if wanted.before:
        started_us, _, call_id = wanted.before.partition("-")
        last = sa.tuple_(sa.literal(int(started_us), sa.BigInteger), sa.literal(call_id))
        yield sa.tuple_(call.started_us, call.id) < last
    match wanted.state:
        case "live":
            yield _with_selectivity(db, 0.001, is_active)
        case "past":
            yield ~is_active
        case "ended":
            yield _with_selectivity(db, 0.99, call.state == "ended")
        case "interrupted":
            yield _with_selectivity(db, 0.001, call.state == "interrupted")


def page_rows(db: sa.Connection, wanted: Selection) -> tuple[list[Row], str | None]:
    """The newest calls first, and where the next page begins."""
    query = sa.select(calls).where(*_conditions(db, wanted)).limit(wanted.limit + 1)
    rows = _rows(db.execute(query.order_by(calls.c.started_us.desc(), calls.c.id.desc())))
    rows, more = rows[: wanted.limit], rows[wanted.limit :]
    return rows, "{started_us}-{id}".format_map(rows[-1]) if more else None


async def page(database: Database, wanted: Selection) -> Row:
    def read(db: sa.Connection) -> tuple[list[Row], list[Row], str | None]:
        rows, following = page_rows(db, wanted)
        return rows, [overview(row) for row in throttled(rows)], following

    rows, records, following = await database.read(read)
    await confirm_recordings(database, rows, records)
    return {"calls": records, "next": following}


async def one(database: Database, call_id: str) -> Row | None:
    def read(db: sa.Connection) -> tuple[list[Row], list[Row]]:
        row = stored(db, call_id)
        return ([row], whole(db, [row])) if row else ([], [])

    rows, records = await database.read(read)
    await confirm_recordings(database, rows, records)
    return records[0] if records else None


async def confirm_recordings(database: Database, rows: list[Row], records: list[Row]) -> None:
    """Set `has_recording` by what is on the disk. A row only says where a file should be."""
    playable = await database.audio.playable(row["recording"] for row in rows)
    for row, record in zip(rows, records, strict=True):
        record["has_recording"] = row["recording"] in playable


def stored(db: sa.Connection, call_id: str) -> Row | None:
    return next(iter(_rows(db.execute(_BY_ID, {"id": as_id(call_id)}))), None)


def _rows(result: sa.Result[Any]) -> list[Row]:
    names = list(result.keys())
    return [dict(zip(names, row, strict=True)) for row in throttled(result)]


def overview(row: Row) -> Row:
    return {
        **_LACKED_BY_OLD_RECORDS,
        "agents": [row["agent"]],
        **decode(row["facts"]),
        "node": row["node"],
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
