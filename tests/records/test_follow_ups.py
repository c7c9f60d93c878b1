"""When the queues of reviews and webhooks are looked at."""

import asyncio

from bridge.records import follow_ups, schema
from bridge.records import service as record_service
from bridge.records.schema import calls
from tests.fakes.chat import FakeChat
from tests.records.scripted import ScriptedCall
from tests.records.support import eventually, get
from tests.support import until


async def test_an_idle_bridge_leaves_the_database_alone(harness, receiver, monkeypatch):
    monkeypatch.setattr(record_service, "CHECK_EVERY_S", 3600)
    monkeypatch.setattr(follow_ups, "LOOK_EVERY_S", 3600)
    chat = await harness.fake(FakeChat)
    bridge = await harness.bridge(agent={"review": chat.table()}, hooks=receiver.hooks)
    call = ScriptedCall(bridge.service.records.observe)
    call.says("caller", "About my bill.")
    call.end()
    path = f"/api/calls/{call.facts.id}"
    await eventually(lambda: get(bridge, path), lambda x: x["webhook"] == "delivered")
    database, jobs = bridge.service.records.database, []
    write = database.write
    monkeypatch.setattr(database, "write", lambda *x, **y: jobs.append(x) or write(*x, **y))
    await asyncio.sleep(20 * record_service.WRITE_EVERY_S)
    assert len(jobs) <= 2  # each queue may yet be seen to be empty


async def test_a_webhook_that_another_process_left_is_sent(harness, records, receiver, monkeypatch):
    monkeypatch.setattr(follow_ups, "LOOK_EVERY_S", 0.2)
    bridge = await harness.bridge(records=records, hooks=receiver.hooks)
    call = ScriptedCall(bridge.service.records.observe)
    call.end()
    path = f"/api/calls/{call.facts.id}"
    await eventually(lambda: get(bridge, path), lambda x: x["webhook"] == "delivered")
    queue = calls.update().values(hook_state="pending", hook_due_us=schema.now_us() + 300_000)
    await bridge.service.records.database.write(lambda db: db.execute(queue).close())
    await until(lambda: len(receiver.got) == 2)
