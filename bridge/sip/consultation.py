"""A transfer through the bridge, up to the join: ring the destination, and give it the summary."""

import asyncio
from typing import Any

from bridge.audio.clips import Clip, shipped_clip
from bridge.legs.call import Call
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import CONFIRM_S, Transfer
from bridge.legs.schedule import timeout
from bridge.sip.leg import Leg
from bridge.sip.message import Headers, uri_for
from bridge.sip.origin import is_number
from bridge.sip.outgoing import NotAnswered, Ringer
from bridge.sip.party import Party

PICK_UP_S = 0.5  # before anything is said, so that the phone is at their ear
RECITAL_WAIT_S = 8
_ASK_AGAIN_AFTER_S = 3


async def consult(call: Call, transfer: Transfer, ringer: Ringer, headers: Headers) -> Party:
    """The destination, once it is ready for the caller, who stays with their call meanwhile.

    Raises `NotAnswered` or `ControlError`. Then, or if it is cancelled, the destination is gone.
    """
    recital = call.schedule.spawn(call.recite(transfer.summary)) if transfer.summary else None
    try:
        desk = Party(await _ring(call.facts, transfer, ringer, headers), transfer.confirm_key)
        try:
            if recital:
                await _tell_summary(desk, recital, call.clip("caller-waiting"))
            if transfer.confirm_key:
                await _ask_for_key(desk, shipped_clip(f"press-{transfer.confirm_key}"))
            if desk.ended:
                raise NotAnswered(EndReason.NO_ANSWER)
        except BaseException:
            desk.leg.hang_up()
            raise
        return desk
    finally:
        if recital:
            recital.cancel()


async def _ring(facts: CallFacts, transfer: Transfer, ringer: Ringer, headers: Headers) -> Leg:
    """The destination sees the caller's number, if they have one and the trunk lets us show it."""
    theirs, ours = facts.from_number, facts.to_number
    if facts.outbound:
        theirs, ours = ours, theirs
    if not transfer.caller_id and is_number(theirs):
        diversion = []
        if (trunk := ringer.route.trunk) and ours.startswith("+"):
            # Providers allow a stranger's number on a call that one of our own has forwarded.
            forwarder = uri_for(ours, trunk.settings.uri_host)
            diversion = [("Diversion", f"<{forwarder}>;reason=deflection")]
        try:
            return await ringer.ring(theirs, transfer.ring_s, [*headers, *diversion])
        except NotAnswered as refusal:
            if refusal.status != 403:
                raise
    return await ringer.ring(transfer.caller_id or ours or "callbridge", transfer.ring_s, headers)


async def _tell_summary(desk: Party, recital: asyncio.Task[Clip | None], meanwhile: Clip) -> None:
    await _wait(desk, deadline_s=PICK_UP_S)
    if not (recital.done() and recital.result()):
        await _wait(desk, desk.play(meanwhile))
        await _wait(desk, recital, deadline_s=RECITAL_WAIT_S)
    if recital.done() and (summary := recital.result()):
        await _wait(desk, desk.play(summary))


async def _ask_for_key(desk: Party, request: Clip) -> None:
    try:
        async with timeout(CONFIRM_S):
            await _wait(desk, deadline_s=PICK_UP_S)
            while not (desk.confirmed.done() or desk.ended):
                await _wait(desk, desk.play(request))
                await _wait(desk, deadline_s=_ASK_AGAIN_AFTER_S)
    except TimeoutError:
        raise NotAnswered(EndReason.NO_ANSWER) from None


async def _wait(desk: Party, *steps: asyncio.Future[Any], deadline_s: float | None = None) -> None:
    """It is cut short by the destination's key, and by its hanging up."""
    ways_out: list[asyncio.Future[Any]] = [desk.confirmed, desk.left, *steps]
    await asyncio.wait(ways_out, timeout=deadline_s, return_when=asyncio.FIRST_COMPLETED)
