"""Stores the changes of many calls in one transaction."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from importlib import import_module

import sqlalchemy as sa
from msgspec.json import decode

from bridge.records import search
from bridge.records.journal import Change
from bridge.records.schema import call_words, calls, entries, now_us

_CHANGING = ("state", "end_reason", "open_until_us", "recording", "entry_count", "summary")
_CLOSED_AT_ONCE = 200

_IDS: sa.BindParameter[str] = sa.bindparam("ids", expanding=True)
_CALLS = sa.select(calls.c.serial, calls.c.id, calls.c.facts, calls.c.summary).where(
    calls.c.id.in_(_IDS)
)
_LINES = sa.select(entries.c.call_id, entries.c.data).where(
    entries.c.call_id.in_(_IDS), entries.c.kind == "line"
)
_FORGET_WORDS = call_words.delete().where(call_words.c.rowid == sa.bindparam("serial"))
_ADD_WORDS = call_words.insert()
_QUEUE_HOOK = (
    calls.update()
    .where(calls.c.id.in_(_IDS))
    .values(hook_state="pending", hook_due_us=sa.bindparam("due_us"), hook_attempts=0)
)


@cache
def upsert(dialect: str, table: sa.Table, key: tuple[str, ...], *changing: str) -> sa.Insert:
    """An insert that, where the key is taken, sets only the changing columns."""
    insert = import_module(f"sqlalchemy.dialects.{dialect}").insert(table).inline()
    changes = {name: insert.excluded[name] for name in changing}
    statement: sa.Insert = insert.on_conflict_do_update(index_elements=key, set_=changes)
    return statement


def store(db: sa.Connection, changes: Sequence[Change], *, with_hook: bool) -> None:
    dialect = db.dialect.name
    latest = {change.call["id"]: change.call for change in changes}
    db.execute(upsert(dialect, calls, ("id",), *_CHANGING), list(latest.values()))
    if rows := [row for change in changes for row in change.entries]:
        db.execute(upsert(dialect, entries, ("call_id", "kind", "number"), "data"), rows)
    if closed := [change.call["id"] for change in changes if change.is_last]:
        _wrap_up(db, closed, with_hook)


def close_interrupted(db: sa.Connection, node: str, *, with_hook: bool) -> int:
    """Close some of the calls that this node left open when it last ran, and count them."""
    left_open = sa.select(calls.c.id).where(calls.c.open_until_us > 0, calls.c.node == node)
    if ids := db.scalars(left_open.limit(_CLOSED_AT_ONCE)).all():
        state = sa.case((calls.c.state == "ended", "ended"), else_="interrupted")
        db.execute(
            calls.update().where(calls.c.id.in_(ids)).values(state=state, open_until_us=None)
        )
        _wrap_up(db, ids, with_hook)
    return len(ids)


def ping(db: sa.Connection) -> None:
    db.exec_driver_sql("SELECT 1 FROM calls LIMIT 1").all()


def _wrap_up(db: sa.Connection, ids: Sequence[str], with_hook: bool) -> None:
    """Make closed calls searchable, and queue their webhooks."""
    said: defaultdict[str, list[str]] = defaultdict(list)
    for call_id, line in db.execute(_LINES, {"ids": ids}):
        said[call_id].append(decode(line)["text"] or "")
    rows = []
    for serial, call_id, facts, summary in db.execute(_CALLS, {"ids": ids}).all():
        call = decode(facts) | decode(summary)
        names = f"{call_id} {call['carrier_call_id'][:255]} {call['agent']}"
        words = search.index_text((call["from"], call["to"]), (names, *said[call_id]))
        rows.append({"rowid": serial, "words": words})
    db.execute(_FORGET_WORDS, [{"serial": row["rowid"]} for row in rows])
    db.execute(_ADD_WORDS, rows)
    if with_hook:
        db.execute(_QUEUE_HOOK, {"ids": ids, "due_us": now_us()})
