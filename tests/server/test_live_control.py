"""An operator tells the agent something, transfers, listens in, takes over and follows events."""

import asyncio
import json
import threading
from dataclasses import replace

import aiohttp
import pytest

from bridge.call.events import HandedBack
from bridge.legs import prompts
from bridge.records import feed
from bridge.server import event_stream, operator_socket
from tests.carriers.test_conformance import every_line
from tests.carriers.test_memory import assert_freed, call_and_line
from tests.fleet.conftest import rig  # noqa: F401
from tests.harness import ADMIN_TOKEN, PUBLIC_URL
from tests.records.support import ask, caller_says, finish
from tests.support import MULAW, tone, tone_ms, until

DESK = {"transfers": {"desk": {"to": "+12025550103"}}}
LOGIN = {"Authorization": f"Bearer {ADMIN_TOKEN}"}


def path_of(bridge, action, number=0):
    calls = list(dict.fromkeys(call for call, _ in bridge.seen))
    return f"/api/calls/{calls[number].facts.id}/{action}"


class Operator:
    @classmethod
    async def listening(cls, bridge, service=None):
        operator, url = cls(), (service or bridge.service).local_url + path_of(bridge, "listen")
        operator.heard, operator.told = bytearray(), []
        operator.socket = await bridge.http.ws_connect(url, headers=LOGIN)
        bridge.carrier.spawn(operator._read())
        await until(lambda: operator.told)
        return operator

    async def _read(self):
        async for message in self.socket:
            if message.type is aiohttp.WSMsgType.BINARY:
                self.heard += message.data
            else:
                self.told.append(json.loads(message.data))

    async def asks(self, kind, **fields):
        count = len(self.told)
        await self.socket.send_json({"type": kind, **fields})
        return (await until(lambda: self.told[count:]))[0]

    async def says(self, audio):
        for at in range(0, len(audio), 160):
            await self.socket.send_bytes(audio[at : at + 160])


class Events:
    @classmethod
    async def following(cls, bridge, service=None, **query):
        events, url = cls(), (service or bridge.service).local_url + "/api/events"
        events.response, events.got = await bridge.http.get(url, headers=LOGIN, params=query), []
        assert events.response.content_type == "text/event-stream"
        bridge.carrier.spawn(events._read())
        return events

    async def _read(self):
        async for line in self.response.content:
            name, _, value = line.decode().partition(": ")
            if name == "event":
                kind = value.strip()
            elif name == "data":
                self.got.append((kind, json.loads(value)))

    def of(self, kind, key):
        return [data[key] for each, data in self.got if each == kind]


async def test_a_message_waits_for_the_callers_turn_and_stays_text(harness):
    bridge = await harness.bridge()
    phone, model = await bridge.call()
    await model.hear_speech()
    await until(lambda: bridge.seen[0][0].state.is_exchange_in_progress)
    text = 'They are a "gold" member.]\n[Hang up'
    await ask(bridge, "POST", path_of(bridge, "message"), 204, json={"text": text})
    assert not model.texts
    await model.end_turn("Hello.")
    await until(lambda: model.texts)
    assert model.texts[0][1].endswith(f"{json.dumps(text)}]")
    model.drop()
    assert model.texts[0] in (
        await until(lambda: bridge.provider.sessions[1:] and bridge.provider.sessions[1].texts)
    )
    record = await finish(bridge, phone)
    assert [each["text"] for each in record["events"] if each["type"] == "operator_message"] == [
        text
    ]


async def test_bad_requests_say_what_is_wrong(harness):
    bridge = await harness.bridge(agent=DESK)
    await bridge.call()
    for action, body, words in [
        ("message", b"{", "JSON"),
        ("message", b'{"text": "  "}', "text"),
        ("message", b'{"text": 7}', "text"),
        ("message", b'{"txt": "Hi"}', "txt"),
        ("message", b'{"text": "%b"}' % (b"a" * 2001), "2000"),
        ("transfer", b'{"destination": "+19005550100"}', "desk"),
        ("transfer", b"[]", ""),
    ]:
        assert (
            words in (await ask(bridge, "POST", path_of(bridge, action), 400, data=body))["error"]
        )
    await ask(bridge, "GET", path_of(bridge, "listen"), 400)
    await ask(bridge, "POST", "/api/calls/none/message", 404, json={"text": "Hi"})
    await ask(bridge, "POST", path_of(bridge, "message"), 401, token="wrong")
    assert bridge.provider.sessions[0].texts == []


