"""A stream breaks, and the process lives: the carrier asks again, and the call goes on."""

import asyncio
import json

import aiohttp
import pytest

from bridge.call.events import CallClosed, StreamLost, TransferFinished
from bridge.call.rules import limits
from bridge.carriers.webhook import flow
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from tests.carriers.test_conformance import lines_with, sound_crosses
from tests.fakes.vonage import FakeVonage
from tests.records.support import get
from tests.support import until

asking_again = lines_with("has_rest")
OVERFLOW, DESK = "+12025550198", "+12025550103"
LAST_RESORT = {"transfers": {"desk": {"to": DESK}}, "recovery": {"transfer_to": "desk"}}


@asking_again
async def test_a_reset_stream_is_replaced_and_the_session_goes_on(harness, carrier):
    bridge = await harness.bridge(carrier=carrier)
    phone, model = await bridge.call()
    await model.speak(5000, "One two three four five six seven eight nine ten.")
    await until(lambda: phone.received)
    phone.reset_stream()
    await bridge.event(StreamLost)
    assert await phone.ask_again()
    await until(lambda: ("user", prompts.LINE_DROPPED) in model.texts)
    phone.received.clear()
    await sound_crosses(phone, model)
    await phone.hang_up()
    assert await bridge.ending() == "caller_hung_up"
    assert len(bridge.provider.sessions) == len(model.truncations) == 1
    (call,) = (await get(bridge, "/api/calls"))["calls"]
    kinds = [event["type"] for event in (await get(bridge, f"/api/calls/{call['id']}"))["events"]]
    assert [kind for kind in kinds if "stream" in kind] == ["stream_lost", "stream_restored"]


@asking_again
async def test_the_carrier_may_know_first(harness, carrier):
    bridge = await harness.bridge(carrier=carrier)
    phone, model = await bridge.call()
    phone.sends_frames, old = False, phone.socket
    assert await phone.ask_again()
    await until(lambda: old.closed and ("user", prompts.LINE_DROPPED) in model.texts)


@asking_again
async def test_a_repeat_of_the_question_leaves_the_new_stream_alone(harness, carrier):
    bridge = await harness.bridge(carrier=carrier)
    phone, _ = await bridge.call()
    documents = {
        key: value for key, value in vars(phone).items() if key in ("twiml", "xml", "ncco")
    }
    phone.reset_stream()
    assert await phone.ask_again()
    vars(phone).update(documents)
    if carrier.name == "plivo":  # its fake takes a 409 for a complaint
        with pytest.raises(AssertionError):
            await phone.ask_again()
    else:
        assert not await phone.ask_again()
    assert len(bridge.events(StreamLost)) == 1
    assert bridge.seen[0][0].line


@asking_again
async def test_a_call_that_we_ended_is_not_revived(harness, carrier):
    bridge = await harness.bridge(carrier=carrier, server={"overflow_to": OVERFLOW})
    phone, _ = await bridge.call()
    bridge.seen[0][0].end(EndReason.OPERATOR_HUNG_UP)
    assert not await phone.ask_again()
    assert phone.dial is None
    assert len(bridge.provider.sessions) == 1


async def test_a_proxy_that_goes_away_has_not_hung_up(harness):
    bridge = await harness.bridge()
    phone, _ = await bridge.call()
    await phone.socket.close(code=aiohttp.WSCloseCode.GOING_AWAY)
    assert await phone.ask_again()


async def test_a_call_ends_if_its_carrier_never_asks(harness, monkeypatch):
    monkeypatch.setattr(limits, "RETURN_DEADLINE_S", 0.05)
    bridge = await harness.bridge()
    phone, _ = await bridge.call()
    phone.reset_stream()
    assert await bridge.ending() == "line_lost"
    assert phone.hung_up_by_bridge


async def test_the_question_may_say_that_the_caller_has_gone(harness):
    bridge = await harness.bridge()
    phone, _ = await bridge.call()
    phone.reset_stream()
    await phone.post(phone.twiml.findtext("Redirect"), CallStatus="completed")
    assert await bridge.ending() == "caller_hung_up"


