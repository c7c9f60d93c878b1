"""The event loop of a bridge process."""

import asyncio
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import uvloop

from bridge.wire.batches import BatchReader
from bridge.wire.resolver import is_literal


class Loop(uvloop.Loop):
    """uvloop, with the sockets that carry audio read in batches."""

    def __init__(self) -> None:
        super().__init__()
        self._readers: dict[int, Callable[[], object]] = {}  # that uvloop itself watches
        self._batches = BatchReader(self, super().add_reader, super().remove_reader)

    def add_reader(self, fd: Any, callback: Callable[..., Any], *args: Any) -> None:  # type: ignore[override]
        self._batches.remove(number := _number_of(fd))
        super().add_reader(fd, callback, *args)
        self._readers[number] = partial(callback, *args) if args else callback

    def remove_reader(self, fd: Any) -> bool:  # type: ignore[override]
        self._readers.pop(number := _number_of(fd), None)
        return self._batches.remove(number) or bool(super().remove_reader(fd))

    def read_in_batches(self, fd: int) -> None:
        if callback := self._readers.get(fd):
            self.remove_reader(fd)
            self._batches.add(fd, callback)

    def close(self) -> None:
        super().close()
        self._batches.close()

    async def getaddrinfo(self, host: Any, port: Any, **options: int) -> list[Any]:
        """A literal address never waits behind name look-ups, such as a Python tool's.

        uvloop passes each address that it connects to through its resolver's two threads. It skips
        them for a literal only if the socket's type is given, and its `sock_connect` gives none.
        """
        if options.get("type") or not (isinstance(host, str) and is_literal(host)):
            return await super().getaddrinfo(host, port, **options)
        found = []
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            found += await super().getaddrinfo(host, port, **options | {"type": kind})
        return found


def read_in_batches(fd: int) -> None:
    """For a socket that carries audio, and has its reader. It holds until that is removed."""
    if sys.platform == "linux" and isinstance(loop := asyncio.get_running_loop(), Loop):
        loop.read_in_batches(fd)


def _number_of(fd: Any) -> int:
    number: int = fd if isinstance(fd, int) else fd.fileno()
    return number
