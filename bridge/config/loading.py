"""From a file to a `Config`, or to a message that names the file, the key and the fix."""

import logging
import os
import re
import threading
import tomllib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from io import StringIO
from pathlib import Path
from typing import Any

from dotenv import dotenv_values
from pydantic import ValidationError

from bridge.config.inheritance import with_inherited
from bridge.config.mistakes import explain, explain_toml
from bridge.config.tables import Config
from bridge.config.variables import expand
from bridge.settings import Table, WrongKey, lookalike, read_text, suggestion
from bridge.tools.mcp.settings import McpServerSettings
from bridge.tools.settings import ToolSettings

RELOAD_DEADLINE_S = 30
_ENV_ENTRY = re.compile(  # a line that is no comment, and the further lines of a value in quotes
    r"""(?ms)^(?=[^\S\n]*[^\s#])(?:[^=#\n]*=[^\S\n]*(["'])(?:\\.|(?!\1)[^\\])*\1)?[^\n]*"""
)


class ConfigError(Exception):
    pass


class AgentTools(Table):
    tools: list[ToolSettings] = []
    mcp_servers: list[McpServerSettings] = []


class _ToolsOnly(Table):
    agents: dict[str, AgentTools]


def load_config(path: Path) -> Config:
    return parse_config(_read_tables(path), path, read_variables(path))


def reload_config(path: Path) -> Config:
    """For a process with live calls: it raises nothing but `ConfigError`, and has a deadline."""
    outcome: Future[Config] = Future()

    def read() -> None:
        try:
            tables, variables = _read_tables(path), read_variables(path)
            outcome.set_result(_checked(Config, tables, path, variables, is_reload=True))
        except ConfigError as error:
            outcome.set_exception(error)
        except BaseException as error:  # its text could quote a secret
            outcome.set_exception(ConfigError(f"{path}: reading it raised {type(error).__name__}"))

    try:
        threading.Thread(target=read, name="reload", daemon=True).start()
    except RuntimeError as error:
        raise ConfigError(f"{path}: {error}") from None
    if not wait([outcome], RELOAD_DEADLINE_S).done:
        raise ConfigError(f"{path}: it and its files were not read within {RELOAD_DEADLINE_S} s")
    return outcome.result()


def read_variables(config_path: Path) -> dict[str, str]:
    """Those of the environment, or else of the `.env` beside the config. A blank hides no value."""
    path = config_path.parent / ".env"
    pairs = list(_env_pairs(path)) if path.is_file() else []
    pairs += os.environ.items()
    return {name: "" for name, _ in pairs} | {name: value for name, value in pairs if value}


def _env_pairs(path: Path) -> Iterator[tuple[str, str]]:
    """Entry by entry: from a whole file, dotenv would skip a faulty one and drop a repeated one."""
    logging.getLogger("dotenv").setLevel(logging.ERROR)  # it would call each entry line 1
    text = _read(path)
    for entry in _ENV_ENTRY.finditer(text):
        values = dotenv_values(stream=StringIO(entry[0]), interpolate=False)
        if not values:
            number = text.count("\n", 0, entry.start()) + 1
            raise ConfigError(f"{path}: line {number} must be NAME=value, with its quotes closed")
        yield from ((name, value or "") for name, value in values.items())


def parse_config(tables: Mapping[str, Any], path: Path, environment: Mapping[str, str]) -> Config:
    return _checked(Config, tables, path, environment)


def load_tools(path: Path, agent: str | None) -> dict[str, AgentTools]:
    """The tools of that agent, or of each. The rest of the file may still lack its keys."""
    agents = _read_tables(path).get("agents")
    agents = agents if isinstance(agents, dict) else {}
    try:
        agents = with_inherited(
            {k: table for k, table in agents.items() if isinstance(table, dict)}
        )
    except WrongKey as error:
        raise ConfigError(f"{path}: agents.{error.key}: {error}") from None
    if agent and agent not in agents:
        raise ConfigError(f'{path}: no agent is named "{agent}"; {suggestion(agent, agents)}')
    tools_only = {
        name: {key: table[key] for key in AgentTools.known_keys() if key in table}
        for name, table in agents.items()
        if agent in (None, name)
    }
    return _checked(_ToolsOnly, {"agents": tools_only}, path, read_variables(path)).agents


def builtin_config(*, keeps_records: bool = False, **server: Any) -> Config:
    """What runs with no file: loopback and the echo model. It is free, so its token is public."""
    tables = {
        "server": server,
        "records": {"enabled": keeps_records},
        "carriers": {"twilio": {"auth_token": "callbridge-echo", "api_url": "http://127.0.0.1"}},
        "agents": {"default": {"model": {"provider": "echo"}}},
    }
    return parse_config(tables, Path("callbridge.toml"), {})


def _checked[TableT: Table](
    kind: type[TableT],
    tables: Mapping[str, Any],
    path: Path,
    environment: Mapping[str, str],
    *,
    is_reload: bool = False,
) -> TableT:
    problems: list[str] = []
    expanded = expand(tables, (), environment, problems)
    if not problems:
        context = {
            "folder": path.parent,
            "environment": environment,
            "clips": {},
            "is_reload": is_reload,
        }
        try:
            return kind.model_validate(expanded, context=context)
        except ValidationError as error:
            problems = explain(error)
    lines = [f"{path}: {problem}" for problem in problems]
    if any(".env" in problem for problem in problems) and (found := misnamed_env_file(path)):
        lines.append(f"{found} is not read; rename it to .env")
    raise ConfigError("\n".join(lines))


def misnamed_env_file(config_path: Path) -> Path | None:
    """Editors add .txt to its name, or drop the dot."""
    path, undotted = config_path.parent / ".env", config_path.parent / "env"
    if path.exists():
        return None
    candidates = (lookalike(path), undotted, lookalike(undotted))
    return next((each for each in candidates if each and each.is_file()), None)


def _read_tables(path: Path) -> dict[str, Any]:
    return parse_toml(_read(path), path, explain_toml)


def parse_toml(text: str, path: Path, explain_syntax: Callable[[str, str], str]) -> dict[str, Any]:
    """`explain_syntax` takes the text and the parser's error."""
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise ConfigError(f"{path}: {explain_syntax(text, str(error))}") from None
    except RecursionError:
        raise ConfigError(f"{path}: its lists or tables are nested too deeply") from None


def _read(path: Path) -> str:
    try:
        return read_text(path)
    except ValueError as error:
        is_missing = isinstance(error.__context__, FileNotFoundError)
        advice = "; `callbridge init` writes one" if is_missing else ""
        raise ConfigError(f"{error}{advice}") from None
