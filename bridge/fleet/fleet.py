"""Passes a request to the process that has its call, or that is to take it."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bridge.carriers.base.peers import Unreachable
from bridge.fleet import handshake
from bridge.fleet.claims import Claims
from bridge.fleet.courier import Courier
from bridge.fleet.directory import Address, Directory
from bridge.fleet.disks import Disks
from bridge.fleet.neighbours import Neighbours
from bridge.fleet.passage import Gate, Purpose, passage_of
from bridge.fleet.reach import DEADLINE_S, Reach
from bridge.fleet.siblings import SiblingListener
from bridge.legs.call import Admission
from bridge.legs.machine import Machine, process_name, split_name
from bridge.legs.schedule import Schedule, timeout
from bridge.records.service import RecordService
from bridge.wire.upgrade import is_upgrade
from bridge.wire.websocket import WebSocket

_DECLINED = 421  # Misdirected Request: the sender is to find another process


class Fleet(Collector):
    """This process's `Peers`. Serve its `routes` behind its `middleware`, `start` and `join`."""

    def __init__(
        self, machine: Machine, server: Address, records: RecordService, admission: Admission
    ) -> None:
        self.machine, self.name, self._admission = machine, machine.name, admission
        self._directory = directory = Directory(machine, server, records)
        reach = Reach(machine, directory)
        self._courier = courier = Courier(self.name, reach)
        self._neighbours = Neighbours(machine, directory, reach, courier)
        self._claims = Claims(machine, directory, records.database, courier)
        self._disks = Disks(machine.node, records.database, directory, courier)
        records.database.other_disks, records.others = self._disks, self._neighbours
        self._gate = Gate()
        self._schedule = Schedule(asyncio.get_running_loop())
        self._placing: Counter[str] = Counter()  # calls that a worker may not be counting yet
        self._placed_at: dict[str, float] = {}
        self.ask, self.ask_each = courier.ask, courier.ask_each
        self.health, self.siblings = self._neighbours.health, self._neighbours.siblings

    def routes(self) -> Sequence[web.RouteDef]:
        hello = web.get(handshake.ROUTE, self._on_hello, allow_head=False)
        return [hello, *self._neighbours.routes(), *self._claims.routes(), *self._disks.routes()]

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._gate.check(request)
        return await handler(request)

    def start(self, port: int, accept: Callable[[], web.RequestHandler]) -> None:
        """`accept` gives the HTTP server's protocol for one more connection."""
        machine, spawn = self.machine, self._schedule.spawn
        if machine.worker_count > 1:
            spawn(SiblingListener(machine.socket_path(machine.worker), self._gate, accept).serve())
        if self._directory.is_shared:
            spawn(self._directory.keep_current(port))

    async def join(self) -> None:
        """Make this process known. Call it once it can answer all that the others may send."""
        if self._directory.is_shared:
            await self._neighbours.join()
            if self.machine.worker == 0:
                self._schedule.spawn(self._neighbours.keep_probing())
                self._schedule.spawn(self._claims.keep_removing_old())
                self._schedule.spawn(self._disks.keep_erasing())

    async def drain(self, deadline_s: float) -> None:
        """Wait for the streams that pass through here to other nodes."""
        with contextlib.suppress(TimeoutError):
            async with timeout(deadline_s):
                while self._courier.relays:
                    await asyncio.wait([relay.ended for relay in self._courier.relays])

    async def stop(self) -> None:
        for relay in list(self._courier.relays):
            relay.reset()
        self._schedule.close()
        await self._schedule.wait_closed(DEADLINE_S)

    def processes(self) -> list[str]:
        """All others that are running, as far as is known. One may have died just now."""
        return self.siblings() + self._neighbours.on_other_nodes()

    @property
    def relay_count(self) -> int:
        return len(self._courier.relays)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "callbridge_relayed_streams", "Streams that go on to another node", self.relay_count
        )
        passed = CounterMetricFamily(
            "callbridge_passed_requests", "Requests for another process", labels=["outcome"]
        )
        for outcome, count in self._courier.outcomes.items():
            passed.add_metric([outcome], count)
        yield passed

    @staticmethod
    def is_from_peer(request: web.Request) -> bool:
        return bool(passage_of(request).via)

    async def pass_on(self, request: web.Request, process: str) -> web.StreamResponse:
        return await self._courier.pass_on(request, process, Purpose.ANSWER)

    async def pass_to_disk(self, request: web.Request, process: str) -> web.StreamResponse | None:
        """Have another node answer from that process's disk. None if no such node does."""
        if not self.is_from_peer(request) and (other := self._disks.process_with_disk_of(process)):
            with contextlib.suppress(Unreachable):
                return await self.pass_on(request, other)
        return None

    async def claim(self, key: str) -> None:
        await self._claims.claim(key, self.name, replaces=True)

    async def find(self, request: web.Request, key: str) -> web.StreamResponse | None:
        if not self.is_from_peer(request) and (holder := await self._claims.holder(key)):
            with contextlib.suppress(Unreachable):
                answer = await self._courier.pass_on(request, holder, Purpose.FIND)
                return None if answer.status == _DECLINED else answer
        return None

    async def follow(self, request: web.Request, key: str, client: WebSocket) -> bool:
        if (holder := await self._claims.holder(key)) and holder != self.name:
            with contextlib.suppress(Unreachable):
                await self._courier.open_again(request, holder, client)
                return True
        return False

    async def place(self, request: web.Request, key: str = "") -> web.StreamResponse | None:
        passage = passage_of(request)
        if passage.purpose is Purpose.PLACE:
            # A WebSocket is never declined: its sender has given the connection away.
            is_declined = self._admission.refusal_reason and not is_upgrade(request)
            return web.Response(status=_DECLINED) if is_declined else None
        if passage.purpose is Purpose.FIND and split_name(passage.via[-1])[0] != self.machine.node:
            return web.Response(status=_DECLINED)  # a new call stays where the balancer put it
        passage.without_call.append(self.name)
        tried: set[str] = set()
        while True:
            chosen = holder = self._least_loaded(tried | set(passage.via))
            self._placing[chosen] += 1
            try:
                if key:
                    holder = await self._claims.claim(key, chosen, replaces=bool(tried))
                if holder == self.name:
                    return None
                with contextlib.suppress(Unreachable):
                    answer = await self._courier.pass_on(request, holder, Purpose.PLACE)
                    if answer.status != _DECLINED:
                        return answer
            finally:
                self._placing[chosen] -= 1
            tried.add(holder)

    def _least_loaded(self, excluded: set[str]) -> str:
        """Among equals, the one that has waited longest. With no worker left, this one."""
        ranks = {
            name: (calls + self._placing[name], self._placed_at.get(name, 0))
            for worker, calls in self.machine.loads().items()
            if (name := process_name(self.machine.node, worker)) not in excluded
        }
        chosen = min(ranks, key=ranks.__getitem__, default=self.name)
        self._placed_at[chosen] = time.monotonic()
        return chosen

    async def _on_hello(self, request: web.Request) -> web.StreamResponse:
        process = request.match_info["process"]
        if process == self.name:
            if self.machine.node not in self._directory.nodes:  # it has only just started
                await self._directory.look_again(DEADLINE_S / 2)
            if own := self._directory.nodes.get(self.machine.node):
                return handshake.answer(request, own, self._gate)
        if process in self.siblings():
            with contextlib.suppress(Unreachable):
                return await self._courier.pass_on(request, process, Purpose.HELLO)
        raise web.HTTPNotFound
