"""The cookie, the static files and the phone's socket, without a browser."""

import asyncio
import re
import signal
from functools import partial

import aiohttp
import pytest

from bridge.call.actions import StartTransfer
from bridge.call.events import TransferFinished
from bridge.cli import arguments, common, serve
from bridge.config import builtin_config
from bridge.legs.line import Transfer
from bridge.server import auth
from tests.harness import ADMIN_TOKEN, PUBLIC_URL
from tests.records.support import ask
from tests.support import tone, tone_ms, until


async def sign_in(bridge, **headers):
    async with bridge.request("POST", "/api/session", headers=headers) as response:
        return response.cookies[auth.cookie_name(bridge.service.config.server)]


async def test_the_cookie_only_counts_on_our_own_page(harness):
    bridge = await harness.bridge()
    cookie = await sign_in(bridge, Origin=PUBLIC_URL)
    assert (cookie["httponly"], cookie["secure"], cookie["samesite"]) == (True, True, "Strict")
    assert ADMIN_TOKEN not in cookie.value
    hang_up, upgrade = "POST /api/calls/x/hangup", {"Upgrade": "websocket"}
    for route, headers, status in [
        ("GET /api/calls", {}, 200),
        ("GET /api/calls", {"Sec-Fetch-Site": "same-site"}, 403),
        (hang_up, {"Sec-Fetch-Site": "same-origin"}, 404),
        (hang_up, {"Origin": bridge.service.local_url}, 404),
        (hang_up, {"Origin": PUBLIC_URL}, 404),
        (hang_up, {"Origin": "http://127.0.0.1:1"}, 403),
        (hang_up, {"Origin": "null"}, 403),
        (hang_up, {}, 403),
        ("GET /api/phone", upgrade | {"Origin": "https://other.example.com"}, 403),
        ("GET /api/phone", upgrade, 403),
        ("POST /api/session", {"Origin": PUBLIC_URL}, 401),  # it cannot renew itself
        ("GET /metrics", {}, 401),
    ]:
        headers = headers | {"Cookie": f"{cookie.key}={cookie.value}"}
        await ask(bridge, *route.split(), status, token=None, headers=headers)


async def test_a_session_ends_with_its_time_or_its_token(harness, monkeypatch):
    bridge = await harness.bridge()
    good = (await sign_in(bridge)).value
    monkeypatch.setattr(auth, "SESSION_S", -1)
    expired = (await sign_in(bridge)).value

    def use(value, status):
        headers = {"Cookie": f"{auth.cookie_name(bridge.service.config.server)}={value}"}
        return ask(bridge, "GET", "/api/agents", status, token=None, headers=headers)

    await use(good, 200)
    for value in (expired, f"9{good}", "x.y", "é", ADMIN_TOKEN):
        await use(value, 401)
    await ask(bridge, "GET", f"/api/agents?token={ADMIN_TOKEN}", 401, token=None)
    await bridge.service.reload(bridge.config(server={"admin_token": "another-admin-token"}))
    await use(good, 401)
    await bridge.service.reload(bridge.config(server={"admin_token": None}))
    await use(good, 404)
    for path in ("/console", "/console/app.js"):
        await ask(bridge, "GET", path, 404)


async def test_only_the_page_s_own_files_are_served(harness):
    bridge = await harness.bridge()
    async with bridge.request("GET", "/console/", token=None) as response:
        assert (response.url.path, response.content_type) == ("/console", "text/html")
        policy = response.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and not re.search(r"unsafe|http|\*", policy)
    for name in ("auth.py", "..%2Fauth.py"):
        await ask(bridge, "GET", f"/console/{name}", 404)


async def test_the_phone_s_socket(harness):
    bridge = await harness.bridge(agent={"transfers": {"desk": {"to": "+12025550150"}}})
    url, token = f"{bridge.service.local_url}/api/phone", {"Authorization": f"Bearer {ADMIN_TOKEN}"}
    with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
        await bridge.http.ws_connect(url)
    async with bridge.http.ws_connect(f"{url}?agent=nobody", headers=token) as socket:
        assert await socket.receive_json() == {"type": "refused", "reason": "no_agent"}
    async with bridge.http.ws_connect(url, headers=token) as socket:
        assert (await socket.receive_json())["type"] == "call"
        model = await bridge.provider.session()
        for text in ("[]", "{", '{"type": "key"}', '{"type": "key", "name": "x"}'):
            await socket.send_str(text)
        await socket.send_bytes(tone(700, 200))
        await until(lambda: tone_ms(model.heard, 700) >= 180)
        assert bridge.skipped("line") == 4
        call = bridge.seen[0][0]
        call.post(StartTransfer(Transfer("desk", "+12025550103", 25)))
        assert (await bridge.event(TransferFinished)).outcome == "failed"
        assert call.line and not call.ended


async def test_with_no_config_serve_prints_a_link(tmp_path, monkeypatch, capsys, logs):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(common, "builtin_config", partial(builtin_config, port=0))  # not 8080
    monkeypatch.setattr(serve.output, "make_non_blocking", lambda: None)
    monkeypatch.setattr(serve.logs, "configure", lambda *settings: None)
    monkeypatch.setattr(serve.sys, "setswitchinterval", lambda interval_s: None)
    serving = asyncio.create_task(serve.run(arguments.parse(["serve"])))
    printed = await until(lambda: capsys.readouterr().out)
    url, token = re.search(r"(http\S+)/console#token=(\S{32})", printed).groups()
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"}) as http:
        assert (await (await http.get(f"{url}/api/agents")).json())["agents"][0]["model"] == "echo"
    signal.raise_signal(signal.SIGTERM)
    await serving
    assert token not in str(logs) and (tmp_path / "data/calls.db").exists()
