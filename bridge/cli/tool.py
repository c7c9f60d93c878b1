import asyncio
import json
import traceback
import uuid
from argparse import Namespace

from bridge import logs
from bridge.cli import CommandError
from bridge.cli.common import config_path
from bridge.config.loading import load_tools
from bridge.legs.facts import CallFacts
from bridge.legs.tools import ToolError, ToolRequest, parse_arguments
from bridge.settings import suggestion
from bridge.tools.toolbox import DeclaredTools
from bridge.wire.outgoing import new_http_client


async def run(options: Namespace) -> None:
    declared = load_tools(config_path(options), options.agent)
    if options.name not in declared:
        raise CommandError(
            f'No tool is named "{options.name}"; {suggestion(options.name, declared)}'
        )
    agent, tool = declared[options.name]
    if tool.private_entry and options.digits is None:
        raise CommandError("This tool takes a private entry: give one with --digits.")
    logs.configure("critical")
    facts = CallFacts("rehearsal", "", "+12025550100", "+12025550199", agent=agent)
    try:
        async with new_http_client() as http, asyncio.timeout(tool.timeout_s):
            toolbox, arguments = DeclaredTools([tool], http), parse_arguments(options.arguments)
            toolbox.check(tool.name, arguments)
            if tool.private_entry:
                arguments[tool.private_entry.argument] = options.digits
            output = await toolbox.run(ToolRequest(tool.name, arguments, uuid.uuid4().hex, facts))
    except TimeoutError:
        raise CommandError(f"No answer within its timeout_s of {tool.timeout_s:g}.") from None
    except ToolError as error:
        if error.__cause__:
            traceback.print_exception(error.__cause__)
        raise CommandError(f"The model would be told: {error}") from None
    print(json.dumps(output, indent=2, ensure_ascii=False))
