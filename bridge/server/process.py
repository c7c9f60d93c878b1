"""A node as a process: its limits and its signals."""

import asyncio
import contextlib
import resource
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import structlog

from bridge.carriers.base.carrier import PublicUrls
from bridge.config import Config, ConfigError
from bridge.server.connections import MAX_WAITING
from bridge.server.garbage import GarbageTimer
from bridge.server.service import Service, StartError

_FILES_PER_CALL = 5  # the line, the model, and now and then RTP, a tool or a recording
_MOST_FILES = 1 << 20

log = structlog.get_logger()


class Node(Protocol):
    """The whole bridge: a `Service`, or a supervisor of several."""

    config: Config
    local_url: str
    urls: PublicUrls

    @property
    def call_count(self) -> int: ...
    async def __aenter__(self) -> object: ...
    async def __aexit__(self, *error: object) -> None: ...
    async def reload(self, config: Config) -> None: ...
    async def drain(self, deadline_s: float) -> None: ...


async def run(
    node: Node, reread: Callable[[], Config], on_listening: Callable[[Node], None]
) -> None:
    """Serve until SIGTERM or SIGINT has drained the calls. A second signal stops at once."""
    server = node.config.server
    _raise_file_limit(server.max_calls * _FILES_PER_CALL // server.workers + MAX_WAITING)
    stop_signals, reload_wanted = asyncio.Semaphore(0), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, reload_wanted.set)
    async with node:
        for number in (signal.SIGTERM, signal.SIGINT):  # only now: they must end a slow start
            loop.add_signal_handler(number, stop_signals.release)
        if isinstance(node, Service):
            node.switchboard.observers.append(GarbageTimer().observe)
        log.info("listening", url=node.local_url, node=server.node, workers=server.workers)
        for name, line in node.config.lines.items():
            log.info("taking calls", carrier=name, how=line.how_to_connect(name, node.urls))
        on_listening(node)
        reloading = asyncio.create_task(_reload_when_wanted(node, reread, reload_wanted))
        await stop_signals.acquire()
        drain_s = node.config.server.drain_s
        log.info("draining", calls=node.call_count, deadline_s=drain_s)
        drained = asyncio.create_task(node.drain(drain_s), eager_start=True)  # no call slips in
        waits = [drained, asyncio.create_task(stop_signals.acquire())]
        for task in (await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED))[1]:
            task.cancel()
        reloading.cancel()
    log.info("stopped")


async def _reload_when_wanted(
    node: Node, reread: Callable[[], Config], wanted: asyncio.Event
) -> None:
    reader = ThreadPoolExecutor(1, "reload")  # tools may have filled the loop's own threads
    while await wanted.wait():
        wanted.clear()
        try:
            await node.reload(await asyncio.wrap_future(reader.submit(reread)))
        except (ConfigError, StartError) as error:
            log.error("reload failed, so the old config stays", detail=str(error))
        except Exception as error:
            log.error("reload failed, so the old config stays", exc_info=error)
        else:
            log.info("config reloaded")


def _raise_file_limit(needed: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_FILES if hard == resource.RLIM_INFINITY else hard
    for wanted in (most, min(most, needed)):  # macOS refuses less than it reports
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            break
    if 0 <= (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < needed:
        log.warning("the open-file limit is too low for max_calls", limit=limit, needed=needed)
