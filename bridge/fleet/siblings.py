"""The Unix sockets on which the workers of one node reach each other.

The worker that accepts sends a secret. The other sends one byte, and then a sealed request. If that
byte carries a descriptor, the request is answered there, and else on the Unix socket itself.
"""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path

from aiohttp import web

from bridge.fleet.link import Link
from bridge.fleet.passage import Gate
from bridge.legs.schedule import timeout
from bridge.wire.accepting import accept

_SECRET_BYTES = 16
_REQUEST_DEADLINE_S = 5


async def connect(path: Path) -> Link:
    """Raises `OSError`. The caller sets the deadline."""
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(False)
        connection.connect(str(path))  # never waits: it fails if the backlog is full
        if not (secret := await loop.sock_recv(connection, _SECRET_BYTES)):
            raise ConnectionError("it did not answer")
        on_failure.pop_all()
    return Link(connection, secret)


def begin(link: Link, client: int | None = None) -> None:
    """Say where the request is to be answered: on the link, or on that descriptor."""
    if client is None:
        link.connection.send(b"\0")
    else:
        socket.send_fds(link.connection, [b"\0"], [client])


def as_tcp(link: Link) -> socket.socket:
    """A TCP connection that the link's secret is good for, since picows takes no other kind."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours = socket.socket()
        ours.connect(server.getsockname())  # the kernel alone answers this, so it does not wait
        theirs, address = server.accept()
    with contextlib.ExitStack() as on_failure, theirs:
        on_failure.enter_context(ours).setblocking(False)
        if address != ours.getsockname():
            raise ConnectionError("another program connected first")
        begin(link, theirs.fileno())
        link.connection.close()
        on_failure.pop_all()
    return ours


class SiblingListener:
    """Gives what the other workers send to this worker's HTTP server."""

    def __init__(
        self, path: Path, gate: Gate, new_handler: Callable[[], web.RequestHandler]
    ) -> None:
        self._gate, self._new_handler, self._loop = gate, new_handler, asyncio.get_running_loop()
        path.unlink(missing_ok=True)  # a dead worker's
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX, backlog=1024)
        self._listener.setblocking(False)

    async def serve(self) -> None:
        with self._listener:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    tasks.create_task(self._take(await accept(self._listener)), eager_start=True)

    async def _take(self, connection: socket.socket) -> None:
        secret, request = secrets.token_bytes(_SECRET_BYTES), b""

        def handler_with_secret() -> web.RequestHandler:
            handler = self._new_handler()
            self._gate.expect(handler, secret)
            handler.data_received(request)
            return handler

        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            client = opened.enter_context(connection)
            async with timeout(_REQUEST_DEADLINE_S):
                connection.send(secret)
                await self._until_readable(connection)
                first, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                    client = opened.enter_context(socket.socket(fileno=descriptor))
                    while more := await self._loop.sock_recv(connection, 1 << 16):
                        request += more
            if first:  # else it only asked whether this worker runs
                taken = socket.socket(fileno=client.detach())
                await self._loop.connect_accepted_socket(handler_with_secret, taken)

    async def _until_readable(self, connection: socket.socket) -> None:
        is_readable = asyncio.Event()
        self._loop.add_reader(connection.fileno(), is_readable.set)
        try:
            await is_readable.wait()
        finally:
            self._loop.remove_reader(connection.fileno())
