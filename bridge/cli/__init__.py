"""The `callbridge` command. Each subcommand's module is imported only when it runs."""

import gc
import importlib
import os
import sys
import threading
from argparse import Namespace
from collections.abc import Awaitable

from bridge.cli.arguments import parse

_EXIT_WAIT_S = 10


class CommandError(Exception):
    """The user can put this right; the text says how."""


def main() -> None:
    try:
        try:
            _run(parse(sys.argv[1:]))
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit flushes again
        if isinstance(error, BrokenPipeError):  # the reader has had enough, as `head` does
            sys.exit(141)
        sys.exit(f"{error.filename or 'callbridge'}: {error.strerror or error}")


def _run(options: Namespace) -> None:
    gc.disable()  # imports leave next to no garbage, and looking for it takes a fifth of their time
    import uvloop

    from bridge.audio.clips import ClipError
    from bridge.config import ConfigError
    from bridge.wire.loop import Loop

    command = importlib.import_module(f"bridge.cli.{options.command}")
    gc.freeze()
    gc.enable()
    try:
        uvloop.run(_with_exit_deadline(command.run(options)), loop_factory=Loop)
    except (CommandError, ConfigError, ClipError) as error:
        sys.stdout.flush()
        sys.exit(str(error))


async def _with_exit_deadline(command: Awaitable[None]) -> None:
    """Python waits for every thread before it exits, and one that a tool started may never end."""
    try:
        await command
        sys.stdout.flush()  # a slow reader, such as a pager, has no deadline
    finally:
        notice = f"A tool's thread is still running after {_EXIT_WAIT_S} s; exiting now.\n"
        # Two timers, because the write blocks if nobody reads standard error.
        for timer in (
            threading.Timer(_EXIT_WAIT_S, os.write, [2, notice.encode()]),
            threading.Timer(_EXIT_WAIT_S + 0.5, os._exit, [1]),
        ):
            timer.daemon = True
            timer.start()
