"""Records in a SQLite file, with a lock file beside it for each node."""

import contextlib
import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import sqlalchemy as sa
import structlog

from bridge.records.backend import Backend
from bridge.records.settings import SQLITE_FILE

LOCK_WAIT_S = 4

log = structlog.get_logger()


class Sqlite(Backend):
    """If the file is removed or replaced, it opens the one at that path and sets `replaced_at`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.file = folder / SQLITE_FILE
        self.replaced_at: float | None = None  # by `time.monotonic`
        self._opened_file: os.stat_result | None = None
        self._lock_fd: int | None = None

    @contextlib.contextmanager
    def transaction(self, deadline_s: float) -> Iterator[sa.Connection]:
        with self._opening:
            # SQLite would go on writing to a removed file, and lose everything at the next stop.
            if self._engine and self._opened_file and not _is_at(self.file, self._opened_file):
                log.error("the database was removed; earlier records are lost", file=str(self.file))
                self.replaced_at = time.monotonic()
                self.close()
            engine = self._open()
        with engine.begin() as db:
            yield db

    def lock_name(self, node: str) -> bool:
        path = self._lock_file(node)
        if self._lock_fd is not None and _is_at(path, os.fstat(self._lock_fd)):
            return True
        self.unlock_name()
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._lock_fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        is_locked = False
        try:
            is_locked = _try_lock(self._lock_fd, fcntl.LOCK_EX)
        finally:
            if not is_locked:
                self.unlock_name()
        return is_locked

    def unlock_name(self) -> None:
        if self._lock_fd is not None:
            os.close(self._lock_fd)
        self._lock_fd = None

    def locked_names(self, db: sa.Connection, names: Sequence[str]) -> set[str]:
        return set(filter(self._is_locked, names))

    def _is_locked(self, node: str) -> bool:
        try:
            with self._lock_file(node).open("rb") as file:
                return not _try_lock(file.fileno(), fcntl.LOCK_SH)
        except FileNotFoundError:
            return False

    def _lock_file(self, node: str) -> Path:
        return self.file.with_name(f"node-{node}.lock")

    def _new_engine(self) -> sa.Engine:
        file = self.file
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not file.exists():
            file.touch(0o600)  # SQLite gives its other files the same mode
        self._opened_file = file.stat()

        def connect() -> sqlite3.Connection:
            connection = sqlite3.connect(file, timeout=LOCK_WAIT_S, check_same_thread=False)
            connection.executescript("PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON")
            return connection

        return sa.create_engine("sqlite://", creator=connect, poolclass=sa.QueuePool)

    def _begin_migration(self, db: sa.Connection) -> None:
        db.exec_driver_sql("BEGIN IMMEDIATE")


def _is_at(path: Path, opened: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), opened)
    except FileNotFoundError:
        return False


def _try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
