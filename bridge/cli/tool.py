import asyncio
import json
import traceback
import uuid
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from bridge import logs
from bridge.cli import CommandError
from bridge.cli.common import config_path
from bridge.config.loading import AgentTools, load_tools
from bridge.legs.facts import CallFacts
from bridge.legs.tools import ToolError, ToolRequest, parse_arguments
from bridge.settings import suggestion
from bridge.tools.mcp.servers import COMMAND_WAIT_S, McpServers
from bridge.tools.toolbox import DeclaredTools
from bridge.wire.outgoing import new_http_client


async def run(options: Namespace) -> None:
    agent, declared = _find(options.name, load_tools(config_path(options), options.agent))
    logs.configure("critical")
    async with new_http_client() as http, McpServers(shows_stderr=True) as mcp:
        await mcp.configure(declared.mcp_servers, COMMAND_WAIT_S)
        for server in declared.mcp_servers:
            for problem in mcp.problems(server):
                raise CommandError(f"The MCP server {server.name} does not work: {problem}")
        toolbox = DeclaredTools(declared.tools, http, mcp.tools_of(declared.mcp_servers))
        output = await _rehearse(toolbox, agent, options)
    print(json.dumps(output, indent=2, ensure_ascii=False))


def _find(name: str, agents: Mapping[str, AgentTools]) -> tuple[str, AgentTools]:
    """The first agent that has it, with that tool alone, so that no other server is started."""
    known: dict[str, tuple[str, AgentTools]] = {}
    for agent, declared in agents.items():
        for tool in declared.tools:
            known.setdefault(tool.name, (agent, AgentTools.model_construct(tools=[tool])))
        for server in declared.mcp_servers:
            for choice in server.tools:
                servers = [server.model_copy(update={"tools": [choice]})]
                alone = AgentTools.model_construct(mcp_servers=servers)
                known.setdefault(choice.name_for_model, (agent, alone))
    if name not in known:
        raise CommandError(f'No tool is named "{name}"; {suggestion(name, known)}')
    return known[name]


async def _rehearse(toolbox: DeclaredTools, agent: str, options: Namespace) -> Any:
    [tool] = toolbox.specs
    if tool.private_entry and options.digits is None:
        raise CommandError("This tool takes a private entry: give one with --digits.")
    facts = CallFacts("rehearsal", "", "+12025550100", "+12025550199", agent=agent)
    try:
        async with asyncio.timeout(tool.timeout_s):
            arguments = parse_arguments(options.arguments)
            toolbox.check(tool.name, arguments)
            if tool.private_entry:
                arguments[tool.private_entry.argument] = options.digits
            return await toolbox.run(ToolRequest(tool.name, arguments, uuid.uuid4().hex, facts))
    except TimeoutError:
        raise CommandError(f"No answer within its timeout_s of {tool.timeout_s:g}.") from None
    except ToolError as error:
        if error.__cause__:
            traceback.print_exception(error.__cause__)
        raise CommandError(f"The model would be told: {error}") from None
