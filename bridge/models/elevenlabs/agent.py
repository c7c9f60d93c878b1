"""What a call needs of the agent that is stored at ElevenLabs, and where it falls short."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bridge.legs.tools import END_CALL, ToolSpec
from bridge.models.base.settings import value_at
from bridge.models.elevenlabs import tools

TOOL_IDS = "conversation_config.agent.prompt.tool_ids"
FIRST_MESSAGE = "conversation_config.agent.first_message"
LANGUAGE = "conversation_config.agent.language"
MAX_DURATION_S = "conversation_config.conversation.max_duration_seconds"
_TOOLS = "conversation_config.agent.prompt.tools"
_OVERRIDES = "platform_settings.overrides"
_EVENTS = "conversation_config.conversation.client_events"
_NEEDED_EVENTS = ("audio", "interruption", "user_transcript", "agent_response")
_USEFUL_EVENTS = ("context_usage", "agent_tool_request", "agent_tool_response", "mcp_tool_call")
_NEVER = -1


@dataclass(frozen=True)
class Needs:
    initiation: Mapping[str, Any]  # the message that starts the conversation
    tools: Sequence[ToolSpec]
    input_format: str
    output_format: str


@dataclass(frozen=True)
class Change:
    """One thing to change, as a user is told it and as the API is."""

    advice: str
    is_required: bool  # otherwise calls work without it, but less well
    values: Mapping[str, Any] = field(default_factory=dict)  # by dotted path
    tool: Mapping[str, Any] | None = None  # to attach, in place of any of its name

    @property
    def can_be_made(self) -> bool:
        return bool(self.values or self.tool)


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """The table that has those values at those dotted paths."""
    result: dict[str, Any] = {}
    for path, value in values.items():
        *parents, key = path.split(".")
        table = result
        for parent in parents:
            table = table.setdefault(parent, {})
        table[key] = value
    return result


def changes_to(agent: Mapping[str, Any], needs: Needs) -> list[Change]:
    """The required ones first."""
    changes = [*_overrides(agent, needs), *_tools(agent, needs), *_conversation(agent, needs)]
    return sorted(changes, key=lambda change: not change.is_required)


def _overrides(agent: Mapping[str, Any], needs: Needs) -> Iterator[Change]:
    group = "conversation_config_override"
    paths = [f"{group}.{path}" for path in _leaves(needs.initiation.get(group, {}))]
    if needs.initiation.get("custom_llm_extra_body"):
        paths.append("custom_llm_extra_body")
    for path in paths:
        if value_at(agent, f"{_OVERRIDES}.{path}") is False:
            advice = f"allow the override {path.removeprefix(f'{group}.')} (Security tab)"
            yield Change(advice, True, {f"{_OVERRIDES}.{path}": True})


def _leaves(table: Mapping[str, Any]) -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from (f"{key}.{below}" for below in _leaves(value))
        else:
            yield key


def _tools(agent: Mapping[str, Any], needs: Needs) -> Iterator[Change]:
    system_end_call = f"conversation_config.agent.prompt.built_in_tools.{END_CALL}"
    if value_at(agent, system_end_call):  # it closes the socket, which would look like a drop
        yield Change(f"switch off the system tool {END_CALL}", True, {system_end_call: None})
    attached = {tool.get("name"): tool for tool in value_at(agent, _TOOLS) or ()}
    for spec in needs.tools:
        try:
            wanted = tools.client_tool(spec)
        except tools.UnfitSchema as parameter:
            advice = f"give the parameter {parameter} of {spec.name} one type, with no recursion"
            yield Change(advice, True)
            continue
        stored = attached.get(spec.name)
        if stored is None or stored.get("type") == "system":
            # Every agent has end_call by default, and a default steps aside.
            yield Change(f"add the client tool {spec.name}", spec.name != END_CALL, tool=wanted)
        elif stored.get("type") != "client":
            yield Change(f"rename its own tool {spec.name}, since the config has one too", True)
        elif not tools.is_same(stored, wanted):
            advice = f"make the client tool {spec.name} match the config, and wait for a response"
            yield Change(advice, not tools.can_serve(stored, wanted), tool=wanted)


def _conversation(agent: Mapping[str, Any], needs: Needs) -> Iterator[Change]:
    if (events := value_at(agent, _EVENTS)) is not None:
        missing = [each for each in (*_NEEDED_EVENTS, *_USEFUL_EVENTS) if each not in events]
        if missing:
            advice = f"add the client events {', '.join(missing)} (Advanced tab)"
            yield Change(advice, missing[0] in _NEEDED_EVENTS, {_EVENTS: events + missing})
    for path, value, is_required, why in (
        ("conversation.text_only", False, True, "or it has no voice"),
        ("asr.user_input_audio_format", needs.input_format, False, "or audio is converted"),
        ("tts.agent_output_audio_format", needs.output_format, False, "or audio is converted"),
        ("turn.turn_timeout", _NEVER, False, "or it speaks into silences by itself"),
        ("turn.silence_end_call_timeout", _NEVER, False, "or a silence ends the session"),
    ):
        full_path = f"conversation_config.{path}"
        if value_at(agent, full_path) not in (None, value):
            advice = f"set {path} to {str(value).lower()}, {why}"
            yield Change(advice, is_required, {full_path: value})
