"""What a call needs of its carrier side: a media stream, and control of the phone leg.

They are apart because a call outlives its sockets: a failed transfer brings it a new stream.
"""

from __future__ import annotations

from collections.abc import Coroutine
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Protocol

from bridge.audio.formats import AudioFormat
from bridge.call.facts import CallFacts

if TYPE_CHECKING:
    from bridge.call.call import Call

_SPOKEN_CHARS_PER_S = 14


@dataclass(frozen=True)
class LineTraits:
    inbound: AudioFormat  # the caller's audio
    outbound: AudioFormat
    frame_bytes: int = 1  # audio is sent in whole frames, a reply's tail padded
    max_send_bytes: int = 32_000
    lead_ms: int = 2400  # the most that may wait at the far end
    has_marks: bool = True
    flushes_promptly: bool = True  # else the frame that has begun plays to its end
    sends_digits: bool = False


class Line(Protocol):
    """A media stream that queues what it is sent. `pacer.PacedLine` makes one of any other kind.

    It reports to its call through `attach_line`, `on_caller_audio`, `on_mark`, `on_digit`,
    `on_line_closed` and `note_skipped`: never from inside these methods, and not after `close`.
    """

    @property
    def traits(self) -> LineTraits: ...

    def play(self, audio: bytes) -> None: ...

    def mark(self, name: str) -> None:
        """Ask for `on_mark(name)` once everything sent so far has played."""

    def flush(self) -> None:
        """Discard what has not played. Its marks may come back or not."""

    def send_digits(self, digits: str) -> None: ...

    def close(self) -> None: ...

    async def wait_closed(self) -> None: ...


class TransferOutcome(StrEnum):
    CONNECTED = "connected"
    BUSY = "busy"
    NO_ANSWER = "no_answer"
    FAILED = "failed"


@dataclass(frozen=True)
class Transfer:
    name: str
    to: str  # a number or SIP address from the config, never from the model
    ring_s: float
    summary: str = ""  # the model's words, for whoever picks up

    @property
    def summary_s(self) -> float:
        """About how long a carrier's voice takes to say it."""
        return len(self.summary) / _SPOKEN_CHARS_PER_S


class ControlError(Exception):
    """The carrier refused or could not be reached. The text is safe to log."""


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


class Exchange(Protocol):
    """What the switchboard offers to carriers."""

    @property
    def obstacle(self) -> str | None:
        """Why a new call would be refused right now."""

    async def admit(self, facts: CallFacts, control: CallControl, expected: AudioFormat) -> Call:
        """Route an authenticated call and warm its model, or raise `Refused`.

        A carrier call id that is already known gives the same call again.
        """

    def stream_token(self, call: Call) -> str:
        """The single-use token that admits the stream for which this call is waiting."""

    def redeem(self, carrier: str, stream_token: str) -> Call | None: ...

    def find(self, carrier: str, callback_token: str) -> Call | None:
        """The live call with that `callback_token`."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run work that belongs to no call. Shutdown waits a little for it."""
