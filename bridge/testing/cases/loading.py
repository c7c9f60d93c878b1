"""From a file to its cases, or to a message that names the case, the key and the fix."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from bridge.call.tools import builtin
from bridge.config import Agent, Config, ConfigError
from bridge.config.loading import parse_toml
from bridge.config.mistakes import explain, explain_toml, faulty_line
from bridge.legs.tools import ToolSpec
from bridge.settings import read_text, suggestion
from bridge.testing.cases.tables import Case, CasesFile, Expected, Setting

_Mistakes = Iterator[tuple[str, str]]  # each a key, and what is wrong with it


def load_cases(path: Path, config: Config) -> list[Case]:
    """Each with its defaults and its `agent` filled in. Raises `ConfigError`."""
    tables = _read_tables(path)
    try:
        file = CasesFile.model_validate(tables, context={"folder": path.parent, "clips": {}})
    except ValidationError as error:
        raise _refusal(path, [_with_name(each, tables) for each in explain(error)]) from None
    cases, mistakes = list[Case](), list[str]()
    for case in (each.over(file.defaults) for each in file.cases):
        case = case.model_copy(update={"agent": case.agent or config.agent_for(case.dialled or "")})
        if any(case.name == earlier.name for earlier in cases):
            mistakes.append(f'case "{case.name}": name: is used twice; rename one')
        mistakes += [f'case "{case.name}": {key}: {why}' for key, why in _unfit(case, config)]
        cases.append(case)
    if mistakes := mistakes + _unknown_defaults(file.defaults, config):
        raise _refusal(path, mistakes)
    return [_without_foreign_stubs(*pair, config) for pair in zip(cases, file.cases, strict=True)]


def check_tools(
    path: Path, cases: Sequence[Case], config: Config, specs: Mapping[str, Sequence[ToolSpec]]
) -> None:
    """Check the names of tools and arguments, once each agent's `specs` are known."""
    mistakes = [
        f'case "{case.name}": {key}: {why}'
        for case in cases
        for key, why in _unknown_tools(case, agents_of(case, config), specs)
    ]
    if mistakes:
        raise _refusal(path, mistakes)


def agents_of(case: Case, config: Config) -> dict[str, Agent]:
    """The agent that answers, and then all that the call can be handed over to."""
    names = [str(case.agent)]
    for name in names:
        others = (place.agent for place in config.agents[name].transfers.values())
        names += dict.fromkeys(other for other in others if other and other not in names)
    return {name: config.agents[name] for name in names}


def _read_tables(path: Path) -> dict[str, Any]:
    try:
        text = read_text(path)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    tables = parse_toml(text, path, _explain_syntax)
    if "agents" in tables:
        raise ConfigError(f"{path} is a config; name the cases file, and this one with --config")
    if isinstance(tables.get("cases", {}), dict) and tables.keys() <= {"cases", "defaults"}:
        raise ConfigError(f"{path}: begin each case with the line [[cases]], in double brackets")
    return tables


def _explain_syntax(text: str, error: str) -> str:
    """The slips that are particular to cases, and then those of any config."""
    line = faulty_line(text, error).strip()
    if re.match(r"at *= *\w", line):
        return f'{error}. Put the time in quotes: at = "2027-03-01 14:30".'
    if line == "[cases]":
        return f"{error}. Begin each case with the line [[cases]], in double brackets."
    if error.startswith("Unclosed array"):
        return f"{error}. A comma is missing before that, or a ]."
    if re.search(r'\{ *"?\w+"? *:', line):
        return f'{error}. This is TOML, not JSON: write {{ key = "value" }}.'
    if "{" in line and line.count("{") > line.count("}") and '"' not in line[-1:]:
        return f"{error}. Keep a table in {{ braces }} on one line."
    return explain_toml(text, error)


def _with_name(mistake: str, tables: Mapping[str, Any]) -> str:
    if not (found := re.match(r"cases\[(\d+)\](\.|: )", mistake)):
        return mistake
    match tables["cases"][int(found[1])]:
        case {"name": str(name)} if name:
            return f'case "{name}": {mistake[found.end() :]}'
    return f"case {int(found[1]) + 1}: {mistake[found.end() :]}"


def _refusal(path: Path, mistakes: Sequence[str]) -> ConfigError:
    return ConfigError("\n".join(f"{path}: {mistake}" for mistake in dict.fromkeys(mistakes)))


