"""Log output: readable on a terminal, one JSON object a line anywhere else."""

import contextlib
import json
import logging
import sys
import traceback
from typing import Any

import msgspec
import structlog
from structlog.typing import EventDict, Processor


def masked(number: str) -> str:
    """Enough of a phone number to tell calls apart."""
    return f"…{number[-3:]}" if len(number) > 6 else "…"


def _stack_only(logger: object, method: str, event: EventDict) -> EventDict:
    """Where an exception came from, without its message: that may quote a caller."""
    info = event.pop("exc_info", None)
    error = sys.exception() if info is True else info[1] if isinstance(info, tuple) else info
    if isinstance(error, BaseException):
        event["exception"] = (
            "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
        )
    return event


def _as_json(event: Any, **options: Any) -> str:
    try:
        return msgspec.json.encode(event, enc_hook=str).decode()
    except UnicodeEncodeError:  # bytes that are not UTF-8, as from a path or a header
        return json.dumps(event, default=str)


class _Stderr:
    """A full disk or a reader that has gone costs log lines, and no calls."""

    def msg(self, line: str) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write(f"{line}\n")

    debug = info = warning = error = critical = msg


def configure(
    level: str = "info", style: str = "auto", worker: int | None = None, *, is_guest: bool = False
) -> None:
    """A guest in another program leaves that program's `logging` handlers, if it has any."""
    readable = style == "text" or (style == "auto" and sys.stderr.isatty())
    renderer: Processor = structlog.processors.JSONRenderer(_as_json)
    if readable:
        renderer = structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), sort_keys=False)
    stamper = structlog.processors.TimeStamper("%H:%M:%S" if readable else "iso", utc=not readable)
    steps: list[Processor] = [structlog.processors.add_log_level, stamper, _stack_only]
    if worker is not None:
        steps.append(lambda logger, method, event: {**event, "worker": worker})
    structlog.configure(
        processors=[*steps, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *names: _Stderr(),
    )
    # Libraries log in the same form, and only what is serious: their chatter holds tokens.
    handler = logging.StreamHandler()
    strip = structlog.stdlib.ProcessorFormatter.remove_processors_meta
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(foreign_pre_chain=steps, processors=[strip, renderer])
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=not is_guest)
    logging.getLogger("picows").setLevel(logging.CRITICAL)  # each such close is logged by its call
