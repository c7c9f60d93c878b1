"""What a carrier may ask of a call, and how it gets one."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, Protocol

from bridge.audio.clips import Clip
from bridge.audio.formats import AudioFormat
from bridge.legs.facts import AnsweredBy, CallFacts, EndReason
from bridge.legs.line import Line, LineQuality, Transfer, TransferOutcome
from bridge.legs.schedule import Schedule
from bridge.legs.ticket import Ticket

RETURN_DEADLINE_S = 4  # for a carrier to ask again, which it does at once if it is going to


class Call(Protocol):
    """A call as its carrier sees it. Every plain method returns at once."""

    @property
    def facts(self) -> CallFacts: ...

    @property
    def ticket(self) -> Ticket: ...

    @property
    def schedule(self) -> Schedule:
        """For timers and tasks that must end with the call."""

    @property
    def line(self) -> Line | None: ...

    @property
    def is_answered(self) -> bool: ...

    @property
    def awaits_line(self) -> bool:
        """Whether a stream may open now."""

    @property
    def is_transferring(self) -> bool: ...

    @property
    def transfer(self) -> Transfer | None:
        """The one that is ringing, or was when its last process died."""

    @property
    def is_line_broken(self) -> bool:
        """From `on_line_broken`, or from when it is taken back, until `on_carrier_back`."""

    @property
    def last_resort(self) -> str | None:
        """The number or address for a caller whom no agent can serve, if it is open now."""

    @property
    def ended(self) -> bool: ...

    @property
    def end_reason(self) -> EndReason | None: ...

    # The phone leg.

    def answered(self) -> None:
        """The phone leg is up, so the model is opened while the carrier opens its stream."""

    @property
    def leaves_voicemail(self) -> bool:
        """Whether a verdict of "machine" had better wait for the end of the greeting."""

    def on_answered_by(self, who: AnsweredBy) -> None:
        """The carrier's verdict, before the answer or after it."""

    def on_transfer_begun_late(
        self, transfer: Transfer, outcome: Awaitable[TransferOutcome]
    ) -> None:
        """It was given up on, or begun by another process. The call waits for `outcome`."""

    def clip(self, name: str) -> Clip:
        """A shipped recording, or what the agent has in its place."""

    async def recite(self, text: str) -> Clip | None:
        """That text in the agent's voice, for somebody other than the caller.

        It takes some seconds, and twenty at most. None if the model cannot say it.
        """

    def on_digits_failed(self, detail: str) -> None:
        """Keys that the model was told were pressed could not be sent."""

    def notice(self, kind: str, detail: str) -> None:
        """Tell the operator of something that changes nothing. `detail` is logged."""

    def end(self, reason: EndReason, detail: str = "") -> None: ...

    # The stream.

    def claim_line(self, line: Line) -> None:
        """A socket is open but has not started. It is closed with the call."""

    def attach_line(self, line: Line) -> Callable[[bytes], None]:
        """Returns a faster `on_caller_audio`, good until that line is closed."""

    def on_caller_audio(self, audio: bytes) -> None:
        """Whole samples, in the line's inbound format."""

    def on_mark(self, name: str) -> None: ...

    def on_digit(self, key: str) -> None: ...

    def on_line_held(self, held: bool) -> None:
        """A caller who has put the agent on hold has not fallen silent, and hears nothing."""

    def on_underrun(self, gap_ms: int) -> None: ...

    def on_line_quality(self, quality: LineQuality) -> None:
        """The totals so far. They count even from inside the line's `close`."""

    def note_skipped(self, leg: str, why: str) -> None: ...

    def on_line_closed(self, reason: EndReason, detail: str = "") -> None:
        """This ends the call, unless a transfer may bring the caller back."""

    def on_line_broken(self, reason: EndReason, detail: str = "") -> None:
        """Nobody hung up. If its carrier `asks_again`, the call waits a little for that."""

    def on_carrier_back(self) -> None:
        """It has asked, and is about to open a new stream."""

    def drop_line(self) -> None:
        """Close the stream, and keep the call."""


