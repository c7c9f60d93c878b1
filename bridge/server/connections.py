"""Bounds on HTTP connections, which anybody can open."""

import asyncio
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from bridge.legs.schedule import Timer

MAX_WAITING = 1000
REQUEST_DEADLINE_S = 10  # for the whole of a connection's first request
KEEP_ALIVE_S = 75  # longer than balancers keep a connection, so that they close it and we do not
MAX_BODY_BYTES = 64 * 1024


class Connections:
    """Closes those that send no request in time, and the oldest if too many are waiting."""

    def __init__(self) -> None:
        self._waiting: dict[web.RequestHandler, Timer] = {}

    def watch(self, connection: web.RequestHandler, deadline_s: float = 0) -> web.RequestHandler:
        if len(self._waiting) >= MAX_WAITING:
            self._close(next(iter(self._waiting)))
        timer = Timer(asyncio.get_running_loop(), partial(self._close, connection))
        timer.start(deadline_s or REQUEST_DEADLINE_S)
        self._waiting[connection] = timer
        return connection

    def close_all(self) -> None:
        for connection in list(self._waiting):
            self._close(connection)

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = request.protocol
        try:
            await request.read()
        except ConnectionError, web.RequestPayloadError:
            raise web.HTTPBadRequest(text="The body is incomplete or malformed.") from None
        if timer := self._waiting.pop(connection, None):
            timer.dispose()
        try:
            return await handler(request)
        finally:
            if connection.transport and not connection.transport.is_closing():
                self.watch(connection, KEEP_ALIVE_S)

    def _close(self, connection: web.RequestHandler) -> None:
        self._waiting.pop(connection).dispose()
        if connection.transport:
            connection.transport.abort()
