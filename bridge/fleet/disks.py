"""Recordings that lie on another node's disk."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import batched, chain

import msgspec
from aiohttp import web

from bridge.fleet.courier import Courier
from bridge.fleet.directory import Directory
from bridge.fleet.passage import for_peers
from bridge.legs.machine import split_name
from bridge.records import left_recordings
from bridge.records.backend import StoreError
from bridge.records.database import Database, OtherDisks
from bridge.records.periodic import repeat
from bridge.records.schema import Row

ERASE_EVERY_S = 60.0  # for deletions of which this node was not told
_NAMES_AT_ONCE = 500  # so that they fit in a request's body


class Disks(OtherDisks):
    """Asks other nodes about the recordings on their disks, and answers them about this one's."""

    def __init__(
        self, node: str, database: Database, directory: Directory, courier: Courier
    ) -> None:
        self._node, self._database = node, database
        self._directory, self._courier = directory, courier

    def routes(self) -> Sequence[web.RouteDef]:
        return [
            for_peers("/fleet/playable", self._on_playable),
            for_peers("/fleet/erase", self._on_erase),
        ]

    def process_with_disk_of(self, process: str) -> str | None:
        """A running process that has the same disk as that one, if it is another node's."""
        node = self._directory.others.get(split_name(process)[0])
        return node.running[0] if node else None

    async def playable(self, rows: Sequence[Row]) -> set[str]:
        by_process = defaultdict[str, list[str]](list)
        for row in rows:
            if row["recording"] and (process := self.process_with_disk_of(row["node"])):
                by_process[process].append(row["recording"])
        questions = (
            self._courier.ask_all([process], "/fleet/playable", msgspec.json.encode(some))
            for process, names in by_process.items()
            for some in batched(names, _NAMES_AT_ONCE, strict=False)
        )
        answers = chain.from_iterable(await asyncio.gather(*questions))
        return {name for answer in answers for name in msgspec.json.decode(answer)}

    async def erase(self) -> None:
        if nodes := await self._database.maintain(left_recordings.nodes_with_any):
            await self._erase_own()
            processes = filter(None, map(self.process_with_disk_of, nodes))
            await self._courier.ask_all(processes, "/fleet/erase")

    async def keep_erasing(self) -> None:
        await repeat(self._erase_own, ERASE_EVERY_S)

    async def _on_playable(self, body: bytes) -> bytes:
        return msgspec.json.encode(await self._database.audio.playable(msgspec.json.decode(body)))

    async def _on_erase(self, body: bytes) -> bytes:
        await self._erase_own()
        return b""

    async def _erase_own(self) -> None:
        with contextlib.suppress(StoreError, TimeoutError):  # the records report it
            await left_recordings.erase(self._database, self._node)
