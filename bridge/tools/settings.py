"""One `[[agents.NAME.tools]]` table."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, PlainValidator, ValidationInfo, field_validator, model_validator

from bridge.legs.tools import BUILT_IN_NAMES, DO_AGAIN, MAX_DIGITS, PrivateEntry, ToolSpec
from bridge.settings import HttpUrl, Name, Table, WrongKey, beside_config, blaming, is_plaintext
from bridge.tools.hints import Hints, docstring_of
from bridge.tools.importing import Function, import_function
from bridge.wire.webhooks import Signed

if TYPE_CHECKING:
    from bridge.schema import ArgumentChecker
    from bridge.tools.generated_schema import GeneratedSchema

ToolTimeout = Annotated[float, Field(gt=0, le=120)]


def _function(path: object, info: ValidationInfo) -> Function:
    if not isinstance(path, str) or not ({":", "."} & set(path)):
        raise ValueError('must name a module and a function, such as "booking:find_slot"')
    is_reload = (info.context or {}).get("is_reload", False)
    return import_function(path, beside_config(".", info).resolve(), is_reload=is_reload)


class PrivateEntrySettings(Table):
    argument: Name
    min_digits: int = Field(4, ge=1)
    max_digits: int = Field(19, le=MAX_DIGITS)

    def require_encryption(self, url: str | None) -> None:
        if url and is_plaintext(url):
            raise WrongKey("url", "would carry private digits unencrypted; use https://")

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if self.min_digits > self.max_digits:
            raise WrongKey("min_digits", "is above max_digits")
        return self


def tool_spec(
    name: str,
    description: str,
    parameters: Mapping[str, Any],
    side_effects: bool,
    timeout_s: float,
    private_entry: PrivateEntrySettings | None,
) -> ToolSpec:
    entry = PrivateEntry(**private_entry.model_dump()) if private_entry else None
    if entry:
        description += (
            f" The caller keys in the {entry.argument} on their keypad, then #, and you never"
            " see it. Ask them to, and call this tool in the same turn."
        )
    return ToolSpec(name, description.strip(), parameters, side_effects, timeout_s, entry)


class ToolSettings(Signed):
    name: Name
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    url: HttpUrl | None = None
    function: Annotated[Function, PlainValidator(_function)] | None = None
    side_effects: bool = True
    timeout_s: ToolTimeout = 10
    private_entry: PrivateEntrySettings | None = None

    @cached_property
    def spec(self) -> ToolSpec:
        description = self.description
        if self.function and not self.is_set("description"):
            description = docstring_of(self.function)
        parameters = self._hinted_schema.portable if self.hints else self.parameters
        return tool_spec(
            self.name,
            description,
            parameters,
            self.side_effects,
            self.timeout_s,
            self.private_entry,
        )

    @cached_property
    def hints(self) -> Hints | None:
        """With `parameters` in the config, a function gets plain JSON values whatever its hints."""
        if not self.function or self.is_set("parameters"):
            return None
        return Hints(self.function, self.private_entry.argument if self.private_entry else None)

    @cached_property
    def argument_schema(self) -> ArgumentChecker:
        from bridge.schema import ArgumentSchema

        return self._hinted_schema if self.hints else ArgumentSchema(self.parameters)

    @cached_property
    def _hinted_schema(self) -> GeneratedSchema:
        from bridge.tools.generated_schema import GeneratedSchema

        assert self.hints
        return GeneratedSchema(self.hints.schema)

    @field_validator("parameters")
    @classmethod
    def _an_object_by_default(cls, schema: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", **schema}

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        source = "parameters" if self.is_set("parameters") else "function"
        with blaming(source):
            _ = self.argument_schema  # building it checks the schema
        if self.name in BUILT_IN_NAMES:
            raise WrongKey("name", "is taken by a built-in tool; choose another")
        if (self.url is None) == (self.function is None):
            raise ValueError("needs either url or function, and not both")
        declared = list(self.spec.parameters.get("properties", {}))
        if entry := self.private_entry:
            if entry.argument in (*declared, *self.parameters.get("required", ())):
                raise WrongKey("private_entry.argument", "is in parameters too; remove it there")
            entry.require_encryption(self.url)
            declared.append(entry.argument)
        if self.side_effects and DO_AGAIN in declared:
            raise WrongKey(source, f'may not have a "{DO_AGAIN}": the bridge declares that')
        if self.function:
            self._check_function(self.function, declared)
        return self

    def _check_function(self, function: Function, arguments: list[str]) -> None:
        for key in ("secret", "headers", "allow_plaintext"):
            if self.is_set(key):
                raise WrongKey(key, "is only for a tool with a url; remove it")
        if "call" in arguments:
            raise WrongKey("parameters", 'may not have a "call": the bridge supplies that')
        supplied = ["call"] if "call" in function.signature.parameters else []
        try:
            function.signature.bind(**dict.fromkeys(arguments + supplied))
        except TypeError as error:
            raise WrongKey("function", f"does not fit the tool's parameters: {error}") from None
