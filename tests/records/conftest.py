import pytest
from aiohttp import web
from standardwebhooks import Webhook

from bridge.records import service as record_service
from tests.records.postgres import Postgres
from tests.support import http_server

SECRET = "whsec_bWFkZS11cC1zZWNyZXQtZm9yLXRlc3Rz"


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


@pytest.fixture
async def receiver(harness):
    """Takes call_end webhooks, and checks them with the standard's own library."""

    class Receiver:
        status, got = 200, []

    async def take(request):
        payload = Webhook(SECRET).verify(await request.read(), dict(request.headers))
        Receiver.got.append((Receiver.status, request.headers["webhook-id"], payload))
        return web.Response(status=Receiver.status)

    address = await harness.stack.enter_async_context(http_server(take))
    hook = {"url": f"http://{address}/", "secret": SECRET, "first_retry_s": 0.05}
    Receiver.hooks = {"call_end": hook}
    return Receiver
