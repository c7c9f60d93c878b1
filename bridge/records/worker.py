"""A thread for work that blocks, and may block for good."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from bridge.legs.schedule import timeout

_MAX_WAITING_JOBS = 256
_SLICE_S = 0.001


def throttled[T](items: Iterable[T]) -> Iterator[T]:
    """For a thread's long loops: after a millisecond or more of work, rest for as long.

    Otherwise the event loop waits a whole switch interval for the GIL after each system call.
    """
    began = time.thread_time()
    for item in items:
        if (worked_s := time.thread_time() - began) > _SLICE_S:
            time.sleep(worked_s)
            began = time.thread_time()
        yield item


class Worker:
    """Runs jobs in order. Unlike an executor's, its thread cannot keep the process from exiting."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)

    async def run[T](self, job: Callable[[], T], deadline_s: float) -> T:
        """Raises `TimeoutError` when it is late. A job that had begun by then may still finish."""
        if self._jobs.qsize() >= _MAX_WAITING_JOBS:
            raise TimeoutError
        if self._thread.ident is None:
            self._thread.start()
        result: Future[T] = Future()
        self._jobs.put((result, job))
        async with timeout(deadline_s):
            return await asyncio.wrap_future(result)

    def stop(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for result, job in iter(self._jobs.get, None):
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(job())
                except Exception as error:
                    result.set_exception(error)
            del result, job