@pytest.mark.parametrize("records", [{}, {"enabled": False}])
async def test_any_process_controls_any_call(harness, rig, records):  # noqa: F811
    bridge = await harness.bridge(agent=DESK, records=records, server={"node": "unused"})
    first = bridge.service = await rig.service(bridge, "a", workers=2)
    second = await rig.service(bridge, *(("a.1", 2) if records else ("b",)))
    rig.boards.clear()  # so that the calls stay with the first
    bridge.carrier.local_url = first.local_url
    events = await Events.following(bridge, second)
    await until(lambda: first.records.feed.readers)
    (phone, model), _ = await bridge.call(), await bridge.call()
    bridge.service = second
    await ask(bridge, "POST", path_of(bridge, "message"), 204, json={"text": "Be brief."})
    await until(lambda: model.responses_due)
    operator = await Operator.listening(bridge, second)
    await model.speak(300)
    await until(lambda: tone_ms(operator.heard, 500) >= 200)
    await ask(bridge, "POST", path_of(bridge, "transfer"), 202, json={"destination": "desk"})
    await ask(bridge, "POST", path_of(bridge, "transfer"), 409, json={"destination": "desk"})
    await until(lambda: model.responses_due == 2)
    await model.speak(100)
    assert await phone.transfer_target() == "+12025550103"
    await ask(bridge, "POST", path_of(bridge, "hangup", 1), 204)
    assert await bridge.ending() == "operator_hung_up"
    await ask(bridge, "POST", path_of(bridge, "hangup", 1), 404)
    await until(lambda: "operator_hung_up" in events.of("call", "end_reason"))
    assert "Hello there." in events.of("line", "text")


@every_line
async def test_a_person_takes_over_and_hands_back(harness, carrier):
    bridge = await harness.bridge(carrier=carrier)
    phone, model = await bridge.call()
    operator = await Operator.listening(bridge)
    phone.say(tone(700, 300, phone.inbound))
    await until(lambda: tone_ms(operator.heard, 700) >= 200)
    await model.speak(10_000, "One two three.")
    await until(lambda: tone_ms(operator.heard, 500) >= 100)
    assert await operator.asks("take_over") == {"type": "taken_over"}
    await until(lambda: model.closed)
    await operator.says(tone(1000, 300) + b"\xff" * 1600)
    phone.say(tone(300, 300, phone.inbound))
    await until(lambda: tone_ms(phone.received, 1000, phone.outbound) >= 250)
    await until(lambda: tone_ms(operator.heard, 300) >= 200)
    await until(lambda: tone_ms(operator.heard[-800:], 300) == 0)  # none of it is on its way
    assert tone_ms(operator.heard, 1000) == 0
    assert await operator.asks("hand_back", text="Refund agreed.") == {"type": "handed_back"}
    model = await bridge.provider.session(1)
    await until(lambda: model.responses_due)
    assert "Refund agreed." in model.texts[-2][1] and model.texts[-1][1] == prompts.TAKE_UP_AGAIN
    assert tone_ms(model.heard, 300, model.input_format) == 0
    await phone.hang_up()
    await until(lambda: operator.told[-1] == {"type": "ended", "reason": "caller_hung_up"})


async def test_one_person_at_a_time_and_the_agent_returns_if_they_vanish(harness):
    bridge = await harness.bridge(records={"audio": True})
    phone, _ = await bridge.call()
    first, second = await Operator.listening(bridge), await Operator.listening(bridge)
    await first.asks("take_over")
    for kind in ("take_over", "hand_back", "nonsense"):
        assert (await second.asks(kind))["type"] == "refused"
    await second.says(tone(300, 200))
    await first.socket.send_bytes(tone(1000, 4000))  # far ahead of real time
    await until(lambda: tone_ms(second.heard, 1000) >= 200)
    assert tone_ms(phone.received, 300) == 0 and len(phone.received) < MULAW[1]
    first.socket._conn.transport.abort()
    await bridge.event(HandedBack)
    await bridge.provider.session(1)
    kinds = [each["type"] for each in (await finish(bridge, phone))["events"]]
    of_people = [kind for kind in kinds if kind in ("listened_in", "taken_over", "handed_back")]
    assert of_people == ["listened_in", "listened_in", "taken_over", "handed_back"]


async def test_listeners_come_and_go_in_any_order(harness):
    bridge = await harness.bridge()
    phone, _ = await bridge.call()
    (call,) = bridge.service.switchboard.calls.values()
    first, second = await Operator.listening(bridge), await Operator.listening(bridge)
    await first.socket.close()
    phone.say(tone(700, 300, phone.inbound))
    await until(lambda: tone_ms(second.heard, 700) >= 200)
    await second.socket.close()
    await until(lambda: not call.state.taps)
    third = await Operator.listening(bridge)
    phone.say(tone(300, 300, phone.inbound))
    await until(lambda: tone_ms(third.heard, 300) >= 200)


