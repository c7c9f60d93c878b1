"""A node's name, and who may declare a call over."""

import asyncio
import time

import pytest

from bridge.records import backlog, orphans, schema
from bridge.records import service as record_service
from bridge.records.schema import calls
from bridge.server import StartError
from tests.processes import run, write_config
from tests.records.scripted import ScriptedCall
from tests.records.support import ask, eventually, get, health, listed, other_node
from tests.support import until


def endings(receiver):
    return [(webhook_id, body["call"]["state"]) for _, webhook_id, body in receiver.got]


async def test_a_second_process_with_the_same_name_is_refused(harness, records, receiver):
    bridge = await harness.bridge(records=records, hooks=receiver.hooks)
    phone, _ = await bridge.call()
    (call_id,) = await listed(bridge, state="live")
    write_config(harness.folder / "callbridge.toml", bridge.tables)
    async with asyncio.timeout(30):
        code, text = await run(harness.folder, "serve")
    assert code == 1 and 'already node "a"' in text and "server.node" in text
    assert await listed(bridge, state="live") == [call_id]
    await phone.hang_up()
    await until(lambda: receiver.got)
    assert endings(receiver) == [(f"end-{call_id}", "ended")]


async def test_a_name_is_locked_again_after_its_folder_was_removed(harness, monkeypatch):
    monkeypatch.setattr(record_service, "CHECK_EVERY_S", 0.05)
    bridge = await harness.bridge()
    (harness.folder / "data").rename(harness.folder / "gone")
    await until((harness.folder / "data/node-a.lock").exists)
    with pytest.raises(StartError, match="is already node"):
        async with other_node(bridge, "a"):
            pass


async def test_a_twin_that_started_during_an_outage_ends_no_call(harness, postgres, monkeypatch):
    monkeypatch.setattr(record_service, "CHECK_EVERY_S", 0.3)
    bridge = await harness.bridge(records={"url": postgres.new_database()})
    call = ScriptedCall(bridge.service.records.observe)
    await eventually(lambda: listed(bridge), bool)
    await asyncio.to_thread(postgres.stop)
    async with other_node(bridge, "a"):
        await asyncio.to_thread(postgres.start)
        await health(bridge, lambda text: text == "another process has this node's name")
        assert await listed(bridge, state="live") == [call.facts.id]


async def test_a_jump_of_the_clock_ends_no_call(harness, records, receiver, monkeypatch):
    bridge = await harness.bridge(records=records, hooks=receiver.hooks)
    phone, _ = await bridge.call()
    (call_id,) = await listed(bridge, state="live")
    gone = ScriptedCall(bridge.service.records.observe)  # shows that the check has run
    await bridge.service.records.flush()
    move = calls.update().filter_by(id=gone.facts.id).values(node="gone")
    await bridge.service.records.database.write(lambda db: db.execute(move).close())
    time_ns = time.time_ns
    monkeypatch.setattr(schema.time, "time_ns", lambda: time_ns() + 3 * 3600 * 10**9)
    async with other_node(bridge):
        await until(lambda: receiver.got)
        assert await listed(bridge, state="live") == [call_id]
        await ask(bridge, "DELETE", f"/api/calls/{call_id}", 409)
    await phone.hang_up()
    await until(lambda: (f"end-{call_id}", "ended") in endings(receiver))
    assert set(endings(receiver)) == {
        (f"interrupted-{gone.facts.id}", "interrupted"),
        (f"end-{call_id}", "ended"),
    }


async def test_a_call_that_was_taken_for_dead_has_its_true_ending_under_another_id(
    harness, records, receiver
):
    bridge = await harness.bridge(records=records, hooks=receiver.hooks)
    call = ScriptedCall(bridge.service.records.observe)
    (call_id,) = await eventually(lambda: listed(bridge), bool)
    cut_off = calls.update().values(node="cut-off", open_until_us=1)
    await bridge.service.records.database.write(lambda db: db.execute(cut_off).close())
    receiver.status = 500  # so that it is still being retried when the call turns out to be live
    async with other_node(bridge):
        await until(lambda: receiver.got)
    call.says("caller", "I am still here.")
    record = await get(bridge, f"/api/calls/{call_id}")
    assert (record["state"], record["webhook"]) == ("live", None)
    receiver.status = 200
    call.end()
    await until(lambda: (f"end-{call_id}", "ended") in endings(receiver))
    assert set(endings(receiver)) == {
        (f"interrupted-{call_id}", "interrupted"),
        (f"end-{call_id}", "ended"),
    }


async def test_a_call_whose_ending_was_dropped_does_not_stay_live(harness, monkeypatch):
    monkeypatch.setattr(record_service, "CHECK_EVERY_S", 0.05)
    bridge = await harness.bridge()
    dropped, live = (ScriptedCall(bridge.service.records.observe) for _ in range(2))
    await bridge.service.records.flush()
    with monkeypatch.context() as patch:
        patch.setattr(backlog, "MAX_BYTES", 0)
        dropped.end()
        await bridge.service.records.flush()
    await eventually(lambda: listed(bridge, state="live"), lambda ids: ids == [live.facts.id])


async def test_a_claim_that_fails_during_a_look_for_open_calls_brings_another_look(harness):
    bridge = await harness.bridge()
    left_open = orphans.LeftOpen(bridge.service.records.database, "b")
    with left_open.claiming("some-call"):
        looking = asyncio.create_task(left_open.close_some(set(), with_hook=False))
        await asyncio.sleep(0)
    await looking
    assert left_open.is_suspected
    await left_open.close_some(set(), with_hook=False)
    assert not left_open.is_suspected


async def test_the_command_can_delete_a_call_whose_node_never_returned(harness):
    bridge = await harness.bridge()
    call = ScriptedCall(bridge.service.records.observe)
    await bridge.service.records.flush()
    overdue = calls.update().values(open_until_us=1)
    await bridge.service.records.database.write(lambda db: db.execute(overdue).close())
    write_config(harness.folder / "callbridge.toml", bridge.tables)
    assert "Still live" in (await run(harness.folder, "calls", "delete", call.facts.id))[1]
    await harness.stack.aclose()
    assert await run(harness.folder, "calls", "delete", call.facts.id) == (0, "Calls deleted: 1\n")
