"""An agent that is stored at ElevenLabs may have tools there, which no session can switch off."""

from collections.abc import Iterator
from typing import Any

import aiohttp

from bridge.models.base.settings import ModelSettings, value_at
from bridge.models.elevenlabs.api import Api, ApiError
from bridge.models.elevenlabs.settings import ElevenLabsSettings

_PROMPT = "conversation_config.agent.prompt"


async def why_unsafe(model: ModelSettings, http: aiohttp.ClientSession) -> str:
    """Why a case with this model could run something real; or ""."""
    if not isinstance(model, ElevenLabsSettings):
        return ""
    try:
        agent = await Api(model, http).read_agent()
    except ApiError as error:
        why = str(error).replace(model.key, "[key]")
        return f"its agent at ElevenLabs cannot be read ({why}), and may have tools of its own"
    if real := ", ".join(_run_at_provider(agent)):
        return f"ElevenLabs would really run {real}; test a copy of that agent without them"
    return ""


def _run_at_provider(agent: dict[str, Any]) -> Iterator[str]:
    for tool in value_at(agent, f"{_PROMPT}.tools") or ():
        kind, name = tool.get("type"), str(tool.get("name"))
        if kind != "client" and (kind != "system" or name.startswith("transfer")):
            yield f"the tool {name}"
    if any(value_at(agent, f"{_PROMPT}.{x}") for x in ("mcp_server_ids", "native_mcp_server_ids")):
        yield "its MCP servers"
    nodes = value_at(agent, "workflow.nodes") or {}
    if any(node.get("type") not in ("start", "end") for node in nodes.values()):
        yield "its workflow"
