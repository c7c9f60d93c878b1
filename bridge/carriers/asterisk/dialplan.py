"""What Asterisk's two kinds of stream share: settings, and the route for a transfer."""

import uuid
from typing import Any

from aiohttp import web

from bridge.carriers.base.direct import DirectCarrier, DirectSettings, Username
from bridge.legs.facts import CallFacts
from bridge.legs.line import TransferOutcome

_DIAL_STATUSES = {
    "ANSWER": TransferOutcome.CONNECTED,
    "BUSY": TransferOutcome.BUSY,
    "NOANSWER": TransferOutcome.NO_ANSWER,
}


class DialplanSettings(DirectSettings):
    needs_public_url = False

    username: Username = "asterisk"

    def cannot(self, action: str) -> str | None:
        return "have Asterisk place the call" if action == "dial" else None

    def cannot_confirm(self, to: str) -> str | None:
        return "the dialplan rings the destination, so ask for the key there, with Dial's U()"


def call_facts(
    carrier: str, peer_id: str, caller: str, dialled: str, params: dict[str, Any]
) -> CallFacts:
    # A dialplan may reuse an id, and that must not look like a replay.
    own_id = f"{peer_id}/{uuid.uuid4().hex[:8]}".removeprefix("/")
    return CallFacts(carrier, own_id, caller, dialled, params=params)


def transfer_route(carrier: DirectCarrier[Any]) -> web.RouteDef:
    """Answers with a transfer's destination, or nothing. With `status`, it takes the outcome."""

    async def on_request(request: web.Request) -> web.StreamResponse:
        carrier.check_login(request)
        peer_id = request.match_info["id"]
        if (answer := await carrier.pass_question(request, peer_id)) is not None:
            return answer
        if (status := request.query.get("status")) is not None:
            carrier.report_outcome(peer_id, _DIAL_STATUSES.get(status, TransferOutcome.FAILED))
        elif transfer := carrier.destination(peer_id):
            caller_id = f"|{transfer.caller_id}" if transfer.caller_id else ""
            return web.Response(text=f"{transfer.to}|{round(transfer.ring_s)}{caller_id}")
        return web.Response(text="")

    return web.get(f"/{carrier.name}/transfer/{{id}}", on_request)