def _unfit(case: Case, config: Config) -> _Mistakes:
    if case.agent not in config.agents:
        problem = f'"{case.agent}" is not in the config' if case.agent else "is missing"
        yield "agent", f"{problem}; {suggestion(case.agent or '', config.agents)}"
        return
    first, *_ = agents = list(agents_of(case, config).values())
    for at, turn in enumerate(case.turns):
        for model in (agent.model for agent in agents if not agent.model.traits.takes_text):
            if turn.text:
                yield f"turns[{at}]", f"is text, which {model.provider} cannot take; use a file"
                break
    for key, expected in _expectations(case):
        if expected.calls and not any(agent.model.traits.takes_tools for agent in agents):
            yield f"{key}.calls", f"cannot be met: {first.model.provider} takes no tools"
    places = dict.fromkeys(name for agent in agents for name in agent.transfers)
    if (place := case.expect.transfer) and place not in places:
        yield "expect.transfer", f'"{place}" is not in transfers; {suggestion(place, places)}'
    if case.expect.outcome and not first.review:
        yield "expect.outcome", f"needs a table [agents.{case.agent}.review] in the config"
    elif first.review:
        yield from _undeclared("expect.outcome", case.expect.outcome, first.review.fields)


def _expectations(case: Case) -> Iterator[tuple[str, Expected]]:
    yield from ((f"turns[{at}].expect", turn.expect) for at, turn in enumerate(case.turns))
    yield "expect", case.expect


def _unknown_tools(
    case: Case, agents: Mapping[str, Agent], specs: Mapping[str, Sequence[ToolSpec]]
) -> _Mistakes:
    declared = [spec for name in agents for spec in specs[name]]
    built_in = [spec for agent in agents.values() for spec in builtin.specs(agent)]
    for name, stubs in case.stubs.items():
        if any(spec.name == name for spec in built_in):
            yield f"stubs.{name}", "is built in, and needs no stub; remove it"
        else:
            for stub in stubs:
                yield from _unknown_call(f"stubs.{name}", name, stub.arguments, declared)
    for key, expected in _expectations(case):
        for kind, calls in (("calls", expected.calls), ("never_calls", expected.never_calls)):
            for at, call in enumerate(calls):
                where = f"{key}.{kind}[{at}]"
                yield from _unknown_call(where, call.name, call.arguments, declared + built_in)


def _unknown_call(
    key: str, name: str, arguments: Mapping[str, Any], specs: Sequence[ToolSpec]
) -> _Mistakes:
    """Agents may have tools of one name, so it is enough that the arguments fit one."""
    if not (named := [spec for spec in specs if spec.name == name]):
        advice = suggestion(name, dict.fromkeys(spec.name for spec in specs))
        yield key, f'"{name}" is no tool of this agent; {advice}'
        return
    found = []
    for spec in named:
        entry = spec.private_entry.argument if spec.private_entry else None
        is_seen = key.startswith("stubs")  # by the tool, and never by the model
        own = {k: value for k, value in arguments.items() if not (is_seen and k == entry)}
        found.append(list(_undeclared(f"{key}.arguments", own, spec.parameters)))
    yield from min(found, key=len)


def _undeclared(key: str, values: Mapping[str, Any], schema: Mapping[str, Any]) -> _Mistakes:
    """A misspelt name would make `never_calls` pass, whatever the model did."""
    is_open = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
    if is_open or schema.get("additionalProperties"):
        return
    known = schema.get("properties", {})
    for name, value in values.items():
        if name not in known:
            yield f"{key}.{name}", f"is not in the schema; {suggestion(name, known)}"
        elif isinstance(known[name], dict) and (fix := _wrong_type(value, known[name].get("type"))):
            yield f"{key}.{name}", f"could never match: the schema wants {fix}"


def _wrong_type(value: Any, wanted: object) -> str:
    if wanted == "string" and not isinstance(value, str):
        return "text, in quotes"
    if wanted in ("integer", "number") and type(value) not in (int, float):
        return "a number, with no quotes"
    if wanted == "boolean" and not isinstance(value, bool):
        return "true or false, with no quotes"
    return "a list, in [brackets]" if wanted == "array" and not isinstance(value, list) else ""


def _tool_names(agent: Agent) -> list[str]:
    listed = [tool.name_for_model for server in agent.mcp_servers for tool in server.tools]
    return [tool.name for tool in agent.tools] + listed


def _unknown_defaults(defaults: Setting, config: Config) -> list[str]:
    known = dict.fromkeys(name for agent in config.agents.values() for name in _tool_names(agent))
    return [
        f'defaults.stubs.{name}: "{name}" is no tool of any agent; {suggestion(name, known)}'
        for name in defaults.stubs
        if name not in known
    ]


def _without_foreign_stubs(case: Case, as_written: Case, config: Config) -> Case:
    """The defaults may have stubs for the tools of agents that this case never meets."""
    names = {name for agent in agents_of(case, config).values() for name in _tool_names(agent)}
    kept = {k: stubs for k, stubs in case.stubs.items() if k in names or k in as_written.stubs}
    return case.model_copy(update={"stubs": kept})
