"""What this process and the others tell each other about themselves."""

import asyncio
from collections.abc import Sequence

import msgspec
import structlog
from aiohttp import web

from bridge.fleet.courier import Courier
from bridge.fleet.directory import Directory, Node
from bridge.fleet.passage import for_peers
from bridge.fleet.reach import DEADLINE_S, Reach
from bridge.legs.machine import Machine, process_name
from bridge.records.orphans import OtherProcesses

PROBE_EVERY_S = 5.0

log = structlog.get_logger()


class Neighbours(OtherProcesses):
    """Makes a process that starts known to the others, and notices nodes that are out of reach."""

    def __init__(
        self, machine: Machine, directory: Directory, reach: Reach, courier: Courier
    ) -> None:
        self._machine, self._directory = machine, directory
        self._reach, self._courier = reach, courier
        self._out_of_reach: set[str] = set()

    def routes(self) -> Sequence[web.RouteDef]:
        return [for_peers("/fleet/joined", self._on_joined), for_peers("/fleet/nodes", self._copy)]

    def siblings(self) -> list[str]:
        node, workers = self._machine.node, range(self._machine.worker_count)
        return [process_name(node, each) for each in workers if each != self._machine.worker]

    def on_other_nodes(self) -> list[str]:
        return [name for node in self._directory.others.values() for name in node.running]

    def any_is_running(self) -> bool:
        return self._machine.worker_count > 1 or bool(self._directory.others)

    async def answers(self, process: str) -> bool:
        return await self._reach.is_up(process)

    def health(self) -> str:
        if names := ", ".join(sorted(self._out_of_reach)):
            return f"running but out of reach: node {names}; check its server.host or peer_url"
        return "ok"

    async def join(self) -> None:
        """A worker that is replaced while the database is down learns the nodes from a sibling."""
        await self._directory.look_again(DEADLINE_S)
        if self._directory.nodes:
            await self._courier.ask_all(self.on_other_nodes(), "/fleet/joined")
            return
        for copy in await self._courier.ask_all(self.siblings(), "/fleet/nodes"):
            nodes = msgspec.json.decode(copy, type=dict[str, Node])
            self._directory.nodes = nodes | self._directory.nodes

    async def keep_probing(self) -> None:
        """Reports two failures in a row, as a node locks its name before it opens its port."""
        failed: set[str] = set()
        while True:
            await asyncio.sleep(PROBE_EVERY_S)
            nodes = self._directory.others
            probes = (self._reach.is_up(node.running[0]) for node in nodes.values())
            are_up = await asyncio.gather(*probes)
            failing = {name for name, is_up in zip(nodes, are_up, strict=True) if not is_up}
            for name in (failing & failed) - self._out_of_reach:
                log.error("a running node is out of reach", node=name, url=nodes[name].url)
            self._out_of_reach, failed = failing & failed, failing

    async def _on_joined(self, body: bytes) -> bytes:
        await self._directory.look_again(DEADLINE_S / 2)
        return b""

    async def _copy(self, body: bytes) -> bytes:
        return msgspec.json.encode(self._directory.nodes)
