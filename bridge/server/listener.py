"""The HTTP server around the routes."""

import asyncio
import socket
from collections.abc import Iterable
from contextlib import AsyncExitStack

from aiohttp import web

from bridge.config.tables import Server
from bridge.fleet.fleet import Fleet
from bridge.server.connections import MAX_BODY_BYTES, Connections

BACKLOG = 1024


async def listen(
    routes: Iterable[web.RouteDef],
    server: Server,
    fleet: Fleet,
    stack: AsyncExitStack,
    bound: socket.socket | None = None,
) -> int:
    """Serve until the stack closes, on that socket if there is one. Returns the port."""
    connections, loop = Connections(), asyncio.get_running_loop()
    middlewares = [connections.middleware, fleet.middleware]
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=middlewares)
    app.add_routes([*routes, *fleet.routes()])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
    await runner.setup()
    stack.callback(connections.close_all)
    stack.push_async_callback(runner.cleanup)
    new_handler = runner.server
    assert new_handler is not None

    def accept() -> web.RequestHandler:
        return connections.watch(new_handler())

    if bound:
        listener = await loop.create_server(accept, sock=bound, backlog=BACKLOG)
    else:
        listener = await loop.create_server(accept, server.host, server.port, backlog=BACKLOG)
    stack.callback(listener.close)
    port: int = listener.sockets[0].getsockname()[1]
    stack.push_async_callback(fleet.stop)
    fleet.start(port, accept)
    return port
