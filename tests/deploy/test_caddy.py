"""The Caddyfile, in the real Caddy."""

import re
import ssl
from pkgutil import resolve_name

import aiohttp
from aiohttp import web
from aiohttp.test_utils import unused_port
from yarl import URL

from bridge import carriers
from tests.carriers.test_conformance import FAKES, sound_crosses
from tests.deploy.support import FILES, output_of, until_served
from tests.harness import ADMIN_TOKEN
from tests.processes import running
from tests.support import cannot_run, http_server, program, until

# Caddy signs its own certificate, and neither reaches out nor touches the machine's trust store.
ON_LOOPBACK = """{{
    admin 127.0.0.1:{admin_port}
    default_bind 127.0.0.1
    auto_https disable_redirects
    local_certs
    skip_install_trust
    ocsp_stapling off
}}
import {shipped}
"""
PRIVATE = [
    *("/", "/ready", "/metrics", "/console", "/api/calls", "/api/events", "/api/calls?/health"),
    *("/healthy", "/health/", "/health/../metrics", "/twilio", "/twilio/", "/twiliox/voice"),
    *("/api/../health", "/api/calls/..%2F..%2Fhealth", "/api/calls/%2e%2e%2f%2e%2e%2ftwilio%2fv"),
    *("/console/..%2Ftwilio%2Fvoice", "/twilio%2F..%2Fapi/calls", "/twilio%2Fvoice", "/%68ealth"),
    *("/HEALTH", "/Twilio/voice", "//health", "//api/calls", "/twilio//voice", "//twilio/voice"),
    *("/health;/../metrics", "/health%3F/../metrics", "/health%0A"),
]
CLIMBING = ["/twilio/../api/calls", "/twilio/%2e%2e/api/calls", "/twilio/..%2Fapi%2Fcalls"]


class Caddy:
    async def start(self, harness, upstream_port):
        self.program, folder = program("caddy"), harness.folder
        if re.match(r"v?2\.[0-6]\.", await output_of(self.program, "version")):
            cannot_run("Caddy is older than 2.7")
        port, self.config = unused_port(), folder / "Caddyfile"
        self.config.write_text(
            ON_LOOPBACK.format(admin_port=unused_port(), shipped=FILES / "Caddyfile")
        )
        self.env = {"HOME": str(folder), "CALLBRIDGE_PORT": str(upstream_port)}
        self.env["VOICE_DOMAIN"] = f"127.0.0.1:{port}"
        command = (self.program, "run", "--config", self.config)
        await harness.stack.enter_async_context(running(*command, env=self.env))
        (root,) = await until(lambda: [x for x in folder.rglob("root.crt") if x.stat().st_size])
        connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=root))
        self.http = aiohttp.ClientSession(connector=connector)
        await harness.stack.enter_async_context(self.http)
        self.url = f"https://127.0.0.1:{port}"
        await until_served(self.http, f"{self.url}/health")
        return self

    async def reload(self):
        await output_of(self.program, "reload", "--force", "--config", self.config, env=self.env)

    async def status_of(self, path, method="GET"):
        url, headers = (
            URL(self.url + path, encoded=True),
            {"Authorization": f"Bearer {ADMIN_TOKEN}"},
        )
        async with self.http.request(method, url, headers=headers, allow_redirects=False) as answer:
            return answer.status


async def test_only_the_carriers_routes_and_health_are_passed_on(harness):
    public = {"/health", "/twilio/voice?a=%2F&b=../c", "/asterisk/transfer/PJSIP%2Fa-1.2?status=x"}
    for name in carriers.CARRIERS:
        bridge = await harness.bridge(
            carrier=resolve_name(FAKES[name]), server={"node": name}, records={"enabled": False}
        )
        routes = bridge.service.carriers[name].routes()
        public |= {re.sub(r"\{.*?\}", "0-a_B", route.path) for route in routes}
    passed_on = set()

    async def note(request):
        passed_on.add(request.raw_path)
        return web.Response()

    address = await harness.stack.enter_async_context(http_server(note))
    caddy = await Caddy().start(harness, address.partition(":")[2])
    for method in ("GET", "POST"):
        assert {await caddy.status_of(path, method) for path in public} == {200}
        assert {await caddy.status_of(path, method) for path in PRIVATE} == {404}
    assert passed_on == public


async def test_a_call_keeps_its_stream_through_a_reload(harness):
    bridge = await harness.bridge()
    caddy = await Caddy().start(harness, URL(bridge.service.local_url).port)
    bridge.carrier.http, bridge.carrier.local_url = caddy.http, caddy.url
    phone, model = await bridge.call()
    stream = phone.socket
    await caddy.reload()
    await sound_crosses(phone, model)
    assert phone.socket is stream and not stream.closed
    await phone.hang_up()
    assert await bridge.ending() == "caller_hung_up"
    # These begin as a carrier's route does, and the bridge takes them as they are written.
    assert {await caddy.status_of(path) for path in CLIMBING} == {404}
