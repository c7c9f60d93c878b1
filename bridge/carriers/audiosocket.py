"""Asterisk's AudioSocket: plain TCP with no authentication, so only from listed addresses."""

import asyncio
import ipaddress
from collections.abc import Sequence
from typing import Any

import structlog
from aiohttp import web
from pydantic import Field

from bridge.audio.formats import AudioFormat
from bridge.carriers.audiosocket_stream import Connection
from bridge.carriers.carrier import Carrier, Network, PublicUrls, Surroundings
from bridge.carriers.dialplan import DialplanCarrier, DialplanSettings
from bridge.legs.call import Call
from bridge.settings import PhoneNumber, Port

_MAX_UNSTARTED = 200

log = structlog.get_logger()


class AudioSocketSettings(DialplanSettings):
    fixed_at_start = ("host", "port")

    allow: list[Network] = Field(min_length=1)
    host: str = Field("127.0.0.1", min_length=1)
    port: Port = 9092
    number: PhoneNumber | None = None  # stands for the dialled number, which is not sent

    def how_to_connect(self, name: str, urls: PublicUrls) -> str:
        host = "THIS_HOST" if self.host in ("0.0.0.0", "::") else self.host
        return f"in the dialplan, Answer() and then AudioSocket(${{UUID()}},{host}:{self.port})"

    def build(self, name: str, surroundings: Surroundings) -> Carrier[Any]:
        return AudioSocket(name, self, surroundings)


class AudioSocket(DialplanCarrier[AudioSocketSettings]):
    port = 0  # the one that it listens on

    def routes(self) -> Sequence[web.RouteDef]:
        return [self.transfer_route()]

    async def start(self) -> None:
        self.unstarted: set[Connection] = set()
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: Connection(self), self.settings.host, self.settings.port
        )
        self.port = self._listener.sockets[0].getsockname()[1]

    async def stop(self) -> None:
        self._listener.close()
        for connection in list(self.unstarted):
            connection.close()

    def lets_in(self, host: str) -> bool:
        address = ipaddress.ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address
        if not any(address in network for network in self.settings.allow):
            log.warning("stream refused", carrier=self.name, why=f"{address} is not in allow")
            return False
        return len(self.unstarted) < _MAX_UNSTARTED

    async def admit(self, uuid: str, audio: AudioFormat) -> Call:
        facts = self.facts(uuid, "", self.settings.number or "", {"uuid": uuid})
        return await self.call_for(uuid, facts, audio)
