"""Asterisk's AudioSocket: plain TCP with no authentication, so only from listed addresses."""

import asyncio
import ipaddress
from collections.abc import Sequence
from typing import Any

import structlog
from aiohttp import web
from pydantic import Field, SecretStr

from bridge.audio.formats import AudioFormat
from bridge.carriers.asterisk.audiosocket.line import Connection
from bridge.carriers.asterisk.dialplan import (
    CANNOT_CONFIRM,
    CANNOT_DIAL,
    call_facts,
    transfer_route,
)
from bridge.carriers.base.carrier import (
    Carrier,
    CarrierContext,
    CarrierSettings,
    IpNetwork,
    PublicUrls,
)
from bridge.carriers.base.direct import DirectCarrier, Username
from bridge.legs.call import Call
from bridge.settings import PhoneNumber, Port, Secret

_MAX_UNSTARTED = 200

log = structlog.get_logger()


class AudioSocketSettings(CarrierSettings):
    needs_public_url = False
    has_national_numbers = True
    carries_headers = False
    fixed_at_start = ("host", "port")

    username: Username = "asterisk"
    password: Secret | None = None
    allow: list[IpNetwork] = Field(min_length=1)
    host: str = Field("127.0.0.1", min_length=1)
    port: Port = 9092
    number: PhoneNumber | None = None  # stands for the dialled number, which is not sent

    def how_to_connect(self, name: str, urls: PublicUrls) -> str:
        host = "THIS_HOST" if self.host in ("0.0.0.0", "::") else self.host
        return f"in the dialplan, Answer() and then AudioSocket(${{UUID()}},{host}:{self.port})"

    def cannot(self, action: str) -> str | None:
        return CANNOT_DIAL if action == "dial" else None

    def cannot_confirm(self, to: str) -> str | None:
        return CANNOT_CONFIRM

    def build(self, name: str, context: CarrierContext) -> Carrier[Any]:
        return AudioSocket(name, self, context)


class AudioSocket(DirectCarrier[AudioSocketSettings]):
    """Listens on a TCP port of its own. Only the transfer route is on the HTTP port."""

    port = 0  # the one that it listens on

    @property
    def login(self) -> tuple[str, SecretStr | None]:
        return self.settings.username, self.settings.password

    def routes(self) -> Sequence[web.RouteDef]:
        return [transfer_route(self)]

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

    def accepts_host(self, host: str) -> bool:
        address = ipaddress.ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address
        if not any(address in network for network in self.settings.allow):
            log.warning("stream refused", carrier=self.name, why=f"{address} is not in allow")
            return False
        return len(self.unstarted) < _MAX_UNSTARTED

    async def admit(self, uuid: str, audio: AudioFormat) -> Call:
        facts = call_facts(self.name, uuid, "", self.settings.number or "", {"uuid": uuid})
        return await self.call_for(uuid, facts, audio)
