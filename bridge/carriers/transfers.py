"""Transfers that are waiting for the carrier to call back with their outcome."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass

from bridge.call.call import Call
from bridge.call.line import Transfer, TransferOutcome
from bridge.call.schedule import Timer

_SPOKEN_CHARS_PER_S = 14
_MAX_SUMMARY_S = 15


def is_sip(address: str) -> bool:
    return address.startswith(("sip:", "sips:"))


@dataclass(frozen=True)
class _Pending:
    transfer: Transfer
    outcome: asyncio.Future[TransferOutcome]
    connected: Timer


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
        return self._pending[call].transfer if call in self._pending else None

    def settle(self, call: Call, outcome: TransferOutcome) -> None:
        if call not in self._pending or self._pending[call].outcome.done():
            return
        if outcome is not TransferOutcome.CONNECTED:
            call.drop_line()  # the callback can overtake the old stream's close
        self._pending[call].outcome.set_result(outcome)

    def picked_up(self, call: Call) -> None:
        """It is connected once they have heard the summary, unless they hang up during it."""
        if transfer := self.get(call):
            summary_s = min(len(transfer.summary) / _SPOKEN_CHARS_PER_S, _MAX_SUMMARY_S)
            self.presume_connected(call, summary_s)

    def presume_connected(self, call: Call, after_s: float) -> None:
        """Unless something else is heard of it by then."""
        if call in self._pending:
            self._pending[call].connected.start(after_s)
