"""Runs the bridge inside another Python program."""

import contextlib
from collections.abc import AsyncIterator

import structlog

from bridge import logs
from bridge.config import Config
from bridge.server import Service, StartError
from bridge.server.process import Node

__all__ = ["Node", "StartError", "serving"]


@contextlib.asynccontextmanager
async def serving(config: Config) -> AsyncIterator[Node]:
    """Take calls until the block is left, which ends them at once. Raises `StartError`.

    Signals are left to the program. With `server.workers` above 1, child processes carry the calls.
    """
    if not structlog.is_configured():  # its default prints exceptions, which can quote a caller
        logs.configure(config.server.log_level, config.server.log_style, is_guest=True)
    async with (node := node_for(config)):
        yield node


def node_for(config: Config) -> Node:
    if config.server.workers == 1:
        return Service(config)
    from bridge.workers.supervisor import Supervisor  # a lone process has no use for its imports

    return Supervisor(config)
