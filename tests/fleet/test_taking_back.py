"""A real process is killed or frozen, and the bridge of the test takes its callers back."""

import asyncio
import json
import os
import signal
import wave

import pytest
from aiohttp import web

from bridge.call.events import CallClosed, OptedOut
from bridge.legs import prompts
from bridge.records import orphans
from bridge.switchboard import take_back
from tests.carriers.test_broken_streams import DESK, LAST_RESORT, OVERFLOW
from tests.carriers.test_conformance import FAKES, resolve_name, sound_crosses
from tests.fakes.carrier import CALLER
from tests.harness import PUBLIC_URL, merged
from tests.processes import Node, write_config
from tests.records.support import OUTBOUND, ask, eventually, get, stored_bytes
from tests.support import http_server, tone, tone_ms, until

SLOT = {"slot": "Tuesday at nine"}
PIN = "73915"


class Pair:
    """The doomed node takes the calls. After `crash`, the carriers reach the other."""

    @classmethod
    async def start(cls, harness, others=(), agent=(), survivor=(), **tables):
        pair, stack = cls(), harness.stack
        pair.bookings, pair.backend_answers = [], asyncio.Event()
        pair.backend_answers.set()
        address = await stack.enter_async_context(http_server(pair._book))
        schema = {"type": "object", "properties": {"slot": {"type": "string"}}}
        book = {"name": "book", "description": "Books.", "parameters": schema}
        agent = {"tools": [book | {"url": f"http://{address}/"}], **dict(agent)}
        fakes = [await harness.fake(resolve_name(FAKES[name])) for name in others]
        for fake in fakes:
            tables = merged(fake.tables(), tables)
        pair.bridge = bridge = await harness.bridge(agent=agent, **merged(tables, dict(survivor)))
        pair.carriers = [bridge.carrier, *fakes]
        doomed = merged(bridge.tables, {"server": {"node": "doomed", "max_calls": 50}})
        path = write_config(harness.folder / "doomed.toml", doomed)
        pair.node = await stack.enter_async_context(Node.serving(path))
        pair._point_at(pair.node)
        return pair

    async def _book(self, request):
        self.bookings.append(request.headers["Idempotency-Key"])
        await self.backend_answers.wait()
        return web.json_response({"reference": "R-4471"})

    def _point_at(self, service):
        for carrier in self.carriers:
            carrier.point_at(service, PUBLIC_URL)

    async def call(self, carrier=None, **options):
        number = len(self.bridge.provider.sessions)
        phone = await (carrier or self.bridge.carrier).ring(**options)
        model = await self.bridge.provider.session(number)
        await until(lambda: model.heard)
        return phone, model

    async def crash(self, how=signal.SIGKILL):
        self.node.process.send_signal(how)
        if how is signal.SIGKILL:
            await self.node.process.wait()
        self._point_at(self.bridge.service)

    async def back(self, asking):
        """The new session, once it has been asked to speak."""
        number = len(self.bridge.provider.sessions)
        assert await asking
        model = await self.bridge.provider.session(number)
        await until(lambda: model.responses_due)
        return model

    async def record(self, phone, condition=bool):
        leg = getattr(phone, "sid", None) or phone.uuid

        async def fetch():
            calls = (await get(self.bridge, "/api/calls"))["calls"]
            ids = [call["id"] for call in calls if call["carrier_call_id"] == leg]
            assert len(ids) <= 1
            return ids and await get(self.bridge, f"/api/calls/{ids[0]}")

        return await eventually(fetch, lambda record: record and condition(record))

    async def book(self, model, call_id="c1", **more):
        results = len(model.tool_results)
        await model.call_tools((call_id, "book", SLOT | more))
        await until(lambda: len(model.tool_results) > results)
        return model.tool_results[-1][1]


def kinds(record):
    return [event["type"] for event in record["events"]]


def is_closed(record):
    return record["webhook"] == "delivered"


