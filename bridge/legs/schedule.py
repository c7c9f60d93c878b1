"""Every timer and task of one call, so that none outlives it and none fails unseen."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import structlog

T = TypeVar("T")

log = structlog.get_logger()


class Timer:
    """A one-shot timer that can be restarted."""

    __slots__ = ("_callback", "_handle", "_schedule")

    def __init__(self, schedule: "Schedule", callback: Callable[[], None]) -> None:
        self._schedule, self._callback = schedule, callback
        self._handle: asyncio.TimerHandle | None = None

    @property
    def running(self) -> bool:
        return self._handle is not None

    def start(self, delay_s: float) -> None:
        self.stop()
        if not self._schedule.closed:
            # Rounded up, since a loop that counts whole milliseconds would otherwise fire early.
            self._handle = self._schedule.loop.call_later(max(0, delay_s) + 0.001, self._fire)

    def stop(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
            self._handle = None

    def dispose(self) -> None:
        self.stop()
        del self._callback

    def _fire(self) -> None:
        self._handle = None
        try:
            self._callback()
        except Exception as error:
            self._schedule.on_crash(error)


def _log_late_crash(error: BaseException) -> None:
    log.error("clean-up crashed", exc_info=error)


class Schedule:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, on_crash: Callable[[BaseException], None]
    ) -> None:
        self.loop = loop
        self.on_crash: Callable[[BaseException], None] = on_crash
        self.now = loop.time
        self.closed = False
        self._timers: list[Timer] = []
        self._tasks: set[asyncio.Task[Any]] = set()

    def timer(self, callback: Callable[[], None]) -> Timer:
        self._timers.append(Timer(self, callback))
        return self._timers[-1]

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        if self.closed:
            task.cancel()
        return task

    def close(self) -> None:
        """Stop everything, and let go of the owner so that it can be freed at once."""
        self.closed, self.on_crash = True, _log_late_crash
        while self._timers:
            self._timers.pop().dispose()
        for task in self._tasks:
            task.cancel()

    async def wait_closed(self, deadline_s: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=deadline_s)

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.on_crash(error)
