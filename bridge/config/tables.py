"""The config file's top-level tables."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import (
    Field,
    PlainValidator,
    SecretStr,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from bridge import carriers, models
from bridge.call.hours import Hours, Spans, next_opening_s, week_spans
from bridge.carriers.base.carrier import CarrierSettings
from bridge.config.agent import Agent
from bridge.config.cores import usable_cores
from bridge.config.inheritance import with_inherited
from bridge.prices import Price, price_of
from bridge.records.settings import CallEndHook, RecordSettings
from bridge.settings import (
    BaseUrl,
    ConfigPath,
    Dialable,
    Name,
    PhoneNumber,
    Port,
    Seconds,
    Secret,
    Table,
    TimeZone,
    WrongKey,
    is_loopback,
    is_plaintext,
    plain_number,
    shaped,
    suggestion,
)
from bridge.sip.settings import SipSettings
from bridge.wire.webhooks import Endpoint

DEFAULT_AGENT = "default"
MIN_TOKEN_CHARS = 16
MAX_WAIT_S = 366 * 86_400
MAX_WORKERS = 256
CALLS_PER_WORKER = 300

Retries = Annotated[int, Field(ge=0, le=5)]
Wait = Annotated[float, Field(gt=0, le=MAX_WAIT_S)]
Prefix = Annotated[
    PhoneNumber, shaped(r"\+?[0-9]+|sip:.*@.+", 'must be a prefix such as "+44" or "sip:@host"')
]
Host = Annotated[
    str,
    shaped(r"[\w.-]+|[0-9A-Fa-f]*:[0-9A-Fa-f]*:\S*", 'must be like "0.0.0.0", with no port'),
]


def _worker_count(value: Any) -> int:
    if value == "auto":
        return min(usable_cores(), MAX_WORKERS)
    if not (str(value).isdecimal() and 1 <= int(value) <= MAX_WORKERS):
        raise ValueError(f'must be "auto" or a whole number from 1 to {MAX_WORKERS}')
    return int(value)


class Server(Table):
    host: Host = "127.0.0.1"
    port: Port = 8080
    public_url: BaseUrl | None = None
    node: Name = "a"
    peer_url: BaseUrl | None = None
    workers: Annotated[int, PlainValidator(_worker_count)] = 1
    data_dir: ConfigPath = Field(Path("data"), validate_default=True)
    max_calls: int = Field(None, ge=1, validate_default=True)
    max_lag_ms: float = Field(50, gt=0)
    overflow_to: Dialable | None = None
    drain_s: Seconds = 300
    admin_token: Secret | None = None
    metrics_token: Secret | None = None
    viewer_token: Secret | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_style: Literal["auto", "text", "json"] = "auto"

    @field_validator("public_url")
    @classmethod
    def _reachable_by_a_carrier(cls, url: str) -> str:
        parts = urlsplit(url)
        if is_plaintext(url):
            raise ValueError("must start with https://, as carriers only stream over TLS")
        if "@" in parts.netloc or not url.isascii():  # carriers do not sign such a URL as written
            raise ValueError("must have no login, and only ASCII characters")
        for route in (f"/{name}/voice" for name in carriers.CARRIERS):
            if parts.path.endswith(route):
                raise ValueError(f"is the webhook's address; remove {route} from its end")
        return url

    @field_validator("peer_url", mode="wrap")
    @classmethod
    def _own_port(cls, url: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        if url == "":  # from a variable that only some deployments set
            return None
        parts = urlsplit(url := validate(url))
        if parts.scheme != "http" or "@" in parts.netloc or parts.path:
            raise ValueError('must lead straight to server.port, like "http://10.0.0.5:8080"')
        return url

    @field_validator("max_calls", mode="before")
    @classmethod
    def _scaled_if_unset(cls, limit: Any, info: ValidationInfo) -> Any:
        return CALLS_PER_WORKER * info.data.get("workers", 1) if limit is None else limit

    @field_validator("admin_token", "metrics_token", "viewer_token")
    @classmethod
    def _too_long_to_guess(cls, token: SecretStr | None) -> SecretStr | None:
        if token and len(token) < MIN_TOKEN_CHARS:
            advice = "`openssl rand -hex 16` makes one"
            raise ValueError(f"needs at least {MIN_TOKEN_CHARS} characters; {advice}")
        return token

    @field_validator("metrics_token", "viewer_token")
    @classmethod
    def _own_token(cls, token: SecretStr, info: ValidationInfo) -> SecretStr:
        for other in ("admin_token", "metrics_token"):
            if token == info.data.get(other):
                raise ValueError(f"is the same as {other}; make another, or remove it")
        return token

    def local_url(self, port: int | None = None) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{port or self.port}"


class Outbound(Table):
    allow: list[Prefix] = []
    carrier: str | None = None
    from_number: Dialable | None = Field(None, alias="from")
    calls_per_s: float = Field(1, gt=0)
    ring_s: float = Field(30, ge=5, le=120)
    detect_machine: bool | None = None  # None leaves it to the agent's `on_machine`
    max_load: float = Field(0.8, gt=0, le=1)
    hours: dict[str, str | list[str]] = {}
    time_zone: TimeZone = ZoneInfo("UTC")
    retries: Retries = 0
    retry_after_s: Wait = 1800
    expire_after_s: Wait = 86_400

    def allows(self, to: str) -> bool:
        if not to.startswith("sip:"):
            return to.startswith(tuple(self.allow))
        # The host must match whole: it decides who is paid.
        places = (prefix.partition("@")[::2] for prefix in self.allow)
        return any(to.startswith(user) and to.partition("@")[2] == host for user, host in places)

    def places_of(self, limit: int) -> int:
        """How full a node or a model may be made by dials. The rest is for inbound calls."""
        return max(1, int(limit * self.max_load))

    def opening_us(self, since_us: int, time_zone: str = "") -> int:
        """The first moment from then on that the hours allow, in that zone or else in ours."""
        if not self.hours:
            return since_us
        zone = ZoneInfo(time_zone) if time_zone else self.time_zone
        return max(since_us, next_opening_s(self._spans, since_us // 10**6, zone) * 10**6)

    @cached_property
    def _spans(self) -> Spans:
        return week_spans(self.hours)

    @field_validator("hours")
    @classmethod
    def _sometimes_open(cls, hours: Hours) -> Hours:
        if not week_spans(hours) and hours:
            raise ValueError('allows no call; add times such as mon-fri = "09:00-17:30"')
        return hours

    @model_validator(mode="after")
    def _hours_have_a_zone(self) -> Self:
        if self.hours and not self.is_set("time_zone"):
            raise WrongKey("time_zone", 'is needed to tell the time; add one like "Europe/London"')
        return self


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
            if name == "sip":
                raise WrongKey(name, "is a table of its own; write [sip]")
            raise WrongKey(name, f"is not a carrier; {suggestion(name, carriers.CARRIERS)}")
        try:
            settings[name] = carriers.settings_class(name).model_validate(
                table, context=info.context
            )
        except ValidationError as error:
            moved: Any = [each | {"loc": (name, *each["loc"])} for each in error.errors()]
            raise ValidationError.from_exception_data(error.title, moved) from None
    return settings


def _digits_of(number: str) -> str:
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

    @property
    def lacks_public_url(self) -> bool:
        is_needed = any(line.needs_public_url for line in self.lines.values())
        return is_needed and self.server.public_url is None

    def agent_for(self, dialled: str) -> str | None:
        if name := self._agents_by_digits.get(_digits_of(dialled)):
            return name
        if DEFAULT_AGENT in self.agents:
            return DEFAULT_AGENT
        takes_all = len(self.agents) == 1 and not self._agents_by_digits
        return next(iter(self.agents)) if takes_all else None

    @cached_property
    def _agents_by_digits(self) -> dict[str, str]:
        agents = self.agents.items()
        return {_digits_of(number): name for name, agent in agents for number in agent.numbers}

    @field_validator("agents", mode="before")
    @classmethod
    def _agents_have_names(cls, agents: Any) -> Any:
        if isinstance(agents, dict) and not all(isinstance(t, dict) for t in agents.values()):
            raise ValueError("needs a table for each agent, with its name: [agents.default]")
        return with_inherited(agents) if isinstance(agents, dict) else agents

    @model_validator(mode="after")
    def _hand_overs_lead_somewhere(self) -> Self:
        for name, agent in self.agents.items():
            others = self.agents.keys() - {name}
            for place, destination in agent.transfers.items():
                if destination.agent and destination.agent not in others:
                    hint = f"; {suggestion(destination.agent, sorted(others))}" if others else ""
                    key = f"agents.{name}.transfers.{place}.agent"
                    raise WrongKey(key, f"must name another agent{hint}")
        return self

    @model_validator(mode="after")
    def _numbers_can_be_dialled(self) -> Self:
        needs_plus = not any(line.has_national_numbers for line in self.lines.values())
        for name, agent in self.agents.items():
            key = f"agents.{name}.numbers"
            for number in agent.numbers:
                if (owner := self._agents_by_digits[_digits_of(number)]) != name:
                    raise WrongKey(key, f"has {number}, as {owner} does; remove one")
                if needs_plus and number.isdecimal():
                    raise WrongKey(key, f"has {number}; begin it with + and the country code")
        return self

    @model_validator(mode="after")
    def _lines_have_what_they_need(self) -> Self:
        if not self.lines:
            raise WrongKey("carriers", "is missing; add a table such as [carriers.twilio]")
        if self.lacks_public_url and not is_loopback(self.server.host):
            raise WrongKey("server.public_url", "is missing; set it to the URL that carriers use")
        lacks = {line: settings.cannot("transfer") for line, settings in self.lines.items()}
        for name, agent in self.agents.items():
            if any(place.to for place in agent.transfers.values()) and all(lacks.values()):
                why = "; ".join(f"{line}: {lack}" for line, lack in lacks.items())
                raise WrongKey(f"agents.{name}.transfers", f"no carrier can transfer ({why})")
        if (carrier := self.outbound.carrier) and carrier not in self.lines:
            raise WrongKey("outbound.carrier", f"is not set up; {suggestion(carrier, self.lines)}")
        return self

    @model_validator(mode="after")
    def _keys_can_be_asked_for(self) -> Self:
        """Every line that transfers must honour `confirm_key`, or voicemail could take a call."""
        lines = {name: line for name, line in self.lines.items() if not line.cannot("transfer")}
        for name, agent in self.agents.items():
            for label, place in agent.transfers.items():
                for line, settings in lines.items():
                    if place.confirm_key and (why := settings.cannot_confirm(place.to or "")):
                        key = f"agents.{name}.transfers.{label}.confirm_key"
                        raise WrongKey(key, f"cannot be used with {line}: {why}")
        return self

    @model_validator(mode="after")
    def _records_have_what_they_need(self) -> Self:
        if self.hooks.call_end and not self.records.enabled:
            raise WrongKey("hooks.call_end", "needs records; remove it, or records.enabled = false")
        for name, agent in self.agents.items():
            if agent.take_message and not self.records.enabled:
                raise WrongKey(f"agents.{name}.take_message", "needs records to store messages in")
            for key in ("enabled", "transcripts"):
                if agent.review and not getattr(self.records, key):
                    advice = f"remove it, or records.{key} = false"
                    raise WrongKey(f"agents.{name}.review", f"needs a stored transcript; {advice}")
        return self

    @model_validator(mode="after")
    def _prices_fit_the_models(self) -> Self:
        in_use = [model for agent in self.agents.values() for model in agent.models]
        providers = dict.fromkeys([*models.PROVIDERS, *(model.provider for model in in_use)])
        for name in self.prices:
            if (provider := name.partition("/")[0]) not in providers:
                hint = suggestion(provider, providers)
                raise WrongKey(f"prices.{name}", f"must begin with a provider; {hint}")
        for model in in_use:
            if self.records.max_cost_usd and price_of(model.label, self.prices) is None:
                raise WrongKey("records.max_cost_usd", f'needs a table [prices."{model.label}"]')
        return self
