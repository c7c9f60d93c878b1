"""The event loop of a bridge process."""

import socket
from typing import Any

import uvloop

from bridge.wire.resolver import is_literal


class Loop(uvloop.Loop):
    """Never makes a literal address wait behind name look-ups, such as a Python tool's.

    uvloop passes each address that it connects to through its resolver's two threads. It skips
    them for a literal only if the socket's type is given, and its own `sock_connect` gives none.
    """

    async def getaddrinfo(self, host: Any, port: Any, **options: int) -> list[Any]:
        if options.get("type") or not (isinstance(host, str) and is_literal(host)):
            return await super().getaddrinfo(host, port, **options)
        found = []
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            found += await super().getaddrinfo(host, port, **options | {"type": kind})
        return found
