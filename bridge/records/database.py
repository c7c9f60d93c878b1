"""The event loop's way to the records: jobs that run in threads, each with a deadline."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Concatenate

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from bridge.records.backend import Backend, StoreError
from bridge.records.folders import AudioFolder, audio_dir_of
from bridge.records.schema import Row
from bridge.records.settings import RecordSettings
from bridge.records.sqlite import Sqlite
from bridge.records.worker import Worker

WRITE_DEADLINE_S = 5
READ_DEADLINE_S = 10
MAINTENANCE_DEADLINE_S = 120
_CLOSE_DEADLINE_S = 2


class OtherDisks:
    """The audio folders of the other nodes. A command reaches none; a bridge has a subclass."""

    async def playable(self, rows: Sequence[Row]) -> set[str]:
        """The recordings of these calls that another node can serve."""
        return set()

    async def erase(self) -> None:
        """Have the nodes remove the files of deleted calls now, and not within a minute."""


class Database:
    """Runs each job as one transaction in a thread, and raises `StoreError` if it fails or is late.

    Each kind of job has its own thread, so that slow work cannot delay fast work. A job that was
    reported late may still be committed.
    """

    def __init__(self, settings: RecordSettings, data_dir: Path) -> None:
        self.backend: Backend
        self.sqlite: Sqlite | None = None
        if settings.url:
            from bridge.records.postgres import Postgres  # needs the optional driver

            self.backend = Postgres(settings.url.get_secret_value())
        else:
            self.backend = self.sqlite = Sqlite(data_dir)
        self.audio = AudioFolder(audio_dir_of(settings, data_dir))
        self.other_disks = OtherDisks()
        self._writer, self._reader = Worker("writer"), Worker("reader")
        self._maintenance_worker, self._lock_worker = Worker("maintenance"), Worker("node lock")
        self._queue_worker, self._fleet_worker = Worker("dial queue"), Worker("fleet")
        self._search_worker = Worker("search")

    async def write[**P, T](
        self, job: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._transact(
            self._writer, WRITE_DEADLINE_S, lambda db: job(db, *args, **kwargs)
        )

    async def read[**P, T](
        self, job: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._transact(
            self._reader, READ_DEADLINE_S, lambda db: job(db, *args, **kwargs)
        )

    async def search[**P, T](
        self, job: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a read that may look at every call."""
        return await self._transact(
            self._search_worker, READ_DEADLINE_S, lambda db: job(db, *args, **kwargs)
        )

    async def maintain[**P, T](
        self, job: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a slow job, then pause: writers poll for SQLite's lock, and would never get it."""
        return await self._transact_and_rest(
            self._maintenance_worker, MAINTENANCE_DEADLINE_S, lambda db: job(db, *args, **kwargs)
        )

    async def queue[**P, T](
        self, job: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a job of the dial queue, after all that were begun before it."""
        return await self._transact(
            self._queue_worker, WRITE_DEADLINE_S, lambda db: job(db, *args, **kwargs)
        )

    async def queue_in_bulk[**P, T](
        self, job: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Like `queue`, for a job in a long series. It pauses afterwards, as `maintain` does."""
        return await self._transact_and_rest(
            self._queue_worker, WRITE_DEADLINE_S, lambda db: job(db, *args, **kwargs)
        )

    async def locate[**P, T](
        self, job: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a short job that finds a node or a call's process, for which a caller may wait."""
        return await self._transact(
            self._fleet_worker, WRITE_DEADLINE_S, lambda db: job(db, *args, **kwargs)
        )

    async def lock_name(self, node: str) -> bool:
        """Take or renew the lock on a node's name, until `close`. False if someone else has it."""
        return await self._run(
            self._lock_worker, WRITE_DEADLINE_S, lambda: self.backend.lock_name(node)
        )

    async def close(self) -> None:
        steps = (self._lock_worker, self.backend.unlock_name), (self._writer, self.backend.close)
        for worker, step in steps:
            with contextlib.suppress(TimeoutError):
                await worker.run(step, _CLOSE_DEADLINE_S)
        for worker in (
            self._writer,
            self._reader,
            self._maintenance_worker,
            self._lock_worker,
            self._queue_worker,
            self._fleet_worker,
            self._search_worker,
        ):
            worker.stop()
        self.audio.close()

    async def _transact_and_rest[T](
        self, worker: Worker, deadline_s: float, job: Callable[[Connection], T]
    ) -> T:
        began = time.monotonic()
        done = await self._transact(worker, deadline_s, job)
        await asyncio.sleep((time.monotonic() - began) / 3)
        return done

    async def _transact[T](
        self, worker: Worker, deadline_s: float, job: Callable[[Connection], T]
    ) -> T:
        def in_transaction() -> T:
            with self.backend.transaction(deadline_s) as db:
                return job(db)

        return await self._run(worker, deadline_s, in_transaction)

    async def _run[T](self, worker: Worker, deadline_s: float, job: Callable[[], T]) -> T:
        try:
            return await worker.run(job, deadline_s)
        except TimeoutError:
            raise StoreError("the database does not answer") from None
        except OSError as error:
            raise StoreError(f"a file cannot be written: {error.strerror}", str(error)) from None
        except SQLAlchemyError as error:
            cause = error.orig if isinstance(error, DBAPIError) else type(error).__name__
            detail = str(cause).partition("\n")[0]  # later lines can quote a row
            problem = f"SQLite: {detail}" if self.sqlite else "PostgreSQL is down or refuses"
            raise StoreError(problem, detail) from None
