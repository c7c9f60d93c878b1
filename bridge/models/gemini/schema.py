"""A tool's JSON Schema as Gemini's `Schema`, a subset of OpenAPI 3.0.

The Live API ignores `parametersJsonSchema`, and closes the socket at a keyword that `Schema` lacks.
So what `Schema` cannot say goes into the description. The bridge checks the arguments either way.
"""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

_KEPT = {"description", "default", "required", "pattern", "minimum", "maximum", "nullable"}
_KEPT |= {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_DROPPED = {"$schema", "$id", "$comment", "$defs", "definitions", "title", "discriminator"}
_ONLY_NULL = ({"type": "NULL"}, {"nullable": True})  # before and after conversion
_MAX_INLINED_REFS = 200  # definitions that each use the next twice would double at every step


def gemini_schema(json_schema: Mapping[str, Any]) -> dict[str, Any]:
    return _Converter(json_schema).convert(json_schema, ("#",))


class _Converter:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._refs_left = _MAX_INLINED_REFS

    def convert(self, node: Any, open_refs: tuple[str, ...]) -> dict[str, Any]:
        rest, open_refs = self._flattened(node, open_refs)
        schema = {key: rest.pop(key) for key in list(rest) if key in _KEPT}
        choices = [rest["const"]] if "const" in rest else rest.get("enum", [])
        if (named := [c for c in choices if c is not None]) and all(type(c) is str for c in named):
            rest = _without(rest, "const", "enum") | {"type": "string"}
            schema |= {"enum": named} | ({"nullable": True} if None in choices else {})
        if properties := rest.pop("properties", None):
            schema["properties"] = {
                name: self.convert(each, open_refs)
                for name, each in properties.items()
                if each is not False
            }
            rest.setdefault("type", "object")
        # Gemini refuses to require a property that is not described beside it.
        required = schema.pop("required", [])
        if described := [name for name in required if name in schema.get("properties", ())]:
            schema["required"] = described
        if described != required:
            rest["required"] = required
        schema = self._typed(rest, open_refs) | schema
        if rest.get("additionalProperties") is False:
            del rest["additionalProperties"]
        if rest:
            note = f"JSON Schema: {json.dumps(rest, ensure_ascii=False, default=str)}"
            schema["description"] = f"{schema.get('description', '')} {note}".strip()
        return schema

    def _typed(self, rest: dict[str, Any], open_refs: tuple[str, ...]) -> dict[str, Any]:
        """Takes the keywords that say what kind of value it is out of `rest`."""
        kinds = rest.pop("type", [])
        kinds = [kinds] if isinstance(kinds, str) else kinds
        options: list[dict[str, Any]] = [{"type": kind.upper()} for kind in kinds]
        if "array" in kinds:  # Gemini refuses one that has no `items`
            options[kinds.index("array")]["items"] = self.convert(rest.pop("items", {}), open_refs)
        if not kinds:
            union = rest.pop("anyOf", None) or rest.pop("oneOf", [])
            options = [self.convert(option, open_refs) for option in union]
        values = [option for option in options if option not in _ONLY_NULL]
        typed = values[0] if len(values) == 1 else {"anyOf": values} if values else {}
        return typed | ({"nullable": True} if values != options else {})

    def _flattened(
        self, node: Any, open_refs: tuple[str, ...]
    ) -> tuple[dict[str, Any], tuple[str, ...]]:
        """With its `$ref` and `allOf` merged in. A recursive reference is left as any object."""
        if not isinstance(node, Mapping):
            return {}, open_refs
        parts = list(node.get("allOf", ()))
        refs = open_refs
        if ref := node.get("$ref"):
            self._refs_left -= 1
            is_cut = ref in open_refs or self._refs_left < 0
            parts.append({"type": "object"} if is_cut else self._resolve(ref))
            refs = open_refs = (*open_refs, ref)
        flat: dict[str, Any] = {}
        for part in parts:
            flat_part, part_refs = self._flattened(part, open_refs)
            flat, refs = _combined(flat, flat_part), (*refs, *part_refs[len(open_refs) :])
        return _combined(flat, _without(node, "$ref", "allOf", *_DROPPED)), refs

    def _resolve(self, ref: str) -> Any:
        """Follows a JSON Pointer through tables. Any other reference allows any value."""
        node: Any = self._root if ref.startswith("#/") else {}
        for step in unquote(ref).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            node = node.get(step) if isinstance(node, Mapping) else None
        return node


def _combined(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    both = first | second
    if "properties" in first and "properties" in second:
        both["properties"] = first["properties"] | second["properties"]
    if "required" in first and "required" in second:
        both["required"] = list(dict.fromkeys(first["required"] + second["required"]))
    return both


def _without(table: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}
