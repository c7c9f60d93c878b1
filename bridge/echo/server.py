"""Serves a responder over the Realtime protocol."""

import contextlib
import hmac
import socket
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import WSMsgType, web
from yarl import URL

from bridge.echo.responder import Responder
from bridge.echo.session import Session

PATH = "/v1/realtime"


@contextlib.asynccontextmanager
async def serving(
    responder: Responder, listener: socket.socket | None = None, key: str = ""
) -> AsyncIterator[str]:
    """Yields the URL. With a key, clients must give it as a Bearer token."""
    listener = listener or socket.create_server(("127.0.0.1", 0))

    async def converse(request: web.Request) -> web.WebSocketResponse:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if key and not hmac.compare_digest(offered, f"Bearer {key}".encode()):
            raise web.HTTPUnauthorized
        client = web.WebSocketResponse(compress=False, heartbeat=30)
        await client.prepare(request)

        async def send(event: dict[str, Any]) -> None:
            with contextlib.suppress(ConnectionError):
                await client.send_json(event)

        session = Session(responder, send)
        try:
            await session.start()
            async for message in client:
                await session.handle(message.data if message.type is WSMsgType.TEXT else "")
        finally:
            await session.close()
        return client

    app = web.Application()
    app.router.add_get(PATH, converse)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield url_of(listener)
    finally:
        await runner.cleanup()


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return str(URL.build(scheme="ws", host=host, port=port, path=PATH))
