"""Closes the calls that are stored as open, though no process has them."""

import time
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from math import inf

import sqlalchemy as sa
import structlog

from bridge.legs.call import RETURN_DEADLINE_S
from bridge.records import writing
from bridge.records.backend import Backend
from bridge.records.database import Database
from bridge.records.schema import calls

GONE_AFTER_S = 60
LOOK_EVERY_S = 15

_WITH_OPEN_CALLS = sa.select(calls.c.node).where(calls.c.open_until_us > 0).distinct()

log = structlog.get_logger()


class LeftOpen:
    """The calls under this process's own name: its last run's, and any whose end was not stored.

    Set `is_suspected` whenever there may be a new one.
    """

    def __init__(self, database: Database, own_name: str) -> None:
        self._database, self._own_name = database, own_name
        self._spared_until = inf
        self._claiming: set[str] = set()
        self.is_suspected = True

    def start(self) -> None:
        """Once the process listens. The last run's carriers get a moment to ask for their calls."""
        self._spared_until = time.monotonic() + RETURN_DEADLINE_S

    @contextmanager
    def claiming(self, call_id: str) -> Iterator[None]:
        """Spare a call while it is being taken back. That may fail with the record already ours."""
        self._claiming.add(call_id)
        try:
            yield
        finally:
            self._claiming.discard(call_id)
            self.is_suspected = True

    async def close_some(self, live_ids: Set[str], *, with_hook: bool) -> int:
        """Returns how many. Call it only while this process holds its name."""
        is_fresh = time.monotonic() < self._spared_until
        self.is_suspected = False  # first, as it may be set again during the wait
        try:
            count, is_any_spared = await self._database.write(
                writing.close_left_open,
                self._own_name,
                live_ids | self._claiming,
                with_hook=with_hook,
                is_fresh=is_fresh,
            )
        except BaseException:
            self.is_suspected = True
            raise
        if count:
            log.warning("calls of this node were left open, and are interrupted", calls=count)
        self.is_suspected |= bool(count or is_any_spared)
        return count


class OtherProcesses:
    """Those that share the records. A bridge has a subclass."""

    def any_is_running(self) -> bool:
        return False

    async def answers(self, process: str) -> bool:
        return False


class Orphans:
    """The calls of a process that has gone for good, as a pod does that is replaced.

    It has gone if, for `GONE_AFTER_S`, it has neither held its name nor answered.
    """

    def __init__(self, database: Database, own_name: str) -> None:
        self._database, self._own_name = database, own_name
        self._missed_since: dict[str, float] = {}

    async def close(self, others: OtherProcesses, *, with_hook: bool) -> bool:
        """Call it every `LOOK_EVERY_S`. Returns whether it closed any.

        Raises `StoreError`, and then counts the time afresh.
        """
        earlier, self._missed_since = self._missed_since, {}
        database, now, has_closed = self._database, time.monotonic(), False
        for process in await database.read(_without_lock, database.backend):
            if process == self._own_name or await others.answers(process):
                continue
            since = self._missed_since[process] = earlier.get(process, now)
            while now - since >= GONE_AFTER_S:
                if not await database.write(_close_some, database.backend, process, with_hook):
                    break
                has_closed = True
        return has_closed


def _without_lock(db: sa.Connection, backend: Backend) -> Sequence[str]:
    names = db.scalars(_WITH_OPEN_CALLS).all()
    return sorted(set(names) - backend.locked_names(db, names)) if names else ()


def _close_some(db: sa.Connection, backend: Backend, process: str, with_hook: bool) -> int:
    if backend.is_name_locked(db, process):
        return 0
    return writing.close_left_open(db, process, set(), with_hook=with_hook, is_fresh=False)[0]
