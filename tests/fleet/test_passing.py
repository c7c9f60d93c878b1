"""A request that is passed on, to a worker of the same node or to another node."""

import asyncio
import contextlib
import socket
import struct

import aiohttp
import pytest
from aiohttp import web

from bridge.carriers.base.peers import Unreachable
from bridge.fleet import reach, relay
from tests.support import until


@pytest.fixture(params=["sibling", "node", "worker of a node"])
async def pair(request, rig):
    """The process that gets a request, and the one that is to answer it."""
    if request.param == "sibling":
        return await rig.process("a", 2), await rig.process("a.1", 2)
    if request.param == "node":
        return await rig.process("a"), await rig.process("b")
    front = await rig.process("b", 2)  # a real node's workers share their port
    far = await rig.process("b.1", 2, peer_url=front.url)
    return await rig.process("a"), far


async def echo(request):
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    await socket.send_str("first")
    async for message in socket:
        await socket.send_bytes(message.data)
    return socket


async def test_a_request_arrives_byte_for_byte(pair):
    near, far = pair
    target = f"/to/{far.name}/a%2fb//%7e/../c?x=%2B+1&&x=%zz&".encode()
    headers = [(b"hOsT", b"Bridge.example.com"), (b"X-Twice", b"1"), (b"x-twice", b"\xff \xc3\xa9")]
    head = b"".join(b"%b: %b\r\n" % each for each in headers)
    reader, writer = await asyncio.open_connection("127.0.0.1", near.port)
    writer.write(b"POST %b HTTP/1.1\r\n%bTransfer-Encoding: chunked\r\n\r\n" % (target, head))
    writer.write(b"3\r\n\x00\xff\n\r\n0\r\n\r\n")
    assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
    writer.close()
    (arrived,) = far.requests
    assert (arrived.method, arrived.raw_path.encode()) == ("POST", target)
    assert list(arrived.raw_headers[:3]) == headers and await arrived.read() == b"\x00\xff\n"
    assert far.fleet.is_from_peer(arrived) and not near.fleet.is_from_peer(near.requests[0])


async def test_a_file_is_served_in_ranges(rig, pair):
    near, far = pair
    (path := rig.folder / "file").write_bytes(content := bytes(range(256)) * 8000)

    async def send_file(request):
        return web.FileResponse(path)

    far.on_request, url = send_file, f"{near.url}/to/{far.name}/"
    for first in (1000, len(content) - 10):
        async with rig.http.get(url, headers={"Range": f"bytes={first}-"}) as response:
            assert (response.status, await response.read()) == (206, content[first:])
            assert response.headers["Content-Range"].startswith(f"bytes {first}-")
    async with rig.http.head(url) as response:
        assert response.content_length == len(content)


async def test_events_pass_as_they_come_and_a_cut_shows(rig, pair):
    near, far = pair
    may_go_on = asyncio.Event()

    async def events(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"data: 1\n")
        await may_go_on.wait()
        request.transport.abort()
        return response

    far.on_request, path = events, f"/to/{far.name}/"
    async with (
        rig.http.get(near.url + path) as response,
        near.fleet.ask(far.name, "GET", path) as answer,
    ):
        assert await response.content.readline() == await answer.read_some() == b"data: 1\n"
        may_go_on.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
        with pytest.raises(Unreachable):
            await answer.read()


async def test_a_websocket_is_relayed_only_between_nodes(rig, pair):
    near, far = pair
    far.on_request = echo
    async with rig.http.ws_connect(f"{near.url}/to/{far.name}/") as socket:
        assert await socket.receive_str() == "first"
        for message in (b"frame", bytes(range(256)) * 12_000):
            await socket.send_bytes(message)
            assert await socket.receive_bytes() == message
        assert near.fleet.relay_count == (far.name != "a.1")
        drained = asyncio.create_task(near.fleet.drain(30))
        await asyncio.sleep(0.01)
        assert drained.done() == (far.name == "a.1")
    await drained
    assert near.fleet.relay_count == 0


