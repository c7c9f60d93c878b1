"""`/api`: records, agents, the phone and dials."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from operator import itemgetter

from aiohttp import web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.typedefs import Handler

from bridge.fleet.fleet import Fleet
from bridge.legs.schedule import timeout
from bridge.records import deleting, dial_reading, reading, stats
from bridge.records.backend import StoreError
from bridge.records.export import MEDIA_TYPES, export
from bridge.records.schema import Row
from bridge.records.selection import Selection
from bridge.records.service import RecordService
from bridge.server.answers import PRIVATE, answer, error, filled_in
from bridge.server.browser_line import take_call
from bridge.server.dial_api import DialApi
from bridge.server.guard import guarded
from bridge.server.peer_api import PeerApi
from bridge.switchboard import Switchboard
from bridge.switchboard.dialler import Dialler

READ_DEADLINE_S = 60  # for a client to take a piece of an export
_EXPORT_REST_S = 0.001  # about as long as a piece takes, which leaves half the time to the calls
_OF_ALL_LIVE = {"state", "limit", "time_zone"}
_ONLY_PAGE: Row = {"offset": 0, "next": None, "previous": None, "pending": 0}
_NOTHING_STORED: Row = {"complete": False, "transcript": [], "events": []}
_NO_SUCH_CALL = "There is no such call."


def _selection(query: Mapping[str, str]) -> Selection:
    return Selection.model_validate(filled_in(query))


@contextlib.contextmanager
def _cut_off_on_failure(request: web.Request) -> Iterator[None]:
    """Abort the connection, so that a truncated download does not look complete."""
    try:
        yield
    except StoreError, ConnectionError, TimeoutError:
        if request.transport:
            request.transport.abort()


class _File(web.FileResponse):
    """Can be sent inside its handler. After that, the idle timeout would cut a download."""

    async def prepare(self, request: web.BaseRequest) -> AbstractStreamWriter | None:
        return None if self.prepared else await super().prepare(request)


class Api:
    """The routes of `/api`. Each needs a token, and refuses with `{"error": …}`."""

    def __init__(
        self, switchboard: Switchboard, dialler: Dialler, records: RecordService, fleet: Fleet
    ) -> None:
        self._switchboard, self._dialler, self._fleet = switchboard, dialler, fleet
        self._records, self._database = records, records.database
        self._peers = PeerApi(switchboard, fleet)
        self._dials = DialApi(switchboard, dialler, records.database)

    def routes(self) -> Sequence[web.RouteDef]:
        board = self._switchboard
        reads: list[tuple[str, str, Handler]] = [
            ("GET", "/api/calls", self._list),
            ("GET", "/api/calls/{id}", self._show),
            ("GET", "/api/calls/{id}/recording", self._recording),
            ("GET", "/api/export", self._export),
            ("GET", "/api/stats", self._stats),
        ]
        others: list[tuple[str, str, Handler]] = [
            ("GET", "/api/agents", self._agents),
            ("DELETE", "/api/calls", self._delete_party),
            ("DELETE", "/api/calls/{id}", self._delete),
            ("GET", "/api/phone", lambda request: take_call(request, board, self._fleet)),
            *self._dials.routes(),
        ]
        return [*guarded(reads, board, for_viewers=True), *guarded(others, board)]

    async def _agents(self, request: web.Request) -> web.Response:
        agents = [
            {
                "name": name,
                "model": agent.model.label,
                "numbers": agent.numbers,
                "transfers": list(agent.transfers),
            }
            for name, agent in self._switchboard.config.agents.items()
        ]
        return answer({"agents": agents})

    async def _list(self, request: web.Request) -> web.Response:
        wanted = _selection(request.query)
        only_live = wanted.state == "live" and wanted.model_fields_set <= _OF_ALL_LIVE
        is_peer = self._fleet.is_from_peer(request)
        if only_live and (is_peer or not self._records.is_current):  # hang-up must stay possible
            others = [] if is_peer else await self._peers.live_pages(wanted.limit)
            return self._with_setting(await self._live_page(wanted.limit, others))
        await self._records.catch_up()
        return self._with_setting(await reading.page(self._database, wanted))

    async def _live_page(self, limit: int, others: list[Row]) -> Row:
        """This process's calls from memory, merged with those pages."""
        own = list(reversed(self._switchboard.calls.values()))
        calls = await self._records.live_overviews(own[:limit])
        calls += [call for page in others for call in page["calls"]]
        calls.sort(key=itemgetter("started_at"), reverse=True)
        total = len(own) + sum(page["total"] for page in others)
        return {"calls": calls[:limit], "total": total} | _ONLY_PAGE

    async def _stats(self, request: web.Request) -> web.Response:
        wanted = _selection(request.query)
        await self._records.catch_up()
        return self._with_setting(await self._database.search(stats.totals, wanted))

    def _with_setting(self, body: Row) -> web.Response:
        """So that a reader can tell "no calls" from "none are kept"."""
        return answer(body | {"records_enabled": self._records.policy.settings.enabled})

    async def _show(self, request: web.Request) -> web.Response:
        call_id = request.match_info["id"]
        if not (is_peer := self._fleet.is_from_peer(request)):
            await self._records.catch_up()
        if is_peer or not self._records.is_current:
            if call := self._switchboard.calls.get(call_id):
                return answer((await self._records.live_overviews([call]))[0] | _NOTHING_STORED)
            if is_peer:
                return error(404, _NO_SUCH_CALL)
            if found := await self._peers.live_call(call_id):
                return answer(found[1])
        record = await reading.one(self._database, call_id)
        if record is None:
            await self._dialler.catch_up()
            settings = self._records.policy.settings
            record = await self._database.read(dial_reading.as_call, call_id, settings)
        return answer(record) if record else error(404, _NO_SUCH_CALL)

    async def _recording(self, request: web.Request) -> web.StreamResponse:
        row = await self._stored(request)
        if not (row and await self._database.audio.playable([row["recording"]])):
            if row and (theirs := await self._fleet.pass_to_disk(request, row["node"])) is not None:
                return theirs
            return error(404, "This call has no recording." if row else _NO_SUCH_CALL)
        path = self._database.audio.path / row["recording"]
        response = _File(path, headers=PRIVATE | {"Content-Type": "audio/wav"})
        # A player reads no faster than it plays.
        deadline_s = READ_DEADLINE_S + reading.overview(row)["duration_s"]
        with _cut_off_on_failure(request):
            await asyncio.wait_for(response.prepare(request), deadline_s)
        return response

    async def _delete(self, request: web.Request) -> web.Response:
        await self._dialler.catch_up()
        await self._records.catch_up()
        result = await deleting.delete_call(self._database, request.match_info["id"])
        if result.still_live:
            return error(409, "This call is still live; hang up first.")
        return web.Response(status=204) if result.deleted else error(404, _NO_SUCH_CALL)

    async def _delete_party(self, request: web.Request) -> web.Response:
        if list(request.query) != ["number"] or not (number := request.query["number"].strip()):
            return error(400, "Say whose calls to delete with ?number=, and nothing else.")
        await self._dialler.catch_up()
        await self._records.catch_up()
        return answer(asdict(await deleting.delete_party(self._database, number)))

    async def _export(self, request: web.Request) -> web.StreamResponse:
        query = dict(request.query)
        if (form := query.pop("format", "csv")) not in MEDIA_TYPES:
            return error(400, f"format: must be {' or '.join(MEDIA_TYPES)}")
        await self._records.catch_up()
        chunks = export(self._database, _selection(query), form)
        chunk = await anext(chunks, None)  # while a failure can still be told in the status
        response = web.StreamResponse(headers=PRIVATE)
        response.headers["Content-Type"] = f"{MEDIA_TYPES[form]}; charset=utf-8"
        response.headers["Content-Disposition"] = f'attachment; filename="calls.{form}"'
        with _cut_off_on_failure(request):
            await response.prepare(request)
            while chunk is not None:
                async with timeout(READ_DEADLINE_S):
                    await response.write(chunk)
                await asyncio.sleep(_EXPORT_REST_S)
                chunk = await anext(chunks, None)
        return response

    async def _stored(self, request: web.Request) -> Row | None:
        await self._records.catch_up()
        return await self._database.read(reading.stored, request.match_info["id"])