async def test_callers_of_every_carrier_go_on_where_they_were(harness, records, receiver):
    others = ("signalwire", "telnyx", "plivo", "vonage")
    tables = {"records": records | {"audio": True}, "hooks": receiver.hooks}
    pair = await Pair.start(harness, others, {"speak_first": True}, **tables)
    calls = [await pair.call(carrier) for carrier in pair.carriers]
    for phone, model in calls:
        await model.speak(100, "Good morning.")
        await until(lambda phone=phone: phone.received and phone.played_ms >= 100)
        await model.hear_speech()
        await model.end_turn("A table for two.")
        await pair.book(model)
        await model.speak(30_000, "It is booked. " * 30)
    for phone, _ in calls:
        # A reply's line can be stored before its text has come.
        await pair.record(phone, lambda record: "It is booked" in str(record["transcript"][2:]))
    await pair.crash()
    for phone, old in calls:
        model = await pair.back(phone.ask_again())
        greeting, wish, note, reply, prompt = (text for _, text in model.texts)
        assert (greeting, wish, prompt) == (
            "Good morning.",
            "A table for two.",
            prompts.LINE_DROPPED,
        )
        assert "R-4471" in note and reply.count("booked") < 30
        assert (model.instructions, model.tool_names) == (old.instructions, old.tool_names)
        assert (await pair.book(model))["earlier_result"] == {"reference": "R-4471"}
        phone.received.clear()
        await sound_crosses(phone, model)
        await phone.hang_up()
        record = await pair.record(phone, is_closed)
        assert (record["end_reason"], record["node"]) == ("caller_hung_up", "a")
        assert [line["status"] for line in record["transcript"]][:3] == ["heard", "heard", "cut"]
        assert record["complete"] and record["usage"]["output_audio_tokens"] >= 60
        assert [kind for kind in kinds(record) if kind[0] == "t"] == ["tool", "taken_back", "tool"]
        (path,) = harness.folder.rglob(f"{record['id']}.wav")
        with wave.open(str(path)) as audio:
            assert audio.getnframes() / 8000 == pytest.approx(record["duration_s"], abs=0.05)
    assert len(pair.bookings) == len(receiver.got) == 5


async def test_each_call_is_taken_back_as_far_as_it_had_got(harness):
    agent = LAST_RESORT | {"speak_first": True, "instructions": "About {{params.order}}."}
    pair = await Pair.start(harness, agent=agent, outbound=OUTBOUND)
    bridge, carrier = pair.bridge, pair.bridge.carrier
    unopened = carrier.phone_class(carrier)
    await unopened.webhook()
    await bridge.provider.session()
    booking, model = await pair.call(query="?order=4111111111111111")
    await booking.press(f"{PIN}#")
    await pair.record(booking, lambda record: "keys" in kinds(record))
    pair.backend_answers.clear()
    await model.call_tools(("c1", "book", SLOT))
    await until(lambda: pair.bookings)
    leaving, model = await pair.call()
    await model.speak(60_000, "Goodbye.")
    await model.call_tools(("c1", "end_call", {}))
    await pair.record(leaving, lambda record: "tool" in kinds(record))
    ended, _ = await pair.call()
    await ask(bridge, "POST", f"/api/calls/{(await pair.record(ended))['id']}/hangup", 204)
    transfers = []
    for _ in range(2):
        phone, model = await pair.call()
        await model.speak(100, "One moment.")
        await model.call_tools(("c1", "transfer_call", {"destination": "desk"}))
        await phone.transfer_target()
        transfers.append(phone)
    await pair.record(phone, lambda record: record["transcript"][0]["status"] == "heard")
    await pair.crash()
    pair.backend_answers.set()

    model = await pair.back(unopened.ask_again())
    assert model.texts == [("user", prompts.GREET)]

    model = await pair.back(booking.ask_again())
    assert "4111111111111111" in model.instructions
    assert ("user", prompts.tool_in_doubt("book")) in model.texts
    assert "may have taken effect" in (await pair.book(model))["not_run"]
    await pair.book(model, "c2", do_again=True)
    assert len(pair.bookings) == 2 and len(set(pair.bookings)) == 1  # the same key again
    await model.speak(100, f"You keyed {PIN}.")
    await pair.record(
        booking, lambda record: "You keyed •••••." in json.dumps(record, ensure_ascii=False)
    )
    assert PIN.encode() not in stored_bytes(bridge) and b"41111111" not in stored_bytes(bridge)

    sessions = len(bridge.provider.sessions)
    assert not await leaving.ask_again() and not await ended.ask_again()
    assert not await transfers[0].end_transfer("completed")
    assert len(bridge.provider.sessions) == sessions
    endings = [(await pair.record(each))["end_reason"] for each in (leaving, ended, transfers[0])]
    assert endings == ["agent_hung_up", "operator_hung_up", "transferred"]

    model = await pair.back(transfers[1].end_transfer("busy"))
    assert "did not go through" in model.texts[-1][1]


