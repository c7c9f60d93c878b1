"""Passes a WebSocket request from aiohttp, which has routed it, to picows.

aiohttp's own WebSocket takes each frame through a queue and a task; picows makes a plain call.
"""

import asyncio
import socket
from typing import Any

import aiofastnet
import picows
from aiohttp import web
from picows.picows import WSProtocol  # type: ignore[attr-defined]


def is_upgrade(request: web.BaseRequest) -> bool:
    # aiohttp logs a warning unless it knows one of the subprotocols.
    probe = web.WebSocketResponse(compress=False, protocols=offered_subprotocols(request))
    return probe.can_prepare(request).ok


def offered_subprotocols(request: web.BaseRequest) -> list[str]:
    return request.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()


def take_socket(request: web.BaseRequest) -> socket.socket:
    """From here on aiohttp takes the connection for lost, and the response goes nowhere."""
    assert request.transport is not None
    connection: socket.socket = request.transport.get_extra_info("socket").dup()
    request.transport.abort()
    connection.setblocking(False)
    return connection


async def pass_to_picows(
    request: web.BaseRequest, subprotocol: str, listener: picows.WSListener, **options: Any
) -> None:
    """Take the connection away from aiohttp, and have picows answer a copy of its request."""
    connection = take_socket(request)
    headers = {"Sec-WebSocket-Protocol": subprotocol} if subprotocol else None
    answer = picows.WSUpgradeResponse.create_101_response(headers)
    protocol = WSProtocol(
        host_port=None,
        ws_path=None,
        is_client_side=False,
        ws_listener_factory=lambda _: picows.WSUpgradeResponseWithListener(answer, listener),
        disconnect_on_exception=True,
        websocket_handshake_timeout=None,  # nothing is awaited from the peer
        enable_auto_ping=False,
        auto_ping_idle_timeout=0,
        auto_ping_reply_timeout=0,
        auto_ping_strategy=picows.WSAutoPingStrategy.PING_WHEN_IDLE,
        extra_headers=None,
        **options,
    )
    loop = asyncio.get_running_loop()
    await aiofastnet.connect_accepted_socket(loop, lambda: protocol, connection)
    handshake = (
        "GET / HTTP/1.1\r\nHost: bridge\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        f"Sec-WebSocket-Key: {request.headers['Sec-WebSocket-Key']}\r\n"
        "Sec-WebSocket-Version: 13\r\n\r\n"
    ).encode()
    protocol.get_buffer(-1)[: len(handshake)] = handshake
    protocol.buffer_updated(len(handshake))
