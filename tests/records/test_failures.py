"""Crashes, dead databases, full disks and fleets."""

import asyncio
import contextlib
import json
import os
import signal
import sqlite3

from bridge.records import backlog, database, end_hook, reading, writer, writing
from bridge.records import service as record_service
from bridge.records.schema import calls
from tests.harness import PUBLIC_URL, merged
from tests.processes import Node, write_config
from tests.records.scripted import ScriptedCall
from tests.records.support import (
    OUTBOUND,
    ask,
    caller_says,
    eventually,
    get,
    health,
    listed,
    other_node,
    short_call,
)
from tests.support import tone_ms, until

ORDER = {"json": {"to": "+12025550199"}, "headers": {"Idempotency-Key": "order-1"}}


async def test_after_kill_9_the_words_are_there_and_only_its_own_calls_are_interrupted(
    harness, records, receiver
):
    bridge = await harness.bridge(records=records | {"audio": True}, hooks=receiver.hooks)
    await bridge.call()
    (survivor,) = await listed(bridge)
    path = write_config(harness.folder / "b.toml", merged(bridge.tables, {"server": {"node": "b"}}))
    async with Node.serving(path) as node:
        bridge.carrier.point_at(node, PUBLIC_URL)
        await bridge.carrier.ring()
        model = await bridge.provider.session(1)
        await model.hear_speech()
        await model.end_turn("Remember the gondola.")
        victim, _ = await eventually(lambda: listed(bridge), lambda ids: len(ids) == 2)
        path = f"/api/calls/{victim}"
        await eventually(lambda: get(bridge, path), lambda call: call["transcript"])
        node.process.kill()
    assert "does not answer" in (await ask(bridge, "POST", f"{path}/hangup", 503))["error"]
    async with other_node(bridge, "b"):
        await eventually(lambda: listed(bridge, state="interrupted"), lambda ids: ids == [victim])
    assert await listed(bridge, state="live") == [survivor]
    assert await listed(bridge, q="gondola") == [victim]
    sent = (await until(lambda: receiver.got))[0][2]["call"]
    assert (sent["state"], sent["transcript"][0]["text"]) == (
        "interrupted",
        "Remember the gondola.",
    )


async def test_a_call_whose_node_never_returns_does_not_stay_live(
    harness, records, receiver, monkeypatch
):
    monkeypatch.setattr(record_service, "CHECK_EVERY_S", 3600)
    bridge = await harness.bridge(records=records)
    call = ScriptedCall(bridge.service.records.observe)
    call.says("caller", "Remember the gondola.")
    (call_id,) = await listed(bridge, state="live")
    abandon = calls.update().values(node="gone", open_until_us=1)
    await bridge.service.records.database.write(lambda db: db.execute(abandon).close())
    async with other_node(bridge, hooks=receiver.hooks):
        assert (await until(lambda: receiver.got))[0][2]["call"]["state"] == "interrupted"
    for state, expected in (("live", []), ("past", [call_id]), ("interrupted", [call_id])):
        assert await listed(bridge, state=state) == expected
    assert await listed(bridge, q="gondola") == [call_id]
    await ask(bridge, "DELETE", f"/api/calls/{call_id}", 204)


async def test_long_calls_that_end_together_are_stored_a_few_at_a_time(harness, monkeypatch):
    store, batches = writing.store, []

    def counting_store(db, changes, **options):
        batches.append(len(changes))
        store(db, changes, **options)

    monkeypatch.setattr(backlog, "_ROWS_AT_ONCE", 100)
    records = (await harness.bridge()).service.records
    long_calls = [ScriptedCall(records.observe) for _ in range(4)]
    for call in long_calls * 60:
        call.says("caller", "And another thing.")
    monkeypatch.setattr(writing, "store", counting_store)
    for call in long_calls:
        call.end()
    await records.flush()
    assert batches == [2, 2]


