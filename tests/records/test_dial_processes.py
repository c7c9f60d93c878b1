"""The dial queue across real processes that die, stop and share it."""

import asyncio
import signal
from collections import Counter

import aiohttp
import pytest

from tests.fakes.openai import FakeOpenAI
from tests.fakes.twilio import FakeTwilio
from tests.harness import ADMIN_TOKEN, PUBLIC_URL, Bridge
from tests.processes import Node, write_config
from tests.records.support import OUTBOUND, ask, eventually, get
from tests.support import until

NUMBERS = [f"+12025550{number}" for number in range(110, 122)]


@pytest.fixture
async def fleet(harness, records):
    provider, carrier = await harness.fake(FakeOpenAI), await harness.fake(FakeTwilio)
    fleet = Bridge(provider, carrier, {}, harness.folder)
    fleet.http = await harness.stack.enter_async_context(aiohttp.ClientSession())

    async def start(name, calls_per_s):
        server = {"port": 0, "public_url": PUBLIC_URL, "node": name, "max_lag_ms": 60_000}
        tables = carrier.tables() | {
            "server": server | {"admin_token": ADMIN_TOKEN},
            "agents": {"default": {"speak_first": False, "model": provider.table()}},
            "outbound": OUTBOUND | {"calls_per_s": calls_per_s},
            "records": records,
        }
        path = write_config(harness.folder / f"{name}.toml", tables)
        fleet.service = await harness.stack.enter_async_context(Node.serving(path))
        carrier.point_at(fleet.service, PUBLIC_URL)
        return fleet.service

    fleet.start = start
    return fleet


async def dial_all(fleet, status):
    orders = [{"json": {"to": to}, "headers": {"Idempotency-Key": to}} for to in NUMBERS]
    return [(await ask(fleet, "POST", "/api/calls", status, **each))["id"] for each in orders]


async def assert_each_is_rung_once(fleet):
    await until(lambda: len(fleet.carrier.phones) >= len(NUMBERS), 15)
    assert Counter(phone.fields["To"] for phone in fleet.carrier.phones) == Counter(NUMBERS)


async def test_a_killed_process_loses_no_dial_and_repeats_none(fleet):
    node = await fleet.start("a", calls_per_s=0.01)
    ids = await dial_all(fleet, 201)
    (phone,) = await until(lambda: fleet.carrier.phones)
    path = f"/api/calls/{ids[0]}"
    await eventually(lambda: get(fleet, path), lambda call: call["carrier_call_id"])
    node.process.kill()
    await node.process.wait()
    await fleet.start("a", calls_per_s=100)
    assert await dial_all(fleet, 200) == ids
    await assert_each_is_rung_once(fleet)
    call = await eventually(lambda: get(fleet, path), lambda call: call["state"] == "interrupted")
    assert call["carrier_call_id"] == phone.sid
    counts = await eventually(lambda: get(fleet, "/api/dials/counts"), lambda x: x["done"])
    assert counts["end_reasons"] == {"interrupted": 1}


async def test_a_node_that_stops_leaves_the_queue_to_the_others(fleet):
    first = await fleet.start("a", calls_per_s=0.01)
    await dial_all(fleet, 201)
    (phone,) = await until(lambda: fleet.carrier.phones)
    first.process.send_signal(signal.SIGTERM)
    await first.logged("draining")
    await phone.report("busy")
    async with asyncio.timeout(20):
        assert await first.process.wait() == 0
    assert len(fleet.carrier.phones) == 1
    await asyncio.gather(fleet.start("b", calls_per_s=20), fleet.start("c", calls_per_s=20))
    await assert_each_is_rung_once(fleet)
    assert (await get(fleet, "/api/dials/counts"))["end_reasons"] == {"busy": 1}
