"""What a record says of its call."""

import asyncio
import gc
import stat
import weakref
from datetime import UTC, datetime

import pytest
from aiohttp import web

from bridge.call.events import BargedIn, ModelFailed, ModelReady
from bridge.legs.facts import EndReason
from bridge.legs.model import Usage
from bridge.prices import Bill, Price
from bridge.records.content import storable
from bridge.records.keyed_digits import KeyedDigits
from tests.fakes.carrier import CALLER, DIALLED
from tests.fakes.twilio import TwilioPhone
from tests.records.scripted import TURN_S, ScriptedCall
from tests.records.support import caller_says, finish, get, listed, short_call, stored_bytes
from tests.support import http_server, speech, until

LONG_REPLY = "We are open from nine to five on weekdays and until noon on Saturdays. " * 3


@pytest.fixture
async def with_tool(harness):
    async def repeat(request):
        return web.json_response({"got": (await request.json())["arguments"]})

    address = await harness.stack.enter_async_context(http_server(repeat))
    tool = {"name": "look_up", "description": "Looks up.", "url": f"http://{address}/"}
    parameters = {"type": "object", "properties": {"day": {}, "account": {}, "who": {}}}
    return {"tools": [tool | {"parameters": parameters}]}


async def test_a_booking_that_outlasts_the_call_is_in_its_record(harness):
    has_begun, may_finish = asyncio.Event(), asyncio.Event()

    async def book(request):
        has_begun.set()
        await may_finish.wait()
        return web.json_response("Booked.")

    address = await harness.stack.enter_async_context(http_server(book))
    bridge = await harness.bridge(agent={"tools": [{"name": "book", "url": f"http://{address}/"}]})
    phone, model = await bridge.call()
    await model.call_tools(("a", "book", {}))
    await has_begun.wait()
    await phone.hang_up()
    await until(lambda: model.closed)
    may_finish.set()
    await bridge.ending()
    record = await get(bridge, f"/api/calls/{bridge.seen[0][0].facts.id}")
    assert [each["output"] for each in record["events"] if each["type"] == "tool"] == ["Booked."]


async def test_a_whole_call(harness, records, with_tool):
    prices = {"openai": {"output_audio": 100}}
    bridge = await harness.bridge(records=records, agent=with_tool, prices=prices)
    phone, model = await bridge.call(query="?shop=north")
    phone.say(speech()[:4000])
    await until(lambda: phone.has_said_it)
    await caller_says(bridge, model, "When are you open?")
    call = bridge.seen[0][0]
    await until(lambda: not call.state.heard)
    await model.speak(12_000, LONG_REPLY)
    await until(lambda: phone.played_ms > 700)
    await caller_says(bridge, model, "And on Sunday?")
    await model.call_tools(("a", "look_up", {"day": "Sunday"}))
    await until(lambda: model.tool_results)
    await model.speak(100, "We are closed.")
    await until(
        lambda: (
            not call.state.agent.has_unheard_speech
            and ("agent", "We are closed.") in bridge.transcript()
        )
    )
    assert await listed(bridge, state="live") == [call.facts.id]
    record = await finish(bridge, phone)

    expected = {"from": CALLER, "to": DIALLED, "direction": "inbound", "agent": "default"}
    expected |= {"state": "ended", "end_reason": "caller_hung_up", "node": "a", "barge_ins": 1}
    expected |= {"params": {"shop": "north"}, "complete": True, "has_recording": False}
    assert {key: record[key] for key in expected} == expected
    assert record["model"] == bridge.events(ModelReady)[0].model
    assert abs(datetime.now(UTC) - datetime.fromisoformat(record["started_at"])).seconds < 60
    asked, cut, again, last = record["transcript"]
    assert [(x["speaker"], x["status"], x["text"]) for x in (asked, again, last)] == [
        ("caller", "heard", "When are you open?"),
        ("caller", "heard", "And on Sunday?"),
        ("agent", "heard", "We are closed."),
    ]
    assert cut["status"] == "cut" and 0 < len(cut["text"]) < len(cut["unheard_text"])
    assert f"{cut['text']} {cut['unheard_text']}" == LONG_REPLY.strip()
    heard_s = bridge.events(BargedIn)[0].heard_ms / 1000
    assert cut["ends_s"] - cut["starts_s"] == pytest.approx(heard_s, abs=0.002)
    events = {event["type"]: event for event in record["events"]}
    assert events["tool"]["output"] == {"got": {"day": "Sunday"}}
    assert events["reply"]["delay_ms"] > 0 and record["mean_delay_ms"] > 0
    assert record["usage"] == vars(call.usage)
    assert record["cost_usd"] == pytest.approx(call.usage.output_audio_tokens * 100 / 1e6)
    assert call.tap is None


