"""`/api`, behind the admin token."""

from collections.abc import Sequence
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from bridge.call.call import Call
from bridge.call.facts import EndReason
from bridge.config.loading import explain
from bridge.server.auth import require_bearer
from bridge.switchboard import Switchboard
from bridge.switchboard.dialler import Dialler, DialRefused, DialRequest

_MAX_KEY_CHARS = 255
_REFUSAL_STATUS = {"invalid": 400, "forbidden": 403, "conflict": 409, "busy": 429}


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)


def _live(call: Call) -> dict[str, Any]:
    state = "live" if call.is_answered else "ringing"
    return call.facts.as_json() | {"state": state, "answered_by": call.facts.answered_by}


class Api:
    def __init__(self, switchboard: Switchboard, dialler: Dialler) -> None:
        self._switchboard, self._dialler = switchboard, dialler

    def routes(self) -> Sequence[web.RouteDef]:
        return [
            web.get("/api/calls", self._list),
            web.post("/api/calls", self._dial),
            web.get("/api/calls/{id}", self._show),
            web.post("/api/calls/{id}/hangup", self._hang_up),
        ]

    def _admit(self, request: web.Request) -> None:
        require_bearer(request, self._switchboard.config.server.admin_token)

    async def _list(self, request: web.Request) -> web.Response:
        self._admit(request)
        return web.json_response({"calls": [*map(_live, self._switchboard.calls.values())]})

    async def _show(self, request: web.Request) -> web.Response:
        self._admit(request)
        call = self._switchboard.calls.get(request.match_info["id"])
        return web.json_response(_live(call)) if call else _error(404, "There is no such call.")

    async def _hang_up(self, request: web.Request) -> web.Response:
        self._admit(request)
        if (call := self._switchboard.calls.get(request.match_info["id"])) is None:
            return _error(404, "No such call is live.")
        call.end(EndReason.OPERATOR_HUNG_UP)
        return web.Response(status=204)

    async def _dial(self, request: web.Request) -> web.Response:
        self._admit(request)
        key = request.headers.get("Idempotency-Key")
        if key is not None and not (0 < len(key) <= _MAX_KEY_CHARS and key.isascii()):
            return _error(400, f"Idempotency-Key must be 1 to {_MAX_KEY_CHARS} ASCII characters.")
        try:
            dialled = await self._dialler.dial(
                DialRequest.model_validate_json(await request.read()), key
            )
        except ValidationError as error:
            return _error(400, "; ".join(explain(error)))
        except DialRefused as refusal:
            return _error(_REFUSAL_STATUS[refusal.why], str(refusal))
        return web.json_response({"id": dialled.call_id}, status=200 if dialled.repeated else 201)
