"""Dials as the API gives them."""

import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import sqlalchemy as sa
from pydantic import Field

from bridge.legs.facts import CallFacts
from bridge.records import reading
from bridge.records.content import storable
from bridge.records.dial_queue import DialEnd, Lane, call_id
from bridge.records.masking import Masker
from bridge.records.schema import Row, calls, dials, timestamp
from bridge.records.selection import MAX_PAGE
from bridge.records.settings import RecordSettings
from bridge.records.worker import throttled
from bridge.settings import Table, shaped

_FROM_THE_CALL = ("end_detail", "answered_by", "duration_s", "summary", "outcome", "review")

ListName = Annotated[str, shaped(r"[^\x00-\x1f]{1,100}", "must be 1 to 100 printable characters")]
Opening = Callable[[int, str], int]  # from a moment and a time zone, the first that the hours allow


class DialSelection(Table):
    """Which dials. `after` is the `next` of the page before."""

    list_name: ListName | None = Field(None, alias="list")
    state: Literal["queued", "calling", "done"] | None = None
    after: int = Field(0, ge=0, lt=2**63)
    limit: int = Field(MAX_PAGE, ge=1, le=MAX_PAGE)


def has_id(dial_id: str) -> sa.ColumnElement[bool]:
    return dials.c.id == reading.as_id(dial_id)


def stored(db: sa.Connection, dial_id: str) -> sa.Row[Any] | None:
    return db.execute(sa.select(dials).where(has_id(dial_id))).first()


def one(db: sa.Connection, dial_id: str, opening: Opening) -> Row | None:
    return _shown(db, [dial], opening)[0] if (dial := stored(db, dial_id)) else None


def page(db: sa.Connection, wanted: DialSelection, opening: Opening) -> Row:
    chosen = wanted.model_dump(include={"list_name", "state"}, exclude_none=True)
    query = sa.select(dials).filter_by(**chosen).where(dials.c.serial > wanted.after)
    rows = db.execute(query.order_by(dials.c.serial).limit(wanted.limit + 1)).all()
    rows, more = rows[: wanted.limit], rows[wanted.limit :]
    return {"dials": _shown(db, rows, opening), "next": str(rows[-1].serial) if more else None}


def counts(db: sa.Connection, list_name: str | None) -> Row:
    by = dials.c.state, dials.c.end_reason
    query = sa.select(*by, sa.func.count()).select_from(dials).group_by(*by)
    tally: Row = {"queued": 0, "calling": 0, "done": 0, "end_reasons": {}}
    for state, reason, count in db.execute(
        query.filter_by(list_name=list_name) if list_name else query
    ):
        tally[state] += count
        if state == "done":
            tally["end_reasons"][reason] = count
    return tally


def lists(db: sa.Connection) -> list[Row]:
    """The first `MAX_PAGE` by name."""
    name, tallies = dials.c.list_name, dict[str, Row]()
    query = sa.select(name, dials.c.state, sa.func.count()).where(name.is_not(None))
    query = query.group_by(name, dials.c.state).order_by(name).limit(3 * MAX_PAGE)
    for each, state, count in db.execute(query):
        empty = {"name": each, "queued": 0, "calling": 0, "done": 0}
        tallies.setdefault(each, empty)[state] = count
    return list(tallies.values())[:MAX_PAGE]


def _shown(db: sa.Connection, rows: Sequence[sa.Row[Any]], opening: Opening) -> list[Row]:
    latest = [call_id(dial.id, dial.attempts) for dial in rows if dial.attempts]
    found = db.execute(sa.select(calls).where(calls.c.id.in_(latest))).mappings()
    records = {row["id"]: reading.overview(dict(row)) for row in throttled(found)}
    shown = []
    for dial in throttled(rows):
        lane, record = Lane.parse(dial.lane), records.get(call_id(dial.id, dial.attempts), {})
        shown.append(
            {
                "id": dial.id,
                "list": dial.list_name,
                "to": dial.to_number,
                "agent": lane.agent,
                "state": dial.state,
                "queued_at": timestamp(dial.queued_us),
                "due_at": dial.due_us and timestamp(opening(dial.due_us, lane.time_zone)),
                "expires_at": timestamp(dial.expires_us),
                "attempts": dial.attempts,
                "calls": [call_id(dial.id, attempt + 1) for attempt in range(dial.attempts)],
                "end_reason": dial.end_reason,
                **{key: record.get(key) for key in _FROM_THE_CALL},
            }
        )
    return shown


def as_call(db: sa.Connection, dial_id: str, settings: RecordSettings) -> Row | None:
    """A record with nothing said, for a dial whose first call has none."""
    if (dial := stored(db, dial_id)) is None:
        return None
    request, agent = json.loads(dial.request or "{}"), Lane.parse(dial.lane).agent
    params = storable(request.get("params", {})) if settings.transcripts else {}
    facts = CallFacts(dial.carrier, "", dial.from_number, dial.to_number, True, agent, id=dial.id)
    facts.params = Masker().value(params) if settings.mask_digits else params
    state = {"queued": "queued", "calling": "ringing", "done": "ended"}[dial.state]
    is_in_doubt = dial.end_reason == DialEnd.INTERRUPTED
    row = {
        **dict.fromkeys(("recording", "review_state")),
        "agent": agent,
        "node": dial.node,
        "state": "interrupted" if is_in_doubt else state,
        "started_us": dial.queued_us,
        "end_reason": dial.end_reason if state == "ended" and not is_in_doubt else None,
        "facts": json.dumps(facts.as_json()),
        "summary": json.dumps(reading.NOTHING_SAID),
    }
    return reading.overview(row) | {"complete": not dial.attempts, "transcript": [], "events": []}
