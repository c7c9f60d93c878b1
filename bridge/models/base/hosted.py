"""Tool calls that the provider runs itself."""

from collections.abc import Callable

from bridge.legs.model import ModelEvent, Working
from bridge.legs.schedule import Schedule
from bridge.models.base.tool_rounds import MAX_OPEN_CALLS

WORKING_EVERY_S = 0.5
_MAX_WORKING_S = 60


class HostedCalls:
    """Emits `Working` while one runs, for 60 s at most, so that the model does not seem mute."""

    def __init__(self, schedule: Schedule, emit: Callable[[ModelEvent], None]) -> None:
        self._now, self._emit = schedule.now, emit
        self._running: set[str] = set()
        self._timer = schedule.timer(self._report)
        self._until = 0.0

    @property
    def is_any_running(self) -> bool:
        return bool(self._running)

    def begin(self, call_id: str) -> bool:
        """Returns False, and does not track it, if too many have never ended."""
        if len(self._running) >= MAX_OPEN_CALLS:
            return False
        self._running.add(call_id)
        self._until = self._now() + _MAX_WORKING_S
        self._report()
        return True

    def end(self, call_id: str) -> bool:
        """Returns whether it was running."""
        was_running = call_id in self._running
        self._running.discard(call_id)
        return was_running

    def end_all(self) -> None:
        self._running.clear()

    def _report(self) -> None:
        self._emit(Working())
        if self._running and self._now() < self._until:
            self._timer.start(WORKING_EVERY_S)
