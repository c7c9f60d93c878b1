"""A real bridge on loopback, between a fake carrier and a fake provider."""

import aiohttp

from bridge.call.events import CallClosed, CallEnded, Said
from bridge.call.state import Session
from bridge.config import parse_config
from bridge.server import Service
from tests.fakes.openai import FakeOpenAI
from tests.fakes.twilio import FakeTwilio
from tests.records.empty_database import copying_empty_database
from tests.support import until

PUBLIC_URL = "https://bridge.example.com"  # only ever signed
ADMIN_TOKEN = "made-up-admin-token"


def merged(table, changes):
    both = {
        k: merged(table[k], v) for k, v in changes.items() if type(v) is type(table.get(k)) is dict
    }
    return {key: value for key, value in (table | changes | both).items() if value is not None}


class Harness:
    def __init__(self, stack, folder):
        self.stack, self.folder, self.fakes = stack, folder, []

    async def fake(self, kind):
        fake = kind()
        self.fakes.append(fake)
        return await self.stack.enter_async_context(fake.running())

    async def bridge(self, provider=FakeOpenAI, carrier=FakeTwilio, agent=(), model=(), **tables):
        """`agent`, `model` and the other tables are merged into a working config; None removes."""
        provider, carrier = await self.fake(provider), await self.fake(carrier)
        server = {"port": 0, "public_url": PUBLIC_URL, "max_lag_ms": 60_000}
        default = {"speak_first": False, "model": merged(provider.table(), dict(model))}
        base = carrier.tables() | {"server": server | {"admin_token": ADMIN_TOKEN}}
        base["agents"] = {"default": merged(default, dict(agent))}
        bridge = Bridge(provider, carrier, merged(base, tables), self.folder)
        bridge.http = await self.stack.enter_async_context(aiohttp.ClientSession())
        service = Service(bridge.config(), [lambda *seen: bridge.seen.append(seen)])
        with copying_empty_database():
            bridge.service = await self.stack.enter_async_context(service)
        carrier.point_at(service, PUBLIC_URL)
        return bridge


def is_up(call):
    return call.line and call.state.session is Session.READY


class Bridge:
    def __init__(self, provider, carrier, tables, folder):
        self.provider, self.carrier, self.tables, self.folder = provider, carrier, tables, folder
        self.seen = []  # every call, and each of its events

    def config(self, **changes):
        return parse_config(merged(self.tables, changes), self.folder / "callbridge.toml", {})

    async def call(self, **options):
        """Ring, and return the phone and the model's session once audio can flow."""
        number = len(self.provider.sessions)
        known = set(self.service.switchboard.calls)
        phone = await self.carrier.ring(**options)
        calls = self.service.switchboard.calls
        await until(lambda: any(is_up(call) for key, call in calls.items() if key not in known))
        return phone, await self.provider.session(number)

    def events(self, kind):
        return [event for _, event in self.seen if isinstance(event, kind)]

    async def event(self, kind, number=0):
        await until(lambda: len(self.events(kind)) > number)
        return self.events(kind)[number]

    async def ending(self, number=0):
        """The reason, once that call has been cleaned up."""
        await self.event(CallClosed, number)
        return self.events(CallEnded)[number].reason

    def transcript(self):
        entries = sorted({said.entry for said in self.events(Said)})
        return [(entry.speaker, entry.heard_text) for entry in entries if entry.heard_text]

    def skipped(self, leg):
        return sum(n for (where, _), n in self.service.metrics.skipped.items() if where == leg)

    def request(self, method, path, token=ADMIN_TOKEN, headers=(), **options):
        headers = dict(headers) | ({"Authorization": f"Bearer {token}"} if token else {})
        return self.http.request(method, self.service.local_url + path, headers=headers, **options)
