"""A JSON Schema that a program wrote: pydantic, from type hints, or an MCP server."""

import re
from collections.abc import Mapping
from datetime import datetime, time
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, SchemaError
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from bridge.schema import FORMATS, ArgumentChecker

_UNIONS = ("allOf", "anyOf", "oneOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "dependentSchemas")
_SUBSCHEMAS = (
    *(*_UNIONS, "not", "if", "then", "else", "additionalProperties", "propertyNames"),
    *("items", "prefixItems", "additionalItems", "contains"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_NO_USE_TO_A_MODEL = ("definitions", "discriminator", "title")
_MAX_INLINED_REFS = 200  # definitions that each use the next twice would double at every step


class GeneratedSchema(ArgumentChecker):
    """Checks arguments against the schema as it is, and has a `portable` form for providers.

    The user cannot edit it, so unknown keywords and formats are ignored, and a time may lack its
    seconds and offset. Raises a `ValueError` if it is no JSON Schema.
    """

    def __init__(self, schema: Mapping[str, Any]) -> None:
        dialect: Any = validator_for(schema, Draft202012Validator)
        try:
            dialect.check_schema(dict(schema), format_checker=None)
            self.portable = _as_plain_object(_Inliner(schema).inlined(schema, ("#",)))
        except SchemaError, Unresolvable, RecursionError:
            raise ValueError("has no valid JSON Schema") from None
        formats = FormatChecker(())
        formats.checkers.update(FORMATS.checkers)
        formats.checks("time", ValueError)(_is_time)
        formats.checks("date-time", ValueError)(_is_date_and_time)
        super().__init__(schema, dialect(schema, registry=Registry(), format_checker=formats))

    def mistake_in(self, arguments: Mapping[str, Any]) -> str | None:
        try:
            return super().mistake_in(arguments)
        except re.error:  # a pattern in another language's syntax, which the tool checks itself
            return None


def _is_time(value: object) -> bool:
    if not isinstance(value, str):
        return True
    return bool(re.match(r"\d\d:\d\d", value) and time.fromisoformat(value))


def _is_date_and_time(value: object) -> bool:
    if not isinstance(value, str):
        return True
    return bool(re.match(r"[\d-]{10}[T ]\d\d:\d\d", value) and datetime.fromisoformat(value))


class _Inliner:
    """Puts each definition in the place of its `$ref`, which some providers refuse."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
        self._refs_left = _MAX_INLINED_REFS

    def inlined(self, node: Any, open_refs: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [self.inlined(each, open_refs) for each in node]
        if not isinstance(node, Mapping):
            return node
        schema = self._definition(node["$ref"], open_refs) if "$ref" in node else {}
        for key, value in node.items():
            if key in _NAMED_SUBSCHEMAS:
                named = {name: self.inlined(each, open_refs) for name, each in value.items()}
                schema[key] = schema.get(key, {}) | named
            elif key in _SUBSCHEMAS:
                schema[key] = self.inlined(value, open_refs)
            elif not (key in _NO_USE_TO_A_MODEL or key.startswith(("$", "x-"))):
                schema[key] = value
        if isinstance(schema.get("items"), list):  # a tuple, before draft 2020-12
            schema["prefixItems"] = schema.pop("items")
        if "array" in schema.get("type", ()):
            schema.setdefault("items", {})  # providers refuse an array without it
        return schema

    def _definition(self, ref: str, open_refs: tuple[str, ...]) -> dict[str, Any]:
        target = self._resolver.lookup(ref).contents
        if not isinstance(target, Mapping):
            return {}
        self._refs_left -= 1
        if ref in open_refs or self._refs_left < 0:
            target = {key: target[key] for key in ("type", "description") if key in target}
        return dict(self.inlined(target, (*open_refs, ref)))


def _as_plain_object(schema: dict[str, Any]) -> dict[str, Any]:
    """Providers refuse a union at the top, so the model sees the properties of all its parts."""
    properties, required = dict(schema.get("properties", {})), list(schema.get("required", ()))
    for union in _UNIONS:
        parts = [_as_plain_object(p) for p in schema.get(union, ()) if isinstance(p, dict)]
        for part in parts:
            required += part.get("required", ()) if union == "allOf" else ()
            for name, each in part["properties"].items():
                if properties.setdefault(name, each) != each:
                    joint = "allOf" if union == "allOf" else "anyOf"
                    properties[name] = {joint: [properties[name], each]}
    plain = {k: v for k, v in schema.items() if k not in (*_UNIONS, "not", "enum", "required")}
    plain |= {"type": "object", "properties": properties}
    return plain | ({"required": list(dict.fromkeys(required))} if required else {})
