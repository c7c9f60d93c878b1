"""What the server needs of a carrier, and what it gives one."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Annotated, Any, ClassVar

import aiohttp
from aiohttp import web
from pydantic import Field, PlainValidator, StringConstraints, field_validator

from bridge.carriers.base.front import Front, Loads
from bridge.carriers.base.origin import MAX_HEADERS, HeaderName
from bridge.carriers.base.peers import Peers
from bridge.legs.call import Admission, Call, TakeBacks
from bridge.legs.line import ControlError, Transfer, TransferOutcome
from bridge.legs.machine import Machine
from bridge.legs.pacer import Pacer
from bridge.settings import Table


def _network(value: object) -> IPv4Network | IPv6Network:
    try:
        return ip_network(str(value).strip() if isinstance(value, str) else "", strict=False)
    except ValueError:
        raise ValueError('must be an IP address or a network, such as "192.0.2.0/24"') from None


IpNetwork = Annotated[IPv4Network | IPv6Network, PlainValidator(_network)]
AccountId = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[A-Za-z0-9_-]+$")]


@dataclass
class PublicUrls:
    """Our addresses as a carrier sees them. The node's name lets a balancer route on the path."""

    base: str
    node: str

    def voice(self, carrier: str) -> str:
        return f"{self.base}/{carrier}/voice"

    def socket(self, path: str) -> str:
        return f"ws{self.base.removeprefix('http')}{path}"

    def stream(self, carrier: str, token: str) -> str:
        return self.socket(f"/{carrier}/stream/{self.node}/{token}")

    def event(self, call: Call, kind: str) -> str:
        token = call.ticket.callback_token
        return f"{self.base}/{call.facts.carrier}/event/{self.node}/{token}/{kind}"

    def after_stream(self, call: Call) -> str:
        """With the webhook's query, in case the process that gets it has no record of the call."""
        return f"{self.event(call, 'forward')}?{call.facts.query}".removesuffix("?")


@dataclass(frozen=True)
class CarrierContext:
    """The parts of the process that every carrier uses."""

    admission: Admission
    urls: PublicUrls
    http: aiohttp.ClientSession
    pacer: Pacer
    machine: Machine
    peers: Peers
    take_backs: TakeBacks


class CarrierSettings(Table):
    """A carrier's table in the config. It builds the carrier, and says what that can do."""

    needs_public_url: ClassVar[bool] = True
    has_national_numbers: ClassVar[bool] = False  # or extensions: a dialled number may lack a +
    carries_headers: ClassVar[bool] = True
    fixed_at_start: ClassVar[tuple[str, ...]] = ()  # keys that a reload cannot change

    headers: list[HeaderName] = Field([], max_length=MAX_HEADERS)  # see `with_origin`

    @field_validator("headers")
    @classmethod
    def _are_carried(cls, headers: list[str]) -> list[str]:
        if headers and not cls.carries_headers:
            raise ValueError("cannot be used, as this carrier passes on no headers; remove it")
        return headers

    @abstractmethod
    def build(self, name: str, context: CarrierContext) -> Carrier[Any]: ...

    def front(self, name: str, loads: Loads, path: Path) -> Front[Any] | None:
        """What a supervisor runs for its workers, if the carrier has a port of its own."""
        return None

    def how_to_connect(self, name: str, urls: PublicUrls) -> str:
        """What `callbridge check` tells the user to paste, and where."""
        return f"point the number's voice webhook (HTTP POST) at {urls.voice(name)}"

    def cannot(self, action: str) -> str | None:
        """Why these settings cannot "transfer" or "dial", if they cannot."""
        return None

    def cannot_confirm(self, to: str) -> str | None:
        """Why that destination cannot be made to press a key for a transfer, if it cannot."""
        return None

    def needs(self, *keys: str) -> str | None:
        """A reason for `cannot` that names the unset keys, or None if all are set."""
        missing = [key for key in keys if getattr(self, key) is None]
        return f"it needs {' and '.join(missing)}" if missing else None


class Carrier[SettingsT: CarrierSettings](ABC):
    """Takes calls from one carrier, and is their `CallControl`.

    It lives as long as the process. It authenticates each request, gets the call from `admission`
    and attaches a line to it. It must hold no strong reference to a call that has ended.
    """

    def __init__(self, name: str, settings: SettingsT, context: CarrierContext) -> None:
        self.name = name
        self.settings = settings  # replaced on reload, so read it afresh each time
        self.admission, self.urls = context.admission, context.urls
        self.http, self.pacer = context.http, context.pacer
        self.machine, self.peers = context.machine, context.peers
        self.skipped: Counter[str] = Counter()  # messages that reached no call, by reason
        self.checks: dict[str, Callable[[], str]] = {}  # for /health: "ok", or what is wrong

    @abstractmethod
    def routes(self) -> Sequence[web.RouteDef]: ...

    async def start(self) -> None:  # noqa: B027
        """Open any listener of its own."""

    async def stop(self) -> None:  # noqa: B027
        """Runs after the last call has closed."""

    @abstractmethod
    async def hang_up(self, call: Call) -> None: ...

    @abstractmethod
    async def transfer(self, call: Call, transfer: Transfer) -> TransferOutcome: ...

    async def dial(self, call: Call, ring_s: float, detect_machine: bool) -> None:
        raise ControlError(f"{self.name} cannot place calls")
