import pytest

from bridge.records import service as record_service
from tests.records.postgres import Postgres


@pytest.fixture(autouse=True)
def brisk_writer(monkeypatch):
    monkeypatch.setattr(record_service, "WRITE_EVERY_S", 0.05)


@pytest.fixture(scope="session")
def postgres():
    with Postgres.running() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def records(request):
    """A `[records]` table, for each database in turn."""
    if request.param == "sqlite":
        return {}
    return {"url": request.getfixturevalue("postgres").new_database()}
