"""`/api/events`: what happens on the calls of the whole fleet, as server-sent events."""

import asyncio
import contextlib

from aiohttp import web
from yarl import URL

from bridge.carriers.base.peers import Unreachable
from bridge.fleet.fleet import Fleet
from bridge.legs.schedule import timeout
from bridge.records.feed import MAX_UNREAD_BYTES, Feed, Reader
from bridge.server.answers import PRIVATE, error

MAX_READERS = 100  # of each process, where a reader at any other process is one too
WRITE_DEADLINE_S = 30
_KEEP_ALIVE_S = 5  # less than any proxy waits
_LOOK_FOR_PEERS_S = 0.25
_HEADERS = PRIVATE | {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}


class EventStream:
    """Merges this process's feed with those of its peers. A slow reader is cut off."""

    def __init__(self, feed: Feed, fleet: Fleet) -> None:
        self._feed, self._fleet = feed, fleet

    async def serve(self, request: web.Request, login: dict[str, str]) -> web.StreamResponse:
        if unknown := request.query.keys() - {"call"}:
            return error(400, f"{min(unknown)[:40]}: is not a parameter; there is only call")
        if len(self._feed.readers) >= MAX_READERS:
            return error(503, f"{MAX_READERS} clients are reading events already.")
        reader, response = Reader(request.query.get("call")), web.StreamResponse(headers=_HEADERS)
        self._feed.readers.add(reader)
        merging = asyncio.create_task(self._merge_peers(request, login, reader))
        try:
            with contextlib.suppress(ConnectionError, TimeoutError):
                await response.prepare(request)
                await self._write(response, reader)
            if request.transport and not reader.is_closed:
                request.transport.abort()  # so that it does not look as if nothing was missed
        finally:
            self._feed.readers.discard(reader)
            merging.cancel()
        return response

    async def _write(self, response: web.StreamResponse, reader: Reader) -> None:
        events, is_last = b"", False
        while True:
            async with timeout(WRITE_DEADLINE_S):
                await response.write(events or b":\n\n")
            if reader.is_cut_off or is_last:
                return
            events = b""
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_KEEP_ALIVE_S):
                    events = await reader.take()
                    is_last = reader.is_closed

    async def _merge_peers(self, request: web.Request, login: dict[str, str], into: Reader) -> None:
        if self._fleet.is_from_peer(request):
            return
        path, following = str(URL("/api/events") % request.query), dict[str, asyncio.Task[None]]()
        async with asyncio.TaskGroup() as tasks:
            while True:
                following = {name: task for name, task in following.items() if not task.done()}
                for name in set(self._fleet.processes()) - following.keys():
                    following[name] = tasks.create_task(self._follow(name, path, login, into))
                await asyncio.sleep(_LOOK_FOR_PEERS_S)

    async def _follow(self, process: str, path: str, login: dict[str, str], into: Reader) -> None:
        """Only whole events are passed on, since those of several peers are mixed."""
        unfinished = b""
        with contextlib.suppress(Unreachable):
            async with self._fleet.ask(process, "GET", path, login) as answer:
                if answer.status != 200:
                    await asyncio.sleep(_KEEP_ALIVE_S)
                    return
                async for chunk in answer:
                    events, end, unfinished = (unfinished + chunk).rpartition(b"\n\n")
                    if events.strip(b":\n"):
                        into.add(events + end)
                    if len(unfinished) > MAX_UNREAD_BYTES:
                        return
