"""Records in PostgreSQL. Only this module imports the optional driver."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.exc import DBAPIError

from bridge.records.backend import Backend, StoreError

PING_DEADLINE_S = 2
_MIGRATION_DEADLINE_S = 600
_MIGRATION_LOCK = 0x63616C6C  # any number that all nodes agree on
_DEFAULTS = {
    "connect_timeout": 4,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 10,
    "application_name": "callbridge",
    "client_encoding": "utf8",
}

# The timeout makes the server free the locks of a node that vanished without closing its socket.
_BEGIN = sa.text(
    "SELECT pg_backend_pid() || ' ' || extract(epoch FROM now()), "
    "set_config('idle_in_transaction_session_timeout', '30s', true)"
)
_TERMINATE = sa.text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
    "WHERE pid || ' ' || extract(epoch FROM xact_start) = ANY(:ids)"
)
# Seeded with the table, so that fleets in different schemas may use the same names.
_NAME_KEY = "hashtextextended(name, 'calls'::regclass::oid::bigint)"
_NAMES = "SELECT name FROM unnest(CAST(:names AS text[])) AS name"
_LOCK_NAMES = sa.text(f"{_NAMES} WHERE pg_try_advisory_xact_lock({_NAME_KEY})")
_PROBE_NAMES = sa.text(f"{_NAMES} WHERE NOT pg_try_advisory_xact_lock_shared({_NAME_KEY})")


class _SilenceLimit(threading.local):
    seconds: float = PING_DEADLINE_S


_silence_limit = _SilenceLimit()


class _NoAnswer(psycopg.OperationalError):
    pass


class _Connection(psycopg.Connection[Any]):
    """Closes itself when the server is silent for longer than this thread's `_silence_limit`.

    TCP's own timeouts miss a frozen server or proxy, whose kernel still acknowledges packets.
    """

    def wait[T](self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._until_silent(gen), *args, **kwargs)

    def _until_silent[T](self, steps: PQGen[T]) -> PQGen[T]:
        """The driver resumes this ten times a second, also when the socket is not ready."""
        heard_at = time.monotonic()
        try:
            awaited = next(steps)
            while True:
                if ready := (yield awaited):
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > _silence_limit.seconds:
                    self.pgconn.finish()
                    raise _NoAnswer(f"no answer within {_silence_limit.seconds:g} s")
                awaited = steps.send(ready)
        except StopIteration as finished:
            result: T = finished.value
            return result


class Postgres(Backend):
    """A connection that goes silent is replaced, and its transaction is ended on the server.

    A node's name is an advisory lock in a transaction that stays open. Unlike a session's lock,
    that also works behind a pooler.
    """

    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = url
        self._orphans: set[str] = set()  # transactions whose connection was lost, by `_BEGIN`'s id
        self._name_transaction = contextlib.ExitStack()
        self._name_holder: sa.Connection | None = None

    @contextlib.contextmanager
    def transaction(self, deadline_s: float) -> Iterator[sa.Connection]:
        transaction_id = None
        try:
            _silence_limit.seconds = deadline_s
            engine = self._open()
            _silence_limit.seconds = PING_DEADLINE_S  # so that the job has time left to reconnect
            with engine.begin() as db:
                _silence_limit.seconds = deadline_s
                if orphans := list(self._orphans):  # they may hold locks that this job needs
                    db.execute(_TERMINATE, {"ids": orphans})
                    self._orphans.difference_update(orphans)
                transaction_id = db.scalar(_BEGIN)
                yield db
        except DBAPIError as error:
            if transaction_id and error.connection_invalidated:
                self._orphans.add(transaction_id)
            if isinstance(error.orig, _NoAnswer):
                raise TimeoutError from None
            raise

    def lock_name(self, node: str) -> bool:
        if self._name_holder:
            with contextlib.suppress(DBAPIError, TimeoutError), self._name_transaction as held:
                self._name_holder.exec_driver_sql("SELECT 1")
                self._name_transaction = held.pop_all()
                return True
            self._name_holder = None
        with contextlib.ExitStack() as attempt:
            db = attempt.enter_context(self.transaction(PING_DEADLINE_S))
            if db.scalar(_LOCK_NAMES, {"names": [node]}):
                self._name_holder, self._name_transaction = db, attempt.pop_all()
        return self._name_holder is not None

    def unlock_name(self) -> None:
        self._name_holder = None
        with contextlib.suppress(DBAPIError, TimeoutError):
            self._name_transaction.close()

    def locked_names(self, db: sa.Connection, names: Sequence[str]) -> set[str]:
        return set(db.scalars(_PROBE_NAMES, {"names": list(names)}))

    def local_address(self, db: sa.Connection) -> str | None:
        with socket.socket(fileno=socket.dup(db.connection.fileno())) as copy:
            return None if copy.family == socket.AF_UNIX else str(copy.getsockname()[0])

    def _new_engine(self) -> sa.Engine:
        try:  # by libpq's own rules, so that a URL that psql takes means the same here
            options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(self._url)
        except psycopg.Error:
            raise StoreError("records.url is malformed; percent-encode its password") from None
        if "@" in options.get("host", ""):  # the rest of a password, which an error would quote
            raise StoreError("records.url has an @ in its password; write it as %40")

        def connect() -> _Connection:
            # A prepared statement's one plan suits few searches, and poolers may lose it.
            return _Connection.connect(prepare_threshold=None, **options)

        return sa.create_engine("postgresql+psycopg://", creator=connect, pool_pre_ping=True)

    def _begin_migration(self, db: sa.Connection) -> None:
        _silence_limit.seconds = _MIGRATION_DEADLINE_S
        db.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