async def test_a_message_that_never_played_is_recorded_as_such(harness):
    bridge = await harness.bridge()
    bridge.provider.refusal = 401
    await TwilioPhone(bridge.carrier).webhook()
    await bridge.event(ModelFailed)
    (call,) = bridge.service.switchboard.calls.values()
    call.end(EndReason.NO_STREAM)
    await bridge.ending()
    (line,) = (await get(bridge, f"/api/calls/{call.facts.id}"))["transcript"]
    assert (line["status"], line["text"], line["unheard_text"]) == ("unplayed", "", "[apology]")


async def test_a_recovery_is_recorded(harness):
    bridge = await harness.bridge()
    phone, model = await bridge.call()
    model.drop()
    await bridge.event(ModelReady, 1)
    record = await finish(bridge, phone)
    assert [x["type"] for x in record["events"]] == ["model_ready", "model_failed", "recovery"]
    assert (record["recoveries"], record["cost_usd"]) == (1, None)


async def keyed_call(bridge):
    phone, model = await bridge.call()
    await caller_says(bridge, model, "I am Rumpelstiltskin.")
    await phone.press("90817263#")
    await until(lambda: model.texts)
    await model.call_tools(("a", "look_up", {"account": 90817263, "who": "Rapunzel"}))
    await until(lambda: model.tool_results)
    await model.speak(20, "Account 9081 7263 has 250 dollars.")
    await until(
        lambda: (
            len(bridge.transcript()) == 2 and not bridge.seen[0][0].state.agent.has_unheard_speech
        )
    )
    record = await finish(bridge, phone)
    return record, {event["type"]: event for event in record["events"]}


async def test_keyed_digits_are_masked_wherever_they_turn_up(harness, with_tool):
    bridge = await harness.bridge(agent=with_tool)
    record, events = await keyed_call(bridge)
    assert events["keys"]["keys"] == "••••••••#"
    assert events["tool"]["output"] == {"got": {"account": "••••••••", "who": "Rapunzel"}}
    assert record["transcript"][-1]["text"] == "Account •••• •••• has 250 dollars."
    assert b"rapunzel" in stored_bytes(bridge) and b"90817263" not in stored_bytes(bridge)


async def test_digits_can_be_kept(harness, with_tool):
    _, events = await keyed_call(
        await harness.bridge(agent=with_tool, records={"mask_digits": False})
    )
    assert events["keys"]["keys"] == "90817263#"


async def test_without_transcripts_only_the_timing_is_stored(harness, with_tool):
    bridge = await harness.bridge(agent=with_tool, records={"transcripts": False})
    record, events = await keyed_call(bridge)
    assert [(x["speaker"], x["text"]) for x in record["transcript"]] == [
        ("caller", None),
        ("agent", None),
    ]
    assert (events["tool"]["name"], events["tool"]["outcome"]) == ("look_up", "ok")
    stored = stored_bytes(bridge)
    assert b"look_up" in stored
    assert [x for x in (b"rumpel", b"rapunzel", b"dollars", b"90817263") if x in stored] == []


def test_a_number_keyed_in_slowly_is_masked_and_a_menu_choice_masks_no_word():
    keyed = KeyedDigits()
    assert [keyed.add(keys) for keys in ("1", "47", "11", "09#")] == ["•", "••", "••", "••#"]
    assert keyed.hide("1 of 100: 4, 7, 1, 1, 0, 9") == "1 of 100: •, •, •, •, •, •"


def test_part_of_a_keyed_number_is_masked_beside_other_digits_and_long_after():
    keyed = KeyedDigits()
    for keys in ("90817263#", "456#", *"1" * 40):
        keyed.add(keys)
    said = "Ends in 7263, 25 due. Code 456, 2 tries. Room 5081."
    assert keyed.hide(said) == "Ends in ••••, •• due. Code •••, • tries. Room 5081."


