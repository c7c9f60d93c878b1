"""The `[sip]` table. Importing it does not import the SIP libraries."""

import re
from ipaddress import ip_address
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from bridge.carriers.base.carrier import (
    Carrier,
    CarrierContext,
    CarrierSettings,
    IpNetwork,
    PublicUrls,
)
from bridge.settings import Port, Seconds, Secret, Table, WrongKey

SIP_PORT = 5060
_ENDPOINT = "bridge.sip.endpoint:SipEndpoint"  # by name, as in `CARRIERS`: loaded only if used


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _address(text: str) -> str:
    try:
        return str(ip_address(text.strip()))
    except ValueError:
        raise ValueError('must be an IP address with no port, such as "192.0.2.7"') from None


def _host(text: str) -> str:
    if re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", text.strip(), re.ASCII):
        return text.strip().lower()
    try:
        return _address(text)
    except ValueError:
        raise ValueError('must be a name or an address alone, with no "sip:" or port') from None


Address = Annotated[str, AfterValidator(_address)]
Host = Annotated[str, AfterValidator(_host)]
Username = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.+*@~-]{1,128}$")]


class Trunk(Table):
    host: Host
    port: int = Field(SIP_PORT, ge=1, le=65535)
    transport: Literal["udp", "tcp"] = "udp"
    domain: Host | None = None
    username: Username | None = None
    password: Secret | None = None
    registers: bool = Field(False, alias="register")
    register_s: int = Field(300, ge=30, le=86_400)

    @property
    def uri_host(self) -> str:
        """What follows the @ in the trunk's addresses."""
        port = "" if self.domain or self.port == SIP_PORT else f":{self.port}"
        return bracketed(self.domain or self.host) + port

    @model_validator(mode="after")
    def _whole_login(self) -> Self:
        if self.username is None and (self.password or self.registers):
            raise WrongKey("username", "is missing; add it")
        if self.username and self.password is None:
            raise WrongKey("password", "is missing; add it")
        return self


class SipSettings(CarrierSettings):
    needs_public_url = False
    has_national_numbers = True
    fixed_at_start = ("host", "port", "public_address", "trunk")

    host: Address = "127.0.0.1"
    port: Port = SIP_PORT
    allow: list[IpNetwork] = []
    users: dict[Username, Secret] = {}
    public_address: Address | None = None
    media_ports: tuple[int, int] = (10_000, 19_999)
    media_timeout_s: Seconds = 30
    trunk: Trunk | None = None

    def build(self, name: str, context: CarrierContext) -> Carrier[Any]:
        endpoint: type[Carrier[SipSettings]] = resolve_name(_ENDPOINT)
        return endpoint(name, self, context)

    def allows(self, host: str) -> bool:
        address = ip_address(host)
        return any(address in network for network in self.allow)

    def how_to_connect(self, name: str, urls: PublicUrls) -> str:
        if not self.allow and not self.users:
            return "nobody may call yet; add to sip.allow or sip.users"
        host = self.public_address or self.host
        shown = "THIS-MACHINE" if ip_address(host).is_unspecified else bracketed(host)
        return f"send calls to sip:NUMBER@{shown}:{self.port}, over UDP or TCP"

    def cannot(self, action: str) -> str | None:
        nowhere_to_go = action == "dial" and not self.trunk and not self.allow
        return "it needs [sip.trunk]" if nowhere_to_go else None

    @field_validator("media_ports", mode="before")
    @classmethod
    def _port_range(cls, ports: object) -> object:
        match ports:
            case [int(first), int(last)] if 1024 <= first < last <= 65535:
                return ports
        raise ValueError("must be a first and a last port from 1024 up, such as [10000, 19999]")

    @model_validator(mode="after")
    def _one_family(self) -> Self:
        public = ip_address(self.public_address or self.host)
        if self.public_address and public.is_unspecified:
            raise WrongKey("public_address", "must be the address that peers reach")
        if public.version != ip_address(self.host).version:
            raise WrongKey("public_address", "must be of the same IP version as host")
        return self
