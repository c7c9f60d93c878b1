"""One `[[agents.NAME.tools]]` table."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, PlainValidator, ValidationInfo, field_validator, model_validator

from bridge.legs.tools import BUILT_IN_NAMES, DO_AGAIN, MAX_DIGITS, PrivateEntry, ToolSpec
from bridge.settings import HttpUrl, Name, Table, WrongKey, beside_config, is_plaintext
from bridge.wire.webhooks import Signed

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_OPENERS = ("additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf")


def undeclared(schema: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Those of the names that the schema neither lists nor provides for."""
    if any(keyword in schema for keyword in _OPENERS):
        return []
    return sorted(set(names) - schema.get("properties", {}).keys())


def _function(path: object, info: ValidationInfo) -> Callable[..., Any]:
    if not isinstance(path, str) or not ({":", "."} & set(path)):
        raise ValueError('must name a module and a function, such as "booking:find_slot"')
    module_name, _, name = path.rpartition(":" if ":" in path else ".")
    folder = str(beside_config(".", info).resolve())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name.removesuffix(".py"))
    except (Exception, SystemExit) as error:
        raise ValueError(
            f"importing {module_name} from {folder} failed: {type(error).__name__}: {error}"
        ) from None
    function: Callable[..., Any] | None = getattr(module, name, None)
    if function is None or not callable(function):
        raise ValueError(f"{module.__file__} has no function {name}")
    return function


class PrivateEntrySettings(Table):
    argument: Name
    min_digits: int = Field(4, ge=1)
    max_digits: int = Field(19, le=MAX_DIGITS)


class ToolSettings(Signed):
    name: Name
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    url: HttpUrl | None = None
    function: Annotated[Callable[..., Any], PlainValidator(_function)] | None = None
    side_effects: bool = True
    timeout_s: float = Field(10, gt=0, le=120)
    private_entry: PrivateEntrySettings | None = None

    @cached_property
    def spec(self) -> ToolSpec:
        entry = PrivateEntry(**self.private_entry.model_dump()) if self.private_entry else None
        description = self.description
        if entry:
            description += (
                f" The caller keys in the {entry.argument} on their keypad, then #, and you never"
                " see it. Ask them to, and call this tool in the same turn."
            )
        return ToolSpec(
            self.name,
            description.strip(),
            self.parameters,
            self.side_effects,
            self.timeout_s,
            entry,
        )

    @cached_property
    def validator(self) -> "Validator":
        from jsonschema import Draft202012Validator  # slow to import, and many agents have no tool
        from referencing import Registry

        # An empty registry: a $ref must not make us fetch anything.
        formats = Draft202012Validator.FORMAT_CHECKER
        return Draft202012Validator(self.parameters, registry=Registry(), format_checker=formats)

    @field_validator("parameters")
    @classmethod
    def _is_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        from jsonschema import Draft202012Validator, SchemaError

        try:
            Draft202012Validator.check_schema(schema)
        except SchemaError as error:
            where = ".".join(map(str, error.path))
            raise ValueError(f"is not a valid JSON Schema at {where}: {error.message}") from None
        if schema.get("type", "object") != "object":
            raise ValueError('must have type = "object"')
        keywords = {*Draft202012Validator.VALIDATORS, "$defs", "definitions", "then", "else"}
        tables = [key for key, value in schema.items() if isinstance(value, dict)]
        misplaced = [key for key in tables if key not in keywords and "type" in schema[key]]
        for name in undeclared(schema, [*schema.get("required", ()), *misplaced]):
            raise ValueError(f'names "{name}"; declare it as parameters.properties.{name}')
        return {"type": "object", **schema}

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.name in BUILT_IN_NAMES:
            raise WrongKey("name", "is taken by a built-in tool; choose another")
        if (self.url is None) == (self.function is None):
            raise ValueError("needs either url or function, and not both")
        declared = list(self.parameters.get("properties", {}))
        if entry := self.private_entry:
            if entry.argument in (*declared, *self.parameters.get("required", ())):
                raise WrongKey("private_entry.argument", "is in parameters too; remove it there")
            if self.url and is_plaintext(self.url):
                raise WrongKey("url", "would carry private digits unencrypted; use https://")
            if entry.min_digits > entry.max_digits:
                raise WrongKey("private_entry.min_digits", "is above max_digits")
            declared.append(entry.argument)
        if self.side_effects and DO_AGAIN in declared:
            raise WrongKey("parameters", f'may not have a "{DO_AGAIN}": the bridge declares that')
        if self.function:
            self._check_function(self.function, declared)
        _ = self.validator  # now, as its imports would stall live calls
        return self

    def _check_function(self, function: Callable[..., Any], arguments: list[str]) -> None:
        for key in ("secret", "headers", "allow_plaintext"):
            if self.is_set(key):
                raise WrongKey(key, "is only for a tool with a url; remove it")
        if "call" in arguments:
            raise WrongKey("parameters", 'may not have a "call": the bridge supplies that')
        signature = inspect.signature(function)
        supplied = ["call"] if "call" in signature.parameters else []
        try:
            signature.bind(**dict.fromkeys(arguments + supplied))
        except TypeError as error:
            raise WrongKey("function", f"does not fit the tool's parameters: {error}") from None
