"""The routes of `/api` that act on a live call."""

from collections.abc import Sequence

from aiohttp import web

from bridge.fleet.fleet import Fleet
from bridge.legs.facts import EndReason
from bridge.records import dial_reading, reading
from bridge.records.dial_queue import call_id as call_id_of
from bridge.records.schema import Row
from bridge.records.service import RecordService
from bridge.server.answers import error
from bridge.server.dial_api import DialApi
from bridge.server.guard import guarded
from bridge.switchboard import Switchboard
from bridge.switchboard.dialler import Dialler


class LiveApi:
    def __init__(
        self, switchboard: Switchboard, dialler: Dialler, records: RecordService, fleet: Fleet
    ) -> None:
        self._switchboard, self._dialler, self._fleet = switchboard, dialler, fleet
        self._records, self._database = records, records.database
        self._dials = DialApi(switchboard, dialler, records.database)

    def routes(self) -> Sequence[web.RouteDef]:
        return guarded([("POST", "/api/calls/{id}/hangup", self._hang_up)], self._switchboard)

    async def _hang_up(self, request: web.Request) -> web.Response:
        call_id, node = request.match_info["id"], None
        if call_id not in self._switchboard.calls:
            if (await self._dials.cancel(dial_reading.has_id(call_id)))["cancelled"]:
                return web.Response(status=204)
            await self._dialler.catch_up()  # it may have been claimed just now
            dial = await self._database.read(dial_reading.stored, call_id)
            if dial and dial.state == "calling":
                call_id, node = call_id_of(dial.id, dial.attempts), dial.node
        if call := self._switchboard.calls.get(call_id):
            call.end(EndReason.OPERATOR_HUNG_UP)
            return web.Response(status=204)
        if (row := await self._stored(request)) and row["state"] in ("ringing", "live"):
            node = row["node"]
        if node:
            return error(409, f"This call is on node {node}; send the request there.")
        return error(404, "No such call is live.")

    async def _stored(self, request: web.Request) -> Row | None:
        await self._records.catch_up()
        return await self._database.read(reading.stored, request.match_info["id"])
