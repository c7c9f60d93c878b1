from collections.abc import Callable

from bridge.call.dispatch import Messages
from bridge.call.state import State
from bridge.legs.schedule import Schedule, Timer


class Rule:
    """One concern of a call. It reads the state, keeps timers of its own, and yields messages.

    Its methods are called for the messages that they name with `on`. One that waits for a state
    has a `settle` method, which is called whenever the queue is empty, and must fall silent once
    its messages have taken effect.
    """

    outlasts_hand_over = False  # else the next agent gets a new one

    def __init__(self, state: State, schedule: Schedule, post: Callable[..., None]) -> None:
        self._state, self._schedule, self._post = state, schedule, post
        self._now = schedule.now
        self._set_up()

    def _set_up(self) -> None:
        """Make the rule's timers and its own memory."""

    def _timer(self, on_due: Callable[[], Messages | None] | None = None) -> Timer:
        """With no `on_due`, it only has the rules settle."""
        post = self._post
        return self._schedule.timer(post if on_due is None else lambda: post(*(on_due() or ())))
