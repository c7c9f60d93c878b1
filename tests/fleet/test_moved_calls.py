"""A call has moved on while its first process was frozen or cut off, and that one still runs."""

import asyncio
import threading
import weakref

import pytest
from aiohttp import web

from bridge.audio.formats import MULAW
from bridge.call.events import CallClosed, HandedOver, StreamLost, TakenBack
from bridge.call.rules import limits
from bridge.legs.facts import EndReason
from bridge.records import orphans
from bridge.records import service as record_service
from bridge.records.feed import Reader
from bridge.records.schema import calls
from bridge.switchboard.take_back import TakeBacks
from tests.harness import PUBLIC_URL, merged
from tests.records.scripted import ScriptedCall
from tests.records.support import caller_says, get, listed, stored_bytes
from tests.support import http_server, tone, tone_ms, until


async def workers(harness, rig):
    """Two that run, with no records. The third never answers, and the phone's URL names it."""
    bridge = await harness.bridge(records={"enabled": False}, server={"node": "unused"})
    bridge.service = first = await rig.service(bridge, "a", workers=3)
    bridge.carrier.point_at(first, PUBLIC_URL)
    phone, _ = await bridge.call()
    second = await rig.service(bridge, "a.1", workers=3)
    phone.twiml[1].text = phone.twiml[1].text.replace("/a/0-", "/a/2-")
    bridge.carrier.point_at(second, PUBLIC_URL)
    return bridge, phone, first


@pytest.mark.parametrize("has_given_up", [True, False])
async def test_the_first_process_leaves_the_call_alone(harness, rig, monkeypatch, has_given_up):
    bridge, phone, first = await workers(harness, rig)
    del rig.boards["a"]  # so that the call is not placed there
    with monkeypatch.context() as patch:
        patch.setattr(limits, "RETURN_DEADLINE_S", 0 if has_given_up else 60)
        phone.reset_stream()
        await bridge.event(CallClosed if has_given_up else StreamLost)
    assert not phone.hung_up_by_bridge
    assert await phone.ask_again()
    bridge.carrier.point_at(first, PUBLIC_URL)
    assert await phone.ask_again()
    assert "/a/1-" in phone.twiml[1].text and len(bridge.events(TakenBack)) == 1


async def test_a_repeated_question_starts_one_call_with_no_records(harness, rig):
    bridge, phone, first = await workers(harness, rig)
    url = phone.twiml[1].text.replace(bridge.seen[0][0].facts.id, "another")
    await phone.hang_up()
    await bridge.ending()
    answers = [await phone.post(url)]
    bridge.carrier.point_at(first, PUBLIC_URL)
    answers += [await phone.post(url)]
    bridge.carrier.point_at(await rig.service(bridge, "a.2", workers=3), PUBLIC_URL)
    answers += [await phone.post(url)]
    assert len({answer.findtext("Redirect") for answer in answers}) == 1


async def test_a_slow_read_does_not_hide_a_calls_record(harness):
    bridge = await harness.bridge()
    await bridge.call()
    records, is_done = bridge.service.records, threading.Event()
    await records.catch_up()
    searching = asyncio.create_task(records.database.read(lambda db: is_done.wait(10)))
    await asyncio.sleep(0)
    seen = await records.locate(bridge.seen[0][0].ticket)
    is_done.set()
    await searching
    assert seen and not seen.is_over


async def take_away(bridge, rig, call):
    other = await rig.service(bridge, "b")
    await bridge.service.records.catch_up()
    seen = await other.records.locate(call.ticket)
    take_backs, carrier = TakeBacks(other.switchboard, other.records), other.carriers["twilio"]
    return other, await take_backs.take(call.ticket, seen, None, carrier, MULAW)


