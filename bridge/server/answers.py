"""What all the routes of `/api` answer with."""

from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import web

PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def answer(body: Any, status: int = 200) -> web.Response:
    encoded = msgspec.json.encode(body)
    return web.Response(
        body=encoded, status=status, content_type="application/json", headers=PRIVATE
    )


def error(status: int, message: str, **more: Any) -> web.Response:
    return answer({"error": message.encode(errors="replace").decode(), **more}, status)


async def refused_socket(request: web.Request, reason: str) -> web.WebSocketResponse:
    """Opens the WebSocket only to say why not, as a page cannot see an upgrade's HTTP status."""
    socket = web.WebSocketResponse(timeout=1)
    await socket.prepare(request)
    await socket.send_json({"type": "refused", "reason": reason})
    await socket.close()
    return socket


def filled_in(query: Mapping[str, str]) -> dict[str, str]:
    """A form sends its empty fields too."""
    return {key: text for key, text in query.items() if text}
