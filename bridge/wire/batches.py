"""Reads many sockets in one go, as waking up for each frame costs more than handling it."""

import asyncio
import contextlib
import select
import time
from collections.abc import Callable
from functools import cached_property

POLL_EVERY_S = 0.003  # the most that this adds to a delay
MIN_SOCKETS = 20  # with fewer, frames come less often than that, and each is read at once


class BatchReader:
    """Calls each socket's reader when it has data: at once, or when busy every `POLL_EVERY_S`."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        watch: Callable[[int, Callable[[], None]], None],
        unwatch: Callable[[int], object],
    ) -> None:
        self._loop, self._watch, self._unwatch = loop, watch, unwatch
        self._readers: dict[int, Callable[[], object]] = {}
        self._is_watched = self._is_polled = False

    @cached_property
    def _epoll(self) -> select.epoll:
        return select.epoll()  # `selectors` would cost as much again for each frame

    def add(self, fd: int, reader: Callable[[], object]) -> None:
        self._epoll.register(fd, select.EPOLLIN)
        self._readers[fd] = reader
        if not (self._is_watched or self._is_polled):
            self._plan()

    def remove(self, fd: int) -> bool:
        if was_there := self._readers.pop(fd, None) is not None:
            with contextlib.suppress(OSError):  # closing it has done that
                self._epoll.unregister(fd)
        return was_there

    def close(self) -> None:
        self._readers.clear()
        if self._is_watched or self._is_polled:
            self._epoll.close()

    def _plan(self) -> None:
        self._is_polled = len(self._readers) >= MIN_SOCKETS
        if self._is_polled:
            self._loop.call_later(POLL_EVERY_S, self._read)
        if self._is_watched is self._is_polled:
            self._is_watched = not self._is_polled
            if self._is_watched:
                self._watch(self._epoll.fileno(), self._read)
            else:
                self._unwatch(self._epoll.fileno())

    def _read(self) -> None:
        """It reads again while there is more, since a reader may take one datagram at a time."""
        self._plan()
        readers, until = self._readers, time.monotonic() + POLL_EVERY_S
        while ready := self._epoll.poll(0):
            for fd, _ in ready:
                if reader := readers.get(fd):
                    reader()
            if not self._is_polled or time.monotonic() > until:
                return
