"""The config file's top-level tables."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    PlainValidator,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from bridge import carriers, models
from bridge.call.settings import Name
from bridge.carriers.carrier import CarrierSettings
from bridge.config.agent import Agent
from bridge.records.settings import CallEndHook, Price, RecordSettings, price_of
from bridge.settings import (
    BaseUrl,
    ConfigPath,
    Dialable,
    PhoneNumber,
    Port,
    Seconds,
    Secret,
    Table,
    WrongKey,
    is_loopback,
    plain_number,
    shaped,
    suggestion,
)
from bridge.sip.settings import SipSettings
from bridge.wire.webhooks import Endpoint

DEFAULT_AGENT = "default"

Prefix = Annotated[
    PhoneNumber, shaped(r"\+?[0-9]+|sip:.*@.+", 'must be a prefix such as "+44" or "sip:@host"')
]


class Server(Table):
    host: str = Field("127.0.0.1", min_length=1)
    port: Port = 8080
    public_url: BaseUrl | None = None
    node: Name = "a"
    data_dir: ConfigPath = Field(Path("data"), validate_default=True)
    max_calls: int = Field(300, ge=1)
    max_lag_ms: float = Field(50, gt=0)
    overflow_to: Dialable | None = None
    drain_s: Seconds = 300
    admin_token: Secret | None = None
    metrics_token: Secret | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_style: Literal["auto", "text", "json"] = "auto"

    @field_validator("public_url")
    @classmethod
    def _reachable_by_a_carrier(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme != "https" and not is_loopback(parts.hostname):
            raise ValueError("must start with https://, as carriers only stream over TLS")
        if found := re.search(r"/\w+/voice$", url):
            raise ValueError(f"is the webhook's address; remove {found[0]} from its end")
        return url

    @field_validator("metrics_token")
    @classmethod
    def _own_token(cls, token: SecretStr, info: ValidationInfo) -> SecretStr:
        if token == info.data.get("admin_token"):
            raise ValueError("is the same as admin_token; make another, or remove it")
        return token

    def local_url(self, port: int | None = None) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{port or self.port}"


class Outbound(Table):
    allow: list[Prefix] = []
    carrier: str | None = None
    from_number: PhoneNumber | None = Field(None, alias="from")
    calls_per_s: float = Field(1, gt=0)
    ring_s: float = Field(30, ge=5, le=120)
    detect_machine: bool = False


class CallStartHook(Endpoint):
    timeout_s: float = Field(2, gt=0, le=10)
    on_failure: Literal["accept", "reject"] = "accept"


class Hooks(Table):
    call_start: CallStartHook | None = None
    call_end: CallEndHook | None = None


def _carriers(tables: Any, info: ValidationInfo) -> dict[str, CarrierSettings]:
    if not isinstance(tables, dict):
        raise ValueError("must hold tables, such as [carriers.twilio]")
    settings = {}
    for name, table in tables.items():
        if name not in carriers.CARRIERS:
            raise WrongKey(name, f"is not a carrier; {suggestion(name, carriers.CARRIERS)}")
        try:
            settings[name] = carriers.settings_class(name).model_validate(
                table, context=info.context
            )
        except ValidationError as error:
            moved: Any = [each | {"loc": (name, *each["loc"])} for each in error.errors()]
            raise ValidationError.from_exception_data(error.title, moved) from None
    return settings


def digits_of(number: str) -> str:
    """Carriers differ on whether a number has its plus."""
    return plain_number(number).removeprefix("+")


class Config(Table):
    server: Server = Field({}, validate_default=True)
    carriers: Annotated[dict[str, CarrierSettings], PlainValidator(_carriers)] = {}
    sip: SipSettings | None = None
    agents: dict[Name, Agent] = Field(min_length=1)
    outbound: Outbound = Outbound()
    hooks: Hooks = Hooks()
    records: RecordSettings = RecordSettings()
    prices: dict[str, Price] = {}  # by "provider/name", or by provider

    @property
    def lines(self) -> dict[str, CarrierSettings]:
        """Everything that brings calls, by name."""
        return self.carriers | ({"sip": self.sip} if self.sip else {})

    def agent_for(self, dialled: str) -> str | None:
        digits = digits_of(dialled)
        for name, agent in self.agents.items():
            if any(digits_of(number) == digits for number in agent.numbers):
                return name
        if DEFAULT_AGENT in self.agents:
            return DEFAULT_AGENT
        (name, agent), *others = self.agents.items()
        return None if others or agent.numbers else name

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if not self.lines:
            raise WrongKey("carriers", "is missing; add a table such as [carriers.twilio]")
        needs_url = any(settings.needs_public_url for settings in self.lines.values())
        if needs_url and self.server.public_url is None and not is_loopback(self.server.host):
            raise WrongKey("server.public_url", "is missing; set it to the URL that carriers use")
        owners: dict[str, str] = {}
        for name, agent in self.agents.items():
            for number in agent.numbers:
                if (owner := owners.setdefault(digits_of(number), name)) != name:
                    raise WrongKey(
                        f"agents.{name}.numbers", f"has {number}, as {owner} does; remove one"
                    )
            lacks = {line: settings.cannot("transfer") for line, settings in self.lines.items()}
            if agent.transfers and all(lacks.values()):
                why = "; ".join(f"{line}: {lack}" for line, lack in lacks.items())
                raise WrongKey(f"agents.{name}.transfers", f"no carrier can transfer ({why})")
        if (carrier := self.outbound.carrier) and carrier not in self.lines:
            raise WrongKey("outbound.carrier", f"is not set up; {suggestion(carrier, self.lines)}")
        return self

    @model_validator(mode="after")
    def _records_have_what_they_need(self) -> Self:
        if self.hooks.call_end and not self.records.enabled:
            raise WrongKey("hooks.call_end", "needs records; remove it, or records.enabled = false")
        for name in self.prices:
            if (provider := name.partition("/")[0]) not in models.PROVIDERS:
                hint = suggestion(provider, models.PROVIDERS)
                raise WrongKey(f"prices.{name}", f"must begin with a provider; {hint}")
        for model in (model for agent in self.agents.values() for model in agent.models):
            if self.records.max_cost_usd and price_of(model.label, self.prices) is None:
                raise WrongKey("records.max_cost_usd", f'needs a table [prices."{model.label}"]')
        return self
