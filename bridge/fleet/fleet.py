"""Passes a request to the process that has its call, or that is to take it."""

import asyncio
import contextlib
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from bridge.carriers.base.peers import Unreachable
from bridge.fleet import handshake, proxy, siblings
from bridge.fleet.claims import Claims
from bridge.fleet.directory import Address, Directory
from bridge.fleet.link import Answer, Link, exchange
from bridge.fleet.passage import Gate, Passage, encode, passage_of, sealed
from bridge.fleet.reach import DEADLINE_S, Reach
from bridge.fleet.relay import Relay
from bridge.legs.call import Admission
from bridge.legs.machine import Machine, process_name
from bridge.legs.schedule import Schedule, timeout
from bridge.records.service import RecordService
from bridge.wire.upgrade import is_upgrade, take_socket

MAX_HOPS = 4
PROBE_EVERY_S = 5.0
_REMOVE_CLAIMS_EVERY_S = 600
_SHUNNED_S = 5  # for which a worker that could not be reached is given no new call
_DECLINED = 421

log = structlog.get_logger()


class Fleet:
    """This process's `Peers`. Serve its `routes` behind its `middleware`, then `start` it.

    A request that it passes on keeps its bytes, so the receiver authenticates it as any other.
    """

    def __init__(
        self, machine: Machine, server: Address, records: RecordService, admission: Admission
    ) -> None:
        self.machine, self.name = machine, machine.name
        self._admission = admission
        self._directory = Directory(machine, server, records)
        self._claims = Claims(machine, self._directory, records.database)
        self._reach, self._gate = Reach(machine, self._directory), Gate()
        self._relays: set[Relay] = set()
        self._schedule = Schedule(asyncio.get_running_loop(), _log_crash)
        self._placing: Counter[str] = Counter()  # calls that a worker may not be counting yet
        self._placed_at: dict[str, float] = {}
        self._shunned_until: dict[str, float] = {}
        self._out_of_reach: set[str] = set()

    # Its life.

    def routes(self) -> Sequence[web.RouteDef]:
        return [
            web.get(handshake.ROUTE, self._on_hello, allow_head=False),
            web.post("/fleet/joined", self._on_joined),
        ]

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._gate.check(request)
        return await handler(request)

    async def start(self, port: int, accept: Callable[[], web.RequestHandler]) -> None:
        """`accept` gives the HTTP server's protocol for one more connection."""
        machine = self.machine
        if machine.worker_count > 1:
            path = machine.socket_path(machine.worker)
            self._schedule.spawn(siblings.SiblingListener(path, self._gate, accept).serve())
        if self._directory.is_shared:
            self._schedule.spawn(self._directory.keep_current(port))
            await self._directory.look_again(DEADLINE_S)
            await asyncio.gather(*map(self._announce, self._remote_processes()))
            if machine.worker == 0:
                self._schedule.spawn(self._probe_nodes())
                self._schedule.spawn(self._remove_old_claims())

    async def drain(self, deadline_s: float) -> None:
        """Wait for the streams that pass through here to other nodes."""
        with contextlib.suppress(TimeoutError):
            async with timeout(deadline_s):
                while self._relays:
                    await asyncio.wait([relay.ended for relay in self._relays])

    async def stop(self) -> None:
        for relay in list(self._relays):
            relay.reset()
        self._schedule.close()
        await self._schedule.wait_closed(DEADLINE_S)
        self._claims.close()

    def health(self) -> str:
        if names := ", ".join(sorted(self._out_of_reach)):
            return f"running but out of reach: node {names}; check its server.host or peer_url"
        return "ok"

    # Who else there is.

    def siblings(self) -> list[str]:
        node, workers = self.machine.node, range(self.machine.worker_count)
        return [process_name(node, each) for each in workers if each != self.machine.worker]

    def processes(self) -> list[str]:
        """All others that are running, as far as is known. One may have died just now."""
        return self.siblings() + self._remote_processes()

    @property
    def relay_count(self) -> int:
        return len(self._relays)

    @staticmethod
    def is_from_peer(request: web.Request) -> bool:
        return bool(passage_of(request).via)

    # Requests.

    async def pass_on(self, request: web.Request, process: str) -> web.StreamResponse:
        return await self._pass_on(request, process, is_placed=False)

    async def find(self, request: web.Request, key: str) -> web.StreamResponse | None:
        if not self.is_from_peer(request) and (holder := await self._claims.holder(key)):
            with contextlib.suppress(Unreachable):
                return await self.pass_on(request, holder)
        return None

    async def claim(self, key: str) -> None:
        await self._claims.claim(key, self.name, replaces=True)

    async def place(self, request: web.Request, key: str = "") -> web.StreamResponse | None:
        passage = passage_of(request)
        if passage.is_placed:
            is_declined = self._admission.refusal_reason and not is_upgrade(request)
            return web.Response(status=_DECLINED) if is_declined else None
        tried = {*passage.via, *passage.without_call}
        passage.without_call.append(self.name)
        is_repeat = False
        while True:
            chosen = holder = self._least_loaded(tried)
            self._placing[chosen] += 1
            try:
                if key:
                    holder = await self._claims.claim(key, chosen, replaces=is_repeat)
                if holder == self.name:
                    return None
                answer = await self._pass_on(request, holder, is_placed=True)
                if answer.status != _DECLINED:
                    return answer
            except Unreachable:
                self._shunned_until[holder] = time.monotonic() + _SHUNNED_S
            finally:
                self._placing[chosen] -= 1
            tried.add(holder)
            is_repeat = True

    @contextlib.asynccontextmanager
    async def ask(
        self, process: str, method: str, path: str, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[Answer]:
        """Make a request of this process's own. Raises `Unreachable`, as reading its body can."""
        fields = {"Host": "bridge", **(headers or {})}.items()
        raw = [(name.encode(), text.encode(errors="surrogateescape")) for name, text in fields]
        link = await self._reach.connect(process)
        request = encode(method, path, raw, b"", sealed(Passage([self.name]), link.secret))
        with contextlib.ExitStack() as opened:
            opened.enter_context(link.connection)
            async with self._reach.watching(process):
                received = await self._send(link, request)
                answer = await Answer.parse(link.connection, received, method)
                opened.callback(answer.close)
            yield answer

    async def _pass_on(
        self, request: web.Request, process: str, *, is_placed: bool, moves_client: bool = False
    ) -> web.StreamResponse:
        passage = passage_of(request)
        if process == self.name or process in passage.without_call:
            raise Unreachable(is_known=True)
        if process in passage.via or len(passage.via) >= MAX_HOPS:
            raise Unreachable(is_known=False)
        body = await request.read()
        try:
            link = await self._reach.connect(process)
            onward = Passage([*passage.via, self.name], passage.without_call, is_placed)
            seal = sealed(onward, link.secret)
            copy = encode(request.method, request.raw_path, request.raw_headers, body, seal)
            with link.connection:
                if _is_sibling(link) and (moves_client or is_upgrade(request)):
                    return await self._hand_over(request, link, copy)
                return await self._forward(request, process, link, copy)
        except Unreachable as failure:
            if failure.is_known:
                passage.without_call.append(process)
            raise

    async def _hand_over(self, request: web.Request, link: Link, copy: bytes) -> web.Response:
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

    async def _forward(
        self, request: web.Request, process: str, link: Link, copy: bytes
    ) -> web.StreamResponse:
        with contextlib.ExitStack() as opened:
            async with self._reach.watching(process):
                received = await self._send(link, copy)
                if received.startswith(b"HTTP/1.1 101 "):
                    if _open_transport(request):
                        self._relay(take_socket(request), link.connection.dup(), received)
                    return web.Response()
                answer = await Answer.parse(link.connection, received, request.method)
                opened.callback(answer.close)
                if proxy.is_short(request, answer):
                    return await proxy.whole(answer)
            return await proxy.streamed(request, answer)

    @staticmethod
    async def _send(link: Link, request: bytes) -> bytes:
        if _is_sibling(link):
            siblings.begin(link)
        return await exchange(link.connection, request)

    def _relay(self, client: socket.socket, peer: socket.socket, for_client: bytes) -> None:
        self._relays.add(relay := Relay(client, peer, for_client))
        relay.ended.add_done_callback(lambda _: self._relays.discard(relay))

    def _least_loaded(self, tried: set[str]) -> str:
        """Among equals, the one that has waited longest. With no worker left, this one."""
        now, ranks = time.monotonic(), {}
        for worker, calls in self.machine.loads().items():
            name = process_name(self.machine.node, worker)
            if name not in tried and self._shunned_until.get(name, 0) < now:
                ranks[name] = calls + self._placing[name], self._placed_at.get(name, 0)
        chosen = min(ranks, key=ranks.__getitem__, default=self.name)
        self._placed_at[chosen] = now
        return chosen

    # The other nodes.

    def _remote_processes(self) -> list[str]:
        return [name for node in self._directory.others.values() for name in node.running]

    async def _on_hello(self, request: web.Request) -> web.StreamResponse:
        process = request.match_info["process"]
        if process == self.name and (own := self._directory.nodes.get(self.machine.node)):
            return handshake.answer(request, own, self._gate)
        if process in self.siblings():
            with contextlib.suppress(Unreachable):
                return await self._pass_on(request, process, is_placed=False, moves_client=True)
        raise web.HTTPNotFound

    async def _on_joined(self, request: web.Request) -> web.Response:
        if not self.is_from_peer(request):
            raise web.HTTPNotFound
        await self._directory.look_again(DEADLINE_S / 2)
        return web.Response(status=204)

    async def _announce(self, process: str) -> None:
        with contextlib.suppress(Unreachable):
            async with self.ask(process, "POST", "/fleet/joined"):
                pass

    async def _probe_nodes(self) -> None:
        """It takes two failures in a row, since a node that starts has its name before its port."""
        failed: set[str] = set()
        while True:
            await asyncio.sleep(PROBE_EVERY_S)
            nodes = self._directory.others
            probes = (self._reach.is_up(node.running[0]) for node in nodes.values())
            are_up = await asyncio.gather(*probes)
            failing = {name for name, is_up in zip(nodes, are_up, strict=True) if not is_up}
            for name in failing & failed - self._out_of_reach:
                log.error("a running node is out of reach", node=name, url=nodes[name].url)
            self._out_of_reach, failed = failing & failed, failing

    async def _remove_old_claims(self) -> None:
        while True:
            await asyncio.sleep(_REMOVE_CLAIMS_EVERY_S)
            await self._claims.remove_old()


def _log_crash(error: BaseException) -> None:
    log.error("the fleet crashed", exc_info=error)


def _is_sibling(link: Link) -> bool:
    return link.connection.family == socket.AF_UNIX


def _open_transport(request: web.Request) -> asyncio.Transport | None:
    transport = request.transport
    return transport if transport and not transport.is_closing() else None
