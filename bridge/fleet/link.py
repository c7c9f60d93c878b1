"""A connection to another process, which has just shown that it runs. It carries one request."""

import asyncio
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import ClientError
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError, RawResponseMessage
from aiohttp.streams import StreamReader

from bridge.carriers.base.peers import Unreachable

_MAX_HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class Link:
    connection: socket.socket
    secret: bytes  # seals the request

    @property
    def is_sibling(self) -> bool:
        return self.connection.family == socket.AF_UNIX


async def exchange(connection: socket.socket, request: bytes) -> bytes:
    """Send it, and read at least the answer's head. The caller sets the deadline."""
    loop, received = asyncio.get_running_loop(), b""
    await loop.sock_sendall(connection, request)
    while b"\r\n\r\n" not in received:
        more = await loop.sock_recv(connection, _MAX_HEAD_BYTES)
        if not more or len(received) > _MAX_HEAD_BYTES:
            raise ConnectionError("it did not answer")
        received += more
    return received


class Answer:
    """A peer's response. Iterating gives its body as it comes, or raises `Unreachable`."""

    def __init__(
        self, protocol: ResponseHandler, head: RawResponseMessage, body: StreamReader
    ) -> None:
        self.status, self.headers = head.code, head.headers
        self._protocol, self._body = protocol, body

    @classmethod
    async def parse(cls, connection: socket.socket, received: bytes, method: str) -> Answer:
        """Takes the connection over, with what `exchange` has read from it."""
        loop = asyncio.get_running_loop()
        protocol = ResponseHandler(loop)
        protocol.set_response_params(skip_payload=method == "HEAD", auto_decompress=False)
        protocol.data_received(received)
        try:
            head, body = await protocol.read()
        except HttpProcessingError:
            raise ConnectionError("its answer is malformed") from None
        await loop.create_connection(lambda: protocol, sock=connection)
        return cls(protocol, head, body)

    async def read(self) -> bytes:
        return b"".join([piece async for piece in self])

    async def read_some(self) -> bytes:
        """Empty at the end."""
        try:
            return await self._body.readany()
        except ClientError, HttpProcessingError:
            raise Unreachable(is_known=True) from None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while piece := await self.read_some():
            yield piece

    def close(self) -> None:
        self._protocol.abort()
