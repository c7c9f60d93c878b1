"""Asks the API of every other process, for what no record can tell."""

import asyncio
import contextlib
from urllib.parse import quote

import msgspec

from bridge.carriers.base.peers import Unreachable
from bridge.fleet.fleet import Fleet
from bridge.legs.schedule import timeout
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
        answers = {}

        async def ask(process: str) -> None:
            with contextlib.suppress(Unreachable, TimeoutError):
                asking = self._fleet.ask(process, "GET", path, self.login)
                async with timeout(_DEADLINE_S), asking as answer:
                    if answer.status == 200:
                        answers[process] = msgspec.json.decode(await answer.read(), type=Row)

        await asyncio.gather(*map(ask, self._fleet.processes()))
        return answers
