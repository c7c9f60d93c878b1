"""What SQLite and PostgreSQL have in common: one engine, opened and migrated on first use."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

import sqlalchemy as sa

from bridge.records.schema import VERSION

_migrating = threading.Lock()  # Alembic keeps its state in globals


class StoreError(Exception):
    """The message is safe to publish. `detail` may name hosts and paths, but no secret."""

    def __init__(self, problem: str, detail: str = "") -> None:
        super().__init__(problem)
        self.detail = detail or problem


class Backend(ABC):
    """One kind of database. Its methods block, so they are called from threads.

    It also locks node names. A lock ends with its process, however that dies, and depends on no
    wall clock. `lock_name` and `unlock_name` must be called from one thread.
    """

    def __init__(self) -> None:
        self._engine: sa.Engine | None = None
        self._opening = threading.RLock()

    @abstractmethod
    def transaction(self, deadline_s: float) -> AbstractContextManager[sa.Connection]:
        """Commits at its end. It fails if it has to wait for the database for `deadline_s`."""

    @abstractmethod
    def lock_name(self, node: str) -> bool:
        """Take the lock, or make sure that it is still held. False if someone else has it."""

    @abstractmethod
    def unlock_name(self) -> None: ...

    @abstractmethod
    def locked_names(self, db: sa.Connection, names: Sequence[str]) -> set[str]:
        """The names under which a process is running."""

    def is_name_locked(self, db: sa.Connection, node: str) -> bool:
        return bool(self.locked_names(db, [node]))

    def local_address(self, db: sa.Connection) -> str | None:
        """This machine's IP address on that connection, if it crosses a network."""
        return None

    def close(self) -> None:
        with self._opening:
            if self._engine:
                self._engine.dispose()
            self._engine = None

    @abstractmethod
    def _new_engine(self) -> sa.Engine: ...

    @abstractmethod
    def _begin_migration(self, db: sa.Connection) -> None:
        """Keep other nodes from migrating until this transaction ends."""

    def _open(self) -> sa.Engine:
        with self._opening:
            if self._engine is None:
                engine = self._new_engine()
                try:
                    with engine.begin() as db:
                        self._migrate(db)
                except BaseException:
                    engine.dispose()
                    raise
                self._engine = engine
            return self._engine

    def _migrate(self, db: sa.Connection) -> None:
        if sa.inspect(db).has_table("alembic_version"):
            found = db.scalar(sa.text("SELECT version_num FROM alembic_version"))
            if found == VERSION:
                return
        # Imported here because most starts can do without it, and it takes 0.1 s and 10 MB.
        from alembic import command, config, util

        alembic = config.Config(attributes={"connection": db})
        alembic.set_main_option("script_location", "bridge.records:migrations")
        with _migrating:
            self._begin_migration(db)
            try:
                command.upgrade(alembic, VERSION)
            except util.CommandError:
                problem = "the database belongs to a newer version or another program"
                raise StoreError(problem) from None
