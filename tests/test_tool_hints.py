"""Schemas that programs write: from a function's type hints, and by an MCP server."""

import dataclasses
import datetime as dt
import enum
import functools
import json
import sqlite3
import sys
import threading
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import AfterValidator, BaseModel, Field

from bridge.legs.facts import CallFacts
from bridge.legs.tools import ToolError, ToolRequest
from bridge.tools.generated_schema import GeneratedSchema
from bridge.tools.settings import ToolSettings
from bridge.tools.toolbox import DeclaredTools

if TYPE_CHECKING:
    from fractions import Fraction


class Site(enum.Enum):
    NORTH = "north"
    SOUTH = "south"


@dataclasses.dataclass
class Visit:
    day: dt.date
    site: Site = Site.NORTH


class Patient(BaseModel):
    title: str = Field(min_length=2)
    guardian: Patient | None = None


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])

    def settings(function, **table):
        monkeypatch.setitem(globals(), "under_test", function)
        return ToolSettings(name="book", function=f"{__name__}:under_test", **table)

    return settings


async def use(tool, arguments, **keyed_in):
    toolbox = DeclaredTools([tool], None)
    toolbox.check("book", arguments)
    facts = CallFacts("twilio", "CA1", "+12025550101", "+12025550102")
    return await toolbox.run(ToolRequest("book", arguments | keyed_in, "key-1", facts))


@pytest.mark.parametrize(
    ("hint", "sent", "arrives", "bad"),
    [
        (dt.date, "2027-01-04", dt.date(2027, 1, 4), ["2027-02-30", "Monday", 0, None]),
        ("dt.date", "2027-01-04", dt.date(2027, 1, 4), ["20270104"]),
        (dt.datetime, "2027-01-04T15:30", dt.datetime(2027, 1, 4, 15, 30), ["1530", "2027-01-04"]),
        (dt.datetime, "2027-01-04T15:30:00Z", dt.datetime(2027, 1, 4, 15, 30, 0, 0, dt.UTC), [9]),
        (dt.time, "15:30", dt.time(15, 30), ["25:00", "15", "3pm"]),
        (dt.timedelta, "PT30M", dt.timedelta(minutes=30), [30]),
        (int, 2.0, 2, [2.5, True, "two"]),
        (Decimal, "1.10", Decimal("1.10"), ["a lot"]),
        (Site, "south", Site.SOUTH, ["SOUTH"]),
        (Literal["a", "b"], "a", "a", ["c"]),
        (list[Site], ["north"], [Site.NORTH], ["north", ["west"]]),
        (tuple[int, Site], [1, "north"], (1, Site.NORTH), [[1]]),
        (dt.date | None, None, None, [""]),
        (dt.date | None, "2027-01-04", dt.date(2027, 1, 4), ["soon"]),
        (Annotated[int, Field(le=8)], 8, 8, [9]),
        (Visit, {"day": "2027-01-04"}, Visit(dt.date(2027, 1, 4)), [{}]),
        (
            Patient,
            {"title": "Ms", "guardian": {"title": "Mr"}},
            Patient(title="Ms", guardian=Patient(title="Mr")),
            [{"title": "Ms", "guardian": {"title": "M"}}],
        ),
    ],
)
async def test_a_value_arrives_as_its_hint_says_or_not_at_all(tool, hint, sent, arrives, bad):
    got = []

    async def book(value):
        got.append(value)

    book.__annotations__ = {"value": hint}
    settings = tool(book)
    for value in bad:
        with pytest.raises(ToolError, match="value"):
            await use(settings, {"value": value})
    await use(settings, {"value": sent})
    assert got == [arrives] and type(got[0]) is type(arrives)
    assert "$" not in json.dumps(settings.spec.parameters).replace('$"', "")
    Draft202012Validator.check_schema(settings.spec.parameters)


async def test_what_the_model_is_shown(tool):
    def book(
        day: Annotated[dt.date, Field(description="Of the visit.")],
        pin: int,
        call: Fraction,
        site: Site = Site.NORTH,
        guests: int = Field(1, ge=1),
        admin=False,
        database: sqlite3.Connection | None = None,
        **others: str,
    ) -> Fraction:
        """Book a visit.

        Ask first.
        """
        return [day, pin, call["from"], site, guests, admin]

    settings = tool(book, private_entry={"argument": "pin"})
    assert settings.spec.description.startswith("Book a visit.\n\nAsk first. The caller keys in")
    assert settings.spec.parameters == {
        "type": "object",
        "required": ["day"],
        "properties": {
            "day": {"type": "string", "format": "date", "description": "Of the visit."},
            "site": {"type": "string", "enum": ["north", "south"], "default": "north"},
            "guests": {"type": "integer", "minimum": 1, "default": 1},
        },
    }
    day = {"day": "2027-01-04"}
    output = await use(settings, day, pin="4821")
    assert output == ["2027-01-04", 4821, "+12025550101", "north", 1, False]
    for name in ("pin", "call", "admin", "database", "other"):
        with pytest.raises(ToolError, match=f"Unknown arguments: {name}"):
            await use(settings, day | {name: "1"})


