import secrets
import sys
from argparse import Namespace

from bridge import logs, output
from bridge.cli import CommandError
from bridge.cli.arguments import DEFAULT_CONFIG
from bridge.cli.common import config_or_builtin, config_path, has_config
from bridge.config import Config
from bridge.config.loading import reload_config
from bridge.node import node_for
from bridge.server import StartError, process

# How long a thread, such as the records' writer, may keep the audio loop from the interpreter.
_THREAD_TURN_S = 0.0005


async def run(options: Namespace) -> None:
    output.make_non_blocking()
    sys.setswitchinterval(_THREAD_TURN_S)
    if options.worker:
        from bridge.workers.worker import Worker

        await Worker(options.worker).run()
    else:
        await _run_node(options)


async def _run_node(options: Namespace) -> None:
    made_up_token = None if has_config(options) else secrets.token_urlsafe(24)

    def with_port(config: Config) -> Config:
        if options.port is None:
            return config
        server = config.server.model_copy(update={"port": options.port})
        return config.model_copy(update={"server": server})

    def reread() -> Config:
        return with_port(reload_config(config_path(options)))

    def print_link(node: process.Node) -> None:
        """The token stays out of the log, and is in the fragment, which no browser sends."""
        if made_up_token:
            link = f"{node.local_url}/console#token={made_up_token}"
            notice = f"There is no {DEFAULT_CONFIG} here, so this is the echo agent."
            print(f"{notice}\nTalk to it: {link}", flush=True)

    config = with_port(config_or_builtin(options, admin_token=made_up_token))
    logs.configure(config.server.log_level, config.server.log_style)
    try:
        await process.run(node_for(config), reread, print_link)
    except StartError as error:
        hint = " in a config, which `callbridge init` writes" if made_up_token else ""
        raise CommandError(f"{error}{hint}") from None
