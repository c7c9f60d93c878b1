"""Runs plain Python tools off the event loop, so that one which hangs harms no other."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from bridge.legs.tools import ToolError
from bridge.tools.importing import Function
from bridge.tools.settings import ToolSettings

MAX_THREADS = 64  # for each tool


class ToolThreads:
    """The threads of one tool. A call waits for a free one, and cancelling it stops only the wait.

    A thread that runs past its deadline counts as hung until it returns. They are daemons, unlike
    an executor's, so the process can exit without them.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._free = asyncio.Semaphore(MAX_THREADS)
        self._deadlines: dict[asyncio.Event, float] = {}

    @property
    def hung_count(self) -> int:
        now = time.monotonic()
        return sum(deadline < now for deadline in self._deadlines.values())

    async def run(self, work: Callable[[], Any], timeout_s: float) -> Any:
        if self.hung_count == MAX_THREADS:
            raise ToolError("The tool is out of order, and was not run.")
        await self._free.acquire()
        loop, finished = asyncio.get_running_loop(), asyncio.Event()
        results: list[Any] = []
        errors: list[BaseException] = []

        def in_thread() -> None:
            try:
                results.append(work())
            except BaseException as error:
                errors.append(error)
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._on_finished, finished)

        self._deadlines[finished] = time.monotonic() + timeout_s
        try:
            threading.Thread(target=in_thread, name=f"tool {self._name}", daemon=True).start()
        except RuntimeError:  # the system allows no more threads
            self._on_finished(finished)
            raise
        await finished.wait()
        if errors:
            raise errors.pop()  # left in the list, it would form a cycle with its traceback
        return results.pop()

    def _on_finished(self, finished: asyncio.Event) -> None:
        del self._deadlines[finished]
        self._free.release()
        finished.set()


@cache
def threads_of(name: str, function: Function) -> ToolThreads:
    """One for the process: hung threads outlive a reload, and agents may share a tool."""
    return ToolThreads(name)


def health(tools: Iterable[ToolSettings]) -> str:
    """Either "ok", or which of these tools have hung threads."""
    counts = {(t.name, threads_of(t.name, t.function).hung_count) for t in tools if t.function}
    hung = [f"{name} ({count} of {MAX_THREADS} threads)" for name, count in sorted(counts) if count]
    return f"hung past timeout_s: {', '.join(hung)}" if hung else "ok"
