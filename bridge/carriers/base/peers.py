"""How a request reaches the process that has its call."""

from typing import Protocol

from aiohttp import web

from bridge.legs.machine import process_name
from bridge.wire.websocket import WebSocket


class Unreachable(Exception):
    """That process did not take the request, so this one still has to answer it."""

    def __init__(self, *, is_known: bool) -> None:
        super().__init__()
        self.is_known = is_known  # known to be gone; else it may be a node with other records


class Peers(Protocol):
    """The other workers of this node, and the nodes that share its records."""

    @property
    def name(self) -> str:
        """This process's."""

    async def pass_on(self, request: web.Request, process: str) -> web.StreamResponse:
        """Have that process answer the request, even an upgrade. Raises `Unreachable`.

        A request never returns to a process that passed it on, so look for the call here first.
        """

    async def place(self, request: web.Request, key: str = "") -> web.StreamResponse | None:
        """Have the least loaded worker take a call that this one lacks. None: take it here.

        Requests with one `key` all go to the process that took the first, on whichever node.
        """

    async def claim(self, key: str) -> None:
        """From now on, `find` leads here."""

    async def find(self, request: web.Request, key: str) -> web.StreamResponse | None:
        """Have the process with that key answer. None if it is this one, gone or unknown."""

    async def follow(self, request: web.Request, key: str, client: WebSocket) -> bool:
        """Like `find`, for a WebSocket that is accepted already: connects `client` to there."""


def owner_in(request: web.Request) -> str:
    """The process that made a stream's or a callback's URL. Each token begins with its worker."""
    worker = request.match_info["token"].partition("-")[0]
    is_number = worker.isascii() and worker.isdigit() and len(worker) < 5
    return process_name(request.match_info["node"], int(worker) if is_number else 0)
