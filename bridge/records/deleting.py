"""Deletes calls that are over, with their entries, words, recordings and dials."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
import structlog

from bridge.records import dial_queue, dial_reading, indexing, left_recordings, word_index
from bridge.records.backend import StoreError
from bridge.records.database import MAINTENANCE_DEADLINE_S, Database
from bridge.records.reading import has_id
from bridge.records.schema import (
    calls,
    deleted_recordings,
    dials,
    entries,
    now_us,
    party_of,
    pending_erasures,
)
from bridge.records.writing import upsert

CALLS_AT_ONCE = 100  # so that the writer never waits long for its turn
_DAY_US = 86_400_000_000
_HAS_CALL = sa.exists().where(calls.c.id == dials.c.id)

log = structlog.get_logger()


@dataclass(frozen=True)
class Deleted:
    deleted: int
    still_live: int  # these were left, as their node would write them again


async def delete_call(database: Database, call_id: str) -> Deleted:
    return await _delete(database, has_id(call_id), dial_reading.has_id(call_id))


async def delete_party(database: Database, number: str) -> Deleted:
    party = party_of(number)
    if not party:
        return Deleted(0, 0)
    return await _delete(database, calls.c.party == party, dials.c.party == party)


async def delete_older(database: Database, days: float) -> Deleted:
    """A dial that is still queued stays, however old."""
    since_us = now_us() - int(days * _DAY_US)
    old_dials = (dials.c.queued_us < since_us) & (dials.c.state == "done")
    return await _delete(database, calls.c.started_us < since_us, old_dials)


async def apply_retention(database: Database, keep_days: float | None) -> None:
    """The hourly job: delete what is too old, and finish earlier deletions."""
    if keep_days:
        try:
            result = await delete_older(database, keep_days)
        except StoreError as error:
            log.error("old calls cannot be deleted", detail=error.detail)
        else:
            log.info("old calls deleted", calls=result.deleted)
    await finish_erasures(database)


async def finish_erasures(database: Database) -> None:
    """Finish the deletions that were cut short after their rows had gone."""
    await _erase_words(database)
    after = ""
    while names := await database.maintain(_deleted_recordings, after):
        for error in await _erase_recordings(database, names):
            log.error("a recording cannot be deleted", detail=str(error))
        after = names[-1]


async def _erase_words(database: Database) -> None:
    """SQLite keeps deleted words in its indexes, and old pages in its log."""
    if pending := await database.maintain(lambda db: db.execute(pending_erasures.select()).all()):
        for part in {row.part for row in pending if row.part}:
            await database.maintain(word_index.purge, part)
        await database.maintain(truncate_wal, max(row.serial for row in pending))


async def _erase_recordings(database: Database, names: Sequence[str]) -> list[OSError]:
    """Returns the errors of the files that stay, for `finish_erasures` to try again."""
    if not names:
        return []
    try:
        errors = await database.audio.remove(names, MAINTENANCE_DEADLINE_S)
    except TimeoutError:
        raise StoreError("the audio folder does not answer") from None
    gone = deleted_recordings.c.name.in_([name for name in names if name not in errors])
    await database.maintain(lambda db: db.execute(deleted_recordings.delete().where(gone)).close())
    return list(errors.values())


def _deleted_recordings(db: sa.Connection, after: str) -> Sequence[str]:
    name = deleted_recordings.c.name
    return db.scalars(sa.select(name).where(name > after).order_by(name).limit(CALLS_AT_ONCE)).all()


def truncate_wal(db: sa.Connection, last_serial: int = 0) -> None:
    if not db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one().busy:
        db.execute(pending_erasures.delete().where(pending_erasures.c.serial <= last_serial))


async def _delete(
    database: Database, which: sa.ColumnElement[bool], which_dials: sa.ColumnElement[bool]
) -> Deleted:
    """A file goes only after its row's deletion is committed, so a failure destroys nothing."""
    deleted, error = 0, None
    try:
        while has_calls := await database.maintain(_delete_some_dials, which_dials):
            deleted += has_calls.count(False)
        while rows := await database.maintain(delete_some, which):
            deleted += len(rows)
            errors = await _erase_recordings(database, [x.recording for x in rows if x.recording])
            error = errors[0] if errors else error
        await database.other_disks.erase()  # first, or SQLite's log would keep the files' names
    finally:
        await _erase_words(database)
    if error:
        problem = "a call is deleted, but its recording cannot be deleted yet"
        raise StoreError(f"{problem}: {error.strerror}", f"{problem}: {error}")
    return Deleted(deleted, await database.maintain(_count_left, which, which_dials))


def _count_left(
    db: sa.Connection, which: sa.ColumnElement[bool], which_dials: sa.ColumnElement[bool]
) -> int:
    count = sa.select(sa.func.count())
    unrecorded = count.select_from(dials).where(which_dials, ~_HAS_CALL)
    return (db.scalar(count.select_from(calls).where(which)) or 0) or db.scalar(unrecorded) or 0


def _delete_some_dials(db: sa.Connection, which: sa.ColumnElement[bool]) -> list[bool]:
    """Returns for each dial whether it has a call's record, so that none is counted twice."""
    query = sa.select(dials.c.serial, dials.c.state, _HAS_CALL.label("has_call"))
    query = query.where(which, dials.c.state != "calling").limit(dial_queue.AT_ONCE)
    if not db.execute(query).first():
        return []
    dial_queue.lock(db)
    rows = db.execute(query).all()
    db.execute(dials.delete().where(dials.c.serial.in_([row.serial for row in rows])))
    dial_queue.count_open(db, -sum(row.state == "queued" for row in rows))
    if db.dialect.name == "sqlite":
        db.execute(pending_erasures.insert(), {"part": ""})  # only the log holds traces
    return [bool(row.has_call) for row in rows]


def delete_some(db: sa.Connection, which: sa.ColumnElement[bool]) -> Sequence[Any]:
    """Returns the deleted calls. `finish_erasures` sees to whatever the caller leaves of them."""
    call = calls.c
    query = sa.select(call.serial, call.id, call.started_us, call.recording)
    query = query.where(which, call.open_until_us.is_(None)).limit(CALLS_AT_ONCE)
    if not db.execute(query).first():
        return []
    indexing.lock(db)
    rows = db.execute(query).all()
    if serials := [row.serial for row in rows]:
        left_recordings.note(db, serials)
        db.execute(entries.delete().where(entries.c.call_id.in_([row.id for row in rows])))
        db.execute(calls.delete().where(call.serial.in_(serials)))
        indexing.forget(db, serials)
    if names := [{"name": row.recording} for row in rows if row.recording]:
        db.execute(upsert(db.dialect.name, deleted_recordings, ("name",), "name"), names)
    return rows
