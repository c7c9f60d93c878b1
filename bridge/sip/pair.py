"""A caller and the person to whom they were transferred, joined through the bridge."""

import asyncio
import contextlib
from urllib.parse import quote

import structlog

from bridge.legs.facts import EndReason
from bridge.legs.line import ControlError, TransferOutcome
from bridge.sip.party import Party

_REPLACE_WITHIN_S = 5  # nothing rings: the destination has answered already

log = structlog.get_logger()


class Pair:
    """They hear each other from now on. `run` lasts until either leaves, and hangs up on both.

    Each leg keeps its media timeout and session timer, so a pair cannot outlive its peers.
    """

    def __init__(self, call_id: str, caller: Party, desk: Party) -> None:
        self._call_id, self._caller, self._desk = call_id, caller, desk
        caller.speak_to(desk)
        desk.speak_to(caller)

    async def run(self) -> None:
        parties, now = (self._caller, self._desk), asyncio.get_running_loop().time
        joined_at, reason = now(), EndReason.SHUTDOWN
        if self._peer_can_join_them():
            self._caller.leg.media.schedule.spawn(self._step_out())
        try:
            left = [party.left for party in parties]
            done, _ = await asyncio.wait(left, return_when=asyncio.FIRST_COMPLETED)
            reason = done.pop().result()
        finally:
            for party in parties:
                party.leg.hang_up()
            duration_s = round(now() - joined_at, 1)
            log.info("sip pair left", call=self._call_id, reason=reason, duration_s=duration_s)

    def _peer_can_join_them(self) -> bool:
        """Another host may be unable to reach the destination, and lose the caller in trying."""
        caller, desk = self._caller.leg.dialog, self._desk.leg.dialog
        is_one_peer = caller.peer.host == desk.peer.host
        return is_one_peer and "REFER" in caller.allowed and "replaces" in desk.supported

    async def _step_out(self) -> None:
        """Ask the caller's peer to take our place in the destination's dialog (RFC 3891)."""
        desk = self._desk.leg.dialog
        dialog_id = f"{desk.call_id};to-tag={desk.remote_tag};from-tag={desk.local_tag}"
        target = f"{desk.target.partition('?')[0]}?Replaces={quote(dialog_id, safe='')}"
        with contextlib.suppress(ControlError):  # then the bridge stays between them
            if await self._caller.leg.refer(target, _REPLACE_WITHIN_S) is TransferOutcome.CONNECTED:
                self._caller.end(EndReason.TRANSFERRED)
