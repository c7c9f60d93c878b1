"""Timers, timeouts and tasks that neither outlive their owner nor fail unseen.

After a process has been frozen or starved, its deadlines are all due at once, while the answers
that they wait for lie unread in its sockets. So a timer that fires late first allows a grace.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import structlog

_LATE_S = 0.25
_MAX_GRACE_S = 2.0
_MAX_GRACES = 3  # reading the backlog can make the grace itself end late

log = structlog.get_logger()


def _log_crash(error: BaseException) -> None:
    log.error("background work crashed", exc_info=error)


class Timer:
    """A one-shot timer that can be restarted. Without `allows_grace` it fires as soon as it can."""

    __slots__ = (
        "_allows_grace",
        "_callback",
        "_due_at",
        "_handle",
        "_loop",
        "_on_crash",
        "was_late",
    )

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        callback: Callable[[], object],
        on_crash: Callable[[BaseException], None] = _log_crash,
        *,
        allows_grace: bool = True,
    ) -> None:
        self._loop, self._on_crash, self._allows_grace = loop, on_crash, allows_grace
        self._callback: Callable[[], object] | None = callback
        self._handle: asyncio.TimerHandle | None = None
        self._due_at = 0.0
        self.was_late = False  # it has allowed a grace since it was started

    @property
    def running(self) -> bool:
        return self._handle is not None

    def start(self, delay_s: float) -> None:
        self.stop()
        self.was_late = False
        if self._callback is not None:
            self._arm(max(0, delay_s), _MAX_GRACES if self._allows_grace else 0)

    def stop(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
            self._handle = None

    def dispose(self) -> None:
        """Stop for good, and let go of the owner so that it can be freed at once."""
        self.stop()
        self._callback, self._on_crash = None, _log_crash

    def _arm(self, delay_s: float, graces_left: int) -> None:
        self._due_at = self._loop.time() + delay_s
        # Rounded up, since a loop that counts whole milliseconds would otherwise fire early.
        self._handle = self._loop.call_later(delay_s + 0.001, self._fire, graces_left)

    def _fire(self, graces_left: int) -> None:
        self._handle = None
        if graces_left and (late_s := self._loop.time() - self._due_at) > _LATE_S:
            self.was_late = True
            self._arm(min(late_s, _MAX_GRACE_S), graces_left - 1)
        elif self._callback is not None:
            try:
                self._callback()
            except Exception as error:
                self._on_crash(error)


@asynccontextmanager
async def timeout(delay_s: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, with a timer's grace."""
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(None) as deadline:
        timer = Timer(loop, lambda: deadline.reschedule(loop.time()))
        timer.start(delay_s)
        try:
            yield
        finally:
            timer.dispose()


async def sleep(delay_s: float) -> None:
    """Like `asyncio.sleep`, with a timer's grace."""
    is_due = asyncio.Event()
    timer = Timer(asyncio.get_running_loop(), is_due.set)
    timer.start(delay_s)
    try:
        await is_due.wait()
    finally:
        timer.dispose()


class Schedule:
    """The timers and tasks of one owner, such as a call. `close` ends them all."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        on_crash: Callable[[BaseException], None] = _log_crash,
    ) -> None:
        self.loop = loop
        self.on_crash: Callable[[BaseException], None] = on_crash
        self.now = loop.time
        self.closed = False
        self._timers: list[Timer] = []
        self._tasks: set[asyncio.Task[Any]] = set()

    def timer(self, callback: Callable[[], object], *, allows_grace: bool = True) -> Timer:
        timer = Timer(self.loop, callback, self.on_crash, allows_grace=allows_grace)
        if self.closed:
            timer.dispose()
        else:
            self._timers.append(timer)
        return timer

    def spawn[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        if self.closed:
            task.cancel()
        return task

    def close(self) -> None:
        """Stop everything, and let go of the owner so that it can be freed at once."""
        self.closed, self.on_crash = True, _log_crash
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
