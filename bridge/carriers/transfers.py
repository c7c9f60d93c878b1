"""Transfers that are waiting for the carrier to call back with their outcome."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass

from bridge.call.call import Call
from bridge.call.line import Transfer, TransferOutcome
from bridge.call.schedule import Timer

_SUMMARY_MARGIN_S = 3  # for the voice to begin, and for news of a hang-up to reach us


def is_sip(address: str) -> bool:
    return address.startswith(("sip:", "sips:"))


@dataclass
class _Pending:
    transfer: Transfer
    outcome: asyncio.Future[TransferOutcome]
    connected: Timer
    picked_up: bool = False
    put_down: bool = False


class PendingTransfers:
    def __init__(self) -> None:
        self._pending: dict[Call, _Pending] = {}

    async def run(self, call: Call, transfer: Transfer, begin: Awaitable[None]) -> TransferOutcome:
        connected = call.schedule.timer(lambda: self.settle(call, TransferOutcome.CONNECTED))
        pending = _Pending(transfer, asyncio.get_running_loop().create_future(), connected)
        self._pending[call] = pending
        try:
            await begin
            return await pending.outcome
        finally:
            connected.stop()
            del self._pending[call]

    def get(self, call: Call) -> Transfer | None:
        pending = self._unsettled(call)
        return pending.transfer if pending else None

    def settle(self, call: Call, outcome: TransferOutcome) -> None:
        if pending := self._unsettled(call):
            if outcome is not TransferOutcome.CONNECTED:
                call.drop_line()  # the callback can overtake the old stream's close
            pending.outcome.set_result(outcome)

    def on_picked_up(self, call: Call) -> None:
        """It is connected once they have heard the summary, unless they hang up during it."""
        if (pending := self._unsettled(call)) and not pending.picked_up:
            pending.picked_up, summary_s = True, pending.transfer.summary_s
            if pending.put_down:
                self.settle(call, TransferOutcome.NO_ANSWER)
            else:
                pending.connected.start(summary_s + _SUMMARY_MARGIN_S if summary_s else 0)

    def on_put_down(self, call: Call) -> None:
        """The destination's leg is over. If nobody had picked up, other news will say why."""
        if pending := self._unsettled(call):
            pending.put_down = True
            if pending.picked_up:
                self.settle(call, TransferOutcome.NO_ANSWER)

    def in_summary(self, call: Call) -> bool:
        pending = self._unsettled(call)
        return bool(pending and pending.picked_up and pending.transfer.summary)

    def presume_connected(self, call: Call, after_s: float) -> None:
        """Unless something else is heard of it by then."""
        if pending := self._unsettled(call):
            pending.connected.start(after_s)

    def _unsettled(self, call: Call) -> _Pending | None:
        pending = self._pending.get(call)
        return pending if pending and not pending.outcome.done() else None
