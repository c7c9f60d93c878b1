"""Which process took which call, for the requests whose URL does not say."""

import asyncio
import contextlib
import fcntl
import hashlib
import mmap
import os
import struct
import time
import weakref
from collections.abc import AsyncIterator, Sequence

import sqlalchemy as sa
from aiohttp import web

from bridge.fleet.courier import Courier
from bridge.fleet.directory import Directory
from bridge.fleet.passage import for_peers
from bridge.legs.machine import Machine, process_name, split_name
from bridge.legs.schedule import timeout
from bridge.records.backend import StoreError
from bridge.records.database import Database
from bridge.records.periodic import repeat
from bridge.records.schema import metadata, now_us
from bridge.records.writing import upsert

KEEP_US = 6 * 3_600_000_000
REMOVE_EVERY_S = 600.0
DATABASE_DEADLINE_S = 0.3  # a caller is waiting
_DATABASE_PAUSE_S = 2.0  # after it has failed
_REMOVED_AT_ONCE = 10_000
_SLOTS_PER_WORKER = 8192
_LOCK_ATTEMPTS, _LOCK_PAUSE_S = 20, 0.002
_DIGEST_BYTES = 14
_SLOT = struct.Struct(f"{_DIGEST_BYTES}sH")  # a digest and a worker
_COUNT = struct.Struct("Q")

claims = sa.Table(
    "claims",
    metadata,
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("process", sa.Text),
    sa.Column("claimed_us", sa.BigInteger),
)


class _Ring:
    """The newest claims of one node, in a file that its workers map. It outlives any of them."""

    def __init__(self, machine: Machine) -> None:
        self._slot_count = _SLOTS_PER_WORKER * machine.worker_count
        size = _COUNT.size + self._slot_count * _SLOT.size
        self._descriptor = -1  # a lone process needs no file
        if machine.worker_count > 1:
            path = machine.socket_path(0).with_name("claims")
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            weakref.finalize(self, os.close, self._descriptor)
            os.ftruncate(self._descriptor, size)
        self._memory = mmap.mmap(self._descriptor, size)

    def get(self, digest: bytes) -> int | None:
        at = self._memory.find(digest, _COUNT.size)
        return None if at < 0 else int(_SLOT.unpack_from(self._memory, at)[1])

    async def put(self, digest: bytes, worker: int, *, replaces: bool) -> int:
        async with self._locked():
            if (at := self._memory.find(digest, _COUNT.size)) < 0:
                (count,) = _COUNT.unpack_from(self._memory)
                _COUNT.pack_into(self._memory, 0, count + 1)
                at = _COUNT.size + count % self._slot_count * _SLOT.size
            elif not replaces:
                worker = _SLOT.unpack_from(self._memory, at)[1]
            _SLOT.pack_into(self._memory, at, digest, worker)
        return worker

    @contextlib.asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        """Goes ahead without the lock if need be, as its holder may have been frozen."""
        if self._descriptor < 0:
            yield
            return
        for _ in range(_LOCK_ATTEMPTS):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(_LOCK_PAUSE_S)
        try:
            yield
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)


class Claims:
    """Maps a key, such as a carrier's id for a call, to a process. The first to claim it wins.

    Workers agree through shared memory, and nodes through the database. While that fails or is
    slow, two nodes may both win, and `holder` asks each node for its own claims.
    """

    def __init__(
        self, machine: Machine, directory: Directory, database: Database, courier: Courier
    ) -> None:
        self._node, self._directory = machine.node, directory
        self._database, self._courier = database, courier
        self._ring = _Ring(machine)
        self._paused_until = 0.0

    def routes(self) -> Sequence[web.RouteDef]:
        return [for_peers("/fleet/holder", self._own_holder)]

    async def holder(self, key: str) -> str | None:
        digest = _digest(key)
        answers = [await self._own_holder(digest)]
        try:
            if process := await self._run(
                sa.select(claims.c.process).filter_by(digest=digest.hex())
            ):
                return process
        except StoreError:
            if not any(answers):
                others = (node.running[0] for node in self._directory.others.values())
                answers = await self._courier.ask_all(others, "/fleet/holder", digest)
        return next((answer.decode() for answer in answers if answer), None)

    async def claim(self, key: str, process: str, *, replaces: bool = False) -> str:
        """Claim it for a worker of this node. Returns the holder."""
        digest = _digest(key)
        worker = await self._ring.put(digest, split_name(process)[1], replaces=replaces)
        process = process_name(self._node, worker)
        if self._directory.others:
            changing = ("claimed_us", "process") if replaces else ("claimed_us",)
            dialect = "sqlite" if self._database.sqlite else "postgresql"
            statement = upsert(dialect, claims, ("digest",), *changing)
            statement = statement.values(digest=digest.hex(), process=process, claimed_us=now_us())
            with contextlib.suppress(StoreError):
                return await self._run(statement.returning(claims.c.process)) or process
        return process

    async def keep_removing_old(self) -> None:
        await repeat(self._remove_old, REMOVE_EVERY_S)

    async def _remove_old(self) -> None:
        while await self._database.maintain(_remove_some_old):
            pass

    async def _own_holder(self, digest: bytes) -> bytes:
        worker = self._ring.get(digest)
        return b"" if worker is None else process_name(self._node, worker).encode()

    async def _run(self, statement: sa.Executable) -> str | None:
        """Raises `StoreError`. A node that is alone has no need of the database."""
        if not self._directory.others:
            return None
        if time.monotonic() >= self._paused_until:
            with contextlib.suppress(StoreError, TimeoutError):
                async with timeout(DATABASE_DEADLINE_S):
                    found: str | None = await self._database.locate(lambda db: db.scalar(statement))
                    return found
            self._paused_until = time.monotonic() + _DATABASE_PAUSE_S
        raise StoreError("the database does not answer in time")


def _remove_some_old(db: sa.Connection) -> int:
    old = sa.select(claims.c.digest).where(claims.c.claimed_us < now_us() - KEEP_US)
    is_old = claims.c.digest.in_(old.limit(_REMOVED_AT_ONCE))
    return db.execute(claims.delete().where(is_old)).rowcount


def _digest(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="replace"), digest_size=_DIGEST_BYTES).digest()
