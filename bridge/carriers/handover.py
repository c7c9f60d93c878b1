"""One transfer, while the carrier has yet to report its outcome."""

import asyncio
import weakref

from bridge.legs.call import Call
from bridge.legs.facts import EndReason
from bridge.legs.line import Transfer, TransferOutcome

BEGIN_WITHIN_S = 5  # a transfer that shows no sign of life for so long is given up on
_CALLBACK_WAIT_S = 3
_SUMMARY_MARGIN_S = 3  # for the voice to begin, and for news of a hang-up to reach us


class Handover:
    """It refers to its call weakly, so that it can be the call's entry in a weak dictionary."""

    def __init__(self, call: Call, transfer: Transfer) -> None:
        self.transfer = transfer
        self.outcome: asyncio.Future[TransferOutcome] = call.schedule.loop.create_future()
        self.begun = self.given_up = False
        self._picked_up = self._put_down = False
        self._call: Call = weakref.proxy(call)
        self._connected = call.schedule.timer(lambda: self.settle(TransferOutcome.CONNECTED))
        self._caller_gone = call.schedule.timer(self._on_caller_gone)

    @property
    def under_way(self) -> bool:
        return not (self.given_up or self.outcome.done())

    @property
    def destination_is_on(self) -> bool:
        return self._picked_up and not self._put_down

    @property
    def in_summary(self) -> bool:
        return self._picked_up and bool(self.transfer.summary)

    def settle(self, outcome: TransferOutcome) -> None:
        if self.under_way:
            if outcome is not TransferOutcome.CONNECTED:
                self._call.drop_line()  # the callback can overtake the old stream's close
            self.outcome.set_result(outcome)

    def presume_connected(self, after_s: float) -> None:
        """Unless something else is heard of it by then."""
        if not (self._picked_up or self._put_down):
            self._connected.start(after_s)

    def on_begun(self) -> None:
        self.begun = True
        self._resume()
        if not self._put_down:
            self._caller_gone.stop()

    def on_stream_stopped(self) -> None:
        """After giving up, that is a hang-up unless a callback shows it to be a late start."""
        if self.given_up:
            self._resume()
            self._caller_gone.start(_CALLBACK_WAIT_S)

    def on_picked_up(self) -> None:
        """It is connected once they have heard the summary, unless they hang up during it."""
        summary_s = self.transfer.summary_s
        self.presume_connected(summary_s + _SUMMARY_MARGIN_S if summary_s else 0)
        self._picked_up = True

    def on_put_down(self, back_within_s: float) -> None:
        """The destination's leg is over. If the caller does not return, it was they who left."""
        self._put_down = True
        self._connected.stop()
        self._caller_gone.start(back_within_s)

    def _resume(self) -> None:
        if self.given_up:
            self.given_up = False
            self._call.on_transfer_begun_late(self.transfer, self.outcome)

    def _on_caller_gone(self) -> None:
        if self.under_way:
            self._call.end(EndReason.CALLER_HUNG_UP)
