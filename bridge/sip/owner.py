"""Whom a leg reports to."""

from collections.abc import Callable
from typing import Protocol

from bridge.legs.facts import EndReason
from bridge.legs.line import Line, LineQuality


class Owner(Protocol):
    """A `Call`, which explains these methods, or one party to a transfer through the bridge."""

    @property
    def ended(self) -> bool: ...

    def answered(self) -> None: ...

    def attach_line(self, line: Line) -> Callable[[bytes], None]: ...

    def drop_line(self) -> None: ...

    def on_caller_audio(self, audio: bytes) -> None: ...

    def on_mark(self, name: str) -> None: ...

    def on_digit(self, key: str) -> None: ...

    def on_line_held(self, held: bool) -> None: ...

    def on_underrun(self, gap_ms: int) -> None: ...

    def on_line_quality(self, quality: LineQuality) -> None: ...

    def note_skipped(self, leg: str, why: str) -> None: ...

    def end(self, reason: EndReason, detail: str = "") -> None:
        """The owner sees to it that the leg is hung up."""
