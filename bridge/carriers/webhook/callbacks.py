"""What a carrier's callback says about a call, in the same words for every carrier.

Each callback's URL ends in its kind:

    answer    an outbound call was picked up; asks what to do
    detect    the same, from a carrier that has yet to say whether it is a machine
    decided   the time for that is over; asks what to do
    forward   the stream has ended: for a transfer, by a fault or for good; asks what to do
    progress  a transfer's destination is being rung, or has picked up
    summary   asks what to say to whoever picks up a transfer
    confirm   the key that they pressed, if any; asks whether to put the caller through
    transfer  how a transfer went; asks what to do
    back      a transfer's destination is gone; asks for a new stream, if one is due
    any other only reports

A dialect may have one of its own answered as `again`: the stream has ended, and the answer may
open another.

Any of them can come twice, late or never.
"""

from dataclasses import dataclass

from bridge.legs.facts import AnsweredBy, EndReason
from bridge.legs.line import TransferOutcome

ANSWER_KINDS = ("answer", "detect", "decided")
INSTRUCTION_KINDS = (*ANSWER_KINDS, "forward", "transfer")
TRANSFER_KINDS = ("forward", "progress", "summary", "confirm", "transfer", "back")

# The carriers' words for the end of a phone leg, and for the end of a transfer's.
ENDINGS = {
    "completed": EndReason.CALLER_HUNG_UP,
    **dict.fromkeys(("busy", "rejected"), EndReason.BUSY),
    **dict.fromkeys(("no-answer", "unanswered", "timeout"), EndReason.NO_ANSWER),
    **dict.fromkeys(("cancel", "canceled", "cancelled"), EndReason.NO_ANSWER),
    "failed": EndReason.DIAL_FAILED,
}
TRANSFER_OUTCOMES = {
    **dict.fromkeys(("completed", "answered"), TransferOutcome.CONNECTED),
    **dict.fromkeys(("busy", "rejected"), TransferOutcome.BUSY),
    **dict.fromkeys(("no-answer", "unanswered", "timeout"), TransferOutcome.NO_ANSWER),
    "failed": TransferOutcome.FAILED,
}


@dataclass
class CallbackReport:
    """What one callback reports. A field at its default means that it said nothing of that."""

    call_id: str = ""  # of a call that we placed
    ending: EndReason | None = None  # the caller's leg is over
    answered_by: AnsweredBy | None = None
    is_greeting_over: bool = False  # a machine's, which is now recording
    picked_up: bool = False  # by a transfer's destination
    key: str = ""  # that the destination pressed
    transfer: TransferOutcome | None = None
    stream_error: str | None = None  # its code
    answer_as: str = ""  # answer it like a callback of this kind, instead of its own


def dial_outcome(status: str, ended_apart: bool) -> TransferOutcome:
    """A destination that left before it had the caller did not answer, whatever the status."""
    outcome = TRANSFER_OUTCOMES.get(status, TransferOutcome.FAILED)
    if outcome is TransferOutcome.CONNECTED and ended_apart:
        return TransferOutcome.NO_ANSWER
    return outcome
