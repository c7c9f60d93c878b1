"""How long a model may leave a caller waiting: half-way the holding sound begins, then it fails."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bridge.legs.model import Failed, Fault

if TYPE_CHECKING:
    from bridge.call.call import Call

ANSWER_TAKES_S = 2.0  # a prompt gets this long before the holding sound
PAUSE_IN_TURN_S = 1.5  # speech that resumes within this is still the same turn
_SHORT_REMARK_S = 2.0
_SOFT_SPEECH_S = 2.0  # in an open turn, any sound this recent may be the caller
_LOOK_EVERY_S = 1.0


class MuteDeadline:
    def __init__(self, call: Call) -> None:
        self._call, self._now = call, call.schedule.now
        self._mute_s = call.settings.recovery.mute_s
        self._timer = call.schedule.timer(self._look)
        self._slow_work = call.schedule.timer(self._on_slow_work)
        self._due_at = self._waiting_since = 0.0

    @property
    def running(self) -> bool:
        return self._timer.running

    @property
    def left_s(self) -> float:
        return self._due_at - self._now()

    def start(self) -> None:
        """Unless it runs already."""
        if not self.running:
            self.restart()

    def restart(self, extra_s: float = 0) -> None:
        self._waiting_since = self._now()
        self._due_at = self._waiting_since + self._mute_s + extra_s
        self._timer.start(self._mute_s / 2 + extra_s)

    def stop(self) -> None:
        self._timer.stop()
        self._slow_work.stop()

    def extend(self) -> None:
        """The model has shown that it is alive, or the wait so far was none of its doing."""
        self._leave_at_least(self._mute_s)

    def on_working(self) -> None:
        """A tool that the provider runs brings the holding sound as soon as one of ours does."""
        self.extend()
        if not self._slow_work.running:
            self._slow_work.start(self._call.settings.hold_after_s)

    def on_prompt(self) -> None:
        """A prompt does not put the deadline off, but it does the holding sound."""
        if self.running:
            self._timer.start(min(ANSWER_TAKES_S, self.left_s))
        else:
            self.restart()

    def on_speech_ended(self, began_at: float, extra_s: float = 0) -> None:
        """A caller who says "hello?" into the silence must not put the deadline off for ever."""
        short = self._now() - began_at < _SHORT_REMARK_S
        after_a_wait = began_at - self._waiting_since > PAUSE_IN_TURN_S
        if self.running and short and after_a_wait:
            self._leave_at_least(ANSWER_TAKES_S)
        else:
            self.restart(extra_s)

    def _leave_at_least(self, duration_s: float) -> None:
        self._due_at = max(self._due_at, self._now() + duration_s)

    def _on_slow_work(self) -> None:
        call = self._call
        if call.watch.owed and not (call.floor.busy or call.ledger.busy or call.caller_has_turn):
            call.floor.fill_silence()

    def _look(self) -> None:
        call, watch = self._call, self._call.watch
        softly_speaking = watch.turn_open and call.hearing and call.hearing.rest_s < _SOFT_SPEECH_S
        if talking := call.caller_has_turn or softly_speaking:
            self._leave_at_least(_LOOK_EVERY_S)
        if watch.responding and call.floor.sounding:
            self.extend()  # some models end a response only when they reckon it has played
        if call.ledger.busy or call.closing.transferring:
            self.extend()  # it may be waiting for a tool's result, or for the caller's audio
        left_s, half_s = self.left_s, self._mute_s / 2
        if left_s > half_s:
            self._timer.start(left_s - half_s)
        elif left_s > 0:
            self._timer.start(min(left_s, _LOOK_EVERY_S))
            if watch.expecting and not talking:
                call.floor.fill_silence()
        else:
            call.link.fail(Failed(Fault.MUTE, f"no answer within {self._mute_s:g} s"))
