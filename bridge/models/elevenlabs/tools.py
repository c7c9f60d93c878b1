"""Our tools as ElevenLabs' client tools, whose parameters have only part of JSON Schema."""

import json
from collections.abc import Mapping
from typing import Any

from bridge.legs.tools import ToolSpec

_MAX_TIMEOUT_S = 120
_NO_TIMEOUT = -1
_TIMEOUT_MARGIN_S = 10
_MAX_DEPTH = 16
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_TOLD_IN_WORDS = (
    "enum", "default", "format", "pattern", "minimum", "maximum", "exclusiveMinimum",
    "exclusiveMaximum", "multipleOf", "minLength", "maxLength", "minItems", "maxItems",
)  # fmt: skip
_TOOL_KEYS = ("type", "name", "description", "expects_response", "response_timeout_secs")


class UnfitSchema(Exception):
    """Names the parameter that ElevenLabs could not be told about."""


def client_tool(tool: ToolSpec) -> dict[str, Any]:
    """Raises `UnfitSchema`."""
    may_be_slow = tool.private_entry or tool.timeout_s + _TIMEOUT_MARGIN_S > _MAX_TIMEOUT_S
    return {
        "type": "client",
        "name": tool.name,
        "description": tool.description,
        "expects_response": True,
        "response_timeout_secs": _NO_TIMEOUT if may_be_slow else _MAX_TIMEOUT_S,
        "parameters": _convert({"type": "object", **tool.parameters}, tool.parameters, ()),
    }


def is_same(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """ElevenLabs adds fields of its own to what it stores, and a user may have tuned those."""
    has_same_keys = all(stored.get(key) == wanted[key] for key in _TOOL_KEYS)
    return has_same_keys and _essence(stored.get("parameters")) == _essence(wanted["parameters"])


def can_serve(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Whether a call of it has every required argument, and waits for its result."""
    known = (stored.get("parameters") or {}).get("properties") or {}
    has_arguments = all(name in known for name in wanted["parameters"].get("required", ()))
    return has_arguments and bool(stored.get("expects_response"))


def _essence(schema: Mapping[str, Any] | None) -> dict[str, Any]:
    schema = schema or {"type": "object"}
    properties = schema.get("properties") or {}
    return {
        **{key: schema.get(key) or None for key in ("type", "description", "enum")},
        "required": set(schema.get("required") or ()),
        "properties": {name: _essence(each) for name, each in properties.items()},
        "items": _essence(schema["items"]) if schema.get("items") else None,
    }


def _convert(node: Any, root: Mapping[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    schema = _plain(node, root)
    kind = _type_of(schema)
    if kind is None or len(path) > _MAX_DEPTH:
        raise UnfitSchema(".".join(path[:3]))
    result: dict[str, Any] = {"type": kind}
    limits = {key: schema[key] for key in _TOLD_IN_WORDS if schema.get(key) is not None}
    if kind == "string" and "enum" in limits:
        result["enum"] = [each for each in limits.pop("enum") if isinstance(each, str)]
    if path:  # the model fills in only what has a description
        words = schema.get("description") or schema.get("title") or path[-1]
        result["description"] = f"{words} {json.dumps(limits, default=str)}" if limits else words
    if kind == "array":
        result["items"] = _convert(schema.get("items") or {"type": "string"}, root, (*path, "item"))
    elif kind == "object":
        properties = schema.get("properties", {})
        result["properties"] = {
            name: _convert(each, root, (*path, name)) for name, each in properties.items()
        }
        result["required"] = [name for name in schema.get("required", ()) if name in properties]
    return result


def _plain(node: Any, root: Mapping[str, Any]) -> dict[str, Any]:
    """With references followed, and "this or null" read as "this"."""
    schema = dict(node) if isinstance(node, Mapping) else {}
    for _ in range(_MAX_DEPTH):
        if reference := schema.pop("$ref", None):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, Mapping) else None
            choices = [target]
        else:
            choices = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.pop(key, ())]
            choices = [each for each in choices if each != {"type": "null"}]
        if len(choices) != 1 or not isinstance(choices[0], Mapping):
            break
        schema = {**choices[0], **schema}
    if "const" in schema:
        schema["enum"] = [schema["const"]]
    return schema


def _type_of(schema: Mapping[str, Any]) -> str | None:
    """None unless it has exactly one, null aside."""
    values = [each for each in schema.get("enum", ()) if each is not None]
    stated = schema.get("type") or [_TYPES.get(type(each)) for each in values]
    kinds = ({stated} if isinstance(stated, str) else set(stated)) - {"null"}
    return kinds.pop() if len(kinds) == 1 else None
