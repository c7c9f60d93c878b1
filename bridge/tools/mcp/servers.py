"""The MCP servers of a process, and their tools as an agent has them."""

import asyncio
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from bridge.legs.schedule import timeout
from bridge.legs.tools import ToolError, ToolRequest
from bridge.tools.mcp.connection import UNAVAILABLE, Connection
from bridge.tools.mcp.offers import Offer, Unusable
from bridge.tools.mcp.settings import Address, McpServerSettings, McpToolSettings

START_WAIT_S = 5.0
COMMAND_WAIT_S = 20.0  # for `check` and `tool`, which keep no call waiting
_CLOSE_DEADLINE_S = 10


@dataclass(frozen=True)
class McpTool:
    server: McpServerSettings
    choice: McpToolSettings
    connection: Connection

    @property
    def offer(self) -> Offer | None:
        """None until its server has listed it, and once that no longer does."""
        offer = self.connection.offers.get(self.choice)
        return offer if isinstance(offer, Offer) else None

    def usable_offer(self) -> Offer:
        if not (offer := self.offer):
            raise ToolError(UNAVAILABLE)
        return offer

    async def run(self, request: ToolRequest) -> Any:
        meta: dict[str, Any] = {"callbridge/idempotency_key": request.idempotency_key}
        if self.server.share_call:
            meta["callbridge/call"] = request.facts.as_json()
        return await self.connection.call_tool(self.choice.name, request.arguments, meta)


class McpServers:
    """One connection for each address, as an async context manager.

    A connection lasts while the config names it, or a call that began under such a config lives.
    """

    def __init__(self, *, shows_stderr: bool = False) -> None:
        self._shows_stderr = shows_stderr
        self._connections: dict[Address, Connection] = {}
        self._configured: Sequence[McpServerSettings] = ()
        self._upcoming: Sequence[McpServerSettings] = ()
        self._held: dict[str, Sequence[McpServerSettings]] = {}  # by call id
        self._closing: set[asyncio.Future[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self._configured, self._upcoming, self._held = (), (), {}
        self._close_unused()
        if self._closing:
            await asyncio.wait(self._closing, timeout=_CLOSE_DEADLINE_S)

    async def configure(
        self, servers: Iterable[McpServerSettings], wait_s: float | None = None
    ) -> None:
        """Waits a while for new ones, so that the first calls have their tools."""
        self._upcoming = servers = list(servers)
        wanted: dict[Connection, list[McpToolSettings]] = {}
        for server in servers:
            if server.address not in self._connections:
                connection = Connection(server.name, server.address, self._shows_stderr)
                self._connections[server.address] = connection
            wanted.setdefault(self._connections[server.address], []).extend(server.choices)
        with contextlib.suppress(TimeoutError):
            async with timeout(START_WAIT_S if wait_s is None else wait_s):
                await asyncio.gather(*(each.look_for(wanted[each]) for each in wanted))
        self._configured, self._upcoming = servers, ()
        self._close_unused()

    def tools_of(self, servers: Iterable[McpServerSettings]) -> Mapping[str, McpTool]:
        """Of servers that have been configured, by the names that the model uses."""
        return {
            choice.name_for_model: McpTool(server, choice, self._connections[server.address])
            for server in servers
            for choice in server.choices
        }

    def hold(self, call_id: str) -> None:
        if self._configured:
            self._held[call_id] = self._configured

    def release(self, call_id: str) -> None:
        if self._held.pop(call_id, self._configured) is not self._configured:
            self._close_unused()

    def problems(self, server: McpServerSettings) -> list[Unusable]:
        connection = self._connections[server.address]
        if problem := connection.problem:
            return [Unusable(problem)]
        offers = map(connection.offers.get, server.choices)
        return [offer for offer in offers if isinstance(offer, Unusable)]

    def health(self) -> str:
        """Either "ok", or what is wrong with which server."""
        found = {f"{s.name}: {each.why}" for s in self._configured for each in self.problems(s)}
        return "; ".join(sorted(found)) or "ok"

    def _close_unused(self) -> None:
        configs = (self._configured, self._upcoming, *self._held.values())
        distinct = {id(servers): servers for servers in configs}.values()
        in_use = {server.address for servers in distinct for server in servers}
        for address in self._connections.keys() - in_use:
            closed = self._connections.pop(address).close()
            self._closing.add(closed)
            closed.add_done_callback(self._closing.discard)
