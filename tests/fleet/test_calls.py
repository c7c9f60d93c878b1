"""Whole calls, whose requests reach the wrong process."""

import asyncio

import pytest

from bridge.call.events import CallStarted, LineAttached
from bridge.fleet import claims
from bridge.legs.facts import EndReason
from bridge.records.backend import StoreError
from tests.fakes.asterisk import FakeAsterisk
from tests.fakes.exotel import FakeExotel
from tests.fakes.plivo import FakePlivo
from tests.fakes.twilio import TwilioPhone
from tests.fleet.rig import Worker
from tests.harness import PUBLIC_URL
from tests.records.support import eventually
from tests.support import tone, tone_ms, until

DESK = {"transfers": {"desk": {"to": "+12025550103", "description": "The desk."}}}
workers_or_nodes = pytest.mark.parametrize("names", [("b", "b.1"), ("b", "c")], ids="-".join)


async def start(rig, bridge, names):
    workers = len(names) if "." in names[1] else 1
    return [await rig.service(bridge, name, workers) for name in names]


def send_to(bridge, service):
    bridge.service = service
    bridge.carrier.point_at(service, PUBLIC_URL)


async def transfer(model):
    await model.speak(60, "One moment.")
    await model.call_tools(("a", "transfer_call", {"destination": "desk"}))


def counts(services):
    return [len(service.switchboard.calls) for service in services]


def break_database(monkeypatch, *services):
    async def fail(*job):
        raise StoreError("PostgreSQL is down or refuses")

    for service in services:
        monkeypatch.setattr(service.records.database, "locate", fail)


@pytest.fixture(autouse=True)
def patient_claims(monkeypatch):
    monkeypatch.setattr(claims, "DATABASE_DEADLINE_S", 10)


async def test_a_burst_at_one_worker_spreads_over_those_that_take_calls(harness, rig):
    bridge = await harness.bridge(records={"enabled": False})
    services = await start(rig, bridge, ["b", "b.1", "b.2"])
    send_to(bridge, services[0])
    await asyncio.gather(*(TwilioPhone(bridge.carrier).webhook() for _ in range(9)))
    assert counts(services) == [3, 3, 3]
    services[0].switchboard.draining = True
    for _ in range(4):
        await TwilioPhone(bridge.carrier).webhook()
    assert counts(services) == [3, 5, 5]


@workers_or_nodes
async def test_a_webhook_makes_one_call_wherever_it_is_repeated(harness, rig, records, names):
    bridge = await harness.bridge(records=records)
    services, phone = await start(rig, bridge, names), TwilioPhone(bridge.carrier)
    asked = []
    for service in services * 2:
        send_to(bridge, service)
        asked.append(asyncio.create_task(phone.webhook(), eager_start=True))
    urls = {twiml.find("Connect/Stream").get("url") for twiml in await asyncio.gather(*asked)}
    assert len(urls) == sum(counts(services)) == 1
    bridge.seen[0][0].end(EndReason.OPERATOR_HUNG_UP)
    for service in services:
        send_to(bridge, service)
        assert (await phone.webhook()).find("Connect") is None
    assert len(bridge.events(CallStarted)) == 1


async def test_a_webhook_that_a_draining_node_refused_is_taken_by_another(harness, rig):
    bridge = await harness.bridge()
    first, other = bridge.service, await rig.service(bridge, "b")
    first.switchboard.draining, phone = True, TwilioPhone(bridge.carrier)
    assert (await phone.webhook()).find("Connect") is None
    send_to(bridge, other)
    assert (await phone.webhook()).find("Connect") is not None
    assert counts([first, other]) == [0, 1]


@workers_or_nodes
async def test_plivos_hang_up_to_the_voice_url_finds_its_call(harness, rig, names):
    bridge = await harness.bridge(carrier=FakePlivo)
    owner, other = await start(rig, bridge, names)
    send_to(bridge, owner)
    phone, _ = await bridge.call()
    send_to(bridge, other)
    await phone.post(f"{PUBLIC_URL}/plivo/voice", Event="Hangup", CallStatus="completed")
    assert await bridge.ending() == "caller_hung_up"


@pytest.mark.parametrize("carrier", [FakeExotel, FakeAsterisk])
@pytest.mark.parametrize("names", ["b b.1", "b c", "b c no-database"])
async def test_a_transfer_is_looked_up_and_returns_anywhere(
    harness, rig, monkeypatch, carrier, names
):
    bridge = await harness.bridge(carrier=carrier, agent=DESK)
    owner, other = await start(rig, bridge, names.split()[:2])
    if "no-database" in names:
        break_database(monkeypatch, owner, other)
    send_to(bridge, owner)
    phone, model = await bridge.call()
    send_to(bridge, other)
    await transfer(model)
    assert await phone.transfer_target() == "+12025550103"
    heard_bytes = len(phone.received)
    await phone.refuse_transfer()
    await bridge.event(LineAttached, 1)
    phone.say(tone(700, 200, phone.inbound))
    await until(lambda: tone_ms(model.heard, 700, model.input_format) >= 150)
    await model.speak(400, "Sorry.")
    await until(lambda: len(phone.received) > heard_bytes)
    await phone.hang_up()
    assert await bridge.ending() == "caller_hung_up" and len(bridge.events(CallStarted)) == 1
    await until(lambda: other.switchboard.call_count == 0)


@pytest.mark.parametrize("carrier", [FakeExotel, FakeAsterisk])
async def test_direct_streams_spread(harness, rig, carrier):
    bridge = await harness.bridge(carrier=carrier)
    services = await start(rig, bridge, ["b", "b.1"])
    send_to(bridge, services[0])
    await bridge.call()
    bridge.carrier.calls = services[1].switchboard.calls
    await bridge.carrier.ring()
    await until(lambda: counts(services) == [1, 1])


async def test_a_new_call_with_a_used_id_stays_on_its_node(harness, rig):
    bridge = await harness.bridge(carrier=FakeAsterisk, agent=DESK)
    first, other = bridge.service, await rig.service(bridge, "b")
    phone, model = await bridge.call()
    await transfer(model)
    await phone.transfer_target()
    send_to(bridge, other)
    again, _ = await bridge.call(id=phone.id)
    send_to(bridge, first)
    await eventually(again.ask, (204, "").__eq__)  # the earlier caller's destination is not theirs
    assert len(other.switchboard.calls) == 1


async def test_the_oldest_claims_make_room(rig, monkeypatch):
    monkeypatch.setattr(claims, "_SLOTS_PER_WORKER", 2)
    one, other = (claims._Ring(Worker(rig, name, 2)) for name in ("a", "a.1"))
    digests = [claims._digest(str(number)) for number in range(5)]
    for digest in digests:
        assert await one.put(digest, 1, replaces=False) == 1
        assert await other.put(digest, 0, replaces=False) == 1
    assert [other.get(digest) for digest in digests] == [None, 1, 1, 1, 1]