async def test_the_webhook_is_retried_after_a_restart(harness, records, receiver):
    receiver.status = 500
    bridge = await harness.bridge(records=records)
    async with other_node(bridge, hooks=receiver.hooks) as service:
        bridge.carrier.point_at(service, PUBLIC_URL)
        await (await bridge.carrier.ring()).hang_up()
        assert await health(bridge, lambda text: "HTTP 500" in text)
        receiver.got.clear()
        await until(lambda: receiver.got)
    receiver.status = 200
    async with (
        other_node(bridge, hooks=receiver.hooks),
        other_node(bridge, "c", hooks=receiver.hooks),
    ):
        (call_id,) = await listed(bridge)
        path = f"/api/calls/{call_id}"
        record = await eventually(lambda: get(bridge, path), lambda x: x["webhook"] == "delivered")
    del record["webhook"]
    assert [x[2] for x in receiver.got if x[0] == 200] == [{"type": "call.end", "call": record}]
    assert {x[1] for x in receiver.got} == {f"end-{call_id}"}


async def test_the_webhook_is_given_up_in_the_end(harness, receiver, monkeypatch):
    monkeypatch.setattr(end_hook, "MAX_ATTEMPTS", 2)
    receiver.status = 404
    bridge = await harness.bridge(hooks=receiver.hooks)
    path = f"/api/calls/{(await short_call(bridge))['id']}"
    await eventually(lambda: get(bridge, path), lambda call: call["webhook"] == "failed")
    assert len(receiver.got) == 2


async def test_one_key_dials_once_across_nodes_and_restarts(harness, records):
    bridge = await harness.bridge(records=records, outbound=OUTBOUND)

    async def dial(request):
        async with request as response:
            return response.status, (await response.json())["id"]

    requests = [bridge.request("POST", "/api/calls", **ORDER) for _ in range(5)]
    async with other_node(bridge):
        requests += [bridge.request("POST", "/api/calls", **ORDER) for _ in range(5)]
        answers = await asyncio.gather(*map(dial, requests))
        await until(lambda: bridge.carrier.phones)
    (call_id,) = {call_id for _, call_id in answers}
    assert sorted(status for status, _ in answers) == [200] * 9 + [201]
    async with other_node(bridge):
        assert await ask(bridge, "POST", "/api/calls", 200, **ORDER) == {"id": call_id}
    assert (await listed(bridge), len(bridge.carrier.phones)) == ([call_id], 1)


async def call_goes_well(bridge, text):
    phone, model = await bridge.call()
    await caller_says(bridge, model, text)
    await model.speak(100)
    await until(lambda: tone_ms(phone.played, 500) >= 80)
    return phone


async def test_a_dead_database_harms_no_call_and_loses_nothing(harness, postgres):
    url = postgres.new_database()
    await asyncio.to_thread(postgres.stop)
    try:
        bridge = await harness.bridge(records={"url": url}, outbound=OUTBOUND)
        await call_goes_well(bridge, "Anyone there?")
        assert await health(bridge, bool) == ("degraded", "PostgreSQL is down or refuses")
        await ask(bridge, "GET", "/ready")
        await ask(bridge, "GET", "/api/calls", 503)
        await ask(bridge, "GET", "/api/export", 503)
        await ask(bridge, "POST", "/api/calls", 503, **ORDER)
        (call_id,) = await listed(bridge, state="live")
        await ask(bridge, "POST", f"/api/calls/{call_id}/hangup", 204)
        await bridge.ending()
    finally:
        await asyncio.to_thread(postgres.start)
    await health(bridge, lambda text: text == "ok")
    record = await get(bridge, f"/api/calls/{call_id}")
    assert (record["complete"], record["transcript"][0]["text"]) == (True, "Anyone there?")
    await ask(bridge, "POST", "/api/calls", 201, **ORDER)


async def test_a_frozen_database_harms_no_call(harness, postgres, monkeypatch):
    bridge = await harness.bridge(records={"url": postgres.new_database()})
    await listed(bridge)
    monkeypatch.setattr(database, "WRITE_DEADLINE_S", 0.3)
    ours = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
    read = bridge.service.records.database.read
    backends = await read(lambda db: db.exec_driver_sql(ours).scalars().all())
    with contextlib.ExitStack() as thaw:
        for backend in backends:
            os.kill(backend, signal.SIGSTOP)
            thaw.callback(os.kill, backend, signal.SIGCONT)
        await call_goes_well(bridge, "Anyone there?")
        await health(bridge, lambda text: text == "the database does not answer")
    await health(bridge, lambda text: text == "ok")
    (call_id,) = await listed(bridge)
    assert (await get(bridge, f"/api/calls/{call_id}"))["transcript"][0]["text"] == "Anyone there?"


