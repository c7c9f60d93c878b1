"""Keeps the words and figures of closed calls up to date, apart from the writer.

Triggers queue a closed call whenever its row is stored, changed or deleted, by whatever process.
Until its turn comes a reader looks at the rows themselves, so no answer waits for this.
"""

from collections.abc import Collection

import sqlalchemy as sa

from bridge.records import blocks, stored_calls, word_index
from bridge.records.database import Database
from bridge.records.schema import calls, metadata, pending_erasures
from bridge.records.worker import throttled

OUTLINED = 0  # the mark of a call that a migration put in its block, with only its time and kind
_CALLS_AT_ONCE = 500
_MAX_ENTRIES_AT_ONCE = 50_000

unindexed = sa.Table(
    "unindexed_calls",
    metadata,
    sa.Column("serial", sa.BigInteger, primary_key=True),
    sa.Column("mark", sa.BigInteger),  # a new random one for each change
)

_LOCK_KEY = "'unindexed_calls'::regclass::oid::bigint"
_NEWEST = sa.select(unindexed, calls.c.entry_count).order_by(unindexed.c.serial.desc())
_NEWEST = _NEWEST.outerjoin(calls, calls.c.serial == unindexed.c.serial).limit(_CALLS_AT_ONCE)


async def catch_up(database: Database) -> None:
    """Index what is queued. It looks first on the writer's thread, whose deadline is short."""
    is_due = await database.write(lambda db: db.scalar(sa.select(unindexed.select().exists())))
    while is_due:
        is_due = await database.maintain(index_some)


def index_some(db: sa.Connection) -> bool:
    """Index the newest queued calls, and say whether more are waiting."""
    is_sqlite = db.dialect.name == "sqlite"
    if not (is_sqlite or db.scalar(sa.text(f"SELECT pg_try_advisory_xact_lock({_LOCK_KEY})"))):
        return False
    queued, marks, entry_count = db.execute(_NEWEST).all(), {}, 0
    for serial, mark, its_entries in queued:
        if entry_count < _MAX_ENTRIES_AT_ONCE:
            marks[serial], entry_count = mark, entry_count + (its_entries or 0)
    if not marks:
        return False
    found = stored_calls.read(db, calls.c.serial.in_(marks))
    stored_calls.read_entries(db, found, with_lines=True)
    words = {call.serial: call.words() for call in throttled(found)}
    # SQLite's write lock is taken only now. A call that has changed meanwhile stays queued.
    serials = _take_unchanged(db, marks)
    if gone := serials - words.keys():
        _erase_words(db, gone)
    if found := [call for call in found if call.serial in serials]:
        word_index.add(db, {call.serial: words[call.serial] for call in found})
    blocks.replace(db, serials, found)
    return len(queued) == _CALLS_AT_ONCE or len(marks) < len(queued)


def lock(db: sa.Connection) -> None:
    """Before calls are deleted. In SQLite, any write keeps other writers out."""
    if db.dialect.name != "sqlite":
        db.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_LOCK_KEY})")


def forget(db: sa.Connection, serials: Collection[int]) -> None:
    """For calls that this transaction has deleted, after `lock`."""
    db.execute(unindexed.delete().where(unindexed.c.serial.in_(serials)))
    _erase_words(db, serials)
    blocks.replace(db, serials, [])


def _erase_words(db: sa.Connection, serials: Collection[int]) -> None:
    for part in word_index.remove(db, serials):
        db.execute(pending_erasures.insert(), {"part": part})


def _take_unchanged(db: sa.Connection, marks: dict[int, int]) -> set[int]:
    serial = unindexed.c.serial
    is_unchanged = serial.in_(marks) & sa.tuple_(serial, unindexed.c.mark).in_(list(marks.items()))
    free = sa.select(serial).where(is_unchanged).with_for_update(skip_locked=True)
    return set(db.scalars(unindexed.delete().where(serial.in_(free)).returning(serial)))
