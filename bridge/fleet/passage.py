"""A request on its way between processes: its bytes, and the one header that is added to it."""

import hmac
from collections.abc import Awaitable, Callable, Iterable
from enum import StrEnum

import msgspec
from aiohttp import web
from cachetools import TTLCache

HEADER = "Callbridge-Peer"
_MAX_EXPECTED = 4096
_EXPECTED_FOR_S = 30
# The body has been read and decoded already, so what describes its transport is written anew.
_REWRITTEN = {
    *(b"content-length", b"content-encoding", b"transfer-encoding", b"expect"),
    HEADER.lower().encode(),
}


class Purpose(StrEnum):
    """Why a request was passed to this process."""

    ANSWER = "answer"  # its URL or its call's record names this process
    FIND = "find"  # this process had a call with its id, though it may be a new one
    PLACE = "place"  # this process was chosen for its call, and is not to choose another
    HELLO = "hello"  # another node wants a connection to this process


class Passage(msgspec.Struct):
    """What has happened to a request so far."""

    via: list[str] = []  # the processes that have passed it on
    without_call: list[str] = []  # those that are dead, or have said that they lack its call
    purpose: Purpose = Purpose.ANSWER


_PASSAGE = web.RequestKey("passage", Passage)


def passage_of(request: web.Request) -> Passage:
    if _PASSAGE not in request:
        request[_PASSAGE] = Passage()
    return request[_PASSAGE]


def for_peers(path: str, answer: Callable[[bytes], Awaitable[bytes]]) -> web.RouteDef:
    """A route that only the bridge's own processes have."""

    async def handle(request: web.Request) -> web.Response:
        if not passage_of(request).via:
            raise web.HTTPNotFound
        return web.Response(body=await answer(await request.read()))

    return web.post(path, handle)


def sealed(passage: Passage, secret: bytes) -> str:
    """The header's value. It is good for one request, on the connection that has that secret."""
    text = msgspec.json.encode(passage)
    return f"{hmac.digest(secret, text, 'sha256').hex()} {text.decode()}"


def encode(
    method: str, target: str, headers: Iterable[tuple[bytes, bytes]], body: bytes, seal: str
) -> bytes:
    lines = [f"{method} {target} HTTP/1.1".encode(errors="surrogateescape")]
    lines += [b"%b: %b" % (name, text) for name, text in headers if name.lower() not in _REWRITTEN]
    if body or method not in ("GET", "HEAD"):
        lines.append(b"Content-Length: %d" % len(body))
    return b"\r\n".join([*lines, f"{HEADER}: {seal}".encode(), b"", body])


class Gate:
    """Lets a request through as a peer's only if it is sealed with its connection's secret."""

    def __init__(self) -> None:
        self._secrets: TTLCache[web.RequestHandler, bytes] = TTLCache(
            _MAX_EXPECTED, _EXPECTED_FOR_S
        )

    def expect(self, connection: web.RequestHandler, secret: bytes) -> None:
        self._secrets[connection] = secret

    def check(self, request: web.Request) -> None:
        secret = self._secrets.pop(request.protocol, None)
        if (seal := request.headers.get(HEADER)) is None:
            return
        given, _, text = seal.encode(errors="replace").partition(b" ")
        expected = hmac.digest(secret or b"", text, "sha256").hex().encode()
        if not (secret and hmac.compare_digest(given, expected)):
            raise web.HTTPForbidden(text=f"Only the bridge's own processes may send {HEADER}.")
        request[_PASSAGE] = msgspec.json.decode(text, type=Passage)
