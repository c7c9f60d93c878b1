"""Outbound calls: allowed, paced, and never placed twice."""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from bridge.audio.formats import MULAW
from bridge.call.call import Call
from bridge.call.facts import CallFacts, EndReason
from bridge.call.line import CallControl, ControlError, Refused
from bridge.settings import PhoneNumber, Table, suggestion
from bridge.switchboard.switchboard import Switchboard

MAX_QUEUE_S = 60
_PLACING_DEADLINE_S = 20
_ANSWER_SLACK_S = 45  # carriers queue calls, and machine detection takes its time
_REMEMBERED_KEYS = 20_000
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
    """Nothing was dialled. `why` is "invalid", "forbidden", "conflict" or "busy"."""

    def __init__(self, why: str, message: str) -> None:
        super().__init__(message)
        self.why = why


@dataclass(frozen=True)
class Dialled:
    call_id: str
    repeated: bool = False  # an earlier request with this key placed it


class Dialler:
    def __init__(self, switchboard: Switchboard, carriers: Mapping[str, CallControl]) -> None:
        self._switchboard, self._carriers = switchboard, carriers
        self._next_slot_at = 0.0
        self._keys: dict[str, tuple[int, str]] = {}  # a hash of the request, and the call's id

    async def dial(self, request: DialRequest, idempotency_key: str | None) -> Dialled:
        """Queue the call and return at once; its progress is the call's own."""
        fingerprint = hash(request.model_dump_json())
        if idempotency_key and (earlier := self._keys.get(idempotency_key)):
            if earlier[0] != fingerprint:
                raise DialRefused("conflict", "This idempotency key was used for another request.")
            return Dialled(earlier[1], repeated=True)
        call = self._queue(request, self._facts(request))
        if idempotency_key:
            self._keys[idempotency_key] = (fingerprint, call.facts.id)
            if len(self._keys) > _REMEMBERED_KEYS:
                del self._keys[next(iter(self._keys))]
        return Dialled(call.facts.id)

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

    def _queue(self, request: DialRequest, facts: CallFacts) -> Call:
        outbound, now = self._switchboard.config.outbound, asyncio.get_running_loop().time()
        wait_s = max(0.0, self._next_slot_at - now)
        try:
            if why := "dial_queue_full" if wait_s > MAX_QUEUE_S else self._switchboard.obstacle:
                raise Refused(why)
            call = self._switchboard.open_call(facts, self._carriers[facts.carrier], MULAW)
        except Refused as refusal:
            raise DialRefused("busy", f"No call can be placed now: {refusal.why}.") from None
        self._next_slot_at = now + wait_s + 1 / outbound.calls_per_s
        detect = (
            outbound.detect_machine if request.detect_machine is None else request.detect_machine
        )
        call.schedule.spawn(self._place(call, wait_s, outbound.ring_s, detect))
        return call

    async def _place(self, call: Call, wait_s: float, ring_s: float, detect_machine: bool) -> None:
        await asyncio.sleep(wait_s)
        try:
            async with asyncio.timeout(_PLACING_DEADLINE_S):
                await call.control.dial(call, ring_s, detect_machine)
        except (ControlError, TimeoutError) as error:
            if not call.is_answered:
                call.end(EndReason.DIAL_FAILED, str(error) or "the carrier did not answer")
        await asyncio.sleep(ring_s + _ANSWER_SLACK_S)
        if not call.is_answered:
            call.end(EndReason.NO_ANSWER, "the carrier reported no outcome")


def _allows(prefix: str, to: str) -> bool:
    if not to.startswith("sip:"):
        return to.startswith(prefix)
    user, _, host = prefix.partition("@")  # the host must match whole: it decides who is paid
    return bool(host) and to.startswith(user) and to.partition("@")[2] == host
