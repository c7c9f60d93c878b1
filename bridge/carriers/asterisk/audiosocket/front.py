"""One AudioSocket port for several workers: the supervisor accepts, and gives the socket away."""

import asyncio
import itertools
import os
import socket
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Protocol, cast
from uuid import UUID

from cachetools import LRUCache

from bridge.carriers.asterisk.audiosocket.line import (
    CALL_ID,
    HANG_UP,
    HEADER,
    MAX_UNSTARTED,
    UUID_BYTES,
    is_allowed,
)
from bridge.carriers.base.channel import Note
from bridge.carriers.base.front import Front, Loads, Worker
from bridge.carriers.base.socket_line import START_DEADLINE_S
from bridge.legs.schedule import Timer

_UUID_HEADER = HEADER.pack(CALL_ID, UUID_BYTES)
_REMEMBERED_TRANSFERS = 10_000


class Accepted(Note):
    """To a worker, with the socket."""

    offer: int
    read_already: bytes


class Settled(Note):
    """That connection has its call, or will never have one."""

    offer: int


class Transferring(Note):
    """The next connection with this UUID may be a caller who returns to this worker."""

    uuid: str


class _Settings(Protocol):
    @property
    def host(self) -> str: ...
    @property
    def port(self) -> int: ...
    @property
    def allow(self) -> list[IPv4Network | IPv6Network]: ...


class AudioSocketFront(Front[_Settings]):
    """Reads a connection's UUID, and passes its socket to the worker that is to have the call."""

    note_kinds = Settled | Transferring

    def __init__(self, name: str, settings: _Settings, loads: Loads, path: Path) -> None:
        super().__init__(name, settings, loads, path)
        self.unnamed: set[_Arrival] = set()
        self._offer_numbers = itertools.count()
        self._transferred_by: LRUCache[str, Worker] = LRUCache(_REMEMBERED_TRANSFERS)

    async def open(self) -> None:
        self._server = await self.schedule.loop.create_server(
            lambda: _Arrival(self), self.settings.host, self.settings.port
        )
        self.port: int = self._server.sockets[0].getsockname()[1]

    async def close(self) -> None:
        self._server.close()
        for arrival in list(self.unnamed):
            arrival.close()

    def on_note(self, worker: Worker, note: Settled | Transferring) -> None:
        if isinstance(note, Settled):
            worker.offered.pop(note.offer, None)
        else:
            self._transferred_by[note.uuid] = worker

    def pass_on(self, uuid: str, descriptor: int, read_already: bytes) -> None:
        worker = self._transferred_by.pop(uuid, None)
        if worker not in self.workers:
            worker = self.least_loaded()
        note = Accepted(next(self._offer_numbers), read_already)
        if worker and worker.channel.send(note, socket.socket(fileno=os.dup(descriptor))):
            worker.offered[note.offer] = self.schedule.now()


class _Arrival(asyncio.Protocol):
    """A connection, until its UUID has come."""

    def __init__(self, front: AudioSocketFront) -> None:
        self._front, self._read = front, b""
        self._deadline = Timer(front.schedule.loop, self._hang_up)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, front = cast(asyncio.Transport, transport), self._front
        peer = transport.get_extra_info("peername")
        is_listed = peer and is_allowed(peer[0], front.settings.allow, front.name)
        if is_listed and len(front.unnamed) < MAX_UNSTARTED:
            front.unnamed.add(self)
            self._deadline.start(START_DEADLINE_S)
        else:
            self.close()

    def data_received(self, data: bytes) -> None:
        self._read += data
        header, uuid = self._read[: HEADER.size], self._read[HEADER.size :][:UUID_BYTES]
        if not _UUID_HEADER.startswith(header):
            self._hang_up()
        elif len(uuid) == UUID_BYTES:
            descriptor = self._transport.get_extra_info("socket").fileno()
            self._front.pass_on(str(UUID(bytes=uuid)), descriptor, self._read)
            self.close()  # the worker's copy keeps the connection open

    def _hang_up(self) -> None:
        self._transport.write(HEADER.pack(HANG_UP, 0))
        self._transport.close()

    def close(self) -> None:
        self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._front.unnamed.discard(self)
        self._deadline.dispose()
