"""A tool's JSON Schema, as Gemini Live takes it."""

import json

import pytest
from google.genai import types

from bridge.models.gemini.schema import gemini_schema
from tests.fakes.gemini import check_schema, validate

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
STRING, INTEGER = {"type": "STRING"}, {"type": "INTEGER"}
DEFINITIONS = {
    "day": TEXT | {"description": "A day."},
    "node": {"properties": {"next": {"$ref": "#/$defs/node"}}},
    "named": {"properties": {"name": TEXT}, "required": ["name"]},
}


def noted(**keywords):
    return {"description": f"JSON Schema: {json.dumps(keywords)}"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (NUMBER | {"minimum": 1, "title": "Guests"}, INTEGER | {"minimum": 1}),
        (NUMBER | {"exclusiveMinimum": 0}, INTEGER | noted(exclusiveMinimum=0)),
        (NUMBER | {"enum": [1, 2]}, INTEGER | noted(enum=[1, 2])),
        (TEXT | {"format": "date"}, STRING | noted(format="date")),
        ({"const": "a"}, STRING | {"enum": ["a"]}),
        ({"enum": ["a", None]}, STRING | {"enum": ["a"], "nullable": True}),
        ({"type": ["string", "null"]}, STRING | {"nullable": True}),
        ({"anyOf": [TEXT, {"type": "null"}]}, STRING | {"nullable": True}),
        ({"oneOf": [TEXT, NUMBER]}, {"anyOf": [STRING, INTEGER]}),
        ({"type": "array", "items": TEXT}, {"type": "ARRAY", "items": STRING}),
        ({"type": "array"}, {"type": "ARRAY", "items": {}}),
        ({"type": "object", "additionalProperties": False}, {"type": "OBJECT"}),
        ({"type": "object", "required": ["a"]}, {"type": "OBJECT"} | noted(required=["a"])),
        ({"$ref": "#/$defs/day"}, STRING | {"description": "A day."}),
        ({"$ref": "#/$defs/day", "description": "When."}, STRING | {"description": "When."}),
        ({"$ref": "#/$defs/node"}, {"type": "OBJECT", "properties": {"next": {"type": "OBJECT"}}}),
        ({"$ref": "#"}, {"type": "OBJECT"}),
        (
            {"allOf": [{"$ref": "#/$defs/named"}, {"properties": {"title": TEXT}}]},
            {
                "type": "OBJECT",
                "properties": {"name": STRING, "title": STRING},
                "required": ["name"],
            },
        ),
        (True, {}),
    ],
)
def test_what_the_subset_cannot_say_is_described(given, expected):
    schema = gemini_schema({"type": "object", "properties": {"it": given}, "$defs": DEFINITIONS})
    assert schema == {"type": "OBJECT", "properties": {"it": expected}}
    validate(types.Schema, schema)
    check_schema(schema)


def test_definitions_that_double_at_each_step_stay_small():
    steps = {
        str(n): {"properties": {name: {"$ref": f"#/$defs/{n + 1}"} for name in "ab"}}
        for n in range(40)
    }
    schema = gemini_schema({"$ref": "#/$defs/0", "$defs": steps | {"40": TEXT}})
    assert len(json.dumps(schema)) < 50_000
