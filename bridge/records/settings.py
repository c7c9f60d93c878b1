"""The `[records]`, `[hooks.call_end]` and `[agents.NAME.review]` tables."""

from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, ValidationInfo, field_validator, model_validator

from bridge.settings import (
    BaseUrl,
    ConfigPath,
    Remote,
    Secret,
    Table,
    WrongKey,
    blaming,
    needs_extra,
    variable,
)
from bridge.wire.webhooks import Endpoint

if TYPE_CHECKING:
    from bridge.schema import ArgumentSchema

SQLITE_FILE = "calls.db"  # in `server.data_dir`
REVIEW_TIMEOUT_S = 30
_OPENAI_URL = "https://api.openai.com/v1"
_OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"


class RecordSettings(Table):
    fixed_at_start: ClassVar[tuple[str, ...]] = ("enabled", "url", "audio_dir")

    enabled: bool = True
    url: Secret | None = None  # without it, SQLite in `server.data_dir`
    transcripts: bool = True
    mask_digits: bool = True
    audio: bool = False
    audio_dir: ConfigPath | None = None
    keep_days: float | None = Field(None, gt=0, le=36_500)
    max_cost_usd: float | None = Field(None, gt=0)

    @field_validator("url")
    @classmethod
    def _postgres(cls, url: SecretStr) -> SecretStr:
        if not url.get_secret_value().startswith(("postgresql://", "postgres://")):
            raise ValueError("must start with postgresql://; for SQLite, remove it")
        if find_spec("psycopg") is None:
            raise ValueError(needs_extra("postgres"))
        return url

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        for key in ("audio", "keep_days"):
            if getattr(self, key) and not self.enabled:
                raise WrongKey(key, "needs records; remove it, or enabled = false")
        return self


class CallEndHook(Endpoint):
    timeout_s: float = Field(10, gt=0, le=30)
    first_retry_s: float = Field(5, gt=0, le=3600)


class ReviewSettings(Remote):
    """The chat model that writes a call's summary and outcome."""

    url: BaseUrl = _OPENAI_URL
    name: str = Field("gpt-6-luna", min_length=1)
    api_key: Secret | None = None
    fields: dict[str, Any] = Field({}, validate_default=True)  # the outcome's JSON Schema
    instructions: str = ""  # added to the bridge's own
    timeout_s: float = Field(REVIEW_TIMEOUT_S, gt=0, le=300)

    @cached_property
    def outcome_schema(self) -> ArgumentSchema:
        from bridge.schema import ArgumentSchema

        return ArgumentSchema(self.fields, "fields")

    @model_validator(mode="before")
    @classmethod
    def _key_from_environment(cls, table: Any, info: ValidationInfo) -> Any:
        """OpenAI's key goes to no other server, unless the config says so."""
        if isinstance(table, dict) and _is_openai(str(table.get("url", _OPENAI_URL))):
            key = variable(_OPENAI_KEY_VARIABLE, info)
            return {"api_key": key} | table if key else table
        return table

    @field_validator("url")
    @classmethod
    def _base_only(cls, url: str) -> str:
        return url.removesuffix("/chat/completions")

    @field_validator("fields")
    @classmethod
    def _an_object_by_default(cls, schema: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "properties": {}} | schema

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.api_key is None and _is_openai(self.url):
            raise WrongKey("api_key", f"is missing; set it, or {_OPENAI_KEY_VARIABLE} in .env")
        if self.api_key and urlsplit(self.url).username is not None:
            raise WrongKey("url", "has a login, and there is an api_key too; remove one")
        with blaming("fields"):
            _ = self.outcome_schema  # building it checks the schema
        return self


def _is_openai(url: str) -> bool:
    return urlsplit(url).hostname == urlsplit(_OPENAI_URL).hostname