async def test_a_call_that_we_placed_keeps_its_dial(harness):
    pair = await Pair.start(harness, outbound=OUTBOUND, agent={"speak_first": True})
    bridge = pair.bridge
    await bridge.service.dialler.stop()  # so that the doomed node places them
    dials = [await ask(bridge, "POST", "/api/calls", 201, json={"to": CALLER}) for _ in range(3)]
    await until(lambda: len(bridge.carrier.phones) == 3)
    talking, ringing, busy = bridge.carrier.phones
    await talking.pick_up()
    await until(lambda: bridge.provider.sessions and bridge.provider.sessions[0].heard)
    await pair.record(talking, lambda record: "model_ready" in kinds(record))
    await pair.record(busy)
    await pair.crash()
    bridge.service.dialler.start()
    await busy.report("busy")
    assert (await pair.back(ringing.answer())).texts == [("user", prompts.GREET)]
    model = await pair.back(talking.ask_again())
    await model.call_tools(("c1", "do_not_call", {}))
    await bridge.event(OptedOut)
    for phone in (talking, ringing):
        await phone.hang_up()
    await bridge.event(CallClosed, 2)
    ended = [await get(bridge, f"/api/dials/{dial['id']}") for dial in dials]
    assert [dial["end_reason"] for dial in ended] == ["caller_hung_up", "caller_hung_up", "busy"]
    assert CALLER in json.dumps(await get(bridge, "/api/do-not-call"))


async def test_with_no_transcripts_and_little_room(harness):
    survivor = {"server": {"max_calls": 1}}
    tables = {"records": {"transcripts": False}, "server": {"overflow_to": OVERFLOW}}
    pair = await Pair.start(harness, survivor=survivor, **tables)
    (phone, model), (second, _) = await pair.call(), await pair.call()
    await pair.book(model)
    await pair.record(phone, lambda record: "tool" in kinds(record))
    await pair.record(second)
    await pair.crash()
    model = await pair.back(phone.ask_again())
    assert [text for _, text in model.texts] == [prompts.tool_done("book"), prompts.LOST_THREAD]
    assert "done earlier" in (await pair.book(model))["not_run"]
    assert not await second.ask_again()
    assert second.dial.findtext("Number") == OVERFLOW
    assert (await pair.record(second))["end_reason"] == "transferred"
    assert len(pair.bookings) == 1


async def test_a_frozen_process_that_wakes_does_no_harm(harness):
    pair = await Pair.start(harness)
    phone, old = await pair.call()
    await pair.record(phone, lambda record: "model_ready" in kinds(record))
    await pair.crash(signal.SIGSTOP)
    await old.call_tools(("c1", "book", SLOT))
    phone.reset_stream()
    model = await pair.back(phone.ask_again())
    pair.node.process.send_signal(signal.SIGCONT)
    await pair.node.logged("call ended")
    pair.node.process.terminate()
    await pair.node.process.wait()
    phone.say(tone(700, 120))
    await until(lambda: tone_ms(model.heard, 700) >= 100)
    record = await pair.record(phone)
    assert (record["state"], record["node"]) == ("live", "a")
    assert not (phone.hung_up_by_bridge or pair.bookings)


