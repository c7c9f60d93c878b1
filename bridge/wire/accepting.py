"""Takes connections from a listening socket, for code that needs the socket and no transport."""

import asyncio
import contextlib
import socket

_PAUSE_S = 0.1


async def accept(listener: socket.socket) -> socket.socket:
    """The next connection. It waits out any error, such as too many open files."""
    while True:
        with contextlib.suppress(OSError):
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        await asyncio.sleep(_PAUSE_S)
