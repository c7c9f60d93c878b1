"""The routes of `/api` that act on a live call, whichever process has it."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import StringConstraints

from bridge.call.call import Call
from bridge.call.events import CallEnded, CallEvent, OperatorMessage
from bridge.call.inputs import TransferWanted
from bridge.carriers.base.peers import Unreachable
from bridge.fleet.fleet import Fleet
from bridge.legs.facts import EndReason
from bridge.legs.schedule import timeout
from bridge.records import dial_reading, reading
from bridge.records.backend import StoreError
from bridge.records.dial_queue import call_id as call_id_of
from bridge.records.service import RecordService
from bridge.server.answers import error, refused_socket
from bridge.server.dial_api import cancel_dials
from bridge.server.event_stream import EventStream
from bridge.server.guard import guarded
from bridge.server.operator_socket import MAX_TEXT_CHARS, OperatorSocket
from bridge.server.peer_api import PeerApi
from bridge.settings import Table, suggestion
from bridge.switchboard import Switchboard
from bridge.switchboard.dialler import Dialler
from bridge.wire.upgrade import is_upgrade

MAX_LISTENERS = 10  # of one call
_LOOK_UP_S = 1.5
_NOT_LIVE = "No such call is live."

_Act = Callable[[web.Request, Call], Awaitable[web.StreamResponse]]


class _Message(Table):
    text: Annotated[
        str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_TEXT_CHARS)
    ]


class _Transfer(Table):
    destination: str


class LiveApi:
    """Acts on a call of this process, and passes a request for any other to its process."""

    def __init__(
        self, switchboard: Switchboard, dialler: Dialler, records: RecordService, fleet: Fleet
    ) -> None:
        self._switchboard, self._dialler, self._fleet = switchboard, dialler, fleet
        self._records, self._database = records, records.database
        self._peers = PeerApi(switchboard, fleet)
        self._events = EventStream(records.feed, fleet)
        self._listeners: dict[Call, set[OperatorSocket]] = {}
        switchboard.observers.append(self._observe)

    def routes(self) -> Sequence[web.RouteDef]:
        routes: list[tuple[str, str, Handler]] = [
            ("POST", "/api/calls/{id}/hangup", self._hang_up_or_cancel),
            ("POST", "/api/calls/{id}/message", self._on_call(self._message)),
            ("POST", "/api/calls/{id}/transfer", self._on_call(self._transfer)),
            ("GET", "/api/calls/{id}/listen", self._on_call(self._listen)),
            ("GET", "/api/events", lambda request: self._events.serve(request, self._peers.login)),
        ]
        return guarded(routes, self._switchboard)

    # What can be done.

    async def _hang_up_or_cancel(self, request: web.Request) -> web.StreamResponse:
        call_id = request.match_info["id"]
        if (process := await self._process_of(request, call_id)) is None:
            with contextlib.suppress(StoreError):
                which = dial_reading.has_id(call_id)
                if (await cancel_dials(self._dialler, self._database, which))["cancelled"]:
                    return web.Response(status=204)
                await self._dialler.catch_up()  # it may have been claimed just now
                dial = await self._database.read(dial_reading.stored, call_id)
                if dial and dial.state == "calling":
                    call_id = call_id_of(dial.id, dial.attempts)
                    process = await self._process_of(request, call_id)
        return await self._act_on(request, call_id, process, self._hang_up)

    async def _hang_up(self, request: web.Request, call: Call) -> web.Response:
        call.end(EndReason.OPERATOR_HUNG_UP)
        await self._records.catch_up()  # so that no process takes it back
        return web.Response(status=204)

    async def _message(self, request: web.Request, call: Call) -> web.Response:
        message = _Message.model_validate_json(await request.read())
        if not call.state.traits.takes_text:
            return error(409, "This call's model takes no text.")
        if call.state.is_caller_leaving:
            return error(409, call.state.why_busy)
        call.post(OperatorMessage(message.text))
        return web.Response(status=204)

    async def _transfer(self, request: web.Request, call: Call) -> web.Response:
        name = _Transfer.model_validate_json(await request.read()).destination
        if (place := call.settings.transfers.get(name)) is None:
            names = call.settings.transfers
            hint = suggestion(name, names) if names else "it has none"
            return error(400, f"destination: must name one of the agent's transfers; {hint}")
        line = self._switchboard.config.lines.get(call.facts.carrier)
        if place.to and (lack := line.cannot("transfer") if line else "it is no phone line"):
            return error(409, f"This call's line cannot transfer: {lack}.")
        if call.state.why_unreachable(name):
            return error(409, "That destination cannot be reached now; see its `when`.")
        if why := call.state.why_busy:
            return error(409, why)
        call.post(TransferWanted(name))
        return web.Response(status=202)

    async def _listen(self, request: web.Request, call: Call) -> web.StreamResponse:
        if not is_upgrade(request):
            return error(400, "This address takes a WebSocket.")
        if len(listeners := self._listeners.setdefault(call, set())) >= MAX_LISTENERS:
            return await _refusal(request, 409, f"{MAX_LISTENERS} people are listening already.")
        await OperatorSocket(call, listeners).socket.accept(request)
        return web.Response()

    def _observe(self, call: Call, event: CallEvent) -> None:
        if listeners := self._listeners.get(call):
            for listener in list(listeners):
                listener.observe(event)
        if type(event) is CallEnded:
            self._listeners.pop(call, None)

    # Finding the call.

    def _on_call(self, act: _Act) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            call_id = request.match_info["id"]
            process = await self._process_of(request, call_id)
            return await self._act_on(request, call_id, process, act)

        return handle

    async def _process_of(self, request: web.Request, call_id: str) -> str | None:
        """None if no process has such a live call. A peer's request is for this one alone."""
        calls, process = self._switchboard.calls, None
        if call_id not in calls and not self._fleet.is_from_peer(request):
            process = await self._recorded_process(call_id) or await self._ask_around(call_id)
        if call_id in calls:
            return self._fleet.name
        return None if process == self._fleet.name else process  # a record can lag

    async def _act_on(
        self, request: web.Request, call_id: str, process: str | None, act: _Act
    ) -> web.StreamResponse:
        if call := self._switchboard.calls.get(call_id):
            return await act(request, call)
        if process is None:
            return await _refusal(request, 404, _NOT_LIVE)
        try:
            return await self._fleet.pass_on(request, process)
        except Unreachable:
            return await _refusal(request, 503, f"Its process, {process}, does not answer.")

    async def _recorded_process(self, call_id: str) -> str | None:
        if self._records.is_current:
            with contextlib.suppress(StoreError, TimeoutError):
                async with timeout(_LOOK_UP_S):
                    row = await self._database.read(reading.stored, call_id)
                    if row and row["state"] in ("ringing", "live"):
                        return str(row["node"])
        return None

    async def _ask_around(self, call_id: str) -> str | None:
        """For a call that has no record yet, and for when records are off or out of reach."""
        found = await self._peers.live_call(call_id)
        return found[0] if found else None


async def _refusal(request: web.Request, status: int, reason: str) -> web.StreamResponse:
    return await refused_socket(request, reason) if is_upgrade(request) else error(status, reason)
