"""Ends a response that an error has stopped, when the provider sends no closing event."""

from collections.abc import Callable
from dataclasses import replace

from bridge.legs.model import ResponseEnded
from bridge.legs.schedule import Schedule

STALL_S = 2.0


class ErrorWatch:
    """An error does not say whether it has ended the response, so the silence after it decides.

    `progress` returns a value that changes with each piece of the response. If it stands still
    for `STALL_S`, `give_up` gets the failure. The session stops the watch when a response begins
    or ends.
    """

    def __init__(
        self,
        schedule: Schedule,
        progress: Callable[[], object],
        give_up: Callable[[ResponseEnded], None],
    ) -> None:
        self._now, self._progress, self._give_up = schedule.now, progress, give_up
        self._timer = schedule.timer(self._check)
        self._failure = ResponseEnded("failed")
        self._error_at = 0.0
        self._progress_at_error: object = None
        self._progress_at_check: object = None

    @property
    def failure(self) -> ResponseEnded | None:
        """The watched error, unless the response has gone on since."""
        stalled = self._timer.running and self._progress() == self._progress_at_error
        return self._failure_now() if stalled else None

    def start(self, failure: ResponseEnded) -> None:
        self._failure, self._error_at = failure, self._now()
        self._progress_at_error = self._progress()
        if not self._timer.running:  # an error that repeats must not put the end off
            self._wait()

    def stop(self) -> None:
        self._timer.stop()

    def _wait(self) -> None:
        self._progress_at_check = self._progress()
        self._timer.start(STALL_S)

    def _check(self) -> None:
        if self._progress() == self._progress_at_check:
            self._give_up(self._failure_now())
        else:
            self._wait()

    def _failure_now(self) -> ResponseEnded:
        left_s = self._failure.retry_after_s - (self._now() - self._error_at)
        return replace(self._failure, retry_after_s=max(0, left_s))
