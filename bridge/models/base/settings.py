"""The keys that every `[agents.NAME.model]` table has."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import aiohttp
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from bridge.audio.formats import MULAW, AudioFormat
from bridge.legs.model import Model, ModelListener, ModelTraits, SessionSpec
from bridge.models.base.login import Login, TokenSource
from bridge.settings import Remote, Secret, SocketUrl, Table, WrongKey, variable

NULL = "@null"  # TOML has no null
REALTIME_OWNED_OPTIONS = {
    "model": "name",
    "instructions": "the agent's instructions",
    "audio.input.format": "audio",
    "audio.output.format": "audio",
    "audio.input.turn_detection": "turn_detection",
    "turn_detection": "turn_detection",
    "tools": "the agent's tools, or hosted_tools",
}


def _run_by_the_provider(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type") == "function" or "functionDeclarations" in tool:
        raise ValueError("is a function; put it in the agent's tools")
    return tool


def _needs_no_approval(tool: dict[str, Any]) -> dict[str, Any]:
    """OpenAI would wait for ever, since nobody is there to approve a call."""
    if tool.get("type") == "mcp" and tool.get("require_approval") != "never":
        raise ValueError('needs require_approval = "never"; limit it with allowed_tools')
    return tool


def _name_or_off(value: object) -> object:
    if value is not False and not isinstance(value, str):
        raise ValueError("must be a model's name, or false for no transcript of the caller")
    return value or ""


_HostedTool = Annotated[dict[str, Any], AfterValidator(_run_by_the_provider)]
HostedTools = list[_HostedTool]
OpenAIHostedTools = list[Annotated[_HostedTool, AfterValidator(_needs_no_approval)]]
Transcriber = Annotated[str, BeforeValidator(_name_or_off)]  # empty for none


class Finding(NamedTuple):
    """A line for `callbridge check` to print."""

    text: str
    fails_calls: bool = False


class Directions(Table):
    input: str = "auto"
    output: str = "auto"


class ModelSettings(Remote):
    """The checked config of one model, and the factory of its sessions.

    Each provider subclasses this directly. It declares only the keys that it can honour, so any
    other is refused. `open` turns them into wire values, since a session knows only this class.
    """

    key_variable: ClassVar[str | None] = None  # where the key is by default; None if it needs none
    uses_proxy: ClassVar[bool] = True  # the one that the environment names
    is_english_only: ClassVar[bool] = False
    audio_choices: ClassVar[tuple[str, ...]] = ("auto", "pcm16")
    owned_options: ClassVar[Mapping[str, str]] = {}  # a dotted path, and the key to use instead

    provider: str
    url: SocketUrl
    api_key: Secret | None = None
    name: str = Field(min_length=1)
    audio: Directions = Directions()
    options: dict[str, Any] = {}
    max_sessions: int | None = Field(None, ge=1)
    connect_timeout_s: float = Field(5, gt=0, le=60)

    @property
    @abstractmethod
    def traits(self) -> ModelTraits: ...

    @abstractmethod
    def open(self, spec: SessionSpec, listener: ModelListener) -> Model: ...

    async def inspect(self, spec: SessionSpec, http: aiohttp.ClientSession) -> Finding | None:
        """What `callbridge check` should know that opening a session does not show."""
        return None

    @property
    def label(self) -> str:
        return self.provider if self.name == self.provider else f"{self.provider}/{self.name}"

    @property
    def ready_within_s(self) -> float:
        """For a user's own session that keeps no deadline. One that does can say more, so first."""
        return self.connect_timeout_s + 1

    @property
    def token_source(self) -> TokenSource | None:
        """If there is one, no `api_key` is needed: `SocketSession` adds a bearer token."""
        return None

    @cached_property
    def login(self) -> Login | None:
        return Login.of(source) if (source := self.token_source) else None

    @property
    def key(self) -> str:
        """Tells accounts apart: the API key, or the id of a login, which outlasts its tokens."""
        if self.login:
            return self.login.id
        return self.api_key.get_secret_value() if self.api_key else ""

    @property
    def bearer_header(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key and not self.login else {}

    def with_options(self, table: Mapping[str, Any]) -> dict[str, Any]:
        return merged(table, self.options)

    @model_validator(mode="before")
    @classmethod
    def _key_from_environment(cls, table: Any, info: ValidationInfo) -> Any:
        if not isinstance(table, dict) or "api_key" in table or cls.key_variable is None:
            return table
        key = variable(cls.key_variable, info)
        return table | {"api_key": key} if key else table

    @field_validator("audio", mode="before")
    @classmethod
    def _same_both_ways(cls, audio: Any) -> Any:
        return {"input": audio, "output": audio} if isinstance(audio, str) else audio

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.key_variable and self.api_key is None and not self.token_source:
            raise WrongKey("api_key", f"is missing; set it, or {self.key_variable} in .env")
        for choice in (self.audio.input, self.audio.output):
            if choice not in self.audio_choices:
                choices = ", ".join(self.audio_choices)
                raise WrongKey("audio", f'{self.provider} cannot do "{choice}"; use {choices}')
        for path, instead in self.owned_options.items():
            if _touches(self.options, path.split(".")):
                advice = f"set {instead} instead" if instead else "remove it"
                raise WrongKey(f"options.{path}", f"belongs to the bridge; {advice}")
        return self


def _touches(table: Any, path: list[str]) -> bool:
    """Whether merging the table would set that path, or replace a table on the way to it."""
    if not path or not isinstance(table, dict):
        return True
    return path[0] in table and _touches(table[path[0]], path[1:])


def value_at(table: Any, path: str) -> Any:
    """What nested tables hold at that dotted path. None if any step is missing or no table."""
    for key in path.split("."):
        table = table.get(key) if isinstance(table, dict) else None
    return table


def merged(table: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(table)
    for key, value in overrides.items():
        if isinstance(value, dict):
            below = result.get(key)
            result[key] = merged(below if isinstance(below, dict) else {}, value)
        else:
            result[key] = None if value == NULL else value
    return result


def g711_or(pcm: AudioFormat, choice: str, line_format: AudioFormat) -> AudioFormat:
    """The format to ask for in one direction, of a provider that takes G.711."""
    if choice != "auto" or line_format.rate_hz != 8000:
        return pcm
    return line_format if line_format.is_g711 else MULAW  # 8 kHz too, so no resampling
