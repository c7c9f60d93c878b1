"""Carries a request to a process that is known by name, and its answer back."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterable, Mapping

import structlog
from aiohttp import web

from bridge.carriers.base.peers import Unreachable
from bridge.fleet import proxy, siblings
from bridge.fleet.link import Answer, Link, exchange
from bridge.fleet.passage import HEADER, Passage, Purpose, encode, passage_of, sealed
from bridge.fleet.reach import DEADLINE_S, Reach
from bridge.fleet.relay import Relay
from bridge.legs.schedule import timeout
from bridge.wire.outgoing import ConnectFailed
from bridge.wire.upgrade import is_upgrade, take_socket
from bridge.wire.websocket import WebSocket

MAX_HOPS = 4
_ASK_DEADLINE_S = 5

log = structlog.get_logger()


class Courier:
    """Raises `Unreachable` if the process does not answer, and the request can still be answered.

    A request that it passes on keeps its bytes, so the receiver authenticates it as any other.
    """

    def __init__(self, name: str, reach: Reach) -> None:
        self._name, self._reach = name, reach
        self.relays: set[Relay] = set()
        self.outcomes = {"delivered": 0, "unreachable": 0}  # of `pass_on`

    async def pass_on(
        self, request: web.Request, process: str, purpose: Purpose
    ) -> web.StreamResponse:
        passage = passage_of(request)
        if process == self._name or process in passage.without_call:
            raise Unreachable(is_known=True)
        if process in passage.via or len(passage.via) >= MAX_HOPS:
            raise Unreachable(is_known=False)
        body = await request.read()
        try:
            link = await self._reach.connect(process)
            onward = Passage([*passage.via, self._name], passage.without_call, purpose)
            seal = sealed(onward, link.secret)
            copy = encode(request.method, request.raw_path, request.raw_headers, body, seal)
            with link.connection:
                if link.is_sibling and (purpose is Purpose.HELLO or is_upgrade(request)):
                    answer: web.StreamResponse = await _hand_over(request, link, copy)
                else:
                    answer = await self._forward(request, process, link, copy)
        except Unreachable as failure:
            if failure.is_known:
                passage.without_call.append(process)
                self.outcomes["unreachable"] += 1
                log.debug("a request could not be passed on", to=process)
            raise
        if purpose is not Purpose.HELLO:  # the other node counts the request that follows it
            self.outcomes["delivered"] += 1
        return answer

    @contextlib.asynccontextmanager
    async def ask(
        self,
        process: str,
        method: str,
        path: str,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
    ) -> AsyncIterator[Answer]:
        """Make a request of this process's own."""
        fields = {"Host": "bridge", **(headers or {})}.items()
        raw = [(name.encode(), text.encode(errors="surrogateescape")) for name, text in fields]
        link = await self._reach.connect(process)
        request = encode(method, path, raw, body, sealed(Passage([self._name]), link.secret))
        with contextlib.ExitStack() as opened:
            opened.enter_context(link.connection)
            async with self._reach.watching(process):
                answer = await Answer.parse(link.connection, await _send(link, request), method)
                opened.callback(answer.close)
            yield answer

    async def ask_each(
        self,
        processes: Iterable[str],
        method: str,
        path: str,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
        deadline_s: float = _ASK_DEADLINE_S,
    ) -> dict[str, bytes]:
        """The answers, by process, of those that gave a 200 in time."""
        answers = {}

        async def ask_one(process: str) -> None:
            with contextlib.suppress(Unreachable, TimeoutError):
                asking = self.ask(process, method, path, headers, body)
                async with timeout(deadline_s), asking as answer:
                    if answer.status == 200:
                        answers[process] = await answer.read()

        await asyncio.gather(*map(ask_one, processes))
        return answers

    async def ask_all(self, processes: Iterable[str], path: str, body: bytes = b"") -> list[bytes]:
        """Post to a route `for_peers`. Returns the answers of those that gave one in time."""
        return list((await self.ask_each(processes, "POST", path, body=body)).values())

    async def open_again(self, request: web.Request, process: str, client: WebSocket) -> None:
        """Open a WebSocket like one that this process has already accepted."""
        via = [*passage_of(request).via, self._name]
        if len(via) > MAX_HOPS:
            raise Unreachable(is_known=False)
        link = await self._reach.connect(process)
        headers = {HEADER: sealed(Passage(via, purpose=Purpose.PLACE), link.secret)}
        headers["Authorization"] = request.headers.get("Authorization", "")
        with link.connection:
            try:
                async with timeout(DEADLINE_S):
                    over = siblings.as_tcp(link) if link.is_sibling else link.connection.dup()
                    url = f"ws://bridge{request.rel_url.raw_path}"
                    await client.connect(url, headers, use_proxy=False, over=over)
            except OSError, ConnectFailed:
                raise Unreachable(is_known=True) from None

    async def _forward(
        self, request: web.Request, process: str, link: Link, copy: bytes
    ) -> web.StreamResponse:
        with contextlib.ExitStack() as opened:
            async with self._reach.watching(process):
                received = await _send(link, copy)
                if received.startswith(b"HTTP/1.1 101 "):
                    if _open_transport(request):
                        self._relay(take_socket(request), link.connection.dup(), received)
                    return web.Response()
                answer = await Answer.parse(link.connection, received, request.method)
                opened.callback(answer.close)
                if proxy.is_short(request, answer):
                    return await proxy.whole(answer)
            return await proxy.streamed(request, answer)

    def _relay(self, client: socket.socket, peer: socket.socket, for_client: bytes) -> None:
        self.relays.add(relay := Relay(client, peer, for_client))
        relay.ended.add_done_callback(lambda _: self.relays.discard(relay))


async def _hand_over(request: web.Request, link: Link, copy: bytes) -> web.Response:
    """The sibling gets the client's own connection, and this process is out of the way."""
    if transport := _open_transport(request):
        try:
            siblings.begin(link, transport.get_extra_info("socket").fileno())
        except OSError:
            raise Unreachable(is_known=True) from None
        transport.abort()
        with contextlib.suppress(OSError):
            async with timeout(DEADLINE_S):
                await asyncio.get_running_loop().sock_sendall(link.connection, copy)
    return web.Response()


async def _send(link: Link, request: bytes) -> bytes:
    if link.is_sibling:
        siblings.begin(link)
    return await exchange(link.connection, request)


def _open_transport(request: web.Request) -> asyncio.Transport | None:
    transport = request.transport
    return transport if transport and not transport.is_closing() else None
