"""Connections to PostgreSQL that stay open and pass nothing."""

import pytest

from bridge.records import database
from bridge.records import service as record_service
from bridge.server import StartError
from tests.records.relay import Relay
from tests.records.scripted import ScriptedCall
from tests.records.support import ask, eventually, health, listed, other_node
from tests.support import until


@pytest.fixture
async def relay(harness, postgres, monkeypatch):
    monkeypatch.setattr(database, "WRITE_DEADLINE_S", 1)
    monkeypatch.setattr("bridge.records.postgres.PING_DEADLINE_S", 0.3)
    monkeypatch.setattr(record_service, "CHECK_EVERY_S", 0.05)
    relay = await harness.stack.enter_async_context(Relay(postgres.socket_path).running())
    relay.records = {"url": postgres.url_through(relay.port, postgres.new_database())}
    return relay


@pytest.mark.parametrize(
    "sent", [None, b"INSERT INTO entries", b"UPDATE calls SET hook_state", b"hook_attempts + "]
)
async def test_it_is_replaced_whether_idle_or_holding_row_locks(harness, relay, receiver, sent):
    bridge = await harness.bridge(records=relay.records, hooks=receiver.hooks)
    call = ScriptedCall(bridge.service.records.observe)
    await eventually(lambda: listed(bridge), bool)
    if sent:
        relay.mute_at = sent
    else:
        relay.mute_all()
    call.says("caller", "Anyone there?")
    call.end()
    record = (await until(lambda: receiver.got))[0][2]["call"]
    assert (record["transcript"][0]["text"], relay.mute_at) == ("Anyone there?", None)
    assert await health(bridge, lambda text: text == "ok") == ("ok", "ok")
    await ask(bridge, "DELETE", f"/api/calls/{call.facts.id}", 204)


async def test_it_is_replaced_while_the_database_is_opened(harness, relay):
    relay.mute_at = b"pg_catalog.version()"
    bridge = await harness.bridge(records=relay.records)
    await health(bridge, lambda text: text == "ok")
    assert (await listed(bridge), relay.mute_at) == ([], None)


async def test_a_node_takes_its_name_back_from_its_own_mute_connection(harness, relay):
    bridge = await harness.bridge(records=relay.records)
    holders = (
        "SELECT pid FROM pg_locks JOIN pg_database ON oid = database "
        "WHERE locktype = 'advisory' AND datname = current_database()"
    )

    def holder():
        return bridge.service.records.database.read(lambda db: db.exec_driver_sql(holders).scalar())

    first = await holder()
    relay.mute_all()
    await eventually(holder, lambda pid: pid not in (None, first))
    with pytest.raises(StartError, match="is already node"):
        async with other_node(bridge, "a"):
            pass
