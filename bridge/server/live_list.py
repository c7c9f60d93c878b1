"""A node's live calls from its workers' memory, for when records are off or out of reach."""

import asyncio
import contextlib
from operator import itemgetter
from urllib.parse import quote

import msgspec

from bridge.carriers.base.peers import Unreachable
from bridge.fleet.fleet import Fleet
from bridge.legs.schedule import timeout
from bridge.records.schema import Row
from bridge.records.service import RecordService
from bridge.switchboard import Switchboard

_ASK_DEADLINE_S = 2
_BARE: Row = {"complete": False, "transcript": [], "events": []}
_ONLY_PAGE: Row = {"offset": 0, "next": None, "previous": None, "pending": 0}


class LiveList:
    """Answers as the records would. A worker that is dead or stuck is left out."""

    def __init__(self, switchboard: Switchboard, records: RecordService, fleet: Fleet) -> None:
        self._switchboard, self._records, self._fleet = switchboard, records, fleet

    async def page(self, limit: int, *, with_siblings: bool) -> Row:
        own = list(reversed(self._switchboard.calls.values()))
        calls, total = await self._records.live_overviews(own[:limit]), len(own)
        for page in (
            await self._ask(f"/api/calls?state=live&limit={limit}") if with_siblings else ()
        ):
            calls, total = calls + page["calls"], total + page["total"]
        calls.sort(key=itemgetter("started_at"), reverse=True)
        return {"calls": calls[:limit], "total": total} | _ONLY_PAGE

    async def one(self, call_id: str, *, with_siblings: bool) -> Row | None:
        if call := self._switchboard.calls.get(call_id):
            return (await self._records.live_overviews([call]))[0] | _BARE
        path = f"/api/calls/{quote(call_id, safe='', errors='replace')}"
        return next(iter(await self._ask(path)), None) if with_siblings else None

    async def _ask(self, path: str) -> list[Row]:
        answers = await asyncio.gather(*(self._ask_one(x, path) for x in self._fleet.siblings()))
        return list(filter(None, answers))

    async def _ask_one(self, process: str, path: str) -> Row | None:
        server = self._switchboard.config.server
        if token := server.viewer_token or server.admin_token:
            login = {"Authorization": f"Bearer {token.get_secret_value()}"}
            with contextlib.suppress(Unreachable, TimeoutError):
                async with (
                    timeout(_ASK_DEADLINE_S),
                    self._fleet.ask(process, "GET", path, login) as got,
                ):
                    if got.status == 200:
                        return msgspec.json.decode(await got.read(), type=Row)
        return None
