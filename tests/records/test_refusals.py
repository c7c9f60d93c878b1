"""Callers who were turned away."""

from bridge.legs.facts import CallFacts
from bridge.records import refusals
from tests.fakes.carrier import CALLER
from tests.fakes.twilio import TwilioPhone
from tests.harness import PUBLIC_URL
from tests.records.support import ask, eventually, finish, get, listed, other_node, short_call


async def refused(bridge):
    return (await get(bridge, "/api/calls", end_reason="refused"))["calls"]


async def test_a_refused_caller_has_one_record_and_no_webhook(harness, records, receiver):
    bridge = await harness.bridge(records=records, hooks=receiver.hooks)
    taken = await short_call(bridge)
    bridge.service.switchboard.draining = True
    await bridge.carrier.phones[0].webhook()  # a replay
    await ask(bridge, "POST", "/twilio/voice", 403, token=None, data={"CallSid": "CA1"})
    phone = TwilioPhone(bridge.carrier)
    for _ in range(2):
        await phone.webhook()
        (call,) = await refused(bridge)
    record = await get(bridge, f"/api/calls/{call['id']}")
    assert record.keys() == taken.keys()
    told = [record[key] for key in ("from", "agent", "state", "end_detail", "carrier_call_id")]
    assert told == [CALLER, "default", "ended", "draining", phone.sid]
    totals = await get(bridge, "/api/stats")
    assert totals["end_reasons"] == {"caller_hung_up": 1, "refused": 1}
    assert totals["refusals"] == {"draining": 1}
    assert await listed(bridge, refusal="draining", q=CALLER[-7:]) == [call["id"]]
    await bridge.service.records.send_hooks()
    assert record["webhook"] is None and {x[2]["call"]["id"] for x in receiver.got} <= {taken["id"]}
    assert (await ask(bridge, "DELETE", f"/api/calls?number={CALLER}"))["deleted"] == 2


async def test_a_caller_whom_another_node_takes_was_not_refused(harness, records):
    bridge = await harness.bridge(records=records)
    bridge.service.switchboard.draining = True
    phone = TwilioPhone(bridge.carrier)
    bridge.carrier.http.headers["Callbridge-Retries"] = "1"
    assert await phone.webhook() == 503
    assert await refused(bridge) == []
    del bridge.carrier.http.headers["Callbridge-Retries"]
    await phone.webhook()
    assert len(await refused(bridge)) == 1
    async with other_node(bridge) as service:
        bridge.carrier.point_at(service, PUBLIC_URL)
        await phone.follow(await phone.webhook())
        await eventually(lambda: refused(bridge), lambda found: not found)
        await phone.hang_up()


async def test_a_flood_is_bounded_and_counted(harness, records, monkeypatch):
    monkeypatch.setattr(refusals, "MAX_KEPT", 5)
    monkeypatch.setattr(refusals, "MAX_WAITING", 4)
    bridge = await harness.bridge(records=records)
    phone, _ = await bridge.call()
    for wave in range(3):
        for number in range(10):
            facts = CallFacts("twilio", f"{wave}-{number}", "\0\ud800" * 9999, "+12025550102")
            bridge.service.switchboard.refusal(facts, "full")
        await bridge.service.records.flush()
    real = await finish(bridge, phone)
    totals = await eventually(lambda: get(bridge, "/api/stats"), lambda x: x["calls"] == 6)
    assert (totals["refusals"], totals["refusals_dropped"]) == ({"full": 5}, 25)
    assert real["complete"] and real["id"] in await listed(bridge)
    assert max(len(call["from"]) for call in await refused(bridge)) == 255
    assert (await get(bridge, "/api/stats", until="2h"))["refusals_dropped"] == 0
