"""Outbound calls: allowed, paced, and never placed twice."""

import asyncio
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from pydantic import Field

from bridge.audio.formats import MULAW
from bridge.call.call import Call
from bridge.legs.call import CallControl, Refused
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import ControlError
from bridge.legs.schedule import sleep, timeout
from bridge.records.backend import StoreError
from bridge.records.dial_keys import Claim, DialKeys
from bridge.settings import PhoneNumber, Table, suggestion
from bridge.switchboard.switchboard import Switchboard

MAX_QUEUE_S = 60
_PLACING_DEADLINE_S = 20
_ANSWER_SLACK_S = 45  # carriers queue calls, and machine detection takes its time
_KEY_DEADLINE_S = 10
_NUMBER = re.compile(r"\+?[0-9]{2,20}|sip:[\w.+-]{1,64}@[\w.-]{1,253}(:[0-9]{1,5})?", re.ASCII)


class DialRequest(Table):
    to: PhoneNumber
    from_number: PhoneNumber | None = Field(None, alias="from")
    agent: str | None = None
    carrier: str | None = None
    params: dict[str, Any] = {}
    thread_id: str | None = None
    detect_machine: bool | None = None


class DialRefused(Exception):
    """Nothing was dialled. `why` is "invalid", "forbidden", "conflict", "busy" or "unavailable"."""

    def __init__(self, why: str, message: str) -> None:
        super().__init__(message)
        self.why = why


@dataclass(frozen=True)
class Dialled:
    call_id: str
    repeated: bool = False  # an earlier request with this key placed it


class Dialler:
    def __init__(
        self, switchboard: Switchboard, carriers: Mapping[str, CallControl], keys: DialKeys
    ) -> None:
        self._switchboard, self._carriers, self._keys = switchboard, carriers, keys
        self._next_slot_at = 0.0
        self._last_placed_at = -inf
        self._claiming, self._placing = asyncio.Lock(), asyncio.Lock()

    async def dial(self, request: DialRequest, idempotency_key: str | None) -> Dialled:
        """Queue the call and return at once; its progress is the call's own."""
        if not idempotency_key:
            return Dialled(self._queue(request, self._facts(request)).facts.id)
        try:
            async with timeout(_KEY_DEADLINE_S), self._claiming:
                return await self._dial_once(request, _hash(idempotency_key))
        except (StoreError, TimeoutError) as error:
            problem = str(error) or "the database does not answer"
            raise DialRefused("unavailable", f"The key cannot be checked: {problem}.") from None

    async def _dial_once(self, request: DialRequest, key_hash: str) -> Dialled:
        """The key is stored before the call is placed: a crash can lose a call, never double it."""
        request_hash = _hash(json.dumps(request.model_dump(exclude_defaults=True), sort_keys=True))
        if (holder := await self._keys.find(key_hash)) is None:
            facts = self._facts(request)
            self._wait_for_slot_s()  # a repeat must not learn the id of a call that is then refused
            claim = Claim(key_hash, request_hash, facts.id)
            if (holder := await self._keys.claim(claim)) == claim:
                try:
                    return Dialled(self._queue(request, facts).facts.id)
                except DialRefused:
                    await self._keys.release(claim)
                    raise
        if holder.request_hash != request_hash:
            raise DialRefused("conflict", "This idempotency key was used for another request.")
        return Dialled(holder.call_id, repeated=True)

    def _facts(self, request: DialRequest) -> CallFacts:
        config = self._switchboard.config
        outbound, caller_id = config.outbound, request.from_number or config.outbound.from_number
        if not _NUMBER.fullmatch(request.to):
            raise DialRefused("invalid", "to: must be a phone number, such as +12025550123")
        if not any(_allows(prefix, request.to) for prefix in outbound.allow):
            raise DialRefused("forbidden", "to: begins with none of the prefixes in outbound.allow")
        if caller_id is None or not _NUMBER.fullmatch(caller_id):
            raise DialRefused("invalid", "from: must be a number of yours; or set outbound.from")
        only = next(iter(self._carriers)) if len(self._carriers) == 1 else ""
        carrier = request.carrier or outbound.carrier or only
        if carrier not in self._carriers or carrier not in config.lines:
            raise DialRefused("invalid", f"carrier: name one; {suggestion(carrier, config.lines)}")
        if lack := config.lines[carrier].cannot("dial"):
            raise DialRefused("invalid", f"carrier: {carrier} cannot place calls: {lack}")
        agent = request.agent or config.agent_for(caller_id) or ""
        if agent not in config.agents:
            raise DialRefused("invalid", f"agent: name one; {suggestion(agent, config.agents)}")
        return CallFacts(
            carrier, "", caller_id, request.to, True, agent, dict(request.params), request.thread_id
        )

    def _wait_for_slot_s(self) -> float:
        wait_s = max(0.0, self._next_slot_at - asyncio.get_running_loop().time())
        if why := "dial_queue_full" if wait_s > MAX_QUEUE_S else self._switchboard.refusal_reason:
            raise _busy(why)
        return wait_s

    def _queue(self, request: DialRequest, facts: CallFacts) -> Call:
        outbound, now = self._switchboard.config.outbound, asyncio.get_running_loop().time()
        wait_s = self._wait_for_slot_s()
        try:
            call = self._switchboard.open_call(facts, self._carriers[facts.carrier], MULAW)
        except Refused as refusal:
            raise _busy(refusal.why) from None
        self._next_slot_at = now + wait_s + 1 / outbound.calls_per_s
        wishes = (request.detect_machine, outbound.detect_machine, call.settings.asks_who_answered)
        detect = next(wish for wish in wishes if wish is not None)
        call.schedule.spawn(self._place(call, outbound.ring_s, detect))
        return call

    async def _wait_for_turn(self) -> None:
        """Counted from when the one before really left, so that a stall brings no burst.

        The grace keeps a dial out of the backlog after a freeze, where the next would catch it up.
        """
        async with self._placing:
            now = asyncio.get_running_loop().time
            gap_s = 1 / self._switchboard.config.outbound.calls_per_s
            await sleep(self._last_placed_at + gap_s - now())
            self._last_placed_at = now()

    async def _place(self, call: Call, ring_s: float, detect_machine: bool) -> None:
        await self._wait_for_turn()
        try:
            async with timeout(_PLACING_DEADLINE_S):
                await call.control.dial(call, ring_s, detect_machine)
        except (ControlError, TimeoutError) as error:
            if not call.is_answered:
                call.end(EndReason.DIAL_FAILED, str(error) or "the carrier did not answer")
        call.schedule.timer(partial(_end_unless_answered, call)).start(ring_s + _ANSWER_SLACK_S)


def _end_unless_answered(call: Call) -> None:
    if not call.is_answered:
        call.end(EndReason.NO_ANSWER, "the carrier reported no outcome")


def _busy(why: str) -> DialRefused:
    return DialRefused("busy", f"No call can be placed now: {why}.")


def _hash(text: str) -> str:
    """People put phone numbers in their keys, and a key outlives its call's record."""
    return hashlib.sha256(text.encode()).hexdigest()


def _allows(prefix: str, to: str) -> bool:
    if not to.startswith("sip:"):
        return to.startswith(prefix)
    user, _, host = prefix.partition("@")  # the host must match whole: it decides who is paid
    return bool(host) and to.startswith(user) and to.partition("@")[2] == host