async def test_a_finished_call_leaves_nothing_to_the_garbage_collector(harness, records):
    service = (await harness.bridge(records=records | {"audio": True})).service.records

    async def whole_call():
        call = ScriptedCall(service.observe)
        for _ in range(TURN_S):
            call.pass_second()
            await service.flush()
        call.end()
        await service.flush()
        return weakref.ref(call), weakref.ref(call.tap)  # its journal would hold the call

    gc.disable()
    try:
        parts = await whole_call()
        await until(lambda: not any(part() for part in parts))
    finally:
        gc.enable()


async def test_no_content_can_spoil_a_write(harness, records, with_tool):
    bridge = await harness.bridge(records=records, agent=with_tool)
    phone, model = await bridge.call(caller="sip:a\0'b@host")
    await caller_says(bridge, model, "Nul \0 ' \" \\ %s :name 😀")
    await model.call_tools(("a", "nothing", {"text": "\ud800", "big": 1e999, "long": 10**30}))
    await until(lambda: model.tool_results)
    record = await finish(bridge, phone)
    assert record["transcript"][0]["text"] == "Nul \0 ' \" \\ %s :name 😀"
    assert (record["events"][-1]["type"], record["complete"]) == ("tool", True)


def test_what_a_tool_returns_is_made_storable():
    assert storable(["\ud800", 1e999, 10**30]) == ["?", "Infinity", str(10**30)]
    assert len(storable(["x" * 100_000])) < 20_000


async def test_files_are_for_their_owner_alone(harness):
    bridge = await harness.bridge(records={"audio": True})
    await short_call(bridge)
    paths = [bridge.folder / "data", *(bridge.folder / "data").rglob("*")]
    assert {path.suffix for path in paths} >= {".db", ".db-wal", ".wav"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}


async def test_with_records_off_nothing_is_written(harness):
    bridge = await harness.bridge(records={"enabled": False})
    phone, _ = await bridge.call()
    (call_id,) = await listed(bridge, state="live")
    assert (await get(bridge, f"/api/calls/{call_id}"))["from"] == CALLER
    await phone.hang_up()
    await bridge.ending()
    await harness.stack.aclose()
    assert not (bridge.folder / "data").exists()


def test_each_kind_of_usage_has_its_price():
    full = Price(
        input_text=4, input_audio=32, cached_audio=0.4, output_audio=64, billed_minute=0.06
    )
    bill = Bill({"openai/big": full, "openai": Price(output_audio=1)})
    bill.use_model("openai/big")
    bill.add(Usage(input_text_tokens=1000, cached_text_tokens=500, billed_seconds=30))
    bill.add(Usage(input_audio_tokens=3000, cached_audio_tokens=2000, output_audio_tokens=500))
    assert (bill.usd, bill.unpriced) == (pytest.approx(0.004 + 0.03 + 0.032 + 0.0008 + 0.032), ())
    bill.use_model("openai/small")
    bill.add(Usage(output_audio_tokens=1000, output_text_tokens=10))
    assert (bill.usd, bill.unpriced) == (pytest.approx(0.0998), ("output_text",))


def test_a_charge_that_the_provider_reports_needs_no_table():
    bill = Bill({})
    bill.add(Usage(output_audio_tokens=10))
    assert (bill.usd, bill.unpriced) == (None, ("output_audio",))
    bill.add(Usage(charged_usd=0.25))
    assert (bill.usd, bill.unpriced) == (0.25, ())


@pytest.mark.parametrize("enabled", [True, False])
async def test_the_cost_cap_ends_the_call_after_a_goodbye(harness, enabled):
    prices = {"openai": {"output_audio": 1000}}  # 3 cents a reply
    bridge = await harness.bridge(records={"max_cost_usd": 0.05, "enabled": enabled}, prices=prices)
    _, model = await bridge.call()
    await model.speak(20)
    await bridge.event(Usage)
    await caller_says(bridge, model, "Go on.")
    assert not model.texts
    await model.speak(20)
    await until(lambda: model.texts)
    await model.speak(100, "Sorry, goodbye.")
    assert await bridge.ending() == "cost_limit"
    assert bridge.transcript()[-1] == ("agent", "Sorry, goodbye.")