async def test_a_refused_websocket_is_an_ordinary_answer(rig, pair):
    near, far = pair

    async def refuse(request):
        raise web.HTTPForbidden

    far.on_request = refuse
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        await rig.http.ws_connect(f"{near.url}/to/{far.name}/")
    assert near.fleet.relay_count == 0


@pytest.mark.parametrize("sent", [b"", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"])
async def test_a_peer_that_dies_before_it_has_answered_is_unreachable(rig, pair, sent):
    near, far = pair

    async def die(request):
        request.transport.write(sent)
        request.transport.close()
        return web.Response()

    far.on_request = die
    assert await rig.get(near, far.name) == (502, "known")
    await far.stop()
    assert await rig.get(near, far.name) == (502, "known")
    samples = [sample for family in near.fleet.collect() for sample in family.samples]
    assert [sample.labels for sample in samples if sample.value == 2] == [
        {"outcome": "unreachable"}
    ]


async def test_a_slow_peer_is_waited_for_until_it_freezes(rig, monkeypatch):
    near, far = await rig.process("a"), await rig.process("b")
    monkeypatch.setattr(reach, "_PING_EVERY_S", 0.01)
    pings, over, answer_hello = [], asyncio.Event(), reach.handshake.connect

    async def connect(*where):
        pings.append(where)
        if len(pings) == 5:
            monkeypatch.setattr(reach, "DEADLINE_S", 0.3)
        elif len(pings) > 5:
            await over.wait()
        return await answer_hello(*where)

    async def never(request):
        await over.wait()
        return web.Response()

    far.on_request = never
    monkeypatch.setattr(reach.handshake, "connect", connect)
    assert await rig.get(near, "b") == (502, "known") and len(pings) > 5
    over.set()


async def test_a_request_goes_on_but_never_round_nor_far(rig):
    a, *_ = [await rig.process(name) for name in "abcdef"]
    assert await rig.get(a, "b,c") == (200, "c")
    assert await rig.get(a, "b,c,d,e,f") == (502, "unknown")

    async def go_back(request):
        with pytest.raises(Unreachable) as failure:
            await rig.boards["b"].fleet.pass_on(request, "a")
        return web.Response(text=str(failure.value.is_known))

    rig.boards["b"].on_request = go_back
    assert await rig.get(a, "b") == (200, "False")


@pytest.mark.parametrize("name", ["z", "a.0", "a.x", "a.1.2", "a.99999", ".", "%00", "z.1"])
async def test_a_name_that_nobody_has_is_unknown(rig, name):
    assert await rig.get(await rig.process("a"), f"{name},x") == (502, "unknown")


@contextlib.contextmanager
def relayed():
    """The client's end and the peer's, with a relay between them."""
    with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as stack:
        outer = [stack.enter_context(socket.create_connection(server.getsockname())) for _ in "12"]
        inner = [server.accept()[0] for _ in outer]
        for each in (*outer, *inner):
            each.setblocking(False)
        joined = relay.Relay(*inner, b"")
        stack.callback(joined.reset)
        yield joined, outer


@pytest.mark.parametrize("side", [0, 1])
async def test_a_reset_on_one_side_resets_the_other(side):
    with relayed() as (_, ends):
        ends[side].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        ends[side].close()
        with pytest.raises(ConnectionResetError):
            await asyncio.get_running_loop().sock_recv(ends[1 - side], 1)


async def test_what_a_side_said_before_its_reset_arrives():
    with relayed() as (joined, (client, peer)):
        peer.send(b"audio")
        client.send(b"stop")
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.close()
        joined._copy(*reversed(joined._sockets))  # the audio comes first, and meets the reset
        assert await asyncio.get_running_loop().sock_recv(peer, 100) == b"stop"


async def test_a_relay_gives_up_on_a_side_that_reads_nothing(monkeypatch):
    monkeypatch.setattr(relay, "STALL_DEADLINE_S", 0.05)
    with relayed() as (joined, ends):
        with pytest.raises(ConnectionError):
            await asyncio.get_running_loop().sock_sendall(ends[1], bytes(64 << 20))
        await until(joined.ended.done)
