"""From a file to a `Config`, or to a message that names the file, the key and the fix."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from io import StringIO
from pathlib import Path
from typing import Any, TypeVar

from dotenv import dotenv_values
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from bridge.config.tables import Config
from bridge.settings import Table, WrongKey
from bridge.tools.settings import ToolSettings

_VARIABLE = re.compile(r"\$\$\{|\$\{(\w+)(?::-([^}]*))?\}|\$\{|^\$[A-Z][A-Z0-9_]+$")
_FIXES = {
    "missing": "is missing; add it",
    "string_type": "must be text, in quotes",
    "list_type": 'must be a list, such as ["a", "b"], or [[double brackets]] for tables',
    "dict_type": "must be a table",
    "model_type": "must be a table",
    "too_short": "is empty; add an entry",
    "string_too_short": "is empty; give it a value",
    "zoneinfo_str": 'is not a time zone; use a name such as "Europe/London"',
}


TableT = TypeVar("TableT", bound=Table)


class ConfigError(Exception):
    pass


class _ToolsOnly(Table):
    agents: dict[str, dict[str, list[ToolSettings]]]


def load_config(path: Path) -> Config:
    """Variables come from the environment, or else from the `.env` beside the file."""
    return parse_config(_read_tables(path), path, _environment(path))


def parse_config(tables: Mapping[str, Any], path: Path, environment: Mapping[str, str]) -> Config:
    return _checked(Config, tables, path, environment)


def load_tools(path: Path, agent: str | None) -> dict[str, tuple[str, ToolSettings]]:
    """Each tool and its agent, by name. The rest of the file may still lack its keys."""
    agents = _read_tables(path).get("agents")
    tools_only = {
        name: {"tools": table.get("tools", [])}
        for name, table in (agents.items() if isinstance(agents, dict) else ())
        if isinstance(table, dict) and agent in (None, name)
    }
    found = _checked(_ToolsOnly, {"agents": tools_only}, path, _environment(path)).agents
    return {tool.name: (name, tool) for name in reversed(found) for tool in found[name]["tools"]}


def builtin_config(*, keeps_records: bool = False, **server: Any) -> Config:
    """What runs with no file: loopback and the echo model. It costs nothing, so its key is open."""
    tables = {
        "server": server,
        "records": {"enabled": keeps_records},
        "carriers": {"twilio": {"auth_token": "callbridge-echo", "api_url": "http://127.0.0.1"}},
        "agents": {"default": {"model": {"provider": "echo"}}},
    }
    return parse_config(tables, Path("callbridge.toml"), {})


def _checked(
    kind: type[TableT], tables: Mapping[str, Any], path: Path, environment: Mapping[str, str]
) -> TableT:
    problems: list[str] = []
    expanded = _expand(tables, (), environment, problems)
    if not problems:
        context = {"folder": path.parent, "environment": environment}
        try:
            return kind.model_validate(expanded, context=context)
        except ValidationError as error:
            problems = explain(error)
    raise ConfigError("\n".join(f"{path}: {problem}" for problem in problems))


def _read_tables(path: Path) -> dict[str, Any]:
    text = _read(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path}: {error}. {_toml_hint(text, str(error))}".strip()) from None


def _environment(config_path: Path) -> dict[str, str]:
    path = config_path.with_name(".env")
    from_file = dotenv_values(
        stream=StringIO(_read(path) if path.is_file() else ""), interpolate=False
    )
    return {name: value for name, value in from_file.items() if value is not None} | dict(
        os.environ
    )


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except FileNotFoundError:
        raise ConfigError(f"{path}: there is no such file; `callbridge init` writes one") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: it is not UTF-8 text; save it again as UTF-8") from None


def _toml_hint(text: str, error: str) -> str:
    found = re.search(r"line (\d+)", error)
    line = text.split("\n")[int(found[1]) - 1] if found else ""
    if "\0" in text:
        return "Save the file again as UTF-8."
    if re.search("[\u201c\u201d\u2018\u2019]", line):
        return 'Use straight quotes ("), not curly ones.'
    if re.search("[\u00a0\u200b\u3000]", line):
        return "The line holds an invisible space that is not a plain one; type it again."
    if line.startswith("```"):
        return "Remove the ``` lines, which came with the pasted text."
    if "\\" in line:
        return "Put text with backslashes in 'single quotes'."
    return 'Text goes in "quotes"; true and false are in lower case.' if "value" in error else ""


def _expand(
    value: Any, where: tuple[str | int, ...], environment: Mapping[str, str], problems: list[str]
) -> Any:
    """Runs on parsed values, so a variable's content can never change the file's structure."""
    if isinstance(value, Mapping):
        return {k: _expand(each, (*where, k), environment, problems) for k, each in value.items()}
    if isinstance(value, list):
        return [_expand(each, (*where, at), environment, problems) for at, each in enumerate(value)]

    def fill(found: re.Match[str]) -> str:
        name, default = found.groups()
        if name is None:
            if found[0] != "$${":  # as plain text it could become a secret that anyone can guess
                problems.append(f"{_key(where)}: write a variable as ${{NAME}}, or ${{ as $${{")
            return "${"
        text = environment.get(name) or default
        if text is None:
            state = "empty" if name in environment else "not set"
            problems.append(f"{_key(where)}: {name} is {state}; set it in .env or the environment")
        return text or ""

    return _VARIABLE.sub(fill, value) if isinstance(value, str) else value


def _key(where: Sequence[str | int]) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in where)
    return "".join(parts).removeprefix(".").removesuffix(".[key]")


def explain(error: ValidationError) -> list[str]:
    return [_explain(details).removeprefix(": ") for details in error.errors()]


def _explain(details: ErrorDetails) -> str:
    cause = details.get("ctx", {}).get("error")
    where = (*details["loc"], cause.key) if isinstance(cause, WrongKey) else details["loc"]
    message = details["msg"].replace("Input should", "must").replace("String should", "must")
    return f"{_key(where)}: {cause or _FIXES.get(details['type'], message)}"
