"""Each host is looked up once, however many connections want it."""

import asyncio
import socket
import threading
import time

import pytest
from aiohttp import web

from bridge.call.events import CallEnded, ModelReady
from bridge.sip.locator import locate
from bridge.wire import resolver
from bridge.wire.loop import Loop
from bridge.wire.outgoing import new_http_client
from tests.sip.conftest import rig  # noqa: F401
from tests.support import http_server, until


class NameServer:
    """Stands in for the system's resolver. Every name is 127.0.0.1, after 150 ms."""

    def __init__(self):
        self.asked, self.error, self.address = [], None, "127.0.0.1"
        self.may_answer = threading.Event()
        self.may_answer.set()

    def getaddrinfo(self, host, port, *_, **__):
        self.asked.append(host)
        time.sleep(0.15)
        self.may_answer.wait(30)
        if self.error:
            raise socket.gaierror(self.error, "no answer")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (self.address, port or 0))]


@pytest.fixture
def names(monkeypatch):
    names = NameServer()
    monkeypatch.setattr(socket, "getaddrinfo", names.getaddrinfo)
    monkeypatch.setattr(resolver, "_hosts", {})
    yield names
    names.may_answer.set()


async def test_80_sessions_that_reset_at_once_all_recover(harness, names):
    bridge = await harness.bridge()
    url = bridge.provider.table()["url"].replace("127.0.0.1", "localhost")
    await bridge.service.reload(bridge.config(agents={"default": {"model": {"url": url}}}))
    for _ in range(80):
        (await bridge.carrier.ring()).streaming = False
    await bridge.event(ModelReady, 79)
    names.asked.clear()
    resolver._hosts.clear()  # as if the calls had lasted a while
    for session in bridge.provider.sessions[:]:
        session.drop()
    await bridge.event(ModelReady, 159)
    assert names.asked == ["localhost"] and not bridge.events(CallEnded)


async def test_http_and_sip_share_a_look_up(rig, names):  # noqa: F811
    async def answer(request):
        return web.Response()

    await rig.start()
    async with http_server(answer) as address, new_http_client() as http:
        url = f"http://{address}".replace("127.0.0.1", "localhost")
        (peer,), *answers = await asyncio.gather(
            locate("127.0.0.1", "LocalHost", 5060, "udp"), *(http.get(url) for _ in range(5))
        )
    assert peer.host == "127.0.0.1" and {each.status for each in answers} == {200}
    assert len(names.asked) == 1


async def test_a_look_up_outlives_a_waiter_and_holds_up_no_literal(names):
    names.may_answer.clear()
    first, second = (asyncio.create_task(resolver.resolve("a.test")) for _ in range(2))
    await until(lambda: names.asked)
    first.cancel()
    assert await resolver.resolve("::1") == ["::1"]
    names.may_answer.set()
    assert await second == ["127.0.0.1"] and names.asked == ["a.test"]


async def test_the_last_answer_stands_in_until_the_name_is_said_not_to_exist(names, monkeypatch):
    monkeypatch.setattr(resolver, "FRESH_S", 0)
    await resolver.resolve("a.test")
    names.address = "127.0.0.2"
    assert await resolver.resolve("a.test") == ["127.0.0.2"]
    names.error = socket.EAI_AGAIN
    assert await resolver.resolve("a.test") == ["127.0.0.2"]
    names.error = socket.EAI_NONAME
    names.may_answer.clear()
    assert await resolver.resolve("a.test") == ["127.0.0.2"]
    names.may_answer.set()
    with pytest.raises(socket.gaierror):
        await resolver.resolve("a.test")


async def test_a_failure_is_not_cached(names):
    names.error = socket.EAI_AGAIN
    with pytest.raises(socket.gaierror):
        await resolver.resolve("a.test")
    names.error = None
    assert await resolver.resolve("a.test") == ["127.0.0.1"]


def test_the_loop_takes_a_literal_without_waiting_for_its_resolver():
    loop = Loop()
    with pytest.raises(StopIteration) as result:
        loop.getaddrinfo("127.0.0.1", 80, family=socket.AF_INET).send(None)
    loop.close()
    assert result.value.value[0][4] == ("127.0.0.1", 80)