async def test_the_users_validators_run_where_the_function_does_and_before_it(tool):
    def is_open(day):
        assert threading.current_thread() is not threading.main_thread()
        raise ValueError("we are closed then")

    def book(day: Annotated[dt.date, AfterValidator(is_open)]):
        raise AssertionError

    with pytest.raises(ToolError, match=r"^day: Value error, we are closed then$"):
        await use(tool(book), {"day": "2027-01-04"})


async def test_with_parameters_in_the_config_hints_change_nothing(tool):
    def book(day: dt.date, ratio: Fraction, admin: bool = False):
        """Not for the model."""
        return dt.date.fromisoformat(day).year

    parameters = {"properties": {"day": {"type": "string"}, "ratio": {}}}
    settings = tool(book, parameters=parameters, description="Mine.")
    assert settings.spec.parameters == {"type": "object"} | parameters
    assert settings.spec.description == "Mine."
    assert await use(settings, {"day": "2027-01-04", "ratio": 1}) == 2027


async def test_wrapped_functions_and_callable_objects(tool):
    def book(day: "dt.date", tenant: str):  # noqa: UP037
        """Book."""
        return [day.year, tenant]

    class Booker:
        """Book."""

        def __call__(self, day: "dt.date"):  # noqa: UP037
            return [day.year, "a"]

    fixed = functools.partial(book, tenant="a")
    for function in (fixed, Booker(), functools.wraps(fixed)(lambda **given: fixed(**given))):
        settings = tool(function)
        assert (settings.spec.description, [*settings.spec.parameters["properties"]]) == (
            "Book.",
            ["day"],
        )
        assert await use(settings, {"day": "2027-01-04"}) == [2027, "a"]


def unhinted(day): ...
def unresolved(ratio: Fraction): ...
def inexpressible(database: sqlite3.Connection): ...
def reserved(do_again: bool): ...
def positional(day: str, /): ...


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (unhinted, "day has no type hint"),
        (unresolved, "ratio has a hint with Fraction, which is not imported"),
        (inexpressible, "database has a type hint that JSON cannot express"),
        (reserved, 'may not have a "do_again"'),
        (positional, "does not fit"),
    ],
)
def test_a_function_that_gives_no_schema_stops_the_start(tool, function, message):
    with pytest.raises(ValueError, match=message):
        tool(function)


def test_a_servers_schema_is_made_fit_for_providers_and_still_checked_in_full():
    text = {"type": "string", "format": "phone", "x-note": 1}
    schema = GeneratedSchema(
        {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "properties": {
                "title": text,
                "again": {"$ref": "#/properties/title"},
                "pair": {"type": "array", "items": [{"type": "integer"}]},
                "name": {"pattern": r"^\p{L}+$"},
            },
            "oneOf": [
                {"properties": {"kind": {"const": "a"}}, "required": ["kind"]},
                {"properties": {"kind": {"const": "b"}}, "required": ["kind"]},
            ],
        }
    )
    assert schema.portable == {
        "type": "object",
        "properties": {
            "title": {"type": "string", "format": "phone"},
            "again": {"type": "string", "format": "phone"},
            "pair": {"type": "array", "prefixItems": [{"type": "integer"}], "items": {}},
            "name": {"pattern": r"^\p{L}+$"},
            "kind": {"anyOf": [{"const": "a"}, {"const": "b"}]},
        },
    }
    assert schema.mistake_in({"kind": "a", "title": "any", "name": "é"}) is None
    assert schema.mistake_in({}) and schema.mistake_in({"kind": "a", "pair": ["one"]})


def test_definitions_cannot_multiply_without_end():
    twice = [{"properties": {k: {"$ref": f"#/$defs/{n + 1}"} for k in "ab"}} for n in range(40)]
    definitions = {str(n): each for n, each in enumerate([*twice, {}])}
    schema = GeneratedSchema({"$defs": definitions, "$ref": "#/$defs/0"})
    assert len(json.dumps(schema.portable)) < 10_000


@pytest.mark.parametrize(
    "part", [{"type": "text"}, {"$ref": "#/no"}, {"$ref": "http://127.0.0.1:9"}]
)
def test_a_broken_schema_is_refused(part):
    with pytest.raises(ValueError, match="no valid JSON Schema"):
        GeneratedSchema({"properties": {"a": part}})
