"""What a call needs of tools."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from bridge.call.facts import CallFacts


@dataclass(frozen=True)
class PrivateEntry:
    """An argument that the caller keys in and the model never sees."""

    argument: str
    min_digits: int = 4
    max_digits: int = 19


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str
    parameters: Mapping[str, Any]  # JSON Schema
    side_effects: bool = False
    timeout_s: float = 10.0
    private_entry: PrivateEntry | None = None


@dataclass(frozen=True)
class ToolRequest:
    name: str
    arguments: Mapping[str, Any] = field(repr=False)
    idempotency_key: str
    facts: CallFacts = field(repr=False)


class ToolError(Exception):
    """A tool failed. The model is told the text, so it holds no secret or address."""


class Toolbox(Protocol):
    """The declared tools of one agent."""

    @property
    def specs(self) -> Sequence[ToolSpec]: ...

    def check(self, name: str, arguments: Mapping[str, Any]) -> None:
        """Raise `ToolError` unless the model's arguments fit that tool's schema."""

    async def run(self, request: ToolRequest) -> Any:
        """Return a JSON value or raise `ToolError`. The call sets the deadline by cancelling."""