class CallControl(Protocol):
    """Acts on phone legs. Each method may raise `ControlError`; the caller sets the deadline."""

    async def hang_up(self, call: Call) -> None:
        """Runs after the call has ended. A leg that is already gone counts as success."""

    async def transfer(self, call: Call, transfer: Transfer) -> TransferOutcome:
        """Return the real outcome. The line may close meanwhile; on failure bring a new one."""

    async def dial(self, call: Call, ring_s: float, detect_machine: bool) -> None:
        """Place the call and set its `carrier_call_id`; later report `answered` or `end`."""


class Refused(Exception):
    """A call is not taken. The carrier gives a busy signal, or forwards it to `overflow_to`."""

    def __init__(self, why: str, overflow_to: str | None = None) -> None:
        super().__init__(why)
        self.why, self.overflow_to = why, overflow_to


class Admission(Protocol):
    """What the switchboard offers to carriers."""

    @property
    def refusal_reason(self) -> str | None:
        """Why a new call would be refused right now."""

    @property
    def is_overfull(self) -> bool:
        """Whether calls that were taken back have brought their number past the limit."""

    async def admit(self, facts: CallFacts, control: CallControl, expected: AudioFormat) -> Call:
        """Route an authenticated call and warm its model, or raise `Refused`.

        A carrier call id that is already known gives the same call again.
        """

    def refusal(self, facts: CallFacts, why: str) -> Refused:
        """Count and record an authenticated caller whom the line itself turns away."""

    def knows(self, carrier: str, carrier_call_id: str) -> bool:
        """Whether this process has that call, or would refuse it as a replay."""

    def redeem(self, carrier: str, stream_token: str) -> Call | None:
        """The call that is waiting for the stream with that token."""

    def find(self, carrier: str, ticket: Ticket) -> Call | None:
        """The live call that has that ticket."""

    def has_ended(self, ticket: Ticket) -> bool:
        """Whether that call has lately ended in this process."""

    def has_outlived(self, ticket: Ticket) -> bool:
        """Whether this process took that call back after the ticket was made."""

    def last_resort_for(self, call: Call) -> str | None:
        """Where its caller is to go if no agent can have them."""

    def give_up(self, call: Call, reason: EndReason, detail: str) -> Refused:
        """End a call that cannot have a stream. Returns where its caller is to go, if anywhere."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run work that belongs to no call. Shutdown waits a little for it."""

    def keep(self, work: Coroutine[Any, Any, None]) -> None:
        """Run work that goes on in an ended call's place, such as joining two people.

        It counts against `max_calls`, draining waits for it, and stopping cancels it.
        """


class Whereabouts(NamedTuple):
    """What the records say of a call."""

    process: str  # that had it last
    epoch: int
    is_over: bool  # or not to be had with the ticket that was shown
    is_transferring: bool = False
    stream: int = 0  # the number of its latest


class TakeBacks(Protocol):
    """How a carrier gets a call that another process had."""

    async def is_still_ours(self, call: Call) -> bool | None:
        """Store it, and say whether no other process has taken it. None if no record tells."""

    async def locate(self, ticket: Ticket) -> Whereabouts | None:
        """None if it has no record, or the records are off or out of reach."""

    async def end_unless_taken(
        self, ticket: Ticket, seen: Whereabouts, control: CallControl, expected: AudioFormat
    ) -> None:
        """Its stream has stopped. If its carrier does not soon ask what to do, the caller left."""

    async def take(
        self,
        ticket: Ticket,
        seen: Whereabouts | None,
        facts: CallFacts | None,
        control: CallControl,
        expected: AudioFormat,
    ) -> Call | None:
        """The call, which is yet to be `answered`; None if another process was quicker.

        Without a record it is routed afresh by `facts`, if there are any. May raise `Refused`.
        """
