"""Connects to a process by its name, or says within a second that it cannot be reached."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator

from cachetools import TTLCache

from bridge.carriers.base.peers import Unreachable
from bridge.fleet import handshake, siblings
from bridge.fleet.directory import Directory
from bridge.fleet.link import Link
from bridge.legs.machine import Machine, split_name
from bridge.legs.schedule import timeout

DEADLINE_S = 1.0
_NEXT_ATTEMPT_S = 0.3
_ATTEMPTS = 3
_FAILED_FOR_S = 1  # for this long after a failure, make one attempt only
_MAX_FAILED = 1000
_PING_EVERY_S = 0.25
_PROCESS_NAME = re.compile(r"[^.]+(\.[1-9][0-9]{0,3})?")


class Reach:
    """Opens a `Link`: to a sibling by its Unix socket, and to another node by the handshake."""

    def __init__(self, machine: Machine, directory: Directory) -> None:
        self._machine, self._directory = machine, directory
        self._lately_failed: TTLCache[str, None] = TTLCache(_MAX_FAILED, _FAILED_FOR_S)

    async def connect(self, process: str) -> Link:
        """Raises `Unreachable`."""
        if not _PROCESS_NAME.fullmatch(process):  # it may come from any URL
            raise Unreachable(is_known=False)
        node, worker = split_name(process)
        is_sibling = node == self._machine.node
        with contextlib.suppress(OSError):
            async with timeout(DEADLINE_S):
                if not is_sibling:
                    return await self._connect_to_node(node, process)
                if worker < self._machine.worker_count:
                    return await siblings.connect(self._machine.socket_path(worker))
        raise Unreachable(is_known=is_sibling or node in self._directory.nodes)

    async def is_up(self, process: str) -> bool:
        try:
            (await self.connect(process)).connection.close()
        except Unreachable:
            return False
        return True

    @contextlib.asynccontextmanager
    async def watching(self, process: str) -> AsyncIterator[None]:
        """Wait for a slow process, but raise `Unreachable` for one that dies or freezes."""

        async def watch() -> None:
            await asyncio.sleep(_PING_EVERY_S)
            while await self.is_up(process):  # noqa: ASYNC110
                await asyncio.sleep(_PING_EVERY_S)
            deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(watch())
                try:
                    yield
                finally:
                    watcher.cancel()
        except OSError:
            raise Unreachable(is_known=True) from None

    async def _connect_to_node(self, node: str, process: str) -> Link:
        """Attempts overlap: the node may have moved, or one may have met a frozen worker."""

        async def attempt(number: int) -> Link:
            if number == 1:
                await self._directory.look_again(_NEXT_ATTEMPT_S)
            if (found := self._directory.nodes.get(node)) is None:
                raise ConnectionError("it has been removed")
            return await handshake.connect(found, process)

        if node not in self._directory.nodes:
            await self._directory.look_again(DEADLINE_S)
        if node not in self._directory.nodes:
            raise ConnectionError("there is no such node")
        attempts: list[asyncio.Task[Link]] = []
        winner = None
        try:
            while winner is None:
                is_refused = bool(attempts) and all(each.done() for each in attempts)
                if is_refused and process in self._lately_failed:
                    raise ConnectionError("it is still down")
                if len(attempts) < _ATTEMPTS:
                    attempts.append(asyncio.create_task(attempt(len(attempts))))
                if not (pending := [each for each in attempts if not each.done()]):
                    self._lately_failed[process] = None
                    raise ConnectionError("every attempt failed")
                await asyncio.wait(
                    pending, timeout=_NEXT_ATTEMPT_S, return_when=asyncio.FIRST_COMPLETED
                )
                winner = next(filter(_has_connected, attempts), None)
            return winner.result()
        finally:
            for each in attempts:
                if not each.cancel() and _has_connected(each) and each is not winner:
                    each.result().connection.close()


def _has_connected(attempt: asyncio.Task[Link]) -> bool:
    return attempt.done() and attempt.exception() is None
