"""The balancer's own rules, with stand-ins for nodes. test_process.py has it before real ones."""

import struct
from contextlib import AsyncExitStack, suppress
from socket import SO_LINGER, SOL_SOCKET

import pytest
from aiohttp import ServerDisconnectedError, web

from tests.deploy.support import haproxy
from tests.support import http_server, until

CALLBACK = "/twilio/event/a/0-token/forward"


class StandIn:
    def __init__(self):
        self.fault, self.is_ready = None, True
        self.bodies, self.refused_checks = [], 0

    async def answer(self, request):
        if request.path in ("/health", "/ready"):
            is_refused = request.path == "/ready" and not self.is_ready
            self.refused_checks += is_refused
            return web.Response(status=503 if is_refused else 200)
        self.bodies.append(await request.read())
        if self.fault == "dies":
            request.transport.close()
        elif self.fault == "is reset":
            linger = struct.pack("ii", 1, 0)
            request.transport.get_extra_info("socket").setsockopt(SOL_SOCKET, SO_LINGER, linger)
            request.transport.abort()
        is_draining = self.fault == "drains" and "Callbridge-Retries" in request.headers
        return web.Response(status=503 if is_draining else 200)


@pytest.fixture
async def balanced(harness):
    """Returns the nodes, how to stop the first, and how to post through the balancer."""
    a, b, first = StandIn(), StandIn(), await harness.stack.enter_async_context(AsyncExitStack())
    addresses = [
        await first.enter_async_context(http_server(a.answer)),
        await harness.stack.enter_async_context(http_server(b.answer)),
    ]
    url, http = await haproxy(harness, *addresses)

    async def post(path, body=b"CallSid=1"):
        async with http.post(url + path, data=body) as response:
            return response.status

    return a, b, first.aclose, post


@pytest.mark.parametrize("fault", ["dies", "is reset", "drains", "is gone"])
async def test_a_callback_that_meets_a_failing_node_goes_to_another(balanced, fault):
    a, b, stop_a, post = balanced
    a.fault = fault
    if fault == "is gone":
        await stop_a()
    assert [await post(CALLBACK) for _ in range(4)] == [200] * 4
    assert b.bodies == [b"CallSid=1"] * 4
    assert a.bodies or fault == "is gone"


async def test_dials_that_a_node_may_have_queued_are_not_sent_again(balanced):
    a, b, _, post = balanced
    a.fault = "dies"
    for n in range(4):
        with suppress(ServerDisconnectedError):  # HAProxy's answer on a kept connection
            await post("/api/dials", b"%d" % n)
    assert a.bodies and sorted(a.bodies + b.bodies) == [b"0", b"1", b"2", b"3"]


async def test_a_full_node_gets_requests_only_when_all_are_full(balanced):
    a, b, stop_a, post = balanced
    a.is_ready = False
    await until(lambda: a.refused_checks >= 2)
    assert [await post(CALLBACK) for _ in range(2)] == [200] * 2 and not a.bodies
    b.is_ready = False
    await until(lambda: b.refused_checks >= 2)
    assert [await post(CALLBACK) for _ in range(2)] == [200] * 2 and a.bodies
    await stop_a()
    assert [await post(CALLBACK) for _ in range(2)] == [200] * 2


async def test_a_full_node_gets_the_callback_when_the_last_ready_one_has_just_died(balanced):
    _, b, stop_a, post = balanced
    b.is_ready = False
    await until(lambda: b.refused_checks >= 2)
    await stop_a()
    assert await post(CALLBACK) == 200
