"""Questions and answers between the supervisor and one worker."""

import asyncio
import contextlib
import itertools
import pickle
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Self

import structlog

from bridge.config import ConfigError
from bridge.server import StartError

_LENGTH_BYTES = 8

Handlers = Mapping[str, Callable[..., Awaitable[Any]]]

log = structlog.get_logger()


class Gone(Exception):
    """The other process has ended."""


class Rpc:
    """Either end may `ask` for one of the other's handlers, which runs in a task of its own.

    A handler's failure is raised in the asker as `StartError`. Messages are pickled, which is safe
    on a socket pair that only these two processes have. The asker sets the deadline.
    """

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handlers: Handlers
    ) -> None:
        self._reader, self._writer, self._handlers = reader, writer, handlers
        self._ids = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._reading = asyncio.create_task(self._read())

    @classmethod
    async def over(cls, end: socket.socket, handlers: Handlers) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end), handlers)

    async def ask(self, handler: str, *arguments: Any) -> Any:
        with contextlib.suppress(OSError):
            await self._writer.drain()  # first, so that nothing piles up for a stopped process
        if self._writer.is_closing():
            raise Gone
        number = next(self._ids)
        self._asked[number] = answer = asyncio.get_running_loop().create_future()
        try:
            self._send(number, handler, arguments)
            result = await answer
        finally:
            del self._asked[number]
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self._writer.close()
        for task in (self._reading, *self._answering):
            task.cancel()
        for number in self._asked:
            self._settle(number, Gone())

    def _send(self, number: int, handler: str | None, content: Any) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps((number, handler, content))
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def _read(self) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                number, handler, content = pickle.loads(await self._reader.readexactly(length))
                if handler is None:
                    self._settle(number, content)
                else:
                    task = asyncio.create_task(self._answer(number, handler, content))
                    self._answering.add(task)
                    task.add_done_callback(self._answering.discard)
        self.close()

    def _settle(self, number: int, result: Any) -> None:
        if (answer := self._asked.get(number)) and not answer.done():
            answer.set_result(result)

    async def _answer(self, number: int, handler: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = await self._handlers[handler](*arguments)
        except (ConfigError, StartError) as error:
            result = StartError(str(error))
        except Exception as error:  # its text could quote a secret
            log.error("a request between processes crashed", request=handler, exc_info=error)
            result = StartError(f"{handler} raised {type(error).__name__}")
        self._send(number, None, result)
