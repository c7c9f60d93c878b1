"""Transfers that are waiting for the carrier to call back with their outcome."""

import asyncio
from collections.abc import Awaitable

from bridge.call.call import Call
from bridge.call.line import Transfer, TransferOutcome

_SPOKEN_CHARS_PER_S = 14
_MAX_SUMMARY_S = 15


class PendingTransfers:
    def __init__(self) -> None:
        self._pending: dict[Call, tuple[Transfer, asyncio.Future[TransferOutcome]]] = {}

    async def run(self, call: Call, transfer: Transfer, begin: Awaitable[None]) -> TransferOutcome:
        outcome: asyncio.Future[TransferOutcome] = asyncio.get_running_loop().create_future()
        self._pending[call] = (transfer, outcome)
        try:
            await begin
            return await outcome
        finally:
            del self._pending[call]

    def get(self, call: Call) -> Transfer | None:
        return self._pending[call][0] if call in self._pending else None

    def settle(self, call: Call, outcome: TransferOutcome) -> None:
        if call not in self._pending or self._pending[call][1].done():
            return
        if outcome is not TransferOutcome.CONNECTED:
            call.drop_line()  # the callback can overtake the old stream's close
        self._pending[call][1].set_result(outcome)

    def picked_up(self, call: Call) -> None:
        """It is connected once they have heard the summary, unless they hang up during it."""
        if transfer := self.get(call):

            def connected() -> None:
                if self.get(call) is transfer:
                    self.settle(call, TransferOutcome.CONNECTED)

            summary_s = min(len(transfer.summary) / _SPOKEN_CHARS_PER_S, _MAX_SUMMARY_S)
            call.schedule.timer(connected).start(summary_s)
