"""How long a model may leave a caller waiting. Half-way the answer is overdue; then it fails."""

from bridge.call.dispatch import Messages
from bridge.call.inputs import Input
from bridge.call.rules.rule import Rule
from bridge.call.state import Ending, Request, Response, Session, Turn
from bridge.legs.model import Failed, Fault

ANSWER_TAKES_S = 2.0  # a prompt gets this long before its answer is overdue
PAUSE_IN_TURN_S = 1.5  # speech that resumes within this is still the same turn
_SHORT_REMARK_S = 2.0
_SOFT_SPEECH_S = 2.0  # in an open turn, any sound this recent may be the caller
_LOOK_EVERY_S = 1.0


class MuteDeadline(Rule):
    """The clock of `AnswerWatchdog`, which starts and stops it."""

    def _set_up(self) -> None:
        self._mute_s = self._state.settings.recovery.mute_s
        self._look_again = self._timer(self._look)
        self._due_at = self._waiting_since = 0.0

    @property
    def left_s(self) -> float:
        return max(self._due_at, self._state.agent.sounded_at + self._mute_s) - self._now()

    def start(self) -> None:
        """Unless it runs already."""
        if not self._look_again.running:
            self.restart()

    def restart(self, extra_s: float = 0) -> None:
        self._waiting_since = self._now()
        self._due_at = self._waiting_since + self._mute_s + extra_s
        self._look_again.start(self._mute_s / 2 + extra_s)

    def stop(self) -> None:
        self._look_again.stop()

    def extend(self) -> None:
        """The model has shown that it is alive, or the wait so far was none of its doing."""
        self._leave_at_least(self._mute_s)

    def on_prompt(self) -> None:
        """A prompt does not put the deadline off, but it does the holding sound."""
        if self._look_again.running and not self._look_again.was_late:
            self._look_again.start(min(ANSWER_TAKES_S, self.left_s))
        else:
            self.restart()

    def on_speech_ended(self, began_at: float, extra_s: float = 0) -> None:
        """A caller who says "hello?" into the silence must not put the deadline off for ever."""
        is_short = self._now() - began_at < _SHORT_REMARK_S
        is_after_wait = began_at - self._waiting_since > PAUSE_IN_TURN_S
        if self._look_again.running and is_short and is_after_wait:
            self._leave_at_least(ANSWER_TAKES_S)
        else:
            self.restart(extra_s)

    def _leave_at_least(self, duration_s: float) -> None:
        self._due_at = max(self._due_at, self._now() + duration_s)

    def _look(self) -> Messages:
        state = self._state
        if state.session is not Session.READY:
            return
        has_sound = state.caller is not None and state.caller.rest_s < _SOFT_SPEECH_S
        if is_talking := state.caller_has_turn or (state.turn is Turn.REPORTED and has_sound):
            self._leave_at_least(_LOOK_EVERY_S)
        if state.response is not Response.NONE and state.agent.is_audible:
            self.extend()  # some models end a response only when they reckon it has played
        is_not_its_move = state.request is Request.RETRY or state.ending is Ending.TRANSFERRING
        if is_not_its_move or state.tools.names:
            self.extend()
        if self._look_again.was_late:  # the process was frozen, and the model was sent nothing
            self._leave_at_least(self._mute_s / 2)
        left_s, half_s = self.left_s, self._mute_s / 2
        if left_s > half_s:
            self._look_again.start(left_s - half_s)
        elif left_s > 0:
            self._look_again.start(min(left_s, _LOOK_EVERY_S))
            if not is_talking:
                yield Input.ANSWER_OVERDUE
        else:
            yield Failed(Fault.MUTE, f"no answer within {self._mute_s:g} s")
