"""`/health`, `/ready` and `/metrics`. The first two are open, so they hold no caller data."""

from collections.abc import Callable, Sequence

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from bridge.server.auth import require_bearer
from bridge.server.metrics import Metrics
from bridge.switchboard import Switchboard
from bridge.tools import threads


class StatusRoutes:
    def __init__(self, switchboard: Switchboard, metrics: Metrics) -> None:
        self._switchboard, self._metrics = switchboard, metrics
        self.checks: dict[str, Callable[[], str]] = {}  # other parts: "ok", or what is wrong

    def routes(self) -> Sequence[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/ready", self._ready),
            web.get("/metrics", self._scrape),
        ]

    async def _health(self, request: web.Request) -> web.Response:
        """Always 200: restarting this process would mend none of what it reports."""
        board, server = self._switchboard, self._switchboard.config.server
        models = board.models.summary()
        checks = {name: check() for name, check in self.checks.items()}
        agents = board.config.agents.values()
        checks["tools"] = threads.health(tool for agent in agents for tool in agent.tools)
        well = {*models.values(), *checks.values()} <= {"up", "ok"}
        report = {
            "status": "draining" if board.draining else "ok" if well else "degraded",
            "node": server.node,
            "calls": board.call_count,
            "max_calls": server.max_calls,
            "loop_lag_ms": round(board.lag.lag_s * 1000, 1),
            "skipped_messages": self._metrics.skipped.total(),
            "models": models,
        }
        return web.json_response(report | checks)

    async def _ready(self, request: web.Request) -> web.Response:
        if why := self._switchboard.refusal_reason:
            return web.json_response({"ready": False, "why": why}, status=503)
        return web.json_response({"ready": True})

    async def _scrape(self, request: web.Request) -> web.Response:
        server = self._switchboard.config.server
        require_bearer(request, server.metrics_token, server.admin_token)
        body = generate_latest(self._metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
