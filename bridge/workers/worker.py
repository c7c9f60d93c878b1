"""A worker's process: the service, run as its supervisor says."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import structlog
from aiohttp import web
from prometheus_client.core import Metric

from bridge import logs, output
from bridge.config import Config
from bridge.config.loading import RELOAD_DEADLINE_S
from bridge.legs.schedule import timeout
from bridge.server import Service, StartError
from bridge.server.garbage import GarbageTimer
from bridge.workers import totals
from bridge.workers.packing import unpack
from bridge.workers.rpc import Gone, Rpc
from bridge.workers.shared import SharedMachine

_OFFER_EVERY_S = 0.1
_SUPERVISOR_DEADLINE_S = 0.9  # over its `REPORT_DEADLINE_S`, and under a health probe's 1 s

log = structlog.get_logger()


class _WorkerService(Service):
    """Listens on the supervisor's socket, and reports on all the workers."""

    def __init__(
        self, config: Config, machine: SharedMachine, listener: socket.socket, rpc: Rpc
    ) -> None:
        super().__init__(config, machine=machine)
        self._listener, self._rpc = listener, rpc

    async def _listen(self, bound: socket.socket | None = None) -> None:
        self.status.node_health, self.status.node_metrics = self._node_health, self._node_metrics
        await self._rpc.ask("may_listen")
        await super()._listen(self._listener)

    async def _node_health(self) -> dict[str, Any]:
        if report := await self._ask_supervisor("health"):
            return dict(report)
        return totals.merged_health([self.status.own_health()], "the supervisor does not answer")

    async def _node_metrics(self) -> bytes:
        if text := await self._ask_supervisor("scrape"):
            return bytes(text)
        raise web.HTTPServiceUnavailable(text="the supervisor does not answer")

    async def _ask_supervisor(self, handler: str) -> Any:
        with contextlib.suppress(TimeoutError, Gone, StartError):
            async with timeout(_SUPERVISOR_DEADLINE_S):
                return await self._rpc.ask(handler)


class Worker:
    """Answers the supervisor until told to stop, and exits at once if that dies.

    A signal to the whole group reaches the supervisor too, so here none is counted: SIGTERM only
    drains this worker, and SIGHUP does nothing.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        """Takes what `Child.running` puts on the command line."""
        self._number, rpc_fd, listener_fd, lifeline_fd = map(int, arguments[:-1])
        self._folder, self._lifeline_fd = Path(arguments[-1]), lifeline_fd
        self._rpc_end = socket.socket(fileno=rpc_fd)
        self._listener = socket.socket(fileno=listener_fd)
        for descriptor in (rpc_fd, listener_fd, lifeline_fd):
            os.set_inheritable(descriptor, False)
        self._stack = contextlib.AsyncExitStack()
        self._reader = ThreadPoolExecutor(1, "reload")  # tools may have filled the loop's threads
        self._checked: dict[bytes, Config] = {}  # the latest only
        self._reloading = asyncio.Lock()
        self._is_started, self._stop_wanted = asyncio.Event(), asyncio.Event()
        self._draining: asyncio.Task[None] | None = None

    async def run(self) -> None:
        threading.Thread(target=self._exit_with_supervisor, name="lifeline", daemon=True).start()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, lambda: None)  # tools would inherit SIG_IGN
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._retire)
        handlers: dict[str, Callable[..., Awaitable[Any]]] = {
            "start": self._start,
            "check": self._check,
            "reload": self._reload,
            "health": self._health,
            "metrics": self._metrics,
            "drain": self._drain,
            "stop": self._stop,
        }
        self._rpc = await Rpc.over(self._rpc_end, handlers)
        with contextlib.closing(self._rpc):
            async with self._stack:
                await self._stop_wanted.wait()

    def _exit_with_supervisor(self) -> None:
        os.read(self._lifeline_fd, 1)
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(1)

    async def _start(self, packed: bytes) -> None:
        config = unpack(packed)
        server = config.server
        self._machine = SharedMachine(server.node, self._folder, server.workers, self._number)
        output.take_turns(self._machine.log_lock_path)
        logs.configure(server.log_level, server.log_style, self._number)
        self._service = _WorkerService(config, self._machine, self._listener, self._rpc)
        await self._stack.enter_async_context(self._service)
        self._service.switchboard.observers.append(GarbageTimer().observe)
        self._stack.callback(self._machine.offer, takes_calls=False)
        self._stack.callback(asyncio.create_task(self._keep_offering()).cancel)
        self._is_started.set()

    async def _keep_offering(self) -> None:
        """It offers even when the node is full: `loads` checks that, from the current counts."""
        board = self._service.switchboard
        while True:
            is_late = board.lag.is_over(board.config.server.max_lag_ms)
            self._machine.offer(not (board.draining or is_late))
            await asyncio.sleep(_OFFER_EVERY_S)

    async def _check(self, packed: bytes) -> None:
        try:
            async with timeout(RELOAD_DEADLINE_S):
                config = await asyncio.wrap_future(self._reader.submit(unpack, packed))
        except TimeoutError:
            raise StartError(f"a worker did not load it within {RELOAD_DEADLINE_S} s") from None
        self._checked = {packed: config}

    async def _reload(self, packed: bytes) -> None:
        async with self._reloading:
            try:
                if packed not in self._checked:
                    await self._check(packed)
                await self._service.reload(self._checked.pop(packed))
            except Exception as error:
                log.error("cannot take the config that is in force; draining", exc_info=error)
                self._retire()

    async def _health(self) -> dict[str, Any]:
        return self._service.status.own_health()

    async def _metrics(self) -> list[Metric]:
        return list(self._service.metrics.registry.collect())

    async def _drain(self) -> None:
        await asyncio.shield(self._begin_draining())

    def _retire(self) -> None:
        self._begin_draining().add_done_callback(lambda _: self._stop_wanted.set())

    def _begin_draining(self) -> asyncio.Task[None]:
        async def drain() -> None:
            await self._is_started.wait()
            self._machine.offer(takes_calls=False)
            await self._service.drain(self._service.config.server.drain_s)

        self._draining = self._draining or asyncio.create_task(drain())
        return self._draining

    async def _stop(self) -> None:
        self._stop_wanted.set()
