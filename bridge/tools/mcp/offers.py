"""From a tool as its server lists it, and the config's choices, to what a model is offered."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bridge.legs.tools import DO_AGAIN, ToolSpec
from bridge.settings import suggestion
from bridge.tools.mcp.settings import McpToolSettings
from bridge.tools.settings import tool_spec

if TYPE_CHECKING:
    from bridge.schema import ArgumentChecker


@dataclass(frozen=True)
class Listed:
    description: str
    schema: Mapping[str, Any]
    is_read_only: bool


@dataclass(frozen=True)
class Offer:
    spec: ToolSpec
    argument_schema: ArgumentChecker


@dataclass(frozen=True)
class Unusable:
    why: str
    advice: str = ""  # it may name the server's other tools, so it is not for /health

    def __str__(self) -> str:
        return f"{self.why}; {self.advice}" if self.advice else self.why


def offer_of(choice: McpToolSettings, listing: Mapping[str, Listed]) -> Offer | Unusable:
    from bridge.tools.generated_schema import GeneratedSchema

    if not (listed := listing.get(choice.name)):
        return Unusable(f'it has no tool "{choice.name}"', suggestion(choice.name, listing))
    schema = dict(listed.schema)
    if choice.private_entry:
        argument, properties = choice.private_entry.argument, schema.get("properties", {})
        if argument not in properties:
            why = f'"{choice.name}" has no argument "{argument}"'
            return Unusable(why, suggestion(argument, properties))
        schema["properties"] = {name: each for name, each in properties.items() if name != argument}
        if required := [name for name in schema.pop("required", ()) if name != argument]:
            schema["required"] = required  # draft 4 allows no empty list
    try:
        checker = GeneratedSchema(schema)
    except ValueError as error:
        return Unusable(f'"{choice.name}" {error}')
    side_effects = not listed.is_read_only if choice.side_effects is None else choice.side_effects
    if side_effects and DO_AGAIN in checker.portable["properties"]:
        return Unusable(f'"{choice.name}" has an argument "{DO_AGAIN}", as the bridge does')
    assert choice.timeout_s
    spec = tool_spec(
        choice.name_for_model,
        listed.description if choice.description is None else choice.description,
        checker.portable,
        side_effects,
        choice.timeout_s,
        choice.private_entry,
    )
    return Offer(spec, checker)