async def test_a_dial_that_was_stored_too_late_is_placed_once(harness, monkeypatch):
    bridge = await harness.bridge(outbound=OUTBOUND)
    await listed(bridge)
    with contextlib.closing(sqlite3.connect(bridge.folder / "data/calls.db")) as blocker:
        blocker.execute("BEGIN IMMEDIATE")
        with monkeypatch.context() as patch:
            patch.setattr(database, "WRITE_DEADLINE_S", 0.3)
            await ask(bridge, "POST", "/api/calls", 503, **ORDER)
    async with bridge.request("POST", "/api/calls", **ORDER) as response:
        call_id = (await response.json())["id"]
    await until(lambda: bridge.carrier.phones)
    assert [dial["id"] for dial in (await get(bridge, "/api/dials"))["dials"]] == [call_id]


async def test_a_full_disk_shows_and_memory_stays_bounded(harness, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BYTES", 30_000)
    store, most_pages = writing.store, [1]

    def store_on_a_small_disk(db, *arguments, **options):
        db.exec_driver_sql(f"PRAGMA max_page_count = {most_pages[0]}").all()
        store(db, *arguments, **options)

    monkeypatch.setattr(writing, "store", store_on_a_small_disk)
    bridge = await harness.bridge()
    phone = await call_goes_well(bridge, "a" * 19_000)
    assert await health(bridge, lambda x: x != "ok") == (
        "degraded",
        "SQLite: database or disk is full",
    )
    await caller_says(bridge, bridge.provider.sessions[0], "b" * 19_000)
    await health(bridge, lambda text: "changes were lost" in text)
    most_pages[0] = 1_000_000
    await phone.hang_up()
    await bridge.ending()
    await health(bridge, lambda text: text == "ok")
    record = json.loads(await get(bridge, "/api/export", format="jsonl"))
    assert (record["state"], record["complete"]) == ("ended", False)


async def test_a_data_folder_that_cannot_be_made_harms_no_call(harness):
    (harness.folder / "data").write_text("a file in its way")
    bridge = await harness.bridge(records={"audio": True})
    await call_goes_well(bridge, "Hello?")
    _, text = await health(bridge, lambda text: "a recording cannot be written" in text)
    assert "a file cannot be written" in text and str(harness.folder) not in text


async def test_a_failed_recording_shows_until_a_later_one_goes_well(harness):
    bridge = await harness.bridge(records={"audio": True})
    failing, _ = (ScriptedCall(bridge.service.records.observe) for _ in range(2))
    (harness.folder / "data/recordings" / failing.tap.name).mkdir(parents=True)
    for _ in range(2):
        await bridge.service.records.flush()
    assert (await health(bridge, bool))[1] == "a recording cannot be written: Is a directory"
    await bridge.call()
    await health(bridge, lambda text: text == "ok")


async def test_what_was_said_just_before_a_stop_is_written(harness, monkeypatch):
    monkeypatch.setattr(record_service, "WRITE_EVERY_S", 3600)
    bridge = await harness.bridge()
    async with other_node(bridge) as service:
        bridge.carrier.point_at(service, PUBLIC_URL)
        await bridge.call()
    page = await reading.page(bridge.service.records.database, reading.Selection())
    assert [call["end_reason"] for call in page["calls"]] == ["shutdown"]


async def test_a_call_that_never_stops_changing_is_written_in_its_portion(harness, monkeypatch):
    monkeypatch.setattr(record_service, "WRITE_EVERY_S", 0.4)
    monkeypatch.setattr(writer, "_CALLS_PER_PORTION", 1)
    bridge = await harness.bridge()
    for _ in range(4):
        await bridge.call()
    records, live = bridge.service.records, list(bridge.service.switchboard.calls.values())
    await records.flush()

    async def change_and_count():
        for call in live:
            call.notice("busy", "")
        return await records.database.read(lambda db: db.scalars(counts).all())

    counts = calls.select().with_only_columns(calls.c.entry_count)
    before = max(await change_and_count())
    assert len(await eventually(change_and_count, lambda now: min(now) > before + 20)) == 4
