"""Serves a mind over the Realtime protocol."""

import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import WSMsgType, web

from bridge.echo.mind import Mind
from bridge.echo.session import Session

PATH = "/v1/realtime"


@contextlib.asynccontextmanager
async def serving(mind: Mind, host: str = "127.0.0.1", port: int = 0) -> AsyncIterator[str]:
    """Yields the URL. There is no key, so keep it on loopback or a private network."""

    async def converse(request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(compress=False, heartbeat=30)
        await socket.prepare(request)

        async def send(event: dict[str, Any]) -> None:
            with contextlib.suppress(ConnectionError):
                await socket.send_json(event)

        session = Session(mind, send)
        try:
            await session.start()
            async for message in socket:
                await session.handle(
                    _parsed(message.data) if message.type is WSMsgType.TEXT else {}
                )
        finally:
            await session.cancel_response()
        return socket

    app = web.Application()
    app.router.add_get(PATH, converse)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield f"ws://{host}:{runner.addresses[0][1]}{PATH}"
    finally:
        await runner.cleanup()


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return {}
