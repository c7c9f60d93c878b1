"""Moves a call's record to the process that takes the call back, and reads its past from it."""

import contextlib

import msgspec
import sqlalchemy as sa

from bridge.call.past import Past
from bridge.call.transcript import Entry
from bridge.legs.call import Whereabouts
from bridge.legs.model import Usage
from bridge.legs.schedule import timeout
from bridge.legs.ticket import Ticket
from bridge.records import checkpoints
from bridge.records.backend import StoreError
from bridge.records.database import Database
from bridge.records.schema import Row, calls, entries, now_us

_DEADLINE_S = 2  # after that the caller is better served by an agent with no memory
_SPOKEN_CHARS_PER_MS = 0.015

_IS_THE_CALL = calls.c.id == sa.bindparam("call_id")
_HOLDER = sa.select(calls.c.node, calls.c.epoch, calls.c.state, calls.c.checkpoint)
_HOLDER = _HOLDER.where(_IS_THE_CALL)
_ROW = sa.select(calls).where(_IS_THE_CALL)
_CLAIM = calls.update().where(
    _IS_THE_CALL, calls.c.epoch == sa.bindparam("seen_epoch"), calls.c.state != "ended"
)
_LINES = sa.select(entries.c.number, entries.c.data).order_by(entries.c.number)
_LINES = _LINES.filter_by(call_id=sa.bindparam("call_id"), kind="line")
_SET_LINE = entries.update().filter_by(
    call_id=sa.bindparam("of_call"), kind="line", number=sa.bindparam("of_number")
)


async def locate(database: Database, ticket: Ticket) -> Whereabouts | None:
    """None if the call has no record, or the database does not answer in time."""
    with contextlib.suppress(StoreError, TimeoutError):
        async with timeout(_DEADLINE_S):
            return await database.locate(_locate, ticket)
    return None


async def claim(
    database: Database, ticket: Ticket, seen: Whereabouts, process: str, epoch: int
) -> Past | None:
    """None if the call has changed hands or ended since it was `seen`. Raises `StoreError`."""
    try:
        async with timeout(_DEADLINE_S):
            return await database.write(_claim, ticket, seen, process, epoch)
    except TimeoutError:
        raise StoreError("the database does not answer") from None


def _locate(db: sa.Connection, ticket: Ticket) -> Whereabouts | None:
    if (row := db.execute(_HOLDER, {"call_id": ticket.call_id}).first()) is None:
        return None
    kept = None if row.state == "ended" else checkpoints.unseal(row.checkpoint, ticket)
    if kept is None:
        return Whereabouts(row.node, row.epoch, is_over=True)
    checkpoint, _ = kept
    stream, is_transferring = max(row.epoch, checkpoint.stream), checkpoint.transfer is not None
    return Whereabouts(row.node, row.epoch, False, is_transferring, stream)


def _claim(
    db: sa.Connection, ticket: Ticket, seen: Whereabouts, process: str, epoch: int
) -> Past | None:
    call = {"call_id": ticket.call_id}
    row = db.execute(_ROW, call).mappings().first()
    if not (row and (kept := checkpoints.unseal(row["checkpoint"], ticket))):
        return None
    claimed = call | {"seen_epoch": seen.epoch, "node": process, "epoch": epoch}
    if not db.execute(_CLAIM, claimed).rowcount:
        return None
    summary = msgspec.json.decode(row["summary"])
    elapsed_s = max(summary["duration_s"], (now_us() - row["started_us"]) / 1e6)
    lines = {number: msgspec.json.decode(data) for number, data in db.execute(_LINES, call)}
    for number, line in lines.items():
        if line["status"] == "open":
            data = msgspec.json.encode(_cut_off(line, elapsed_s)).decode()
            db.execute(_SET_LINE, {"of_call": ticket.call_id, "of_number": number, "data": data})
    said = [
        Entry(
            number, line["speaker"], line["starts_s"], line["ends_s"], line["text"] or "", "heard"
        )
        for number, line in lines.items()
    ]
    checkpoint, secrets = kept
    record = dict(row) | {"summary": summary, "secrets": secrets}
    usage = Usage(**summary["usage"])
    history = None if checkpoint.notes is None else said
    cost = summary["cost_usd"], tuple(summary["unpriced"])
    return Past(checkpoint, epoch, elapsed_s, history, usage, *cost, record)


def _cut_off(line: Row, at_s: float) -> Row:
    """Change a reply that was playing to one that was cut then. Its length is an estimate."""
    text = line["text"] or ""
    length_ms = round(len(text) / _SPOKEN_CHARS_PER_MS)
    heard_ms = round(max(0, at_s - line["starts_s"]) * 1000)
    heard_ms = min(heard_ms, length_ms or heard_ms)
    heard = Entry(0, "agent", 0, None, text, "cut", heard_ms, length_ms).heard_text
    line.update(status="cut", ends_s=round(line["starts_s"] + heard_ms / 1000, 3))
    if text:
        line.update(text=heard, unheard_text=text[len(heard) :].strip())
    return line
