"""One `[[agents.NAME.mcp_servers]]` table."""

import re
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, SecretStr, ValidationInfo, model_validator

from bridge.legs.tools import BUILT_IN_NAMES
from bridge.settings import HttpUrl, Name, Table, WrongKey, beside_config, needs_extra, shaped
from bridge.tools.settings import PrivateEntrySettings, ToolTimeout
from bridge.wire.webhooks import Signed


@dataclass(frozen=True, repr=False)
class Address:
    """How to reach a server. Tables with equal addresses share a connection."""

    url: str | None
    headers: frozenset[tuple[str, str]]
    command: tuple[str, ...]
    env: frozenset[tuple[str, str]]
    folder: Path


class McpToolSettings(Table):
    """A tool that the agent may use. What is None is left to the server."""

    name: str = Field(min_length=1)
    alias: Name | None = None
    description: str | None = None
    side_effects: bool | None = None
    timeout_s: ToolTimeout | None = None
    private_entry: PrivateEntrySettings | None = None

    @property
    def name_for_model(self) -> str:
        """MCP allows names that providers refuse, such as `calendar.book`."""
        return self.alias or re.sub(r"[^A-Za-z0-9_-]", "_", self.name)[:64]

    @model_validator(mode="before")
    @classmethod
    def _from_its_name(cls, table: Any) -> Any:
        return {"name": table} if isinstance(table, str) else table

    @model_validator(mode="after")
    def _is_not_built_in(self) -> Self:
        if self.name_for_model in BUILT_IN_NAMES:
            raise ValueError("has the name of a built-in tool; give it an alias")
        return self


class McpServerSettings(Signed):
    name: Name
    url: HttpUrl | None = None
    command: list[str] = Field([], min_length=1)
    env: dict[Annotated[str, shaped(r"\w+", "is no name for a variable")], SecretStr] = {}
    tools: list[McpToolSettings] = Field(min_length=1)
    timeout_s: ToolTimeout = 10
    share_call: bool = False
    _folder: Path

    @cached_property
    def address(self) -> Address:
        headers, env = (
            frozenset((name, value.get_secret_value()) for name, value in secrets.items())
            for secrets in (self.headers, self.env)
        )
        return Address(self.url, headers, tuple(self.command), env, self._folder)

    @property
    def choices(self) -> list[McpToolSettings]:
        """Its tools, each with a deadline."""
        return [
            tool.model_copy(update={"timeout_s": tool.timeout_s or self.timeout_s})
            for tool in self.tools
        ]

    @model_validator(mode="after")
    def _parts_agree(self, info: ValidationInfo) -> Self:
        if bool(self.url) == bool(self.command):
            raise ValueError("needs either url or command, and not both")
        if self.secret:
            raise WrongKey("secret", "is not part of MCP; put a token in headers or env")
        for key in ("env",) if self.url else ("headers", "allow_plaintext"):
            if self.is_set(key):
                other = "command" if self.url else "url"
                raise WrongKey(key, f"is only for a server with a {other}; remove it")
        for tool in self.tools:
            if tool.private_entry:
                tool.private_entry.require_encryption(self.url)
        if not find_spec("mcp"):
            raise ValueError(needs_extra("mcp"))
        self._folder = beside_config(".", info).resolve()
        return self
