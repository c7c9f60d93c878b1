"""Fills in `${NAME}` and `${NAME:-default}` in the config's text values."""

import re
from collections.abc import Mapping
from typing import Any

from bridge.config.mistakes import Where, dotted

_VARIABLE = re.compile(r"\$\$\{|\$\{(\w+)(?::-([^}]*))?\}|\$\{|^\$[A-Z][A-Z0-9_]+$")


def expand(value: Any, where: Where, environment: Mapping[str, str], problems: list[str]) -> Any:
    """Runs on parsed values, so a variable's content can never change the file's structure."""
    if isinstance(value, Mapping):
        return {k: expand(each, (*where, k), environment, problems) for k, each in value.items()}
    if isinstance(value, list):
        return [expand(each, (*where, at), environment, problems) for at, each in enumerate(value)]

    def fill(found: re.Match[str]) -> str:
        name, default = found.groups()
        if found[0] == "$${":
            return "${"
        text = environment.get(name) or default
        if text is None:  # as plain text it could become a secret that anyone can guess
            problems.append(f"{dotted(where)}: {_why_unfilled(found, environment)}")
        return text or ""

    return _VARIABLE.sub(fill, value) if isinstance(value, str) else value


def _why_unfilled(found: re.Match[str], environment: Mapping[str, str]) -> str:
    name, text = found[1], found.string[found.start() :]
    if amount := re.match(r"\$\{[\d.,]+\}", text):
        return f"{amount[0]} is no variable; for those very characters, write ${amount[0]}"
    if text.startswith("${{"):
        return "${ begins a variable; for a dollar sign and then a placeholder, write $${{"
    if name is None:
        return "write a variable as ${NAME}, or ${ as $${"
    state = "empty" if name in environment else "not set"
    as_text = "" if name.isupper() else f", or for those very characters, write ${found[0]}"
    return f"{name} is {state}; set it in .env or the environment{as_text}"
