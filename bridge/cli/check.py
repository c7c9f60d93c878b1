import asyncio
import json
import time
from argparse import Namespace
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp

from bridge import logs
from bridge.call import instructions
from bridge.call.tools import builtin
from bridge.call.tools.repeats import with_do_again
from bridge.carriers.base.carrier import PublicUrls
from bridge.cli import CommandError
from bridge.cli.common import check_writable, config_path
from bridge.config import Agent, Config, load_config
from bridge.legs.facts import CallFacts
from bridge.legs.model import Failed, Fault, SessionSpec
from bridge.models.base.settings import ModelSettings
from bridge.models.base.trial import try_session
from bridge.records.folders import why_unwritable
from bridge.tools.mcp.servers import COMMAND_WAIT_S, McpServers
from bridge.tools.toolbox import DeclaredTools
from bridge.wire.outgoing import new_http_client

_FIXES = {
    Fault.BAD_KEY: "check api_key",
    Fault.NO_QUOTA: "add credit to the provider's account",
    Fault.REJECTED: "check url, name, voice and options",
    Fault.BUSY: "the account is at its limit; try again later",
}


async def run(options: Namespace) -> None:
    if options.save_wire:
        if not options.call:
            options.usage_error("--save-wire goes with --call")
        check_writable(options.save_wire)
    path = config_path(options)
    config = load_config(path)
    if config.server.workers > 1:
        from bridge.workers.packing import pack  # a lone process has no use for its imports

        pack(config)
    logs.configure("warning")
    unwritable = why_unwritable(config.records, config.server.data_dir)
    if not unwritable:
        print(f"{path} is valid.")
    servers_work = models_work = True
    if not options.offline:
        async with McpServers(shows_stderr=True) as mcp:
            servers_work = await _try_mcp_servers(config, mcp)
            models_work = await _try_models(config, mcp, options)
    urls = PublicUrls(config.server.public_url or config.server.local_url(), config.server.node)
    for name, line in config.lines.items():
        print(f"{name}: {line.how_to_connect(name, urls)}")
    if config.lacks_public_url:
        print("No carrier can reach that address: set server.public_url for real calls.")
    is_routed = config.hooks.call_start or any(agent.numbers for agent in config.agents.values())
    if not (is_routed or config.agent_for("")):
        print('No agent would answer a call: give them numbers, or name one "default".')
    if unwritable:
        raise CommandError(unwritable)
    if not models_work:
        raise CommandError("A model does not work.")
    if not servers_work:
        raise CommandError("An MCP server does not work.")


async def _try_mcp_servers(config: Config, mcp: McpServers) -> bool:
    servers = {
        f"agents.{name}.mcp_servers[{at}]": server
        for name, agent in config.agents.items()
        for at, server in enumerate(agent.mcp_servers)
    }
    await mcp.configure(servers.values(), COMMAND_WAIT_S)
    for key, server in servers.items():
        for problem in mcp.problems(server):
            print(f"{key}: {server.name} failed: {problem}")
        specs = [tool.offer.spec for tool in mcp.tools_of([server]).values() if tool.offer]
        names = [spec.name if spec.side_effects else f"{spec.name} (read-only)" for spec in specs]
        if names:
            print(f"{key}: {server.name} has {', '.join(names)}.")
    return mcp.health() == "ok"


async def _with_own_models(config: Config, stack: AsyncExitStack) -> Config:
    providers = {model.provider for agent in config.agents.values() for model in agent.models}
    if providers.isdisjoint({"echo", "local"}):
        return config
    from bridge.server.embedded import EmbeddedModels  # brings the whole server, which is slow

    return await EmbeddedModels(stack).wire_up(config)


async def _try_models(config: Config, mcp: McpServers, options: Namespace) -> bool:
    worked = True
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(new_http_client())
        uses = [
            (f"agents.{name}." + (f"fallbacks[{at - 1}]" if at else "model"), agent, model)
            for name, agent in (await _with_own_models(config, stack)).agents.items()
            for at, model in enumerate(agent.models)
        ]
        for key, agent, model in uses:
            worked &= await _try_model(key, agent, model, http, mcp)
        if options.call:
            worked &= await _call_models(uses, options.save_wire)
    return worked


async def _call_models(
    uses: list[tuple[str, Agent, ModelSettings]], wire_path: Path | None
) -> bool:
    """One at a time, so that the calls neither slow each other nor meet a limit on sessions."""
    from bridge.testing.model_check import ModelCheck

    worked, called, wire = True, [], []
    for key, agent, model in uses:
        setup = (dict(model), agent.turns.ended_by == "model")
        if setup in called:
            continue
        called.append(setup)
        print(f"{key}: calling {model.label} ...", flush=True)
        check = ModelCheck(model, agent)
        for point in await check.run():
            print(f"  {point.outcome:8}{point.name:10}{point.detail}")
            worked &= point.outcome != "MISS"
        if wire_path:
            wire += [json.dumps({"model": key} | line) + "\n" for line in check.wire.lines()]
            await asyncio.to_thread(wire_path.write_text, "".join(wire))
    if wire_path:
        print(f"The wire messages are in {wire_path}.")
    return worked


async def _try_model(
    key: str, agent: Agent, model: ModelSettings, http: aiohttp.ClientSession, mcp: McpServers
) -> bool:
    toolbox = DeclaredTools(agent.tools, http, mcp.tools_of(agent.mcp_servers))
    spec = SessionSpec(
        instructions.render(agent, CallFacts("check", "", "", "")),
        [*map(with_do_again, toolbox.specs), *builtin.specs(agent)],
        manual_turns=agent.turns.ended_by != "model",
        language=agent.language,
    )
    began = time.monotonic()
    result = await try_session(model, spec)
    if isinstance(result, Failed):
        fix = _FIXES.get(result.fault, "check url and the network")
        print(f"{key}: {model.label} failed ({result.fault}: {result.detail}); {fix}.")
    else:
        took_ms = (time.monotonic() - began) * 1000
        formats = f"hears {result.input}, speaks {result.output}"
        print(f"{key}: {model.label} opened and closed a session in {took_ms:.0f} ms; {formats}.")
    if finding := await model.inspect(spec, http):
        print(f"  {finding.text}")
    return not (isinstance(result, Failed) or (finding and finding.fails_calls))
