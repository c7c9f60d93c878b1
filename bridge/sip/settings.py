"""The `[sip]` table. Importing it does not import the SIP libraries."""

import re
import ssl
from functools import cached_property
from ipaddress import ip_address
from pathlib import Path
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
from bridge.carriers.base.front import Front, Loads
from bridge.settings import ConfigPath, Port, Seconds, Secret, Table, WrongKey, shaped
from bridge.sip import tls

Transport = Literal["udp", "tcp", "tls"]

DEFAULT_PORTS: dict[Transport, int] = {"udp": 5060, "tcp": 5060, "tls": 5061}
_ENDPOINT = "bridge.sip.endpoint:SipEndpoint"  # by name, as in `CARRIERS`: loaded only if used
_FRONT = "bridge.sip.workers.front:SipFront"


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
ExtraHeader = Annotated[
    str,
    shaped(
        r"(?i)(?!(via|route|from|to|call-id|cseq|contact|max-forwards|content-.*|user-agent)$)"
        r"[a-z][a-z0-9_.-]{1,63}",
        "must be the name of a header that the bridge does not write itself",
    ),
]


class Trunk(Table):
    host: Host
    port: int | None = Field(None, ge=1, le=65535)
    transport: Transport | None = None
    domain: Host | None = None
    username: Username | None = None
    auth_username: Username | None = None
    password: Secret | None = None
    registers: bool = Field(False, alias="register")
    register_s: int = Field(300, ge=30, le=86_400)
    from_user: Username | None = None
    caller_id_in: Literal["From", "P-Asserted-Identity", "P-Preferred-Identity"] | None = None
    headers: dict[ExtraHeader, Secret] = {}

    @property
    def default_port(self) -> int:
        return DEFAULT_PORTS[self.transport or "udp"]

    @property
    def uri_host(self) -> str:
        """What follows the @ in the trunk's addresses."""
        port = "" if self.domain or self.port in (None, self.default_port) else f":{self.port}"
        return bracketed(self.domain or self.host) + port

    @property
    def account(self) -> str | None:
        return self.from_user or self.username

    @property
    def caller_id_header(self) -> str:
        """A registrar knows us by the user in From, so there the number has to go elsewhere."""
        names_account = self.from_user or self.registers
        return self.caller_id_in or ("P-Asserted-Identity" if names_account else "From")

    @model_validator(mode="after")
    def _whole_login(self) -> Self:
        if self.username is None and (self.password or self.registers or self.auth_username):
            raise WrongKey("username", "is missing; add it")
        if self.username and self.password is None:
            raise WrongKey("password", "is missing; add it")
        if self.caller_id_header != "From" and self.account is None:
            raise WrongKey("from_user", "is missing; From needs a user if it has no number")
        if self.caller_id_header == "From" and self.from_user:
            raise WrongKey("from_user", "cannot share From with the caller ID; remove one")
        return self


class SipSettings(CarrierSettings):
    needs_public_url = False
    has_national_numbers = True
    fixed_at_start = ("host", "port", "tls_port", "public_address", "trunk")

    host: Address = "127.0.0.1"
    port: Port = DEFAULT_PORTS["udp"]
    tls_port: Port | None = None
    certificate: ConfigPath | None = None
    private_key: ConfigPath | None = None
    ca_certificates: ConfigPath | None = None
    tls_only: bool = False
    allow_plain_media: bool = False
    allow: list[IpNetwork] = []
    users: dict[Username, Secret] = {}
    public_address: Address | None = None
    media_ports: tuple[int, int] = (10_000, 19_999)
    media_timeout_s: Seconds = 30
    codecs: list[Literal["PCMU", "PCMA", "G722"]] = Field(["PCMU", "PCMA", "G722"], min_length=1)
    transfer: Literal["bridge", "refer"] = "bridge"
    trunk: Trunk | None = None

    @cached_property
    def tls_server(self) -> ssl.SSLContext:
        assert self.certificate and self.private_key
        return tls.server_context(self.certificate, self.private_key)

    @cached_property
    def tls_client(self) -> ssl.SSLContext:
        return tls.client_context(self.ca_certificates, self.certificate, self.private_key)

    @property
    def uses_tls(self) -> bool:
        return self.tls_port is not None or bool(self.trunk and self.trunk.transport == "tls")

    def build(self, name: str, context: CarrierContext) -> Carrier[Any]:
        endpoint: type[Carrier[SipSettings]] = resolve_name(_ENDPOINT)
        return endpoint(name, self, context)

    def front(self, name: str, loads: Loads, path: Path) -> Front[Any]:
        front: type[Front[SipSettings]] = resolve_name(_FRONT)
        return front(name, self, loads, path)

    def allows(self, host: str) -> bool:
        address = ip_address(host)
        return any(address in network for network in self.allow)

    def how_to_connect(self, name: str, urls: PublicUrls) -> str:
        if not self.allow and not self.users:
            return "nobody may call yet; add to sip.allow or sip.users"
        host = self.public_address or self.host
        shown = "THIS-MACHINE" if ip_address(host).is_unspecified else bracketed(host)
        ways = [] if self.tls_only else [f"sip:NUMBER@{shown}:{self.port}, over UDP or TCP"]
        if self.tls_port is not None:
            ways.append(f"sip:NUMBER@{shown}:{self.tls_port};transport=tls")
        return f"send calls to {', or to '.join(ways)}" if ways else "calls come from the trunk"

    def cannot(self, action: str) -> str | None:
        nowhere_to_go = action == "dial" and not self.trunk and not self.allow
        return "it needs [sip.trunk]" if nowhere_to_go else None

    def cannot_confirm(self, to: str) -> str | None:
        if self.transfer == "refer":
            return 'sip.transfer is "refer"'
        is_reachable = self.trunk or (self.allow and to.startswith("sip"))
        return None if is_reachable else "it needs [sip.trunk]"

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

    @model_validator(mode="after")
    def _load_certificates(self) -> Self:
        if self.tls_port is not None or self.certificate or self.private_key:
            for key in ("certificate", "private_key"):
                if getattr(self, key) is None:
                    raise WrongKey(key, "is missing; add the path of a PEM file")
        if self.tls_port and self.tls_port == self.port:
            raise WrongKey("tls_port", "must differ from port")
        if self.tls_only and self.trunk and self.trunk.transport != "tls":
            raise WrongKey("trunk.transport", 'must be "tls", as tls_only is set')
        if not self.uses_tls and (self.tls_only or self.certificate or self.ca_certificates):
            raise WrongKey("tls_port", 'is missing; add it, or a trunk with transport = "tls"')
        if self.uses_tls:
            _ = self.tls_client  # read the files now, so that a bad one fails the config
            if self.certificate:
                _ = self.tls_server
        return self
