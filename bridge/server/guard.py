"""What stands before each route of `/api`: the token, and the errors that any may meet."""

from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from bridge.config.mistakes import explain
from bridge.records.backend import StoreError
from bridge.server.answers import error
from bridge.server.auth import require_admin, require_role
from bridge.server.dial_api import refusal_answer
from bridge.switchboard import Switchboard
from bridge.switchboard.dial_intake import DialRefused


def guarded(
    routes: Iterable[tuple[str, str, Handler]], board: Switchboard, *, for_viewers: bool = False
) -> list[web.RouteDef]:
    require = require_role if for_viewers else require_admin

    def guard(handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            require(request, board.config.server)
            try:
                return await handler(request)
            except ValidationError as invalid:
                return error(400, "; ".join(explain(invalid)))
            except DialRefused as refusal:
                return refusal_answer(refusal)
            except StoreError as failure:
                return error(503, f"The records are out of reach: {failure}.")

        return handle

    return [web.route(method, path, guard(handler)) for method, path, handler in routes]
