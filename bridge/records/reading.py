"""Calls as the API, the webhook and the commands give them."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from operator import itemgetter
from typing import Annotated, Any, Literal

import sqlalchemy as sa
from msgspec.json import decode
from pydantic import BeforeValidator, Field

from bridge.call.facts import EndReason
from bridge.records import search
from bridge.records.schema import Row, calls, entries, microseconds, now_us, party_of, timestamp
from bridge.settings import Table

MAX_PAGE = 500
_PRINTABLE = r"^[^\x00-\x1f]*$"

StoredCall = sa.Row[Any]


def _iso(text: object) -> object:
    return datetime.fromisoformat(text) if isinstance(text, str) else text


Moment = Annotated[datetime, BeforeValidator(_iso)]  # pydantic would take 2027 for a Unix time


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


def is_over() -> sa.ColumnElement[bool]:
    """Closed, or left open by a node that has gone for good."""
    return sa.func.coalesce(calls.c.open_until_us, 0) < now_us()


def _conditions(db: sa.Connection, wanted: Selection) -> Iterator[sa.ColumnElement[bool]]:
    call, under_way = calls.c, calls.c.state.in_(("ringing", "live"))
    if wanted.q.strip():
        yield search.matches(db, wanted.q)
    if wanted.number:
        yield call.party == party_of(wanted.number)
    if wanted.agent:
        yield call.agent == wanted.agent
    if wanted.end_reason:
        yield call.end_reason == wanted.end_reason.value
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
            yield under_way & ~is_over()
        case "past":
            yield ~under_way | is_over()
        case "ended":
            yield call.state == "ended"
        case "interrupted":
            not_ended = call.state.in_(("ringing", "live", "interrupted"))
            yield not_ended & ((call.state == "interrupted") | is_over())


def page_rows(db: sa.Connection, wanted: Selection) -> tuple[Sequence[StoredCall], str | None]:
    """The newest calls first, and where the next page begins."""
    query = sa.select(calls).where(*_conditions(db, wanted)).limit(wanted.limit + 1)
    rows = db.execute(query.order_by(calls.c.started_us.desc(), calls.c.id.desc())).all()
    rows, more = rows[: wanted.limit], rows[wanted.limit :]
    return rows, f"{rows[-1].started_us}-{rows[-1].id}" if more else None


def page(db: sa.Connection, wanted: Selection) -> Row:
    rows, following = page_rows(db, wanted)
    return {"calls": [overview(row._asdict()) for row in rows], "next": following}


def one(db: sa.Connection, call_id: str) -> Row | None:
    return next(iter(whole(db, db.execute(_by_id(call_id)).all())), None)


def stored(db: sa.Connection, call_id: str) -> Row | None:
    row = db.execute(_by_id(call_id)).first()
    return row._asdict() if row else None


def _by_id(call_id: str) -> sa.Select[Any]:
    return sa.select(calls).where(calls.c.id == call_id if call_id.isprintable() else sa.false())


def overview(row: Row) -> Row:
    abandoned = row["state"] != "ended" and 0 < (row["open_until_us"] or 0) < now_us()
    return {
        **decode(row["facts"]),
        "node": row["node"],
        "state": "interrupted" if abandoned else row["state"],
        "started_at": timestamp(row["started_us"]),
        "end_reason": row["end_reason"],
        **decode(row["summary"]),
        "has_recording": row["recording"] is not None,
        "webhook": row.get("hook_state"),
    }


def whole(db: sa.Connection, rows: Sequence[StoredCall]) -> list[Row]:
    found: dict[str, dict[str, list[Row]]] = {row.id: {"line": [], "event": []} for row in rows}
    query = sa.select(entries.c.call_id, entries.c.kind, entries.c.data)
    query = query.where(entries.c.call_id.in_(found)).order_by(*entries.primary_key)
    for call_id, kind, data in db.execute(query):
        found[call_id][kind].append(decode(data))
    records = []
    for row in rows:
        lines, events = found[row.id]["line"], found[row.id]["event"]
        records.append(
            overview(row._asdict())
            | {
                "complete": len(lines) + len(events) >= row.entry_count,
                "transcript": sorted(lines, key=itemgetter("starts_s")),
                "events": events,
            }
        )
    return records
