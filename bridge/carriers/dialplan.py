"""What Asterisk's two kinds of stream share: the route through which a dialplan transfers."""

import uuid
from typing import Any, TypeVar

from aiohttp import web

from bridge.carriers.carrier import CarrierSettings
from bridge.carriers.direct import DirectCarrier, Username
from bridge.legs.facts import CallFacts
from bridge.legs.line import TransferOutcome
from bridge.settings import Secret

_DIAL_STATUSES = {
    "ANSWER": TransferOutcome.CONNECTED,
    "BUSY": TransferOutcome.BUSY,
    "NOANSWER": TransferOutcome.NO_ANSWER,
}


class DialplanSettings(CarrierSettings):
    needs_public_url = False
    has_national_numbers = True

    username: Username = "asterisk"
    password: Secret | None = None

    def cannot(self, action: str) -> str | None:
        return "have Asterisk place the call" if action == "dial" else None


SettingsT = TypeVar("SettingsT", bound=DialplanSettings)


class DialplanCarrier(DirectCarrier[SettingsT]):
    def transfer_route(self) -> web.RouteDef:
        return web.get(f"/{self.name}/transfer/{{id}}", self._on_transfer)

    def facts(self, peer_id: str, caller: str, dialled: str, params: dict[str, Any]) -> CallFacts:
        # A dialplan may use one id again and again, and that must not look like a replay.
        own_id = f"{peer_id}/{uuid.uuid4().hex[:8]}".removeprefix("/")
        return CallFacts(self.name, own_id, caller, dialled, params=params)

    async def _on_transfer(self, request: web.Request) -> web.Response:
        """Answers with the destination, or nothing. With `status`, it is told how that went."""
        self.check_login(request, self.settings.username, self.settings.password)
        peer_id = request.match_info["id"]
        if (status := request.query.get("status")) is not None:
            self.report(peer_id, _DIAL_STATUSES.get(status, TransferOutcome.FAILED))
            return web.Response(text="")
        destination = self.destination(peer_id)
        return web.Response(text=f"{destination[0]}|{destination[1]}" if destination else "")