async def test_a_stream_that_could_not_be_opened_is_tried_again_with_the_greeting(harness):
    bridge = await harness.bridge(agent={"speak_first": True})
    phone = bridge.carrier.phone_class(bridge.carrier)
    stream = (await phone.webhook()).find("Connect/Stream")
    model = await bridge.provider.session()
    await until(lambda: model.responses_due)
    await model.speak(200)
    await phone.post(stream.get("statusCallback"), StreamEvent="stream-error")
    assert await phone.ask_again()
    await until(lambda: len(phone.received) >= 1600)
    assert [text for _, text in model.texts] == [prompts.GREET]
    with pytest.raises(aiohttp.WSServerHandshakeError):
        await bridge.http.ws_connect(bridge.carrier.local(stream.get("url")))


@pytest.mark.parametrize(
    ("tables", "to", "ending"),
    [
        ({}, None, "no_stream"),
        ({"server": {"overflow_to": OVERFLOW}}, OVERFLOW, "transferred"),
        ({"server": {"overflow_to": OVERFLOW}, "agent": LAST_RESORT}, DESK, "transferred"),
    ],
)
async def test_streams_that_never_open_do_not_loop(harness, tables, to, ending):
    bridge = await harness.bridge(**tables)
    phone = bridge.carrier.phone_class(bridge.carrier)
    twiml, streams = await phone.webhook(), 0
    while twiml.find("Connect") is not None:
        twiml, streams = await phone.post(twiml.findtext("Redirect")), streams + 1
    assert (streams, twiml.findtext("Dial/Number")) == (4, to)
    assert await bridge.ending() == ending
    assert not phone.hung_up_by_bridge


async def test_streams_that_keep_breaking_do_not_loop(harness):
    bridge = await harness.bridge()
    phone, _ = await bridge.call()
    streams = 1
    while await phone.ask_again():
        streams += 1
    assert (streams, await bridge.ending()) == (21, "line_lost")


async def test_a_shutdown_waits_to_tell_the_carrier_to_hang_up(harness):
    bridge = await harness.bridge(carriers={"twilio": {"account_sid": None}})
    phone, _ = await bridge.call()
    stopping = asyncio.create_task(bridge.service.switchboard.stop())
    await until(lambda: phone.socket.closed)
    assert not bridge.events(CallClosed)
    assert not await phone.ask_again()
    await stopping


@asking_again
async def test_a_question_whose_answer_was_lost_gets_it_again(harness, carrier):
    bridge = await harness.bridge(carrier=carrier)
    phone, _ = await bridge.call()

    async def lose(document):
        del phone.follow

    phone.follow = lose
    phone.reset_stream()
    await phone.ask_again()
    assert await phone.ask_again()


async def test_a_broken_stream_does_not_begin_a_transfer_that_had_failed(harness, monkeypatch):
    monkeypatch.setattr(flow, "BEGIN_WITHIN_S", 0.01)
    bridge = await harness.bridge(agent=LAST_RESORT)
    bridge.carrier.stalls = True
    phone, model = await bridge.call()
    await model.speak(20)
    await model.call_tools(("c1", "transfer_call", {"destination": "desk"}))
    await bridge.event(TransferFinished)
    phone.reset_stream()
    await bridge.event(StreamLost)
    assert await phone.ask_again()


@pytest.mark.parametrize("answerer", ["nobody", "a process with no record"])
async def test_vonage_finds_the_last_resort_by_itself(harness, answerer):
    bridge = await harness.bridge(carrier=FakeVonage, agent=LAST_RESORT, records={"enabled": False})
    phone, _ = await bridge.call()
    if answerer == "nobody":
        phone.ask = lambda url, **fields: asyncio.sleep(0, 503)
    else:
        unknown = json.dumps(phone.ncco).replace(bridge.seen[0][0].facts.id, "unknown")
        phone.ncco = json.loads(unknown)
    assert not await phone.ask_again()
    assert phone.dial["endpoint"] == [{"type": "phone", "number": DESK[1:]}]
