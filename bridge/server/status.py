"""`/health`, `/ready` and `/metrics`. The first two are open, so they hold no caller data."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from bridge.server.auth import require_scraper
from bridge.server.metrics import Metrics
from bridge.switchboard import Switchboard
from bridge.tools import threads


def status_of(report: Mapping[str, Any], is_draining: bool) -> str:
    """One word for a health report."""
    checks = (text for key, text in report.items() if key not in ("status", "node"))
    states = {*report["models"].values(), *(text for text in checks if isinstance(text, str))}
    return "draining" if is_draining else "ok" if states <= {"up", "ok"} else "degraded"


class StatusRoutes:
    """Reports on this process. A worker replaces `node_health` and `node_metrics`."""

    def __init__(self, switchboard: Switchboard, metrics: Metrics) -> None:
        self._switchboard, self._metrics = switchboard, metrics
        self.checks: dict[str, Callable[[], str]] = {}  # other parts: "ok", or what is wrong
        self.node_health: Callable[[], Awaitable[dict[str, Any]]] | None = None
        self.node_metrics: Callable[[], Awaitable[bytes]] | None = None

    def routes(self) -> Sequence[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/ready", self._ready),
            web.get("/metrics", self._scrape),
        ]

    def own_health(self) -> dict[str, Any]:
        board, server = self._switchboard, self._switchboard.config.server
        checks = {name: check() for name, check in self.checks.items()}
        agents = board.config.agents.values()
        checks["tools"] = threads.health(tool for agent in agents for tool in agent.tools)
        report = {
            "node": server.node,
            "calls": board.call_count,
            "max_calls": server.max_calls,
            "loop_lag_ms": round(board.lag.lag_s * 1000, 1),
            "skipped_messages": self._metrics.skipped.total(),
            "models": board.models.summary(),
            **checks,
        }
        return {"status": status_of(report, board.draining), **report}

    async def _health(self, request: web.Request) -> web.Response:
        """Always 200: restarting the node would mend none of what it reports."""
        report = await self.node_health() if self.node_health else self.own_health()
        return web.json_response(report)

    async def _ready(self, request: web.Request) -> web.Response:
        board = self._switchboard
        if (why := board.refusal_reason) and not board.machine.loads():
            return web.json_response({"ready": False, "why": why}, status=503)
        return web.json_response({"ready": True})

    async def _scrape(self, request: web.Request) -> web.Response:
        require_scraper(request, self._switchboard.config.server)
        registry = self._metrics.registry
        body = await self.node_metrics() if self.node_metrics else generate_latest(registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
