"""The `[records]` and `[hooks.call_end]` tables."""

from importlib.util import find_spec
from typing import ClassVar, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from bridge.settings import ConfigPath, Secret, Table, WrongKey, needs_extra
from bridge.wire.webhooks import Endpoint

SQLITE_FILE = "calls.db"  # in `server.data_dir`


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
