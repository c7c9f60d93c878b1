"""One transfer, while the carrier has yet to report its outcome."""

import asyncio
import weakref

from bridge.legs.call import Call
from bridge.legs.facts import EndReason
from bridge.legs.line import Transfer, TransferOutcome

BEGIN_WITHIN_S = 5  # a transfer that the carrier has not begun by then is abandoned
_CALLBACK_WAIT_S = 3
_SUMMARY_MARGIN_S = 3  # for the voice to begin, and for a report of a hang-up to reach us


class PendingTransfer:
    """Turns a carrier's reports, which may be late, repeated or missing, into one `outcome`.

    It refers to its call weakly, so that it can be the call's entry in a weak dictionary.
    """

    def __init__(self, call: Call, transfer: Transfer) -> None:
        self.transfer = transfer
        self.outcome: asyncio.Future[TransferOutcome] = call.schedule.loop.create_future()
        self.begun = False
        self.abandoned = False  # it did not begin in time, and the agent has the caller again
        self.destination_id = ""  # its leg's id, for carriers on which the bridge hangs that up
        self._picked_up = False
        self._destination_hung_up = False
        self._call: Call = weakref.proxy(call)
        self._connected = call.schedule.timer(lambda: self.settle(TransferOutcome.CONNECTED))
        self._caller_gone = call.schedule.timer(self._on_caller_gone)

    @property
    def in_progress(self) -> bool:
        return not (self.abandoned or self.outcome.done())

    @property
    def destination_is_connected(self) -> bool:
        return self._picked_up and not self._destination_hung_up

    @property
    def keeps_caller_apart(self) -> bool:
        """Whether the destination has yet to press its key, or to hear the summary out."""
        return bool(self.transfer.confirm_key or (self._picked_up and self.transfer.summary))

    def settle(self, outcome: TransferOutcome) -> None:
        if self.in_progress:
            if outcome is not TransferOutcome.CONNECTED:
                self._call.drop_line()  # the callback can overtake the old stream's close
                if self._picked_up:  # and then declined, which carriers report in different ways
                    outcome = TransferOutcome.NO_ANSWER
            self.outcome.set_result(outcome)

    def presume_connected(self, after_s: float) -> None:
        """Settle as connected after `after_s`, unless the carrier reports otherwise first.

        A destination that must press a key is connected only by that key.
        """
        if not (self._picked_up or self._destination_hung_up or self.transfer.confirm_key):
            self._connected.start(after_s)

    def on_begun(self) -> None:
        self.begun = True
        self._resume()
        if not self._destination_hung_up:
            self._caller_gone.stop()

    def on_stream_stopped(self) -> None:
        """On an abandoned transfer this is a late start if a callback follows, else a hang-up."""
        if self.abandoned:
            self._resume()
            self._caller_gone.start(_CALLBACK_WAIT_S)

    def on_picked_up(self) -> None:
        """Count it as connected once the destination has had time to hear the summary."""
        summary_s = self.transfer.summary_s
        self.presume_connected(summary_s + _SUMMARY_MARGIN_S if summary_s else 0)
        self._picked_up = True

    def on_destination_hung_up(self, back_within_s: float) -> None:
        """The destination's leg ended. A caller who is not back in time has hung up too."""
        self._destination_hung_up = True
        self._connected.stop()
        self._caller_gone.start(back_within_s)

    def _resume(self) -> None:
        if self.abandoned:
            self.abandoned = False
            self._call.on_transfer_begun_late(self.transfer, self.outcome)

    def _on_caller_gone(self) -> None:
        if self.in_progress:
            self._call.end(EndReason.CALLER_HUNG_UP)
