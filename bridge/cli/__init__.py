"""The `callbridge` command. Each subcommand's module is imported only when it runs."""

import gc
import importlib
import os
import sys
from argparse import Namespace

from bridge.cli.arguments import parse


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

    command = importlib.import_module(f"bridge.cli.{options.command}")
    gc.freeze()
    gc.enable()
    try:
        uvloop.run(command.run(options))
    except (CommandError, ConfigError, ClipError) as error:
        sys.stdout.flush()
        sys.exit(str(error))
