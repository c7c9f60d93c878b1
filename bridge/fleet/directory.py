"""Where the other nodes listen, as the shared database last said."""

import asyncio
import contextlib
import secrets
from dataclasses import dataclass, field
from typing import Protocol

import sqlalchemy as sa
from yarl import URL

from bridge.legs.machine import Machine, process_name
from bridge.records.backend import StoreError
from bridge.records.nodes import nodes
from bridge.records.schema import now_us
from bridge.records.service import RecordService
from bridge.records.writing import upsert

READ_EVERY_S = 5.0
FORGET_AFTER_US = 86_400_000_000
_SEEN_EVERY_US = 3_600_000_000
_REST_S = 0.02  # between reads, as anyone can ask for a node that does not exist


class Address(Protocol):
    """The keys of `[server]` that say where this node listens."""

    @property
    def host(self) -> str: ...

    @property
    def peer_url(self) -> str | None: ...


@dataclass(frozen=True)
class Node:
    url: str
    key: str = field(repr=False)
    running: tuple[str, ...] = ()  # its processes that hold their name's lock


class Directory:
    """Keeps this node's row in the database, and a copy of all rows in `nodes`.

    The copy outlasts any outage. With records off it stays empty.
    """

    def __init__(self, machine: Machine, server: Address, records: RecordService) -> None:
        self.is_shared = records.policy.settings.enabled
        self.nodes: dict[str, Node] = {}
        self._machine, self._server = machine, server
        self._records, self._database = records, records.database
        self._port = 0
        self._loop = asyncio.get_running_loop()
        self._wanted = asyncio.Event()
        self._next_read = asyncio.Event()  # set once a read that has yet to begin is over
        self._reading_since: float | None = None

    @property
    def others(self) -> dict[str, Node]:
        """The other nodes that are running."""
        nodes = self.nodes.items()
        return {name: node for name, node in nodes if node.running and name != self._machine.node}

    async def look_again(self, deadline_s: float) -> None:
        """Read the table now. If a read is under way, the deadline counts from its start."""
        if self._reading_since is not None:
            deadline_s -= self._loop.time() - self._reading_since
        if self.is_shared and deadline_s > 0:
            self._wanted.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._next_read.wait(), deadline_s)

    async def keep_current(self, port: int) -> None:
        self._port = port
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), READ_EVERY_S)
            self._wanted.clear()
            read, self._next_read = self._next_read, asyncio.Event()
            self._reading_since = self._loop.time()
            with contextlib.suppress(StoreError):  # the records report it
                self.nodes = await self._database.locate(self._register_and_read)
            self._reading_since = None
            read.set()
            await asyncio.sleep(_REST_S)

    def _register_and_read(self, db: sa.Connection) -> dict[str, Node]:
        if self._records.holds_name:  # else the row is another's
            self._register(db)
        rows = db.execute(nodes.select()).all()
        processes = {
            row.name: [process_name(row.name, worker) for worker in range(row.worker_count)]
            for row in rows
        }
        wanted = [name for names in processes.values() for name in names]
        running = self._database.backend.locked_names(db, wanted)
        found = {}
        for row in rows:
            node = Node(row.url, row.key, tuple(filter(running.__contains__, processes[row.name])))
            if node.running or row.seen_us > now_us() - FORGET_AFTER_US:
                found[row.name] = node
            else:
                db.execute(nodes.delete().filter_by(name=row.name, seen_us=row.seen_us))
        return found

    def _register(self, db: sa.Connection) -> None:
        """A node keeps its key, so that the others' copies still serve after it has restarted."""
        name = self._machine.node
        row = {"name": name, "url": self._url(db), "worker_count": self._machine.worker_count}
        is_recent = nodes.c.seen_us > now_us() - _SEEN_EVERY_US
        if not db.execute(nodes.select().filter_by(**row).where(is_recent)).first():
            key = own.key if (own := self.nodes.get(name)) else secrets.token_hex(32)
            statement = upsert(db.dialect.name, nodes, ("name",), "url", "worker_count", "seen_us")
            db.execute(statement, row | {"key": key, "seen_us": now_us()})

    def _url(self, db: sa.Connection) -> str:
        if self._server.peer_url:
            return self._server.peer_url
        host = self._server.host
        if loopback := {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host):
            local = self._database.backend.local_address(db)
            # A listener on every address takes only those of its own family.
            host = local if local and (":" in local) == (":" in loopback) else loopback
        return str(URL.build(scheme="http", host=host, port=self._port))
