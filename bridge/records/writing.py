"""Stores the changes of many calls in one transaction."""

from collections.abc import Sequence, Set
from functools import cache
from importlib import import_module
from typing import Any

import sqlalchemy as sa

from bridge.records.backend import Backend
from bridge.records.database import Database
from bridge.records.journal import RINGING_US, Change
from bridge.records.schema import Row, calls, entries, now_us
from bridge.records.worker import throttled

_CHANGING = (
    *("state", "end_reason", "open_until_us", "recording", "entry_count", "summary"),
    *("review_state", "node", "epoch"),
)
# Each change resets these, which withdraws the webhook and review of a call wrongly taken for dead.
_CLEARED = ("hook_state", "hook_due_us", "review", "review_due_us")
_ROWS_AT_ONCE = 100
_CLOSED_AT_ONCE = 50

# Built once: building a statement costs more than running it, and leaves cyclic garbage.
_IDS: sa.BindParameter[str] = sa.bindparam("ids", expanding=True)
_QUEUE_HOOK = (
    calls.update()
    .where(calls.c.id.in_(_IDS))
    .values(hook_state="pending", hook_due_us=sa.bindparam("due_us"), hook_attempts=0)
)
_QUEUE_REVIEW = (
    calls.update()
    .where(calls.c.id.in_(_IDS), calls.c.review_state == "pending")
    .values(review_due_us=sa.bindparam("due_us"), review_attempts=0)
)
_OPEN_ON_NODE = sa.select(calls.c.id).where(calls.c.open_until_us > 0)
_OPEN_ON_NODE = _OPEN_ON_NODE.filter_by(node=sa.bindparam("node"))
_LEFT_OPEN = _OPEN_ON_NODE.add_columns(calls.c.open_until_us, calls.c.checkpoint.is_not(None))
_LEFT_OPEN = _LEFT_OPEN.with_for_update()  # or one might be taken back in between
_EPOCHS = sa.select(calls.c.id, calls.c.epoch).where(calls.c.id.in_(_IDS))
_IS_OVERDUE = calls.c.open_until_us < sa.bindparam("now_us")
_OVERDUE_NODES = sa.select(calls.c.node).where(_IS_OVERDUE).distinct()
_OVERDUE_ON_NODE = _OPEN_ON_NODE.where(_IS_OVERDUE).limit(_CLOSED_AT_ONCE)
_OVERDUE_ON_NODE = _OVERDUE_ON_NODE.with_for_update(skip_locked=True)
_INTERRUPT = (
    calls.update()
    .where(calls.c.id.in_(_IDS))
    .values(
        state=sa.case((calls.c.state == "ended", "ended"), else_="interrupted"), open_until_us=None
    )
)


@cache
def upsert(dialect: str, table: sa.Table, key: tuple[str, ...], *changing: str) -> sa.Insert:
    """An insert that, where the key is taken, sets only the changing columns."""
    insert = insert_into(dialect, table)
    changes = {name: insert.excluded[name] for name in changing}
    statement: sa.Insert = insert.on_conflict_do_update(index_elements=key, set_=changes)
    return statement


@cache
def _upsert_call(dialect: str) -> sa.Insert:
    """A process that has lost its call to another can no longer change the row."""
    insert = insert_into(dialect, calls)
    new = insert.excluded
    changes = {name: new[name] for name in (*_CHANGING, *_CLEARED)}
    changes["checkpoint"] = sa.func.coalesce(new.checkpoint, calls.c.checkpoint)
    is_holder = new.epoch >= calls.c.epoch
    statement: sa.Insert = insert.on_conflict_do_update(
        index_elements=["id"], set_=changes, where=is_holder
    )
    return statement


def insert_into(dialect: str, table: sa.Table) -> Any:
    """The dialect's own insert, which can say what to do on a conflict."""
    return import_module(f"sqlalchemy.dialects.{dialect}").insert(table).inline()


def store(db: sa.Connection, changes: Sequence[Change], *, with_hook: bool) -> None:
    """A process that has lost a call still adds its entries: no other may have them."""
    dialect, call_rows = db.dialect.name, _latest_rows(changes)
    _execute_many(db, _upsert_call(dialect), list(call_rows.values()))
    entry_rows = [row for change in changes for row in change.entries]
    _execute_many(db, upsert(dialect, entries, ("call_id", "kind", "number"), "data"), entry_rows)
    if closed := [change.call["id"] for change in changes if change.is_last]:
        epochs = db.execute(_EPOCHS, {"ids": closed})
        held = [call_id for call_id, epoch in epochs if epoch == call_rows[call_id]["epoch"]]
        _queue_follow_ups(db, held, with_hook)


def _execute_many(db: sa.Connection, statement: sa.Insert, rows: list[Row]) -> None:
    for at in throttled(range(0, len(rows), _ROWS_AT_ONCE)):
        db.execute(statement, rows[at : at + _ROWS_AT_ONCE])


def _latest_rows(changes: Sequence[Change]) -> dict[str, Row]:
    """One for each call, by its id, with the last checkpoint that any of its changes has."""
    rows: dict[str, Row] = {}
    for change in changes:
        row = change.call
        if row["checkpoint"] is None and (earlier := rows.get(row["id"])):
            row = row | {"checkpoint": earlier["checkpoint"]}
        rows[row["id"]] = row
    return rows


def close_left_open(
    db: sa.Connection, node: str, live_ids: Set[str], *, with_hook: bool, is_fresh: bool
) -> tuple[int, bool]:
    """Close some of the node's open calls that are not live. Returns how many, and if any is left.

    No other process may hold the node's name. A call is spared if its carrier may yet ask again:
    while this process `is_fresh`, and for as long as a transfer may be ringing.
    """
    now, ids, is_any_spared = now_us(), [], False
    for call_id, until_us, asks_again in db.execute(_LEFT_OPEN, {"node": node}).all():
        if call_id in live_ids:
            continue
        if asks_again and (is_fresh or now < until_us <= now + RINGING_US):
            is_any_spared = True
        else:
            ids.append(call_id)
    return _interrupt(db, ids[:_CLOSED_AT_ONCE], with_hook), is_any_spared


async def close_abandoned(database: Database, own_node: str | None, *, with_hook: bool) -> int:
    """Close the overdue calls of nodes that are not running, and count them.

    Neither sign is enough alone: clocks jump, and a node that is cut off loses its name's lock.
    """
    closed, backend = 0, database.backend
    while count := await database.write(_close_some_abandoned, backend, own_node, with_hook):
        closed += count
    return closed


def _close_some_abandoned(
    db: sa.Connection, backend: Backend, own_node: str | None, with_hook: bool
) -> int:
    values = {"now_us": now_us()}
    for node in db.scalars(_OVERDUE_NODES, values).all():
        if node != own_node and not backend.is_name_locked(db, node):
            ids = db.scalars(_OVERDUE_ON_NODE, {"node": node, **values}).all()
            return _interrupt(db, ids, with_hook)
    return 0


def ping(db: sa.Connection) -> None:
    db.exec_driver_sql("SELECT 1 FROM calls LIMIT 1").all()


def _interrupt(db: sa.Connection, ids: Sequence[str], with_hook: bool) -> int:
    if ids:
        db.execute(_INTERRUPT, {"ids": ids})
        _queue_follow_ups(db, ids, with_hook)
    return len(ids)


def _queue_follow_ups(db: sa.Connection, ids: Sequence[str], with_hook: bool) -> None:
    queued = {"ids": ids, "due_us": now_us()}
    db.execute(_QUEUE_REVIEW, queued)
    if with_hook:
        db.execute(_QUEUE_HOOK, queued)
