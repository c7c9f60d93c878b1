"""Puts the parts together, and starts and stops them in order."""

import asyncio
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager

import structlog

from bridge.audio import speech
from bridge.call.call import Observer
from bridge.carriers.base.carrier import CarrierContext, PublicUrls
from bridge.config import Config
from bridge.config.tables import Server
from bridge.fleet.fleet import Fleet
from bridge.legs.machine import Machine
from bridge.legs.pacer import Pacer
from bridge.records.node_name import NodeNameTaken
from bridge.records.policy import Policy
from bridge.records.reviewer import AgentReview
from bridge.records.service import RecordService
from bridge.server.api import Api
from bridge.server.call_log import log_event
from bridge.server.console import Console
from bridge.server.embedded import EmbeddedModels
from bridge.server.lifetime import Lifetime
from bridge.server.listener import listen
from bridge.server.live_api import LiveApi
from bridge.server.metrics import Metrics
from bridge.server.status import StatusRoutes
from bridge.switchboard import Switchboard
from bridge.switchboard.dialler import Dialler
from bridge.switchboard.take_back import TakeBacks
from bridge.tools.mcp.servers import McpServers
from bridge.wire.outgoing import new_http_client
from bridge.wire.proxy import ProxySettingError, check_proxy_settings

_FIXED_AT_START = (
    *("host", "port", "public_url", "peer_url", "node", "workers"),
    *("data_dir", "log_level", "log_style"),
)

log = structlog.get_logger()


class StartError(Exception):
    pass


def _policy(config: Config) -> Policy:
    reviews = {
        name: AgentReview(agent.review, agent.time_zone)
        for name, agent in config.agents.items()
        if agent.review
    }
    return Policy(config.records, config.hooks.call_end, reviews)


def check_reloadable(old: Config, new: Config) -> None:
    """Raises `StartError` for a change that takes a restart."""

    def changed(table: str, was: object, now: object, keys: Iterable[str]) -> list[str]:
        return [f"{table}.{key}" for key in keys if getattr(was, key) != getattr(now, key)]

    fixed = changed("server", old.server, new.server, _FIXED_AT_START)
    fixed += changed("records", old.records, new.records, new.records.fixed_at_start)
    fixed += sorted(old.lines.keys() ^ new.lines.keys())
    for name in old.lines.keys() & new.lines.keys():
        fixed += changed(name, old.lines[name], new.lines[name], new.lines[name].fixed_at_start)
    if fixed:
        raise StartError(f"changing {', '.join(fixed)} takes a restart")


@contextmanager
def listening_on(server: Server) -> Iterator[None]:
    """Explains a failure to open the HTTP port."""
    try:
        yield
    except OSError as error:
        where = f"{server.host}:{server.port}"
        raise StartError(
            f"cannot listen on {where} ({error.strerror}); change server.host or server.port"
        ) from None


@contextmanager
def opening_port_of(carrier: str) -> Iterator[None]:
    """Explains a failure to open a carrier's own port."""
    try:
        yield
    except OSError as error:
        raise StartError(f"{carrier} cannot listen: {error.strerror or error}") from None


class Service(Lifetime):
    """The whole bridge, as an async context manager. Leaving it ends every call at once."""

    def __init__(
        self, config: Config, observers: Sequence[Observer] = (), machine: Machine | None = None
    ) -> None:
        self.config, self._observers = config, observers
        self.machine = machine or Machine(config.server.node)
        self._stack = AsyncExitStack()
        self._embedded = EmbeddedModels(self._stack)
        self._mcp = McpServers(shows_stderr=config.server.log_level == "debug")
        self.local_url = ""

    @property
    def call_count(self) -> int:
        return self.switchboard.call_count

    async def drain(self, deadline_s: float) -> None:
        """Take no more calls, and return once the live and the relayed ones are over."""
        loop = asyncio.get_running_loop()
        ends_at = loop.time() + deadline_s
        await self.switchboard.drain(deadline_s)
        await self.fleet.drain(ends_at - loop.time())

    async def reload(self, config: Config) -> None:
        """New calls get the new agents and credentials. What cannot change raises `StartError`."""
        check_reloadable(self.config, config)
        self.switchboard.configure(await self._prepare(config))
        self.config, self.records.policy = config, _policy(config)
        for name, carrier in self.carriers.items():
            carrier.settings = config.lines[name]

    async def _prepare(self, config: Config) -> Config:
        """Starts what its agents need, and returns it as the switchboard is to have it."""
        config = await self._embedded.wire_up(config)
        await self._mcp.configure(s for agent in config.agents.values() for s in agent.mcp_servers)
        return config

    async def _start(self) -> None:
        config, stack, loop = self.config, self._stack, asyncio.get_running_loop()
        speech.prepare()
        try:
            check_proxy_settings()
        except ProxySettingError as error:
            raise StartError(str(error)) from None
        http = await stack.enter_async_context(new_http_client())
        self.records = RecordService(
            _policy(config), self.machine.name, config.server.data_dir, http
        )
        stack.push_async_callback(self.records.stop)
        await self.records.open()
        await stack.enter_async_context(self._mcp)
        self.switchboard = board = Switchboard(
            await self._prepare(config), http, self._mcp, self.machine
        )
        self.fleet = Fleet(self.machine, config.server, self.records, board)
        self.urls = PublicUrls(config.server.public_url or "", config.server.node)
        context = CarrierContext(
            board,
            self.urls,
            http,
            Pacer(loop),
            self.machine,
            self.fleet,
            TakeBacks(board, self.records),
        )
        self.carriers = {name: line.build(name, context) for name, line in config.lines.items()}
        self.dialler = Dialler(board, self.carriers, self.records)
        stack.push_async_callback(self.dialler.stop)
        self.metrics = Metrics(board, self.dialler)
        self.metrics.registry.register(self.fleet)
        board.observers += [log_event, self.metrics.observe, self.records.observe]
        board.on_refusal = self.records.note_refusal
        board.observers += [self.dialler.observe, *self._observers]
        self.status = StatusRoutes(board, self.metrics)
        self.status.checks["mcp_servers"] = self._mcp.health
        self.status.checks["records"] = self.records.health
        self.status.checks["fleet"] = self.fleet.health
        self.status.checks["dials"] = self.dialler.health
        try:
            for name, carrier in self.carriers.items():
                self.metrics.skipped_by_carrier[name] = carrier.skipped
                self.status.checks |= carrier.checks
                with opening_port_of(name):
                    await carrier.start()
                stack.push_async_callback(carrier.stop)
            await self._listen()
            self.records.start()
            self.dialler.start()
            await self.fleet.join()
        except NodeNameTaken as error:
            raise StartError(str(error)) from None
        finally:
            stack.push_async_callback(self.records.end_feed)
            stack.push_async_callback(board.stop)  # pushed last: calls end before their sockets go

    async def _listen(self, bound: socket.socket | None = None) -> None:
        server, board = self.config.server, self.switchboard
        api = Api(board, self.dialler, self.records, self.fleet)
        routes = [*self.status.routes(), *api.routes(), *Console(board).routes()]
        routes += LiveApi(board, self.dialler, self.records, self.fleet).routes()
        for carrier in self.carriers.values():
            routes += carrier.routes()
        with listening_on(server):
            port = await listen(routes, server, self.fleet, self._stack, bound)
        self.local_url = server.local_url(port)
        self.urls.base = self.urls.base or self.local_url
