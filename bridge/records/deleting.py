"""Deletes calls that are over, with their entries, their words and their recordings."""

from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from bridge.records import word_index
from bridge.records.database import Database
from bridge.records.reading import has_id, is_over
from bridge.records.schema import calls, entries, now_us, party_of, pending_erasures

_CALLS_AT_ONCE = 100  # so that the writer never waits long for its turn
_DAY_US = 86_400_000_000


@dataclass(frozen=True)
class Deleted:
    deleted: int
    still_live: int  # these were left, as their node would write them again


async def delete_call(database: Database, call_id: str) -> Deleted:
    return await _delete(database, has_id(call_id))


async def delete_party(database: Database, number: str) -> Deleted:
    party = party_of(number)
    return await _delete(database, calls.c.party == party if party else sa.false())


async def delete_older(database: Database, days: float) -> Deleted:
    return await _delete(database, calls.c.started_us < now_us() - int(days * _DAY_US))


async def finish_erasures(database: Database) -> None:
    """Erase the deleted words that SQLite keeps in its indexes, and the old pages in its log.

    Pending erasures are stored, so that a deletion that was cut short is finished later.
    """
    if pending := await database.maintain(lambda db: db.execute(pending_erasures.select()).all()):
        for part in {row.part for row in pending}:
            await database.maintain(word_index.purge, part)
        await database.maintain(_truncate_wal, max(row.serial for row in pending))


def _truncate_wal(db: sa.Connection, last_serial: int) -> None:
    if not db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one().busy:
        db.execute(pending_erasures.delete().where(pending_erasures.c.serial <= last_serial))


async def _delete(database: Database, which: sa.ColumnElement[bool]) -> Deleted:
    deleted = 0
    try:
        while count := await database.maintain(_delete_some, which, database.audio_dir):
            deleted += count
    finally:
        await finish_erasures(database)
    left = sa.select(sa.func.count()).select_from(calls).where(which)
    return Deleted(deleted, await database.maintain(lambda db: db.scalar(left) or 0))


def _delete_some(db: sa.Connection, which: sa.ColumnElement[bool], audio_dir: Path) -> int:
    query = sa.select(calls.c.serial, calls.c.id, calls.c.recording).where(which, is_over())
    rows = db.execute(query.limit(_CALLS_AT_ONCE)).all()
    for row in rows:  # first: a recording that outlived its row could never be found again
        if row.recording:
            (audio_dir / row.recording).unlink(missing_ok=True)
    if serials := [row.serial for row in rows]:
        db.execute(entries.delete().where(entries.c.call_id.in_([row.id for row in rows])))
        db.execute(calls.delete().where(calls.c.serial.in_(serials)))
        for part in word_index.remove(db, serials):
            db.execute(pending_erasures.insert(), {"part": part})
    return len(rows)
