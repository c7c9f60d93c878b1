"""What a call needs of a media stream, and the terms of a transfer.

A call outlives its streams: a failed transfer brings it a new one.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from bridge.audio.formats import AudioFormat

CONFIRM_S = 15  # to ask for the key, and to wait for it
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


@dataclass(frozen=True)
class LineQuality:
    """Of the caller's audio, on a line that carries it in packets."""

    packets: int  # received
    lost_packets: int
    jitter_ms: float  # the highest of the call, by RFC 3550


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
    caller_id: str | None = None  # the config's; else the caller's number, if that can be shown
    confirm_key: str | None = None  # whoever picks up must press it, or it counts as no answer
    language: str | None = None  # of the summary, as a BCP 47 tag
    is_tel: bool = False  # the config wrote the number as a `tel:` URI, as a REFER then does

    @property
    def summary_s(self) -> float:
        """About how long whoever picks up takes to hear it, and to press their key."""
        return len(self.summary) / _SPOKEN_CHARS_PER_S + (CONFIRM_S if self.confirm_key else 0)


class ControlError(Exception):
    """The carrier refused or could not be reached. The text is safe to log."""
