"""Makes sure that only one process at a time writes records under a node's name."""

import asyncio

import structlog

from bridge.records import writing
from bridge.records.backend import StoreError
from bridge.records.database import Database

_ATTEMPTS, _ATTEMPT_PAUSE_S = 10, 0.1  # a process that was just killed may still hold the lock
_RENEWALS_TO_WAIT = 2

log = structlog.get_logger()


class NodeNameTaken(Exception):
    """Another running process has this node's name."""


class NodeName:
    """The lock on a node's name. Call `acquire` at start, and `renew` every few seconds.

    Only while `is_held` may the process end the calls that are open under that name. `is_taken`
    means that another process has it. Neither is true while the database is out of reach.
    """

    def __init__(self, database: Database, name: str) -> None:
        self._database, self.name = database, name
        self.is_held = self.is_taken = self._was_held = False
        self._renewals_to_wait = _RENEWALS_TO_WAIT

    async def acquire(self) -> None:
        try:
            for _ in range(_ATTEMPTS):
                self.is_held = await self._database.lock_name(self.name)
                if self.is_held:
                    break
                await asyncio.sleep(_ATTEMPT_PAUSE_S)
        except StoreError:  # the writer reports it
            self.is_held = self.is_taken = False
            self._renewals_to_wait = _RENEWALS_TO_WAIT
        else:
            self.is_taken = not self.is_held
            self._was_held |= self.is_held

    async def renew(self) -> None:
        """After an outage, a process that never had the name waits, so its holder gets it first."""
        if self._renewals_to_wait and not self._was_held:
            await self._database.read(writing.ping)
            self._renewals_to_wait -= 1
            return
        was_taken = self.is_taken
        await self.acquire()
        if self.is_taken and not was_taken:
            log.error("another process has this node's name; change server.node", node=self.name)
