"""Gives a client the answer that another process made for it."""

import asyncio

from aiohttp import web
from multidict import CIMultiDict

from bridge.carriers.base.peers import Unreachable
from bridge.fleet.link import Answer
from bridge.legs.schedule import timeout

_MAX_HELD_BYTES = 64 << 10
_WRITE_DEADLINE_S = 600  # a player that is paused reads nothing
_LOOK_AT_CLIENT_EVERY_S = 1
_HOP_BY_HOP = ("Connection", "Keep-Alive", "Transfer-Encoding")


def is_short(request: web.Request, answer: Answer) -> bool:
    """Whether to read it whole, so that the client gets nothing from a peer that dies meanwhile."""
    if request.method == "HEAD" or "Transfer-Encoding" in answer.headers:
        return False
    return int(answer.headers.get("Content-Length", 0)) <= _MAX_HELD_BYTES


async def whole(answer: Answer) -> web.Response:
    return web.Response(status=answer.status, headers=_headers(answer), body=await answer.read())


async def streamed(request: web.Request, answer: Answer) -> web.StreamResponse:
    response = web.StreamResponse(status=answer.status, headers=_headers(answer))
    try:
        await response.prepare(request)
        while piece := await _next_piece(request, answer):
            async with timeout(_WRITE_DEADLINE_S):
                await response.write(piece)
    except Unreachable, OSError:
        if request.transport:  # so that a truncated download does not look complete
            request.transport.abort()
    return response


async def _next_piece(request: web.Request, answer: Answer) -> bytes:
    """aiohttp does not tell a handler that its client has left."""
    while request.transport:
        try:
            return await asyncio.wait_for(answer.read_some(), _LOOK_AT_CLIENT_EVERY_S)
        except TimeoutError:
            continue
    return b""


def _headers(answer: Answer) -> CIMultiDict[str]:
    headers = CIMultiDict(answer.headers)
    for name in _HOP_BY_HOP:
        headers.popall(name, None)
    return headers
