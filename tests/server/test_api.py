import asyncio

import aiohttp
import pytest

from bridge.server import api, connections
from tests.records.scripted import ScriptedCall
from tests.records.support import OUTBOUND, ask, get, listed
from tests.support import until

ROUTES = [
    "GET /api/agents",
    "GET /api/calls",
    "POST /api/calls",
    "DELETE /api/calls?number=1",
    "GET /api/calls/x",
    "DELETE /api/calls/x",
    "POST /api/calls/x/hangup",
    "GET /api/calls/x/recording",
    "GET /api/export",
    "POST /api/dials",
    "GET /api/dials",
    "GET /api/dials/counts",
    "POST /api/dials/cancel?list=x",
    "GET /api/dials/x",
    "POST /api/dials/x/cancel",
    "GET /api/do-not-call",
    "POST /api/do-not-call",
    "DELETE /api/do-not-call?number=12",
]
ORDER = {"to": "+12025550199"}


async def test_every_route_needs_the_admin_token(harness):
    bridge = await harness.bridge(server={"metrics_token": "made-up-metrics-token"})
    for route in ROUTES:
        for token in (None, "wrong", "made-up-metrics-token"):
            await ask(bridge, *route.split(), 401, token=token)


async def test_without_a_token_the_routes_are_absent(harness):
    bridge = await harness.bridge(server={"admin_token": None})
    for route in ROUTES:
        await ask(bridge, *route.split(), 404)


async def test_bad_queries_are_named(harness):
    bridge = await harness.bridge()
    for key, value in [
        ("limit", "0"),
        ("limit", "501"),
        ("before", "x"),
        ("since", "1/2/2027"),
        ("state", "gone"),
        ("end_reason", "tired"),
        ("agent", "a\0"),
        ("q", "x" * 201),
        ("numbr", "1"),
    ]:
        for path in ("/api/calls", "/api/export"):
            answer = await ask(bridge, "GET", path, 400, params={key: value})
            assert answer["error"].startswith(f"{key}: ")
    await ask(bridge, "GET", "/api/export?format=xls", 400)
    for path in ("x", "%00", "%ff", "x/recording"):
        await ask(bridge, "GET", f"/api/calls/{path}", 404)


@pytest.fixture
async def big_call(harness):
    """Its transcript and its recording are each more than the sockets' buffers take."""
    bridge = await harness.bridge(records={"audio": True})
    call = ScriptedCall(bridge.service.records.observe)
    for _ in range(800):
        call.says("caller", "word " * 4000)
    call.elapsed_s = 600
    call.end()
    await bridge.service.records.flush()
    return bridge, call.facts.id


async def test_an_export_that_is_not_read_is_cut_off(big_call, monkeypatch):
    monkeypatch.setattr(api, "READ_DEADLINE_S", 0.1)
    bridge, _ = big_call
    before = asyncio.all_tasks()
    async with bridge.request("GET", "/api/export?format=jsonl") as response:
        await until(lambda: asyncio.all_tasks() <= before)  # the handler has given up
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


async def test_a_slow_download_of_a_recording_is_not_taken_for_an_idle_connection(
    big_call, monkeypatch
):
    monkeypatch.setattr(connections, "KEEP_ALIVE_S", 0.2)
    bridge, call_id = big_call
    async with bridge.request("GET", f"/api/calls/{call_id}/recording") as response:
        await asyncio.sleep(0.5)
        assert len(await response.read()) == 44 + 600 * 32_000


async def test_an_operator_hangs_up(harness):
    bridge = await harness.bridge()
    phone, _ = await bridge.call()
    (call_id,) = await listed(bridge, state="live")
    await ask(bridge, "POST", f"/api/calls/{call_id}/hangup", 204)
    await until(lambda: phone.hung_up_by_bridge)
    assert (await get(bridge, f"/api/calls/{call_id}"))["end_reason"] == "operator_hung_up"
    await ask(bridge, "POST", f"/api/calls/{call_id}/hangup", 404)


async def test_a_dialled_call_can_be_followed(harness):
    bridge = await harness.bridge(outbound=OUTBOUND)
    dialled = await ask(bridge, "POST", "/api/calls", 201, json=ORDER | {"params": {"n": 1}})
    path = f"/api/calls/{dialled['id']}"
    (phone,) = await until(lambda: bridge.carrier.phones)
    record = await get(bridge, path)
    assert (record["state"], record["direction"]) == ("ringing", "outbound")
    await phone.answer()
    record = await get(bridge, path)
    assert (record["state"], record["carrier_call_id"]) == ("live", phone.sid)
    assert await listed(bridge, number=ORDER["to"]) == [dialled["id"]]


@pytest.mark.parametrize(
    ("order", "status"),
    [({"to": "+19005550199"}, 403), ({"to": "me"}, 400), (ORDER | {"agent": "x"}, 400), ([], 400)],
)
async def test_a_refused_dial_leaves_its_key_free(harness, order, status):
    bridge, key = await harness.bridge(outbound=OUTBOUND), {"Idempotency-Key": "k"}
    await ask(bridge, "POST", "/api/calls", status, json=order, headers=key)
    await ask(bridge, "POST", "/api/calls", 201, json=ORDER, headers=key)


async def test_a_repeat_is_answered_even_when_the_bridge_is_full(harness):
    bridge = await harness.bridge(outbound=OUTBOUND, server={"max_calls": 1})

    def dial(key, status, order=ORDER):
        return ask(
            bridge, "POST", "/api/calls", status, json=order, headers={"Idempotency-Key": key}
        )

    first = await dial("one", 201, ORDER | {"params": {"a": 1, "b": 2}})
    again = {"params": {"b": 2, "a": 1}, "to": "+1 202 555 0199"}
    assert await asyncio.gather(dial("one", 200, again), dial("one", 200, again)) == [first] * 2
    await dial("one", 409)
    await dial("two", 201)


async def test_an_empty_allow_list_allows_no_call(harness):
    bridge = await harness.bridge(outbound=OUTBOUND | {"allow": []})
    await ask(bridge, "POST", "/api/calls", 403, json=ORDER)
