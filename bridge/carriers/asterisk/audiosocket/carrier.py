"""Asterisk's AudioSocket: plain TCP with no authentication, so only from listed addresses."""

import asyncio
import contextlib
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aiohttp import web
from pydantic import Field

from bridge.audio.formats import AudioFormat
from bridge.carriers.asterisk.audiosocket.front import (
    Accepted,
    AudioSocketFront,
    Settled,
    Transferring,
)
from bridge.carriers.asterisk.audiosocket.line import MAX_UNSTARTED, Connection, is_allowed
from bridge.carriers.asterisk.dialplan import DialplanSettings, call_facts, transfer_route
from bridge.carriers.base.carrier import Carrier, CarrierContext, IpNetwork, PublicUrls
from bridge.carriers.base.channel import Channel
from bridge.carriers.base.direct import DirectCarrier
from bridge.carriers.base.front import Front, Loads, join
from bridge.legs.call import Call
from bridge.legs.line import Transfer, TransferOutcome
from bridge.settings import PhoneNumber, Port


class AudioSocketSettings(DialplanSettings):
    carries_headers = False
    fixed_at_start = ("host", "port")

    allow: list[IpNetwork] = Field(min_length=1)
    host: str = Field("127.0.0.1", min_length=1)
    port: Port = 9092
    number: PhoneNumber | None = None  # stands for the dialled number, which is not sent

    def how_to_connect(self, name: str, urls: PublicUrls) -> str:
        host = "THIS_HOST" if self.host in ("0.0.0.0", "::") else self.host
        return f"in the dialplan, Answer() and then AudioSocket(${{UUID()}},{host}:{self.port})"

    def build(self, name: str, context: CarrierContext) -> Carrier[Any]:
        return AudioSocket(name, self, context)

    def front(self, name: str, loads: Loads, path: Path) -> Front[Any]:
        return AudioSocketFront(name, self, loads, path)


class AudioSocket(DirectCarrier[AudioSocketSettings]):
    """Listens on a TCP port of its own. Only the transfer route is on the HTTP port."""

    port = 0  # the one that it listens on, in a lone process
    _listener: asyncio.Server | None = None
    _front: Channel | None = None  # in a worker, whose supervisor listens

    def routes(self) -> Sequence[web.RouteDef]:
        return [transfer_route(self)]

    async def start(self) -> None:
        self.unstarted: set[Connection] = set()
        self._offers: dict[Connection, int] = {}
        if path := self.machine.front_path(self.name):
            self._front = await join(path, self.machine.worker, Accepted, self._on_accepted)
            return
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: Connection(self), self.settings.host, self.settings.port
        )
        self.port = self._listener.sockets[0].getsockname()[1]

    async def stop(self) -> None:
        if source := self._listener or self._front:
            source.close()
        for connection in list(self.unstarted):
            connection.close()

    async def transfer(self, call: Call, transfer: Transfer) -> TransferOutcome:
        if self._front:
            self._front.send(Transferring(self._peer_ids[call]))
        return await super().transfer(call, transfer)

    def accepts_host(self, host: str) -> bool:
        is_listed = is_allowed(host, self.settings.allow, self.name)
        return is_listed and len(self.unstarted) < MAX_UNSTARTED

    def settle(self, connection: Connection) -> None:
        self.unstarted.discard(connection)
        if self._front and connection in self._offers:
            self._front.send(Settled(self._offers.pop(connection)))

    def _on_accepted(self, note: Accepted, passed: socket.socket | None) -> None:
        self.admission.spawn(self._adopt(note, passed))

    async def _adopt(self, note: Accepted, passed: socket.socket | None) -> None:
        def new_connection() -> Connection:
            self._offers[connection := Connection(self, note.read_already)] = note.offer
            return connection

        assert self._front
        if passed:
            with contextlib.suppress(OSError):
                await asyncio.get_running_loop().connect_accepted_socket(new_connection, passed)
                return
            passed.close()
        self._front.send(Settled(note.offer))

    async def admit(self, uuid: str, audio: AudioFormat) -> Call:
        facts = call_facts(self.name, uuid, "", self.settings.number or "", {"uuid": uuid})
        return await self.call_for(uuid, facts, audio)
