"""Closes the calls of a process that has gone for good, as a pod does that is replaced."""

import time
from collections.abc import Sequence

import sqlalchemy as sa

from bridge.records import writing
from bridge.records.backend import Backend
from bridge.records.database import Database
from bridge.records.schema import calls

GONE_AFTER_S = 60
LOOK_EVERY_S = 15

_WITH_OPEN_CALLS = sa.select(calls.c.node).where(calls.c.open_until_us > 0).distinct()


class OtherProcesses:
    """Those that share the records. A bridge has a subclass."""

    def any_is_running(self) -> bool:
        return False

    async def answers(self, process: str) -> bool:
        return False


class Orphans:
    """A process has gone if, for `GONE_AFTER_S`, it has neither held its name nor answered."""

    def __init__(self, database: Database, own_name: str) -> None:
        self._database, self._own_name = database, own_name
        self._missed_since: dict[str, float] = {}

    async def close(self, others: OtherProcesses, *, with_hook: bool) -> None:
        """Call it every `LOOK_EVERY_S`. Raises `StoreError`, and then counts the time afresh."""
        earlier, self._missed_since = self._missed_since, {}
        database, now = self._database, time.monotonic()
        for process in await database.read(_without_lock, database.backend):
            if process == self._own_name or await others.answers(process):
                continue
            since = self._missed_since[process] = earlier.get(process, now)
            while now - since >= GONE_AFTER_S:
                if not await database.write(_close_some, database.backend, process, with_hook):
                    break


def _without_lock(db: sa.Connection, backend: Backend) -> Sequence[str]:
    names = db.scalars(_WITH_OPEN_CALLS).all()
    return sorted(set(names) - backend.locked_names(db, names)) if names else ()


def _close_some(db: sa.Connection, backend: Backend, process: str, with_hook: bool) -> int:
    if backend.is_name_locked(db, process):
        return 0
    return writing.close_left_open(db, process, set(), with_hook=with_hook, is_fresh=False)[0]
