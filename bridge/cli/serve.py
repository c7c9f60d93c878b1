from argparse import Namespace

from bridge import logs
from bridge.cli import CommandError
from bridge.cli.common import config_or_builtin
from bridge.server import StartError, process


async def run(options: Namespace) -> None:
    config = config_or_builtin(options)
    logs.configure(config.server.log_level, config.server.log_style)
    try:
        await process.run(config, lambda: config_or_builtin(options))
    except StartError as error:
        raise CommandError(str(error)) from None
