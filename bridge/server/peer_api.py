"""Asks the API of every other process, for what no record can tell."""

from urllib.parse import quote

import msgspec

from bridge.fleet.fleet import Fleet
from bridge.records.schema import Row
from bridge.switchboard import Switchboard

_DEADLINE_S = 1.5


class PeerApi:
    """A process answers a peer from its own memory alone. One that is dead or stuck is left out."""

    def __init__(self, switchboard: Switchboard, fleet: Fleet) -> None:
        self._switchboard, self._fleet = switchboard, fleet

    @property
    def login(self) -> dict[str, str]:
        """The request itself may have only a cookie."""
        server = self._switchboard.config.server
        token = server.admin_token or server.viewer_token
        return {"Authorization": f"Bearer {token.get_secret_value() if token else ''}"}

    async def live_pages(self, limit: int) -> list[Row]:
        return list((await self._ask_all(f"/api/calls?state=live&limit={limit}")).values())

    async def live_call(self, call_id: str) -> tuple[str, Row] | None:
        """Its process, and its record without what was said."""
        answers = await self._ask_all(f"/api/calls/{quote(call_id, safe='', errors='replace')}")
        return next(iter(answers.items()), None)

    async def _ask_all(self, path: str) -> dict[str, Row]:
        answers = await self._fleet.ask_each(
            self._fleet.processes(), "GET", path, self.login, deadline_s=_DEADLINE_S
        )
        return {name: msgspec.json.decode(body, type=Row) for name, body in answers.items()}