async def test_with_no_records_a_sibling_takes_the_caller(harness):
    pair = await Pair.start(harness, records={"enabled": False})
    pair.node.process.kill()
    tables = merged(pair.bridge.tables, {"server": {"workers": 2}})
    path = write_config(harness.folder / "workers.toml", tables)
    node = await harness.stack.enter_async_context(Node.serving(path))
    pair._point_at(node)
    phone, old = await pair.call(query="?order=17")
    await pair.book(old)
    worker = (await node.logged("call started"))["worker"]
    os.kill(node.workers[worker], signal.SIGKILL)
    await until(lambda: phone.socket.closed)
    model = await pair.back(phone.ask_again())
    assert model.texts == [("user", prompts.LOST_THREAD)]
    assert model.instructions == old.instructions and '"17"' in model.instructions
    await pair.book(model)
    assert len(set(pair.bookings)) == 1  # so the backend can tell that it is a repeat


async def test_a_transfer_that_was_ringing_goes_on(harness, receiver):
    agent = {"transfers": {"desk": {"to": DESK, "confirm_key": "1"}}}
    others = ("signalwire", "telnyx", "plivo", "vonage")
    pair = await Pair.start(harness, others, agent, hooks=receiver.hooks)
    phones = []
    for carrier in pair.carriers * 2:
        phone, model = await pair.call(carrier)
        await model.speak(20, "One moment.")
        await model.call_tools(("c1", "transfer_call", {"destination": "desk"}))
        await phone.transfer_target()
        phones.append(phone)
    await pair.crash()
    for phone in phones[:5]:
        await phone.pick_up_transfer("1")
        assert phone.put_through
        assert (await pair.record(phone, is_closed))["end_reason"] == "transferred"
    for phone in phones[5:]:  # a voicemail answers, and presses no key
        await phone.pick_up_transfer()
        assert not phone.put_through
        record = await pair.record(phone, lambda record: "transfer" in kinds(record))
        assert record["state"] == "live" and not phone.socket.closed
        model = pair.bridge.provider.sessions[-1]
        await until(lambda model=model: "did not go through: no answer" in str(model.texts))


async def test_a_replaced_process_waits_for_what_was_ringing(harness, rig, receiver, monkeypatch):
    monkeypatch.setattr(orphans, "RETURN_DEADLINE_S", 0)
    pair = await Pair.start(harness, agent=LAST_RESORT, hooks=receiver.hooks)
    (gone, _), (ringing, model) = await pair.call(), await pair.call()
    await model.speak(20)
    await model.call_tools(("c1", "transfer_call", {"destination": "desk"}))
    await ringing.transfer_target()
    await pair.crash()
    await rig.service(pair.bridge, "doomed")
    assert (await pair.record(gone, is_closed))["state"] == "interrupted"
    assert (await pair.record(ringing))["state"] == "live"
    await ringing.end_transfer("completed")
    assert (await pair.record(ringing, is_closed))["end_reason"] == "transferred"
    assert len(receiver.got) == 2


async def test_calls_end_though_their_node_never_returns(harness, receiver, monkeypatch):
    monkeypatch.setattr(take_back, "RETURN_DEADLINE_S", 0.01)
    monkeypatch.setattr(orphans, "LOOK_EVERY_S", 0.05)
    pair = await Pair.start(harness, hooks=receiver.hooks)
    (left, _), (staying, _), (silent, _) = [await pair.call() for _ in range(3)]
    stream_url = "Connect/Stream[@statusCallback]"
    urls = [each.twiml.find(stream_url).get("statusCallback") for each in (staying, left)]
    await pair.record(silent)
    await pair.crash()
    await pair.back(staying.ask_again())
    for phone, url in zip((staying, left), urls, strict=True):
        await phone.post(url, StreamEvent="stream-stopped")
    assert (await pair.record(left, is_closed))["end_reason"] == "caller_hung_up"
    assert (await pair.record(silent))["state"] == "live"
    monkeypatch.setattr(orphans, "GONE_AFTER_S", 0)
    assert (await pair.record(silent, is_closed))["state"] == "interrupted"
    assert (await pair.record(staying))["state"] == "live"
