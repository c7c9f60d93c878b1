"""A JSON Schema from the config: checks the schema itself, and what a model wrote against it.

The library is slow to import, so this module is imported only for a config that has a schema.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from referencing import Registry
from referencing.exceptions import Unresolvable

from bridge.settings import suggestion

_FORMAT_EXAMPLES = {  # the formats that are checked, each with a value to show a model that errs
    "date": "2027-03-01",
    "date-time": "2027-03-01T15:30:00-05:00",
    "time": "15:30:00-05:00",
    "duration": "PT1H30M",
    "email": "name@example.com",
    "idn-email": "name@example.com",
    "hostname": "example.com",
    "idn-hostname": "bücher.example",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "regex": "^[a-z]+$",
    "uri": "https://example.com/page",
    "uri-reference": "/page",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
}
_OPENAPI_FORMATS = ("int32", "int64", "float", "double", "enum", "password")  # promise no check
_KEYWORDS = [
    *Draft202012Validator.VALIDATORS,
    *("then", "else", "minContains", "maxContains"),  # applied as part of another keyword
    *("$schema", "$id", "$anchor", "$dynamicAnchor", "$defs", "$comment", "definitions"),
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "contentSchema"),
    *("nullable", "example", "discriminator", "propertyOrdering"),  # OpenAPI's and Gemini's notes
]
# A schema with one of these may allow names that its `properties` lack.
_OPEN_KEYWORDS = ("additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf")

# JSON Schema ignores what it does not know. The anchor applies these limits to every subschema.
_KNOWN_WORDS_ONLY = Draft202012Validator(
    {
        "$id": "urn:callbridge:known-words-only",
        "$dynamicAnchor": "meta",
        "$ref": "https://json-schema.org/draft/2020-12/schema",
        "propertyNames": {"if": {"pattern": "^x-"}, "else": {"enum": _KEYWORDS}},
        "properties": {"format": {"enum": [*_FORMAT_EXAMPLES, *_OPENAPI_FORMATS]}},
    },
    registry=Registry(),
)


def _format_checker() -> FormatChecker:
    checker = FormatChecker(())
    for name, example in _FORMAT_EXAMPLES.items():
        check, _ = Draft202012Validator.FORMAT_CHECKER.checkers[name]
        checker.checks(name, Exception)(check)  # some raise more than they declare, on odd text
        checker.check(example, name)  # loads what it needs from disk now, and not during a call
    return checker


FORMATS = _format_checker()


class ArgumentChecker:
    """Checks the arguments of a tool call against a schema, with the validator for it."""

    def __init__(self, schema: Mapping[str, Any], validator: Validator) -> None:
        self._schema, self._validator = schema, validator

    def mistake_in(self, arguments: Mapping[str, Any]) -> str | None:
        """What to tell the model, unless the arguments fit."""
        try:
            error = best_match(self._validator.iter_errors(arguments))
        except Unresolvable:
            return "The tool's schema has a $ref that leads nowhere."
        if error and error.validator == "format":
            example = _FORMAT_EXAMPLES[str(error.validator_value)]
            return f"{error.json_path}: {error.message}, such as {example}"
        if error:
            return f"{error.json_path}: {error.message}"
        # JSON Schema lets undeclared names through, and they could reach a function's defaults.
        if extra := _undeclared(arguments, self._schema):
            return f"Unknown arguments: {', '.join(extra)}"
        return None


class ArgumentSchema(ArgumentChecker):
    """Raises a `ValueError` for a schema that would not check what it appears to."""

    def __init__(self, schema: Mapping[str, Any], config_key: str = "parameters") -> None:
        try:
            Draft202012Validator.check_schema(dict(schema))
        except SchemaError as error:
            where = ".".join(map(str, error.path))
            raise ValueError(f"is not a valid JSON Schema at {where}: {error.message}") from None
        if schema.get("type", "object") != "object":
            raise ValueError('must have type = "object"')
        tables = [key for key, value in schema.items() if isinstance(value, dict)]
        misplaced = [key for key in tables if key not in _KEYWORDS and "type" in schema[key]]
        for name in _undeclared([*schema.get("required", ()), *misplaced], schema):
            raise ValueError(f'names "{name}"; declare it as {config_key}.properties.{name}')
        _refuse_unknown_words(schema)
        # An empty registry: a $ref must not make us fetch anything.
        validator = Draft202012Validator(schema, registry=Registry(), format_checker=FORMATS)
        super().__init__(schema, validator)


def _undeclared(names: Iterable[str], schema: Mapping[str, Any]) -> list[str]:
    """Those of the names that the schema neither lists nor provides for."""
    if any(keyword in schema for keyword in _OPEN_KEYWORDS):
        return []
    return sorted(set(names) - schema.get("properties", {}).keys())


def _refuse_unknown_words(schema: Mapping[str, Any]) -> None:
    for error in _KNOWN_WORDS_ONLY.iter_errors(schema):
        word, path = str(error.instance), [*map(str, error.path)]
        if error.validator_value == _KEYWORDS:
            kind, advice = "keyword", suggestion(word, _KEYWORDS)
        else:
            kind, advice, path = "format", suggestion(word, _FORMAT_EXAMPLES), path[:-1]
        where = f" at {'.'.join(path)}" if path else ""
        raise ValueError(f'has the unknown {kind} "{word}"{where}; {advice}')
