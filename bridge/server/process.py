"""The service as a process: its limits and its signals."""

import asyncio
import contextlib
import resource
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import structlog

from bridge.config import Config, ConfigError
from bridge.server.connections import MAX_WAITING
from bridge.server.garbage import GarbageTimer
from bridge.server.service import Service, StartError

_FILES_PER_CALL = 5  # the line, the model, and now and then RTP, a tool or a recording
_MOST_FILES = 1 << 20

log = structlog.get_logger()


async def run(
    config: Config, reread: Callable[[], Config], on_listening: Callable[[Service], None]
) -> None:
    """Serve until SIGTERM or SIGINT has drained the calls. A second signal stops at once."""
    _raise_file_limit(config.server.max_calls * _FILES_PER_CALL + MAX_WAITING)
    stop_signals, reload_wanted = asyncio.Semaphore(0), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, reload_wanted.set)
    async with Service(config) as service:
        for number in (signal.SIGTERM, signal.SIGINT):  # only now: they must end a slow start
            loop.add_signal_handler(number, stop_signals.release)
        service.switchboard.observers.append(GarbageTimer().observe)
        log.info("listening", url=service.local_url, node=config.server.node)
        for name, line in config.lines.items():
            log.info("taking calls", carrier=name, how=line.how_to_connect(name, service.urls))
        on_listening(service)
        reloading = asyncio.create_task(_reload_when_wanted(service, reread, reload_wanted))
        await stop_signals.acquire()
        drain_s = service.config.server.drain_s
        log.info("draining", calls=service.switchboard.call_count, deadline_s=drain_s)
        drained = asyncio.create_task(service.switchboard.drain(drain_s))
        waits = [drained, asyncio.create_task(stop_signals.acquire())]
        for task in (await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED))[1]:
            task.cancel()
        reloading.cancel()
    log.info("stopped")


async def _reload_when_wanted(
    service: Service, reread: Callable[[], Config], wanted: asyncio.Event
) -> None:
    reader = ThreadPoolExecutor(1, "reload")  # tools may have filled the loop's own threads
    while await wanted.wait():
        wanted.clear()
        try:
            await service.reload(await asyncio.wrap_future(reader.submit(reread)))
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
