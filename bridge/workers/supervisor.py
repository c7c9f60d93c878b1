"""Runs a node as several workers: it holds the ports and the config, and carries no call."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import structlog
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from bridge import output
from bridge.carriers.base.carrier import PublicUrls
from bridge.carriers.base.front import Front
from bridge.config import Config
from bridge.legs.restarts import RestartPauses
from bridge.legs.schedule import timeout
from bridge.records import writing
from bridge.records.backend import StoreError
from bridge.records.database import Database
from bridge.server import StartError
from bridge.server.embedded import EmbeddedModels
from bridge.server.lifetime import Lifetime
from bridge.server.listener import BACKLOG
from bridge.server.metrics import Families
from bridge.server.service import check_reloadable, listening_on, opening_port_of
from bridge.workers import totals
from bridge.workers.child import Child
from bridge.workers.packing import pack
from bridge.workers.rpc import Gone
from bridge.workers.shared import SharedMachine, private_folder

REPORT_DEADLINE_S = 0.5
_START_DEADLINE_S = 120
_RELOAD_DEADLINE_S = 60  # a worker has a shorter one of its own, and a hung one is killed sooner
_STOP_DEADLINE_S = 30
_TAKE_BACK_S = 1  # starting takes a core, which the others need to take back its calls
_STEADY_S = 5  # a worker that has served for this long is replaced with no back-off

log = structlog.get_logger()


class Supervisor(Lifetime):
    """The whole bridge as `server.workers` processes, used as a `Service` is.

    Entering waits until all of them serve, or raises `StartError`. From then on, one that dies or
    hangs is replaced. Leaving ends every call at once.
    """

    def __init__(self, config: Config) -> None:
        self.config, self._count = config, config.server.workers
        self._stack = contextlib.AsyncExitStack()
        self._embedded = EmbeddedModels(self._stack, starts_echo=False)
        self._fronts: dict[str, Front[Any]] = {}
        self._worker_tasks: list[asyncio.Task[None]] = []  # by worker
        self._serving: dict[int, Child] = {}
        self._all_prepared = asyncio.Barrier(self._count)
        self._started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._is_started = self._is_ending = False
        self._metrics_of_dead: list[Metric] = []
        self._restarts = 0
        self._health_round: asyncio.Task[dict[str, Any] | None] | None = None

    @property
    def call_count(self) -> int:
        return self._machine.calls.total

    async def reload(self, config: Config) -> None:
        """Every worker takes the config or none does: all have loaded it before any uses it."""
        check_reloadable(self.config, config)
        packed = await asyncio.to_thread(pack, await self._embedded.wire_up(config))
        await self._ask_all(lambda child: child.ask("check", packed), _RELOAD_DEADLINE_S)
        self.config, self._packed = config, packed
        self._machine.limit_calls(0 if self._is_ending else config.server.max_calls)
        for name, front in self._fronts.items():
            front.settings = config.lines[name]
        await self._ask_all(lambda child: child.ask("reload", packed), _RELOAD_DEADLINE_S)

    async def drain(self, deadline_s: float) -> None:
        """Idle workers stay until the last is done, as a request for a live call may reach any."""
        self._begin_ending()
        await self._ask_all(lambda child: child.ask("drain"), deadline_s + _STOP_DEADLINE_S)

    async def _start(self) -> None:
        config, server, stack = self.config, self.config.server, self._stack
        self._packed = pack(await self._embedded.wire_up(config))
        with listening_on(server):
            self._listener = stack.enter_context(_bind(server.host, server.port))
        self.local_url = server.local_url(self._listener.getsockname()[1])
        self.urls = PublicUrls(server.public_url or self.local_url, server.node)
        await _migrate(config)
        folder = Path(stack.enter_context(private_folder()))
        self._machine = machine = SharedMachine(server.node, folder, self._count)
        machine.limit_calls(server.max_calls)
        output.take_turns(machine.log_lock_path)
        for name, line in config.lines.items():
            if front := line.front(name, machine.loads, machine.front_path(name)):
                with opening_port_of(name):
                    await front.start()
                stack.push_async_callback(front.stop)
                self._fronts[name] = front
        # Nothing is written to it. Workers exit when the kernel closes our end, however we die.
        self._lifeline, our_end = os.pipe()
        stack.callback(os.close, self._lifeline)
        stack.callback(os.close, our_end)
        for number in range(self._count):
            self._worker_tasks.append(asyncio.create_task(self._keep_running(number)))
        stack.push_async_callback(self._stop)
        await self._started

    async def _stop(self) -> None:
        self._begin_ending()
        self._listener.close()
        try:
            await self._ask_all(lambda child: child.ask("stop"), _STOP_DEADLINE_S)
            await asyncio.wait(self._worker_tasks, timeout=_STOP_DEADLINE_S)
        finally:
            for task in self._worker_tasks:
                task.cancel()
            await asyncio.wait(self._worker_tasks)

    def _begin_ending(self) -> None:
        self._is_ending = True
        self._machine.limit_calls(0)
        for number, task in enumerate(self._worker_tasks):
            if number not in self._serving and not task.cancelling():
                task.cancel()

    async def _keep_running(self, number: int) -> None:
        """Run that worker, and run it again whenever it ends."""
        now, pauses = asyncio.get_running_loop().time, RestartPauses(_STEADY_S)
        while True:
            try:
                async with self._worker(number) as child:
                    began_at = now()
                    problem = await child.wait()
                    served_s = now() - began_at
            except (StartError, OSError) as error:
                problem, served_s = str(error), 0
            if not self._started.done():
                self._started.set_exception(StartError(problem or f"worker {number} was stopped"))
            if not self._is_started:
                return
            if problem:
                log.error("worker stopped", worker=number, detail=problem)
            if self._is_ending:
                return
            pause_s = max(pauses.after(served_s), _TAKE_BACK_S if self._serving else 0)
            log.info("starting a worker again", worker=number, in_s=pause_s)
            self._restarts += 1
            await asyncio.sleep(pause_s)

    @contextlib.asynccontextmanager
    async def _worker(self, number: int) -> AsyncIterator[Child]:
        """A new process, once it serves. Afterwards all that it held is given back."""
        handlers = {"may_listen": self._may_listen, "health": self._health, "scrape": self._scrape}
        inherited = self._listener.fileno(), self._lifeline
        try:
            async with Child.running(number, inherited, self._machine.folder, handlers) as child:
                await self._set_up(child, number)
                self._serving[number] = child
                event = "worker is back" if self._is_started else "worker is ready"
                log.info(event, worker=number, pid=child.pid)
                if len(self._serving) == self._count and not self._started.done():
                    self._is_started = True
                    self._started.set_result(None)
                yield child
        finally:
            self._machine.free(number)
            if dead := self._serving.pop(number, None):
                lasting = [*self._metrics_of_dead, *totals.without_gauges(dead.metrics)]
                self._metrics_of_dead = totals.merged_metrics(lasting)

    async def _set_up(self, child: Child, number: int) -> None:
        try:
            async with timeout(_START_DEADLINE_S):
                await child.ask("start", packed := self._packed)
                while packed is not self._packed:  # it has missed a reload
                    await child.ask("reload", packed := self._packed)
        except Gone:
            raise StartError(f"worker {number} did not start: {await child.wait()}") from None
        except TimeoutError:
            raise StartError(f"worker {number} did not start in {_START_DEADLINE_S} s") from None

    async def _may_listen(self) -> None:
        """At the first start they begin together, so that no request finds only some of them."""
        if not self._is_started:
            await self._all_prepared.wait()

    async def _ask_all[T](
        self, ask: Callable[[Child], Awaitable[T]], deadline_s: float
    ) -> dict[int, T]:
        """The answers, by worker, of those that neither die nor are late."""
        answers = {}

        async def ask_one(number: int, child: Child) -> None:
            with contextlib.suppress(Gone, TimeoutError):
                async with timeout(deadline_s):
                    answers[number] = await ask(child)

        await asyncio.gather(*(ask_one(*each) for each in self._serving.items()))
        return answers

    async def _health(self) -> dict[str, Any] | None:
        """Requests share a round of questions, as anyone may send them and all workers pay."""
        if self._health_round is None or self._health_round.done():
            self._health_round = asyncio.create_task(self._gather_health())
        return await asyncio.shield(self._health_round)

    async def _gather_health(self) -> dict[str, Any] | None:
        reports = await self._ask_all(lambda child: child.ask("health"), REPORT_DEADLINE_S)
        problems = [
            f"worker {number} {'does not answer' if number in self._serving else 'is down'}"
            for number in range(self._count)
            if number not in reports
        ]
        return totals.merged_health([*reports.values()], "; ".join(problems)) if reports else None

    async def _scrape(self) -> bytes:
        """A worker that is late counts with what it gave last, so that no counter falls."""
        answered = await self._ask_all(Child.read_metrics, REPORT_DEADLINE_S)
        own = [
            GaugeMetricFamily("callbridge_workers", "Workers that answer", len(answered)),
            GaugeMetricFamily("callbridge_wanted_workers", "server.workers", self._count),
            CounterMetricFamily("callbridge_worker_restarts", "Workers replaced", self._restarts),
        ]
        of_live = [family for child in self._serving.values() for family in child.metrics]
        merged = totals.merged_metrics([*of_live, *self._metrics_of_dead, *own])
        return generate_latest(Families(merged))


def _bind(host: str, port: int) -> socket.socket:
    """Of a name with several addresses, such as localhost, IPv4 is the one that clients try."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return socket.create_server(address, family=family, backlog=BACKLOG)


async def _migrate(config: Config) -> None:
    """Done here, or the workers would race to do it. A failure is left for them to report."""
    if config.records.enabled:
        async with contextlib.AsyncExitStack() as stack:
            database = Database(config.records, config.server.data_dir)
            stack.push_async_callback(database.close)
            with contextlib.suppress(StoreError):
                await database.write(writing.ping)
