"""SQLite or PostgreSQL: opened when first needed, kept up to date, and used from threads."""

import asyncio
import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from bridge.records.schema import VERSION
from bridge.records.settings import RecordSettings
from bridge.records.worker import Worker

WRITE_DEADLINE_S = 5
READ_DEADLINE_S = 10
MAINTENANCE_DEADLINE_S = 120
_SQLITE_LOCK_WAIT_S = 4
_MIGRATION_LOCK = 0x63616C6C  # any number that all nodes agree on
_POSTGRES_DEFAULTS = {
    "connect_timeout": 4,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 10,
    "application_name": "callbridge",
    "client_encoding": "utf8",
}
_migrating = threading.Lock()  # Alembic keeps its state in globals

P = ParamSpec("P")
T = TypeVar("T")


class StoreError(Exception):
    """The message is safe to publish. `detail` may name hosts and paths, but no secret."""

    def __init__(self, problem: str, detail: str = "") -> None:
        super().__init__(problem)
        self.detail = detail or problem


class Database:
    """Runs each job as one transaction in a thread, and raises `StoreError` if it fails or is late.

    Writes, reads and maintenance have a thread each, so that slow work cannot delay fast work.
    """

    def __init__(self, settings: RecordSettings, data_dir: Path) -> None:
        self._url = settings.url
        self.file = None if settings.url else data_dir / "calls.db"
        self.audio_dir = settings.audio_dir or data_dir / "recordings"
        self._engine: Engine | None = None
        self._opening = threading.Lock()
        self._writer, self._reader = Worker("writer"), Worker("reader")
        self._maintenance_worker = Worker("maintenance")

    async def write(
        self, job: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._run(self._writer, WRITE_DEADLINE_S, lambda db: job(db, *args, **kwargs))

    async def read(
        self, job: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._run(self._reader, READ_DEADLINE_S, lambda db: job(db, *args, **kwargs))

    async def maintain(
        self, job: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a slow job, then pause: writers poll for SQLite's lock, and would never get it."""
        began = time.monotonic()
        done = await self._run(
            self._maintenance_worker, MAINTENANCE_DEADLINE_S, lambda db: job(db, *args, **kwargs)
        )
        await asyncio.sleep((time.monotonic() - began) / 3)
        return done

    async def close(self) -> None:
        if self._engine:
            with contextlib.suppress(TimeoutError):
                await self._writer.run(self._engine.dispose, 2)
        for worker in (self._writer, self._reader, self._maintenance_worker):
            worker.stop()

    async def _run(self, worker: Worker, deadline_s: float, job: Callable[[Connection], T]) -> T:
        try:
            return await worker.run(lambda: self._transact(job), deadline_s)
        except TimeoutError:
            raise StoreError("the database does not answer") from None

    def _transact(self, job: Callable[[Connection], T]) -> T:
        try:
            with (self._engine or self._open()).begin() as db:
                return job(db)
        except OSError as error:
            raise StoreError(f"a file cannot be written: {error.strerror}", str(error)) from None
        except SQLAlchemyError as error:
            cause = error.orig if isinstance(error, DBAPIError) else type(error).__name__
            detail = str(cause).partition("\n")[0]  # later lines can quote a row
            problem = f"SQLite: {detail}" if self.file else "PostgreSQL is down or refuses"
            raise StoreError(problem, detail) from None

    def _open(self) -> Engine:
        with self._opening:
            if self._engine is None:
                engine = _sqlite(self.file) if self.file else self._postgres()
                try:
                    with engine.begin() as db:
                        _migrate(db)
                except BaseException:
                    engine.dispose()
                    raise
                self._engine = engine
            return self._engine

    def _postgres(self) -> Engine:
        import psycopg
        from psycopg.conninfo import conninfo_to_dict

        assert self._url
        try:  # by libpq's own rules, so that a URL that psql takes means the same here
            options: dict[str, Any] = conninfo_to_dict(self._url.get_secret_value())
        except psycopg.Error:
            raise StoreError("records.url is malformed; percent-encode its password") from None
        if "@" in options.get("host", ""):  # the rest of a password, which an error would quote
            raise StoreError("records.url has an @ in its password; write it as %40")
        # A prepared statement's one plan suits few searches, and poolers may lose it.
        options = _POSTGRES_DEFAULTS | options | {"prepare_threshold": None}
        return sa.create_engine("postgresql+psycopg://", connect_args=options, pool_pre_ping=True)


def _sqlite(file: Path) -> Engine:
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    if not file.exists():
        file.touch(0o600)  # SQLite gives its other files the same mode

    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(file, timeout=_SQLITE_LOCK_WAIT_S, check_same_thread=False)
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON")
        return connection

    return sa.create_engine("sqlite://", creator=connect, poolclass=sa.QueuePool)


def _migrate(db: Connection) -> None:
    if sa.inspect(db).has_table("alembic_version"):
        found = db.scalar(sa.text("SELECT version_num FROM alembic_version"))
        if found == VERSION:
            return
    # Imported here because most starts can do without it, and it takes 0.1 s and 10 MB.
    from alembic import command, config, util

    is_sqlite = db.dialect.name == "sqlite"
    alembic = config.Config(attributes={"connection": db})
    alembic.set_main_option("script_location", "bridge.records:migrations")
    with _migrating:
        db.exec_driver_sql(
            "BEGIN IMMEDIATE" if is_sqlite else f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"
        )
        try:
            command.upgrade(alembic, VERSION)
        except util.CommandError:
            raise StoreError("the database belongs to a newer version or another program") from None
