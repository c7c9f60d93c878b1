"""Migrates a new SQLite database only once, since that costs more than most tests do."""

import sqlite3
from unittest import mock

import sqlalchemy as sa

from bridge.records.backend import Backend
from bridge.records.sqlite import Sqlite

_migrated = sqlite3.connect(":memory:", check_same_thread=False)


def _copy_or_migrate(backend, db):
    if sa.inspect(db).get_table_names():
        Backend._migrate(backend, db)
    elif _migrated.execute("SELECT 1 FROM sqlite_schema").fetchall():
        _migrated.backup(db.connection.driver_connection)
    else:
        Backend._migrate(backend, db)
        db.connection.commit()
        db.connection.driver_connection.backup(_migrated)


def copying_empty_database():
    """Within this, a database with no tables becomes a copy of the first such one."""
    return mock.patch.object(Sqlite, "_migrate", _copy_or_migrate)
