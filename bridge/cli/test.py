import asyncio
import io
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp

from bridge import logs
from bridge.audio import speech
from bridge.cli import CommandError
from bridge.cli.arguments import DEFAULT_CONFIG
from bridge.cli.common import check_writable, config_path
from bridge.config import Agent, load_config
from bridge.server.embedded import EmbeddedModels
from bridge.testing.cases.loading import agents_of, check_tools, load_cases
from bridge.testing.cases.output import grade_of, junit_xml, result_text
from bridge.testing.cases.running import CaseRunner, Result
from bridge.testing.cases.stored_agent import why_unsafe
from bridge.tools.mcp.servers import COMMAND_WAIT_S, McpServers
from bridge.tools.toolbox import DeclaredTools
from bridge.wire.outgoing import new_http_client


async def run(options: Namespace) -> None:
    path = _config_for(options)
    config = load_config(path)
    cases = load_cases(options.cases, config)
    if options.only:
        cases = [case for case in cases if options.only.casefold() in case.name.casefold()]
        if not cases:
            raise CommandError(f'No case of {options.cases} has "{options.only}" in its name.')
    if options.junit:
        _check_report_path(options.junit, options.cases, path)
    logs.configure("error")
    speech.prepare()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a transcript may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")

    def show(result: Result) -> None:
        print(result_text(result, options.pass_rate, shows_passes=options.verbose), flush=True)

    agents = {name: agent for case in cases for name, agent in agents_of(case, config).items()}
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(new_http_client())
        toolboxes = await _toolboxes(agents, http, await stack.enter_async_context(McpServers()))
        check_tools(options.cases, cases, config, {k: box.specs for k, box in toolboxes.items()})
        for name, agent in agents.items():
            if why := await why_unsafe(agent.model, http):
                raise CommandError(f"agents.{name} cannot be tested: {why}.")
        # Only the models that will be called are started.
        agents = {k: agent.model_copy(update={"fallbacks": []}) for k, agent in agents.items()}
        config = await EmbeddedModels(stack).wire_up(config.model_copy(update={"agents": agents}))
        runner = CaseRunner(config, toolboxes, http)
        results = await runner.run_all(cases, options.repeat, options.jobs, show)
    if options.junit:
        xml = junit_xml(options.cases.stem, results, options.pass_rate)
        await asyncio.to_thread(options.junit.write_bytes, xml)
    passed = sum(grade_of(result, options.pass_rate) == "ok" for result in results)
    summary = f"{passed} of {len(results)} cases passed."
    if passed < len(results):
        raise CommandError(summary)
    print(summary)


async def _toolboxes(
    agents: Mapping[str, Agent], http: aiohttp.ClientSession, mcp: McpServers
) -> dict[str, DeclaredTools]:
    """An MCP server is asked for its list of tools, since only that has their schemas."""
    servers = [server for agent in agents.values() for server in agent.mcp_servers]
    await mcp.configure(servers, COMMAND_WAIT_S)
    for server in servers:
        for problem in mcp.problems(server):
            raise CommandError(f"The MCP server {server.name} does not list its tools: {problem}")
    return {
        name: DeclaredTools(agent.tools, http, mcp.tools_of(agent.mcp_servers))
        for name, agent in agents.items()
    }


def _config_for(options: Namespace) -> Path:
    beside: Path = options.cases.parent / DEFAULT_CONFIG
    return beside if beside.exists() and not options.config else config_path(options)


def _check_report_path(report: Path, *inputs: Path) -> None:
    check_writable(report)
    if report.exists() and any(map(report.samefile, inputs)):
        raise CommandError(f"--junit would overwrite {report}; name another file")