async def test_the_first_process_spoils_neither_the_recording_nor_the_events(harness, rig):
    bridge = await harness.bridge(records={"audio": True})
    phone, model = await bridge.call()
    call, records = bridge.seen[0][0], bridge.service.records
    await records.flush()
    other, _ = await take_away(bridge, rig, call)
    await other.records.flush()
    records.feed.readers.add(reader := Reader(None))
    phone.say(tone(700, 100))
    await until(lambda: tone_ms(model.heard, 700) >= 80)
    call.end(EndReason.LINE_LOST)
    await call.wait_closed()
    await records.flush()
    (path,) = harness.folder.rglob("*.wav")
    assert not any(path.read_bytes()[44:])
    reader.add(b"")
    assert b'"ended"' not in await reader.take()


async def test_what_the_first_process_stores_late_is_kept(harness, rig, records):
    bridge = await harness.bridge(records=records)
    _, model = await bridge.call()
    call = bridge.seen[0][0]
    await caller_says(bridge, model, "Before.")
    other, _ = await take_away(bridge, rig, call)
    await other.records.flush()
    await caller_says(bridge, model, "Stored late.")
    record = await get(bridge, f"/api/calls/{call.facts.id}")
    assert [line["text"] for line in record["transcript"]] == ["Before.", "Stored late."]


async def test_a_record_keeps_its_first_agent_and_what_had_no_price(harness, rig):
    bridge = await harness.bridge(model={"name": "made-up"})
    back = bridge.tables["agents"]["default"]
    refusing = http_server(lambda request: asyncio.sleep(0, web.Response(status=400)))
    address = await harness.stack.enter_async_context(refusing)
    review = {"url": f"http://{address}/v1", "api_key": "made-up"}
    front = {"transfers": {"sales": {"agent": "back"}}, "review": review}
    bridge.tables = merged(bridge.tables, {"agents": {"default": front, "back": back}})
    await bridge.service.reload(bridge.config())
    _, model = await bridge.call()
    await model.speak(20)
    await model.call_tools(("c1", "transfer_call", {"destination": "sales"}))
    await bridge.event(HandedOver)
    call = bridge.seen[0][0]
    other, moved = await take_away(bridge, rig, call)
    (record,) = await other.records.live_overviews([moved])
    assert (record["agent"], record["agents"]) == ("default", ["default", "back"])
    assert moved.facts.agent == "back" and record["review"] == "pending"
    assert tuple(record["unpriced"]) == call.bill.unpriced != ()


async def test_a_callers_words_are_stored_at_once_if_another_could_need_them(
    harness, rig, monkeypatch
):
    monkeypatch.setattr(record_service, "WRITE_EVERY_S", 3600)
    bridge = await harness.bridge()
    records = bridge.service.records
    assert not records.others.any_is_running()
    await rig.service(bridge, "b")
    await until(records.others.any_is_running)
    _, model = await bridge.call()
    await until(lambda: not records._writer.urgent.running)
    await caller_says(bridge, model, "A gondola, please.")
    await until(lambda: b"gondola" in stored_bytes(bridge))


async def test_a_node_that_answers_keeps_its_calls_without_its_lock(harness, records, monkeypatch):
    monkeypatch.setattr(orphans, "GONE_AFTER_S", 0)
    bridge = await harness.bridge(records=records)
    database, others = bridge.service.records.database, orphans.OtherProcesses()
    ScriptedCall(bridge.service.records.observe)
    (call_id,) = await listed(bridge, state="live")
    await database.write(lambda db: db.execute(calls.update().values(node="cut-off")).close())
    for answers, interrupted in ((True, []), (False, [call_id])):
        others.answers = lambda process, answers=answers: asyncio.sleep(0, answers)
        await orphans.Orphans(database, "a").close(others, with_hook=False)
        assert await listed(bridge, state="interrupted") == interrupted


async def test_a_call_that_was_taken_back_is_freed(harness, rig, no_collector):
    bridge, phone, _ = await workers(harness, rig)
    assert await phone.ask_again()
    await bridge.event(TakenBack)
    references = [weakref.ref(call) for call in {call for call, _ in bridge.seen}]
    await phone.hang_up()
    for call in references:
        call().end(EndReason.CALLER_HUNG_UP)
    await bridge.event(CallClosed, 1)
    bridge.seen.clear()
    await until(lambda: not any(call() for call in references))
