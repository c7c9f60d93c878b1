"""Where a line is in the audio that it was sent."""

import itertools
from collections import deque

from msgspec import Struct

# After this long, a mark is taken for lost and not for late.
_MARK_PATIENCE_S = 15.0
_FIRST_MARK_PATIENCE_S = 2.0  # on a line that has yet to return any


class _Mark(Struct, gc=False):
    name: str
    position: int
    due_at: float


class Playhead:
    """Counts in bytes, by our own clock, corrected by the line's marks.

    On a line with steady delay the clock alone is exact: a flush travels as long as the audio did.
    A mark comes back one round trip after its time, so only lateness beyond the shortest round
    trip means that playback fell behind.
    """

    def __init__(self, bytes_per_s: int) -> None:
        self.bytes_per_s = bytes_per_s
        self.sent = 0
        self.due_until = 0.0  # when all that was sent will have played, if nothing was held up
        self.plays_until = 0.0  # the same, by the latest mark
        self._marks: deque[_Mark] = deque(maxlen=256)
        self._names = itertools.count(1)
        self._round_trip_s: float | None = None
        self._first = 0

    @property
    def _patience_s(self) -> float:
        return _FIRST_MARK_PATIENCE_S if self._round_trip_s is None else _MARK_PATIENCE_S

    def restart(self, position: int) -> None:
        """The line was flushed. Marks from before mean nothing now, even if they come back."""
        self.sent = self._first = position
        self.due_until = self.plays_until = 0.0
        self._marks.clear()

    def advance(self, now: float, byte_count: int) -> None:
        duration_s = byte_count / self.bytes_per_s
        self.sent += byte_count
        self.due_until = max(self.due_until, now) + duration_s
        self.plays_until = max(self.plays_until, now) + duration_s

    def new_mark(self, now: float) -> str:
        self._marks.append(_Mark(f"m{next(self._names)}", self.sent, max(now, self.due_until)))
        return self._marks[-1].name

    def on_mark(self, now: float, name: str) -> None:
        if not any(mark.name == name for mark in self._marks):
            return
        while (mark := self._marks.popleft()).name != name:
            pass
        late_s = max(0.0, now - mark.due_at)
        if self._round_trip_s is None or late_s < self._round_trip_s:
            self._round_trip_s = late_s
        remaining_s = (self.sent - mark.position) / self.bytes_per_s
        self.plays_until = max(self.due_until, now - self._round_trip_s + remaining_s)

    def position(self, now: float) -> int:
        """How far the line will have played when a flush that is sent now reaches it."""
        position = self.sent - max(0.0, self.plays_until - now) * self.bytes_per_s
        if (mark := self._awaited_mark(now)) and self._round_trip_s is not None:
            # The line cannot be far past a mark that has not come back.
            position = min(position, mark.position + self._round_trip_s * self.bytes_per_s)
        return max(self._first, round(position))

    def wait_s(self, now: float, position: int) -> float:
        """The longest that it can take until `position` is known to have been heard."""
        wait_s = self.plays_until - now - (self.sent - position) / self.bytes_per_s
        mark = self._awaited_mark(now)
        if mark and mark.position <= position:
            return max(wait_s, mark.due_at + self._patience_s - now)
        return wait_s

    def _awaited_mark(self, now: float) -> _Mark | None:
        while self._marks and self._marks[0].due_at + self._patience_s <= now:
            self._marks.popleft()
        return self._marks[0] if self._marks else None
