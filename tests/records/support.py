import asyncio
import contextlib

from bridge.call.events import CallClosed
from bridge.server import Service
from tests.support import until

OUTBOUND = {"allow": ["+1202555"], "from": "+12025550102", "calls_per_s": 1000}


async def ask(bridge, method, path, expect=200, **options):
    async with bridge.request(method, path, **options) as response:
        assert response.status == expect, await response.text()
        is_json = response.content_type == "application/json"
        return await (response.json() if is_json else response.read())


async def get(bridge, path, **query):
    return await ask(bridge, "GET", path, params=query)


async def listed(bridge, **query):
    return [call["id"] for call in (await get(bridge, "/api/calls", **query))["calls"]]


async def eventually(fetch, condition):
    async with asyncio.timeout(20):
        while not condition(value := await fetch()):  # noqa: ASYNC110
            await asyncio.sleep(0.03)
    return value


async def health(bridge, condition):
    report = await eventually(lambda: get(bridge, "/health"), lambda x: condition(x["records"]))
    return report["status"], report["records"]


async def caller_says(bridge, model, text):
    await model.hear_speech()
    await model.end_turn(text)
    await until(lambda: ("caller", text) in bridge.transcript())


async def finish(bridge, phone):
    """Hang up, and return the call's record."""
    number = len(bridge.events(CallClosed))
    await phone.hang_up()
    await bridge.ending(number)
    call = next(call for call, _ in bridge.seen if call.facts.carrier_call_id == phone.sid)
    return await get(bridge, f"/api/calls/{call.facts.id}")


async def short_call(bridge, text="Hello.", **options):
    phone, model = await bridge.call(**options)
    await caller_says(bridge, model, text)
    return await finish(bridge, phone)


def stored_bytes(bridge):
    files = (path for path in (bridge.folder / "data").rglob("*") if path.is_file())
    return b"".join(path.read_bytes() for path in files).lower()


@contextlib.asynccontextmanager
async def other_node(bridge, name="b", **changes):
    """Another bridge on the same database, which takes the requests and calls meanwhile."""
    first = bridge.service
    async with Service(bridge.config(server={"node": name}, **changes)) as bridge.service:
        yield bridge.service
    bridge.service = first
