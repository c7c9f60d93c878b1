"""Words for a mistake in a file or a request: where it is, and how to put it right."""

import re
from collections.abc import Sequence

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from bridge import carriers, models
from bridge.config.agent import Agent
from bridge.config.tables import Config, Outbound, Server
from bridge.records.settings import RecordSettings
from bridge.settings import Table, UnknownKey, WrongKey

Where = Sequence[str | int]

_FIXES = {  # by the start of pydantic's name for the error
    "missing": "is missing; add it",
    "string_type": "must be text, in quotes",
    "path_type": "must be a path, in quotes",
    "bool_": "must be true or false",
    "int_": "must be a whole number, such as 1500, with no comma and no unit",
    "float_": "must be a number, such as 1.5, with no comma and no unit",
    "date_": "must be a date, such as 2027-12-25",
    "list_type": 'must be a list, such as ["a", "b"], or [[double brackets]] for tables',
    "tuple_type": 'must be a list, such as ["a", "b"]',
    "dict_type": "must be a table",
    "too_short": "is empty; add an entry",
    "string_too_short": "is empty; give it a value",
}
_TOML_FIXES = {  # by a pattern for the parser's message followed by the line
    "[\u201c\u201d\u2018\u2019]": 'Use straight quotes ("), not curly ones.',
    "[\u00a0\u200b\u3000]": "The line holds an invisible space; type it again.",
    "\n```": "Remove the ``` lines, which came with the pasted text.",
    "^Cannot ": "That is in the file already; keep only one.",
    r"^Illegal character '\\n'": 'Close the quotes; text of several lines goes in """three""".',
    r"\n.*\\": "Use forward slashes in a path, and 'single quotes' for other backslashes.",
    r"\n[^\"'\[]*= *-?\d+,\d": "Write a number as 1.5 or 1500, with no comma.",
    r"\n[^\"'\[]*= *-?\.\d": "A number begins with a digit, such as 0.5.",
    r"\n[^\"'\[]*_(s|ms|days|usd) *= *(\$|[\d.]+ *[^\W\d])": "Write the number with no unit.",
    '^Expected newline.*\n.*".*".*"': 'Text with quotes inside it goes in """three""".',
    r"\n\s*(\{|[\w\"-]+:)": 'This is TOML, not YAML or JSON: write key = "value".',
    "^.*value": 'Text goes in "quotes"; true and false are in lower case.',
}


def faulty_line(text: str, error: str) -> str:
    """The line of `text` that a TOML error names; empty if it names none."""
    found = re.search(r"\(at line (\d+), column \d+\)$", error)
    return text.split("\n")[int(found[1]) - 1] if found else ""


def explain_toml(text: str, error: str) -> str:
    line = faulty_line(text, error)
    fixes = (fix for sign, fix in _TOML_FIXES.items() if re.search(sign, f"{error}\n{line}"))
    return f"{error}. {next(fixes, '')}".strip()


def explain(error: ValidationError) -> list[str]:
    """One line for each mistake."""
    in_config = error.title == Config.__name__
    return [_explain(details, in_config).removeprefix(": ") for details in error.errors()]


def dotted(where: Where) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in where)
    return "".join(parts).removeprefix(".").removesuffix(".[key]")


def _explain(details: ErrorDetails, in_config: bool) -> str:
    where, cause = details["loc"], details.get("ctx", {}).get("error")
    if isinstance(cause, WrongKey):
        misplaced = in_config and isinstance(cause, UnknownKey)
        if misplaced and (homes := " or ".join(_tables_with(cause.key, where))):
            return f"{dotted((*where, cause.key))}: is not a setting here, but in {homes}"
        where = (*where, cause.key)
    elif details["type"] == "json_invalid":
        cause = f"the body is not valid JSON: {cause}"
    fixes = (fix for kind, fix in _FIXES.items() if details["type"].startswith(kind))
    message = details["msg"].replace("Input should", "must").replace("String should", "must")
    return f"{dotted(where)}: {next(fixes, cause or message)}"


def _tables_with(key: str, where: Where) -> list[str]:
    """The main tables that have this key. Empty if it is in such a table already."""
    if key in carriers.CARRIERS and not where:
        return [f"[carriers.{key}]"]
    kinds: dict[str, Sequence[type[Table]]] = {
        "server": [Server],
        "carriers.NAME": [*map(carriers.settings_class, carriers.CARRIERS)],
        "agents.NAME": [Agent],
        "agents.NAME.model": [*map(models.settings_class, models.PROVIDERS)],
        "outbound": [Outbound],
        "records": [RecordSettings],
    }
    homes = [name for name in kinds if any(key in kind.known_keys() for kind in kinds[name])]
    here = re.sub(r"^(agents|carriers)\.[^.]+", r"\1.NAME", dotted(where))
    here = re.sub(r"fallbacks\[\d+\]", "model", here)
    return [] if here in homes or here.endswith(f".{key}") else [f"[{name}]" for name in homes]
