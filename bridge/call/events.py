"""What a call tells its observers: logs, metrics, records and the console.

A field that is hidden from `repr` holds a caller's data and must stay out of logs.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from bridge.audio.formats import AudioFormat
from bridge.call.transcript import Entry
from bridge.legs.facts import EndReason
from bridge.legs.line import TransferOutcome
from bridge.legs.model import Fault, Notice, Usage

ToolOutcome = Literal["ok", "repeated", "error", "timeout", "cancelled"]


@dataclass(frozen=True)
class CallStarted:
    pass


@dataclass(frozen=True)
class LineAttached:
    inbound: AudioFormat
    outbound: AudioFormat


@dataclass(frozen=True)
class StreamLost:
    """The call ends for this reason, unless its carrier asks again."""

    reason: EndReason
    detail: str


@dataclass(frozen=True)
class TakenBack:
    """This process has the call from one that has gone. It follows `CallStarted` at once."""

    has_history: bool


@dataclass(frozen=True)
class ModelReady:
    model: str
    input: AudioFormat
    output: AudioFormat
    setup_ms: int
    recovered: bool  # it takes over from a session that failed


@dataclass(frozen=True)
class ModelFailed:
    model: str
    fault: Fault
    detail: str


@dataclass(frozen=True)
class Answered:
    """The agent began to answer, that long after the caller fell silent."""

    delay_ms: int


@dataclass(frozen=True)
class Paused:
    pass


@dataclass(frozen=True)
class Resumed:
    """A pause was a false alarm, or the caller only showed that they were listening."""

    after: Literal["noise", "backchannel"] = "noise"


@dataclass(frozen=True)
class BargedIn:
    cause: Literal["model", "speech", "key"]
    heard_ms: int
    delay_ms: int | None  # from the caller's first sound until the line was silenced, if known


@dataclass(frozen=True)
class Underrun:
    """The line ran dry in the middle of a reply."""

    gap_ms: int


@dataclass(frozen=True)
class Said:
    """A line of the transcript is new or has changed."""

    entry: Entry = field(repr=False)


@dataclass(frozen=True)
class DigitsEntered:
    """Never sent for a private entry."""

    digits: str = field(repr=False)


@dataclass(frozen=True)
class ToolFinished:
    name: str
    outcome: ToolOutcome
    duration_ms: int
    arguments: Any = field(repr=False)  # as the model gave them, so without a private entry
    output: Any = field(repr=False)


@dataclass(frozen=True)
class TransferFinished:
    destination: str
    outcome: TransferOutcome


@dataclass(frozen=True)
class HandedOver:
    """Another agent has the call from now on."""

    agent: str
    summary: str = field(default="", repr=False)


@dataclass(frozen=True)
class MessageTaken:
    """In the model's words or, if it `is_recorded`, in the recording from now on."""

    name: str = field(default="", repr=False)
    number: str = field(default="", repr=False)
    message: str = field(default="", repr=False)
    is_recorded: bool = False


@dataclass(frozen=True)
class OperatorMessage:
    text: str = field(repr=False)


@dataclass(frozen=True)
class ListenedIn:
    pass


@dataclass(frozen=True)
class TakenOver:
    """A person speaks with the caller in the agent's place."""


@dataclass(frozen=True)
class HandedBack:
    text: str = field(default="", repr=False)  # that person's note for the agent


@dataclass(frozen=True)
class OptedOut:
    """The person whom we rang does not want to be rung again."""


@dataclass(frozen=True)
class CallEnded:
    """Only `Said`, `Usage`, `Notice` and `ToolFinished` can still follow."""

    reason: EndReason
    detail: str
    duration_s: float


@dataclass(frozen=True)
class CallClosed:
    """The last event: nothing of the call is left running."""


CallEvent = (
    CallStarted
    | LineAttached
    | StreamLost
    | TakenBack
    | ModelReady
    | ModelFailed
    | Answered
    | Paused
    | Resumed
    | BargedIn
    | Underrun
    | Said
    | DigitsEntered
    | ToolFinished
    | TransferFinished
    | HandedOver
    | OperatorMessage
    | ListenedIn
    | TakenOver
    | HandedBack
    | OptedOut
    | MessageTaken
    | Usage
    | Notice
    | CallEnded
    | CallClosed
)


class AudioTap(Protocol):
    """Hears a call as the caller does. Times are the loop's. Each method must return at once."""

    def on_caller_audio(self, arrived_at: float, audio: bytes, audio_format: AudioFormat) -> None:
        """A private entry arrives as silence."""

    def on_agent_audio(self, starts_at: float, audio: bytes, audio_format: AudioFormat) -> None:
        """Comes up to the line's lead before it plays."""

    def on_agent_cut(self, at: float) -> None:
        """What was due to play after `at` never did."""
