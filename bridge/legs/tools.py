"""What a call needs of tools."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from bridge.legs.facts import CallFacts

END_CALL, TRANSFER_CALL, SEND_DIGITS = BUILT_IN_NAMES = ("end_call", "transfer_call", "send_digits")
TAKE_MESSAGE = "take_message"  # built in only for an agent that asks for it
DO_NOT_CALL = "do_not_call"  # and only on calls that we place, since caller ID can be forged
DO_AGAIN = "do_again"  # the argument with which a model repeats a side effect on purpose
MAX_DIGITS = 64  # of one entry on the keypad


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


def parse_arguments(arguments: Any) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(arguments or "{}") if isinstance(arguments, str) else arguments
    except msgspec.DecodeError, ValueError, RecursionError:
        raise ToolError("The arguments are not valid JSON.") from None
    if not isinstance(value, dict | None):
        raise ToolError("The arguments must be a JSON object.")
    return value or {}