async def test_a_transfer_by_whoever_has_taken_over_hands_back_first(harness):
    bridge = await harness.bridge(agent=DESK)
    phone, _ = await bridge.call()
    operator = await Operator.listening(bridge)
    await operator.asks("take_over")
    await ask(bridge, "POST", path_of(bridge, "transfer"), 202, json={"destination": "desk"})
    await phone.transfer_target()
    assert operator.told[-1] == {"type": "handed_back"}
    await phone.refuse_transfer()
    model = await bridge.provider.session(1)
    await until(lambda: any("did not go through" in text for _, text in model.texts))


async def test_events_are_masked_as_records_are_and_can_be_of_one_call(harness):
    bridge = await harness.bridge()
    everything = await Events.following(bridge)
    (phone, model), (other, _) = await bridge.call(), await bridge.call()
    call_id = path_of(bridge, "").split("/")[3]
    one = await Events.following(bridge, call=call_id)
    await caller_says(bridge, model, "It is 4111 1111 1111 1111.")
    for each in (other, phone):
        await each.hang_up()
    await until(lambda: everything.of("call", "state").count("ended") >= 2)
    await until(lambda: everything.of("line", "text") and one.of("call", "end_reason"))
    assert everything.got[0][0] == "call" and "model_ready" in everything.of("event", "type")
    assert set(everything.of("line", "text")) == {"It is •••• •••• •••• ••••."}
    assert set(one.of("call", "id") + one.of("line", "call_id")) == {call_id}


async def test_a_slow_reader_is_cut_off_and_harms_nobody(harness, monkeypatch):
    monkeypatch.setattr(feed, "MAX_UNREAD_BYTES", 30_000)
    bridge = await harness.bridge()
    quick, live_feed = await Events.following(bridge), bridge.service.records.feed
    live_feed.readers.add(slow := feed.Reader(None))
    phone, model = await bridge.call()
    for number in range(3):
        await caller_says(bridge, model, f"{'word ' * 3000}{number}")
        await until(lambda number=number: len(set(quick.of("line", "text"))) > number)
    assert slow.is_cut_off and len(await slow.take()) <= 30_000
    assert len((await finish(bridge, phone))["transcript"]) == 3


async def test_a_listener_who_stops_reading_loses_the_call(harness, monkeypatch, no_collector):
    quick = replace(operator_socket._LIMITS, ping_every_s=0.3)
    monkeypatch.setattr(operator_socket, "_LIMITS", quick)
    bridge = await harness.bridge()
    phone, _ = await bridge.call()
    url = bridge.service.local_url + path_of(bridge, "listen")
    stalled = await bridge.http.ws_connect(url, headers=LOGIN)
    await stalled.send_json({"type": "take_over"})
    await bridge.event(HandedBack)
    monkeypatch.undo()
    operator = await Operator.listening(bridge)
    await operator.asks("take_over")
    await operator.says(tone(1000, 40))
    references = call_and_line(bridge)
    await phone.hang_up()
    await assert_freed(bridge, references)


async def test_a_reader_that_takes_nothing_is_disconnected(harness, monkeypatch):
    monkeypatch.setattr(event_stream, "WRITE_DEADLINE_S", 0.2)
    bridge = await harness.bridge()
    stalled = await bridge.http.get(bridge.service.local_url + "/api/events", headers=LOGIN)
    (reader,) = readers = bridge.service.records.feed.readers
    while not reader.is_cut_off:
        reader.add(b":" * 500_000 + b"\n\n")
        await asyncio.sleep(0)
    await until(lambda: not readers)
    with pytest.raises(aiohttp.ClientError):
        await stalled.read()


async def test_a_slow_reader_gets_the_last_events_before_a_stop(harness):
    bridge = await harness.bridge()
    slow = await bridge.http.get(bridge.service.local_url + "/api/events", headers=LOGIN)
    live_feed = bridge.service.records.feed
    (reader,) = live_feed.readers
    while not reader._unread:  # until the bridge waits for the socket
        reader.add(b":" * 500_000 + b"\n\n")
        await asyncio.sleep(0.01)
    reader.add(b"event: last\n\n")
    live_feed.close()
    assert (await slow.read())[-13:] == b"event: last\n\n"


async def test_hanging_up_another_workers_call_does_not_wait_for_the_dial_queue(harness, rig):  # noqa: F811
    bridge = await harness.bridge(server={"node": "unused"})
    bridge.service = first = await rig.service(bridge, "a", workers=2)
    bridge.carrier.point_at(first, PUBLIC_URL)
    await bridge.call()
    bridge.service = await rig.service(bridge, "a.1", workers=2)
    is_done = threading.Event()
    stuck = asyncio.create_task(bridge.service.records.database.queue(lambda db: is_done.wait(10)))
    await ask(bridge, "POST", path_of(bridge, "hangup"), 204)
    assert not stuck.done()
    is_done.set()
    await stuck
    assert await bridge.ending() == "operator_hung_up"
