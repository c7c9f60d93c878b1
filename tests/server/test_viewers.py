"""The viewer token, and the cookies of several bridges in one browser."""

import re

import aiohttp

from bridge.server import Service, auth
from bridge.server import service as service_module
from tests.harness import ADMIN_TOKEN
from tests.records.support import ask, short_call

VIEWER_TOKEN = "made-up-viewer-token"
READS = {"/api/calls", "/api/calls/{id}", "/api/calls/{id}/recording", "/api/export", "/api/stats"}


async def cookie_for(bridge, token):
    async with bridge.request("POST", "/api/session", token) as response:
        ((name, cookie),) = response.cookies.items()
    return {"Cookie": f"{name}={cookie.value}", "Sec-Fetch-Site": "same-origin"}


async def test_a_viewer_reads_records_and_is_refused_on_every_other_route(harness, monkeypatch):
    routes, listen = [], service_module.listen

    def noting(given, *rest):
        routes.extend(given)
        return listen(given, *rest)

    monkeypatch.setattr(service_module, "listen", noting)
    bridge = await harness.bridge(server={"viewer_token": VIEWER_TOKEN}, records={"audio": True})
    call_id = (await short_call(bridge))["id"]
    cookie = {"token": None, "headers": await cookie_for(bridge, VIEWER_TOKEN)}
    guarded = [x for x in routes if x.path.startswith("/api/") and x.path != "/api/session"]
    assert len(guarded) > 15
    for login in ({"token": VIEWER_TOKEN}, cookie):
        assert await ask(bridge, "GET", "/api/session", **login) == {"role": "viewer"}
        for route in guarded:
            path = re.sub(r"\{.*?\}", call_id, route.path)
            async with bridge.request(route.method, path, **login) as response:
                is_read = route.method == "GET" and route.path in READS
                assert response.status in ((200, 404) if is_read else (403,)), route
        assert (await ask(bridge, "GET", f"/api/calls/{call_id}", **login))["id"] == call_id
    await ask(bridge, "GET", "/metrics", 403, token=VIEWER_TOKEN)
    admin = await cookie_for(bridge, ADMIN_TOKEN)
    assert await ask(bridge, "GET", "/api/session", token=None, headers=admin) == {"role": "admin"}
    await bridge.service.reload(bridge.config(server={"viewer_token": None}))
    await ask(bridge, "GET", "/api/calls", 401, **cookie)
    await ask(bridge, "GET", "/api/calls", token=None, headers=admin)


async def test_bridges_on_one_host_keep_their_sessions_and_a_fleet_shares_one(harness):
    bridge, other_token = await harness.bridge(), "another-admin-token"
    async with (
        Service(bridge.config(server={"node": "b"})) as same_fleet,
        Service(bridge.config(server={"node": "c", "admin_token": other_token})) as other,
        aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as browser,
    ):

        async def session(method, service, token=None):
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            url = f"{service.local_url}/api/session"
            async with browser.request(
                method, url, headers=headers | {"Origin": service.local_url}
            ) as x:
                return x.status

        await session("POST", bridge.service, ADMIN_TOKEN)
        await session("POST", other, other_token)
        services = bridge.service, same_fleet, other
        assert [await session("GET", each) for each in services] == [200, 200, 200]
        await session("DELETE", other)
        assert [await session("GET", each) for each in services] == [200, 200, 401]


async def test_the_cookies_of_earlier_tokens_do_not_pile_up(harness):
    bridge = await harness.bridge()
    names = [f"{auth.COOKIE_PREFIX}{number:x}" for number in range(12)]
    cookies = "; ".join(f"{name}={1000 + at}.x" for at, name in enumerate(names))
    async with bridge.request("POST", "/api/session", headers={"Cookie": cookies}) as response:
        assert [name for name, each in response.cookies.items() if not each.value] == names[:2]
