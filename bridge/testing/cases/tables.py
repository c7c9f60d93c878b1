"""The tables of a cases file. docs/testing.md describes each key."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    field_validator,
    model_validator,
)
from pydantic_core import to_jsonable_python

from bridge.call.settings import SoundFile
from bridge.legs.words import has_words
from bridge.settings import PhoneNumber, Table, WrongKey, shaped
from bridge.testing.cases.matching import plain_words
from bridge.testing.cases.times import start_of


def _listed(value: Any) -> Any:
    """One entry needs no brackets."""
    return value if isinstance(value, list) else [value]


def _phrase(text: str) -> str:
    if not all(map(plain_words, text.split("|"))):
        raise ValueError("needs a word, and one on each side of any |")
    if re.search(r"[*^\\]", text):
        raise ValueError('takes plain words and no pattern; for a choice, write "ten|10"')
    return text


def _as_json(value: Any) -> Any:
    """TOML's dates and times become text, as a model writes them."""
    return to_jsonable_python(value)


def _answers(stubs: Any) -> Any:
    for stub in _listed(stubs):
        if not isinstance(stub, dict) or ("result" in stub) == ("error" in stub):
            raise ValueError('needs result or error, and not both: stubs.NAME.result = "Done."')
    return _listed(stubs)


Phrases = Annotated[list[Annotated[str, AfterValidator(_phrase)]], BeforeValidator(_listed)]
Json = Annotated[Any, AfterValidator(_as_json)]
Keys = Annotated[str, shaped(r"[0-9*#A-D]+", "must be keys with no spaces: 0-9, *, # and A-D")]


class Stub(Table):
    """What a tool answers, if its call has these `arguments`."""

    result: Json = None
    error: str | None = Field(None, min_length=1)
    arguments: dict[str, Json] = {}


class ExpectedCall(Table):
    name: str
    arguments: dict[str, Json] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_its_name(cls, table: Any) -> Any:
        return {"name": table} if isinstance(table, str) else table


class Expected(Table):
    """Of the answer to one turn, or of a whole call."""

    says: Phrases = []
    never_says: Phrases = []
    calls: Annotated[list[ExpectedCall], BeforeValidator(_listed)] = []
    never_calls: Annotated[list[ExpectedCall], BeforeValidator(_listed)] = []

    @field_validator("never_says")
    @classmethod
    def _one_phrase_each(cls, phrases: list[str]) -> list[str]:
        """Read as one phrase, a list would never be found, and the case would always pass."""
        if any(re.search(r"[,;](?!\d)", phrase) for phrase in phrases):
            raise ValueError('has a comma; write a list, ["a", "b"], or one phrase without it')
        return phrases

    @property
    def is_empty(self) -> bool:
        return all(value in (None, [], {}) for _, value in self)


class ExpectedOfCall(Expected):
    transfer: str | Literal[False] | None = None
    hang_up: StrictBool | None = None
    outcome: dict[str, Json] = {}

    @field_validator("transfer", mode="before")
    @classmethod
    def _a_name_or_false(cls, value: Any) -> Any:
        if not (value is False or (value and isinstance(value, str))):
            raise ValueError("must be a name from the agent's transfers, in quotes, or false")
        return value


class CallerTurn(Table):
    text: str | None = None
    file: SoundFile | None = None
    keys: Keys | None = None
    expect: Expected = Expected()

    @model_validator(mode="before")
    @classmethod
    def _from_its_text(cls, table: Any) -> Any:
        if isinstance(table, int | float):
            raise ValueError('is a number; write "42" to say it, or { keys = "42" } to press it')
        if not isinstance(table, str):
            return table
        if re.fullmatch(r"(?i).*\.(wav|flac|ogg|mp3|m4a)", table.strip()):
            raise ValueError(f'is a file\'s name; write {{ file = "{table}" }}')
        if re.fullmatch(r"[0-9*#]+", table.strip()):
            forms = f'{{ keys = "{table}" }} or {{ text = "{table}" }}'
            raise ValueError(f"could be pressed or spoken; write {forms}")
        return {"text": table}

    @model_validator(mode="after")
    def _one_thing(self) -> Self:
        if sum(map(self.is_set, ("text", "file", "keys"))) != 1:
            raise ValueError("needs exactly one of text, file and keys")
        if self.text is not None and not has_words(self.text):
            raise WrongKey("text", "has no words, outside brackets; write what the caller says")
        return self


class Setting(Table):
    """The circumstances of a call, which `[defaults]` gives to every case."""

    agent: str | None = None
    at: Any = None  # its zone is the agent's, so `start_of` reads it once that is known
    caller: PhoneNumber = Field("+12025550100", alias="from")
    dialled: PhoneNumber | None = Field(None, alias="to")
    params: dict[str, Json] = {}
    stubs: dict[str, Annotated[list[Stub], Field(min_length=1), BeforeValidator(_answers)]] = {}
    transfer_result: Literal["connected", "busy", "no_answer", "failed"] = "connected"

    @field_validator("at")
    @classmethod
    def _readable(cls, at: Any) -> Any:
        start_of(at, UTC, datetime.now(UTC))
        return at


class Case(Setting):
    name: str = Field(min_length=1)
    turns: Annotated[list[CallerTurn], BeforeValidator(_listed)] = []
    expect: ExpectedOfCall = ExpectedOfCall()

    @model_validator(mode="before")
    @classmethod
    def _expectations_are_in_expect(cls, table: Any) -> Any:
        for key in ExpectedOfCall.known_keys():
            if isinstance(table, dict) and key in table:
                raise WrongKey(key, f"is not a setting here; write expect.{key}")
        return table

    def over(self, defaults: Setting) -> Self:
        """Its own keys come first. `stubs` and `params` are merged name by name."""
        inherited = {key: value for key, value in defaults if not self.is_set(key)}
        if self.dialled and not self.agent:  # the number is to choose the agent
            inherited["agent"] = None
        merged = {"stubs": defaults.stubs | self.stubs, "params": defaults.params | self.params}
        return self.model_copy(update=inherited | merged)

    @model_validator(mode="after")
    def _expects_something(self) -> Self:
        if self.expect.is_empty and all(turn.expect.is_empty for turn in self.turns):
            raise WrongKey("expect", 'is missing; add a line such as expect.says = "hello"')
        return self


class CasesFile(Table):
    defaults: Setting = Setting()
    cases: list[Case] = Field(min_length=1)
