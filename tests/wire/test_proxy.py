"""Outgoing connections follow the proxy variables."""

import ssl

import pytest
import trustme
from aiohttp import web
from yarl import URL

from bridge.call.events import ModelFailed, ModelReady
from bridge.server import StartError
from bridge.wire.proxy import proxy_for
from tests.fakes.carrier import basic
from tests.fakes.openai import FakeOpenAI
from tests.fakes.proxy import FakeProxy
from tests.support import http_server, tone_ms, until


def port_of(address):
    return int(address.rpartition(":")[2])


@pytest.fixture
async def proxy(harness, monkeypatch):
    proxy = await harness.fake(FakeProxy)
    monkeypatch.setenv("HTTP_PROXY", f"http://us%40er:made-up@{proxy.address}")
    return proxy


async def whole_call(harness):
    """A call that uses its model, both hooks, a tool and the carrier's API."""
    agents = {}

    async def endpoint(request):
        agents[request.path] = request.headers["User-Agent"]
        return web.json_response({})

    address = await harness.stack.enter_async_context(http_server(endpoint))
    hooks = {kind: {"url": f"http://{address}/{kind}"} for kind in ("call_start", "call_end")}
    tools = [{"name": "book", "description": "Books.", "url": f"http://{address}/book"}]
    bridge = await harness.bridge(agent={"tools": tools}, hooks=hooks)
    phone, model = await bridge.call()
    await model.call_tools(("a", "book", {}))
    await until(lambda: model.tool_results)
    await bridge.request("POST", f"/api/calls/{bridge.seen[0][0].facts.id}/hangup")
    await until(lambda: phone.hung_up_by_bridge and len(agents) == 3)
    assert {*agents.values(), model.request.headers.get("User-Agent")} == {"callbridge"}
    return bridge, address


async def test_models_carriers_tools_and_hooks_go_through_the_proxy(harness, proxy):
    bridge, endpoint = await whole_call(harness)
    assert proxy.ports("CONNECT") == {port_of(bridge.provider.address)}
    posts = sorted(port for method, port, _ in proxy.requests if method == "POST")
    assert posts == sorted([port_of(bridge.carrier.address), *[port_of(endpoint)] * 3])
    logins = {headers["Proxy-Authorization"] for *_, headers in proxy.requests}
    assert logins == {basic("us@er", "made-up")}


async def test_no_proxy_exempts_them_all(harness, proxy, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.0/8")
    await whole_call(harness)
    assert proxy.requests == []


async def test_an_embedded_model_never_uses_the_proxy(harness, proxy):
    bridge = await harness.bridge(model={"provider": "echo"})
    await bridge.carrier.ring()
    await bridge.event(ModelReady)
    assert proxy.requests == []


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_tls_is_tunnelled_to_a_name_that_only_the_proxy_knows(harness, monkeypatch, scheme):
    authority, ours = trustme.CA(), ssl.create_default_context()
    theirs = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("far.localhost", "127.0.0.1").configure_cert(theirs)
    authority.configure_trust(ours)
    monkeypatch.setattr("bridge.wire.outgoing.tls_context", lambda: ours)

    async def hook(request):
        assert "Proxy-Authorization" not in request.headers
        return web.json_response({})

    enter = harness.stack.enter_async_context
    proxy = await enter(FakeProxy().running(theirs if scheme == "https" else None))
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://user:made-up@{proxy.address}")
    provider = await enter(FakeOpenAI().running(theirs))
    model_port = port_of(provider.address)
    hook_port = port_of(await enter(http_server(hook, theirs)))
    bridge = await harness.bridge(
        model={"url": f"wss://far.localhost:{model_port}/v1/realtime"},
        hooks={"call_start": {"url": f"https://far.localhost:{hook_port}"}},
    )
    phone = await bridge.carrier.ring()
    await (await provider.session()).speak(100)
    await until(lambda: tone_ms(phone.played, 500) == 100)
    assert proxy.ports("CONNECT") == {model_port, hook_port}


async def test_a_proxys_refusal_is_not_taken_for_a_bad_key(harness, proxy):
    proxy.refusal = 403
    bridge = await harness.bridge()
    await bridge.carrier.ring()
    failure = await bridge.event(ModelFailed)
    assert failure.fault == "unreachable"
    assert "proxy" in failure.detail and "403" in failure.detail and "made-up" not in failure.detail


@pytest.mark.parametrize("value", ["socks5://u:made-up@127.0.0.1:1", "http://", "127.0.0.1:port"])
async def test_an_unusable_proxy_is_named_at_the_start(harness, monkeypatch, value):
    monkeypatch.setenv("HTTPS_PROXY", value)
    with pytest.raises(StartError, match="HTTPS_PROXY must be") as caught:
        await harness.bridge()
    assert "made-up" not in str(caught.value)


@pytest.mark.parametrize(
    ("variables", "url", "expected"),
    [
        ({"HTTPS_PROXY": "p.test:1"}, "wss://a.test", "http://p.test:1"),
        ({"HTTPS_PROXY": "p.test:1"}, "http://a.test", None),
        ({"HTTP_PROXY": "p.test:1"}, "https://a.test", None),
        ({"HTTP_PROXY": "http://p.test/"}, "ws://127.0.0.1", "http://p.test:1080"),
        ({"HTTP_PROXY": "http://p.test:80"}, "http://a.test", "http://p.test"),
        ({"https_proxy": "p.test:1", "HTTPS_PROXY": "q.test"}, "https://a.test", "http://p.test:1"),
    ],
)
def test_each_scheme_has_its_variable(monkeypatch, variables, url, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    proxy = proxy_for(URL(url))
    assert (proxy and str(proxy)) == expected


@pytest.mark.parametrize(
    ("no_proxy", "host", "exempt"),
    [
        ("*", "a.test", True),
        ("a.test", "a.test:8080", True),
        ("a.test", "api.A.test.", True),
        ("b.test, .A.test", "a.test", True),
        ("a.test", "data.test", False),
        ("*.a.test", "api.a.test", False),
        ("a.test,192.0.2.0/24", "192.0.2.7", True),
        ("192.0.2.0/24", "192.0.3.7", False),
        ("2.7", "192.0.2.7", False),
        ("::1", "[::1]", True),
        ("localhost", "127.0.0.1", False),
    ],
)
def test_no_proxy_is_read_as_curl_reads_it(monkeypatch, no_proxy, host, exempt):
    monkeypatch.setenv("HTTPS_PROXY", "p.test:1")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (proxy_for(URL(f"https://{host}")) is None) == exempt
