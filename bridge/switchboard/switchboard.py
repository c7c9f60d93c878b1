"""Admits calls, checks their tokens, and ends them at shutdown."""

import asyncio
import hmac
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

import aiohttp
import structlog
from cachetools import FIFOCache

from bridge.audio.formats import AudioFormat
from bridge.call.call import Call, Observer
from bridge.call.events import CallClosed, CallEnded, CallEvent
from bridge.call.past import Past
from bridge.call.role import Role
from bridge.config import Config
from bridge.legs.call import Call as CarriedCall
from bridge.legs.call import CallControl, Refused
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.machine import Machine
from bridge.legs.ticket import Ticket, call_id_in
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
        self.models = ModelPool(machine)
        self.lag = LagMonitor()
        self.draining = False
        self.observers: list[Observer] = [self._observe]
        self.on_refusal: Callable[[CallFacts, str], None] = lambda facts, why: None
        self._http, self._mcp = http, mcp
        self._closing: set[Call] = set()
        self._admitting: dict[_Leg, asyncio.Task[Call]] = {}
        self._by_leg: dict[_Leg, Call] = {}
        self._ended_legs: FIFOCache[_Leg, None] = FIFOCache(_REMEMBERED_ENDINGS)
        self._ended_epochs: FIFOCache[str, int] = FIFOCache(_REMEMBERED_ENDINGS)  # by id
        self._is_closing = False  # the time for draining is over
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
        if self.machine.calls.total >= self.config.server.max_calls:
            return "full"
        return "overloaded" if self.lag.is_over(self.config.server.max_lag_ms) else None

    @property
    def is_overfull(self) -> bool:
        return self.machine.calls.total > self.config.server.max_calls

    def has_room_to_dial(self, agent: str) -> bool:
        """Whether one more outbound call would find a model, and leave room for inbound ones."""
        config, places_of = self.config, self.config.outbound.places_of
        if self.refusal_reason or agent not in config.agents:
            return False
        if self.machine.calls.total >= places_of(config.server.max_calls):
            return False
        return self._roles().has_room_to_dial(agent, places_of)

    async def admit(self, facts: CallFacts, control: CallControl, expected: AudioFormat) -> Call:
        leg = (facts.carrier, facts.carrier_call_id)
        if call := self._by_leg.get(leg):
            return call
        if leg not in self._admitting:
            if leg in self._ended_legs:
                raise self.refusal(facts, "replayed")
            if why := self.refusal_reason:
                raise self.refusal(facts, why)
            if not self.machine.calls.take(self.config.server.max_calls):  # a sibling was quicker
                raise self.refusal(facts, "full")
            self._admitting[leg] = self.track(self._route(leg, facts, control, expected))
        return await asyncio.shield(self._admitting[leg])

    def knows(self, carrier: str, carrier_call_id: str) -> bool:
        leg = (carrier, carrier_call_id)
        return leg in self._by_leg or leg in self._admitting or leg in self._ended_legs

    async def readmit(
        self, ticket: Ticket, past: Past, control: CallControl, expected: AudioFormat
    ) -> Call:
        """For a call that is taken back. Neither lag nor draining refuses a caller on the line."""
        facts = past.checkpoint.facts
        if not past.record:
            await self._choose_agent(facts)
        if self._is_closing or facts.agent not in self.config.agents:
            why = "draining" if self._is_closing else "no_agent"
            raise Refused(why, self.config.server.overflow_to)
        roles = self._roles()
        call = self._start(facts, control, expected, roles, roles.force(facts.agent), ticket, past)
        self._recount()
        return call

    def open_dial(self, facts: CallFacts, control: CallControl, expected: AudioFormat) -> Call:
        """Raises `Refused` if another worker has taken the room since `has_room_to_dial`."""
        config = self.config
        if not self.machine.calls.take(config.outbound.places_of(config.server.max_calls)):
            raise Refused("full")
        try:
            return self._open(facts, control, expected)
        finally:
            self._recount()

    def _open(self, facts: CallFacts, control: CallControl, expected: AudioFormat) -> Call:
        """Start a call that has been admitted and has its agent."""
        roles = self._roles()
        if facts.outbound:
            role = roles.reserve_for_dial(facts.agent, self.config.outbound.places_of)
        else:
            role = roles.find(facts.agent)
        if role is None:
            raise Refused("models_full")
        ticket = Ticket(self.machine.worker, facts.id)
        return self._start(facts, control, expected, roles, role, ticket)

    def redeem(self, carrier: str, stream_token: str) -> Call | None:
        call = self.calls.get(call_id_in(stream_token))
        if call is None or call.facts.carrier != carrier or not call.awaits_line:
            return None
        given = stream_token.encode(errors="replace")
        return call if hmac.compare_digest(given, call.ticket.stream_token.encode()) else None

    def find(self, carrier: str, ticket: Ticket) -> Call | None:
        call = self.calls.get(ticket.call_id)
        is_its = call and call.facts.carrier == carrier and call.ticket.has_secret_of(ticket)
        return call if is_its else None

    def has_ended(self, ticket: Ticket) -> bool:
        return ticket.call_id in self._ended_epochs

    def has_outlived(self, ticket: Ticket) -> bool:
        call = self.calls.get(ticket.call_id)
        return ticket.stream < (call.epoch if call else self._ended_epochs.get(ticket.call_id, 0))

    def last_resort_for(self, call: CarriedCall) -> str | None:
        return call.last_resort or self.config.server.overflow_to

    def give_up(self, call: CarriedCall, reason: EndReason, detail: str) -> Refused:
        if to := self.last_resort_for(call):
            reason, detail = EndReason.TRANSFERRED, f"to the last resort, as {detail}"
        call.end(reason, detail)
        return Refused(reason, to)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self.track(work)

    def keep(self, work: Coroutine[Any, Any, None]) -> None:
        self._kept.add(task := self.track(work))
        task.add_done_callback(self._kept.discard)
        task.add_done_callback(lambda _: self._recount())
        self._recount()

    async def drain(self, deadline_s: float) -> None:
        """Take no more calls, let the live ones finish, and end the rest politely."""
        self.draining = True
        await self._wait_for_calls(deadline_s)
        self._is_closing = True
        for call in list(self.calls.values()):
            call.end_politely(EndReason.SHUTDOWN)
        await self._wait_for_calls(GOODBYE_S)

    async def stop(self) -> None:
        self.draining = self._is_closing = True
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
            await self._choose_agent(facts)
            if facts.agent not in self.config.agents:
                raise Refused("no_agent")
            return self._open(facts, control, expected)
        except Refused as refusal:
            raise self.refusal(facts, refusal.why) from None
        finally:
            del self._admitting[leg]
            self._recount()

    def _recount(self) -> None:
        """Publish this worker's number of calls. A new call must first `take` its place."""
        self.machine.calls.set_own(self.call_count + len(self._admitting))

    async def _choose_agent(self, facts: CallFacts) -> None:
        facts.agent = facts.agent or self.config.agent_for(facts.to_number) or ""
        if start_hook := self.config.hooks.call_start:
            await hook.consult(start_hook, self._http, facts, self.config.agents)

    def _roles(self) -> Roles:
        return Roles(self.config.agents, self._toolboxes, self.models)

    def _start(
        self,
        facts: CallFacts,
        control: CallControl,
        expected: AudioFormat,
        roles: Roles,
        role: Role,
        ticket: Ticket,
        past: Past | None = None,
    ) -> Call:
        self.calls[facts.id] = call = Call(
            asyncio.get_running_loop(),
            facts,
            role.settings,
            control,
            role.models,
            role.toolbox,
            self.observers,
            expected,
            Bill(self.config.prices, self.config.records.max_cost_usd),
            roles.find,
            ticket,
            past,
        )
        if facts.carrier_call_id:
            self._by_leg[facts.carrier, facts.carrier_call_id] = call
        self._mcp.hold(facts.id)
        call.start()
        return call

    def refusal(self, facts: CallFacts, why: str) -> Refused:
        self.refusals[why] += 1
        log.warning("call refused", call=facts.id, why=why, to=masked(facts.to_number))
        if why != "replayed" and not (why == "draining" and facts.bounces_in_drain):
            facts.agent = facts.agent or self.config.agent_for(facts.to_number) or ""
            self.on_refusal(facts, why)
        return Refused(why, self.config.server.overflow_to if why in _OVERLOAD else None)

    def track(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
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
            del self.calls[call.facts.id]
            self._recount()
            self._ended_epochs[call.facts.id] = call.epoch
            leg = (call.facts.carrier, call.facts.carrier_call_id)
            # Some signatures never expire, so a recorded webhook must not open a new session.
            # A transferred call, though, may well be routed back here.
            if self._by_leg.pop(leg, None) and event.reason is not EndReason.TRANSFERRED:
                self._ended_legs[leg] = None
