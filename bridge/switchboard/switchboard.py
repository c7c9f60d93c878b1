"""Admits calls, hands out their tokens, and sees them off."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Coroutine
from typing import Any

import aiohttp
import structlog

from bridge.audio.formats import AudioFormat
from bridge.call.call import Call, Observer
from bridge.call.events import CallClosed, CallEnded, CallEvent
from bridge.config import Config
from bridge.legs.call import Call as CarriedCall
from bridge.legs.call import CallControl, Refused
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.machine import Machine
from bridge.logs import masked
from bridge.prices import Bill
from bridge.switchboard import hook
from bridge.switchboard.lag import LagMonitor
from bridge.switchboard.models import ModelPool
from bridge.switchboard.roles import Roles
from bridge.tools.mcp.servers import McpServers
from bridge.tools.toolbox import DeclaredTools

GOODBYE_S = 10  # what a call is given to say goodbye at shutdown
_REMEMBERED_ENDINGS = 5000
_OVERLOAD = ("full", "overloaded", "draining", "models_full")

log = structlog.get_logger()

_Leg = tuple[str, str]  # a carrier, and its id for the call


class Switchboard:
    def __init__(
        self,
        config: Config,
        http: aiohttp.ClientSession,
        mcp: McpServers,
        machine: Machine,
    ) -> None:
        self.machine = machine
        self.calls: dict[str, Call] = {}  # by id, until they have ended
        self.refusals: Counter[str] = Counter()
        self.models = ModelPool()
        self.lag = LagMonitor()
        self.draining = False
        self.observers: list[Observer] = [self._observe]
        self._http, self._mcp = http, mcp
        self._closing: set[Call] = set()
        self._admitting: dict[_Leg, asyncio.Task[Call]] = {}
        self._by_leg: dict[_Leg, Call] = {}
        self._ended_legs: dict[_Leg, None] = {}
        self._by_callback_token: dict[str, Call] = {}
        self._by_stream_token: dict[str, str] = {}
        self._stream_tokens: dict[str, str] = {}  # by call id
        self._tasks: set[asyncio.Task[Any]] = set()
        self._kept: set[asyncio.Task[Any]] = set()
        self.configure(config)

    def configure(self, config: Config) -> None:
        """New calls get this config; live ones keep the one they began with."""
        self.config = config
        agents = config.agents
        self._toolboxes = {
            name: DeclaredTools(agent.tools, self._http, self._mcp.tools_of(agent.mcp_servers))
            for name, agent in agents.items()
        }
        self.models.configure({name: agent.models for name, agent in agents.items()})

    @property
    def call_count(self) -> int:
        """With the transferred calls that still pass through this process."""
        return len(self.calls) + len(self._kept)

    @property
    def refusal_reason(self) -> str | None:
        """Why a new call would be refused right now."""
        if self.draining:
            return "draining"
        if self.call_count + len(self._admitting) >= self.config.server.max_calls:
            return "full"
        return "overloaded" if self.lag.lag_s * 1000 > self.config.server.max_lag_ms else None

    def has_room_to_dial(self, agent: str) -> bool:
        """Whether one more outbound call would find a model, and leave room for inbound ones."""
        config, places_of = self.config, self.config.outbound.places_of
        if self.refusal_reason or agent not in config.agents:
            return False
        if self.call_count + len(self._admitting) >= places_of(config.server.max_calls):
            return False
        return Roles(config.agents, self._toolboxes, self.models).has_room_to_dial(agent, places_of)

    async def admit(self, facts: CallFacts, control: CallControl, expected: AudioFormat) -> Call:
        leg = (facts.carrier, facts.carrier_call_id)
        if call := self._by_leg.get(leg):
            return call
        if leg not in self._admitting:
            if why := "replayed" if leg in self._ended_legs else self.refusal_reason:
                raise self._refusal(facts, why)
            self._admitting[leg] = self._track(self._route(leg, facts, control, expected))
        return await asyncio.shield(self._admitting[leg])

    def open_call(self, facts: CallFacts, control: CallControl, expected: AudioFormat) -> Call:
        """Start a call that has been admitted and has its agent."""
        roles = Roles(self.config.agents, self._toolboxes, self.models)
        agent, places_of = facts.agent, self.config.outbound.places_of
        if (role := roles.hold(agent, places_of) if facts.outbound else roles.find(agent)) is None:
            raise Refused("models_full")
        bill = Bill(self.config.prices, self.config.records.max_cost_usd)
        call = Call(
            asyncio.get_running_loop(),
            facts,
            role.settings,
            control,
            role.models,
            role.toolbox,
            self.observers,
            expected,
            bill,
            roles.find,
        )
        call.callback_token = f"{self.machine.worker}-{call.callback_token}"
        self.calls[facts.id] = self._by_callback_token[call.callback_token] = call
        if facts.carrier_call_id:
            self._by_leg[facts.carrier, facts.carrier_call_id] = call
        self._mcp.hold(facts.id)
        call.start()
        return call

    def stream_token(self, call: CarriedCall) -> str:
        call_id = call.facts.id
        if call_id not in self._stream_tokens:
            self._stream_tokens[call_id] = token = (
                f"{self.machine.worker}-{secrets.token_urlsafe(24)}"
            )
            self._by_stream_token[token] = call_id
        return self._stream_tokens[call_id]

    def redeem(self, carrier: str, stream_token: str) -> Call | None:
        call = self.calls.get(self._by_stream_token.get(stream_token, ""))
        if call is None or call.facts.carrier != carrier or not call.awaits_line:
            return None
        del self._by_stream_token[stream_token], self._stream_tokens[call.facts.id]
        return call

    def find(self, carrier: str, callback_token: str) -> Call | None:
        call = self._by_callback_token.get(callback_token)
        return call if call and call.facts.carrier == carrier else None

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._track(work)

    def keep(self, work: Coroutine[Any, Any, None]) -> None:
        self._kept.add(task := self._track(work))
        task.add_done_callback(self._kept.discard)

    async def drain(self, deadline_s: float) -> None:
        """Take no more calls, let the live ones finish, and end the rest politely."""
        self.draining = True
        await self._wait_for_calls(deadline_s)
        for call in list(self.calls.values()):
            call.end_politely(EndReason.SHUTDOWN)
        await self._wait_for_calls(GOODBYE_S)

    async def stop(self) -> None:
        self.draining = True
        for task in (*self._admitting.values(), *self._kept):
            task.cancel()
        for call in list(self.calls.values()):
            call.end(EndReason.SHUTDOWN)
        await asyncio.gather(*(call.wait_closed() for call in self._closing))
        await asyncio.gather(*self._kept, return_exceptions=True)  # they hang up as they end
        if self._tasks:
            for task in (await asyncio.wait(self._tasks, timeout=2))[1]:
                task.cancel()
        self.lag.stop()
        await self.models.stop()

    async def _wait_for_calls(self, deadline_s: float) -> None:
        for _ in range(round(deadline_s * 10)):
            if not self.call_count and not self._admitting:
                return
            await asyncio.sleep(0.1)

    async def _route(
        self, leg: _Leg, facts: CallFacts, control: CallControl, expected: AudioFormat
    ) -> Call:
        try:
            facts.agent = facts.agent or self.config.agent_for(facts.to_number) or ""
            if start_hook := self.config.hooks.call_start:
                await hook.consult(start_hook, self._http, facts, self.config.agents)
            if facts.agent not in self.config.agents:
                raise Refused("no_agent")
            return self.open_call(facts, control, expected)
        except Refused as refusal:
            raise self._refusal(facts, refusal.why) from None
        finally:
            del self._admitting[leg]

    def _refusal(self, facts: CallFacts, why: str) -> Refused:
        self.refusals[why] += 1
        log.warning("call refused", call=facts.id, why=why, to=masked(facts.to_number))
        return Refused(why, self.config.server.overflow_to if why in _OVERLOAD else None)

    def _track(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _observe(self, call: Call, event: CallEvent) -> None:
        if isinstance(event, CallClosed):
            self._closing.discard(call)
            self._mcp.release(call.facts.id)
        elif isinstance(event, CallEnded):
            self._closing.add(call)
            del self.calls[call.facts.id], self._by_callback_token[call.callback_token]
            self._by_stream_token.pop(self._stream_tokens.pop(call.facts.id, ""), None)
            leg = (call.facts.carrier, call.facts.carrier_call_id)
            # Some signatures never expire, so a recorded webhook must not open a new session.
            # A transferred call, though, may well be routed back here.
            if self._by_leg.pop(leg, None) and event.reason is not EndReason.TRANSFERRED:
                self._ended_legs[leg] = None
                if len(self._ended_legs) > _REMEMBERED_ENDINGS:
                    del self._ended_legs[next(iter(self._ended_legs))]
