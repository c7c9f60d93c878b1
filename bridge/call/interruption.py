"""Barge-in: fall silent as soon as the caller speaks, then find out whether they meant it."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Literal

from bridge.call.events import BargedIn, Paused, Resumed
from bridge.call.hearing import HANGOVER_S
from bridge.call.model import Notice

if TYPE_CHECKING:
    from bridge.call.call import Call

_CONFIRM_S = 0.8  # how long a pause waits for the model to report speech
_SUSTAINED_S = 1.1  # speech that outlasts this is a barge-in, whatever the model says
_RESUME_AFTER_QUIET_S = 0.2
_FALSE_PAUSE_WINDOW_S = 60


class Interruption:
    def __init__(self, call: Call) -> None:
        self._call, self._settings = call, call.settings.barge_in
        self._timer = call.schedule.timer(self._decide)
        self._paused_at = 0.0
        self._delay_ms: int | None = None
        self._sustained_s = _SUSTAINED_S
        self._unconfirmed: deque[float] = deque(maxlen=self._settings.max_false_pauses)
        self._instant = self._settings.mode == "instant" and call.settings.turns.ended_by != "key"

    @property
    def _paused(self) -> bool:
        playout = self._call.floor.playout
        return playout is not None and playout.paused

    def on_caller_speech(self, speaking: bool) -> None:
        """Our own detector changed its mind, or a reply began while the caller speaks."""
        call = self._call
        if self._paused:
            waited_s = call.schedule.now() - self._paused_at
            if speaking:
                self._timer.start(max(self._sustained_s - waited_s, 2 * HANGOVER_S))
            else:
                self._timer.start(max(_CONFIRM_S - waited_s, _RESUME_AFTER_QUIET_S))
        elif speaking and self._may_pause():
            self._pause(_SUSTAINED_S)

    def on_model_heard_speech(self) -> None:
        call = self._call
        if self._unconfirmed and call.schedule.now() - self._unconfirmed[-1] < _SUSTAINED_S:
            self._unconfirmed.pop()  # late, but it was no false alarm
        if call.floor.shielded:
            return
        if call.link.traits.full_duplex and call.floor.playing_reply:
            call.closing.on_caller_spoke()  # the model itself decides whether to give way
            return
        if not (self._settings.min_speech_ms and call.floor.playout and call.floor.busy):
            self.barge_in("model")
            return
        if not self._paused:
            self._pause(_SUSTAINED_S)
        self._sustained_s = self._settings.min_speech_ms / 1000 + HANGOVER_S
        if call.caller_speaking:
            self._timer.start(self._paused_at + self._sustained_s - call.schedule.now())

    def barge_in(self, cause: Literal["model", "speech", "key"]) -> None:
        call = self._call
        delay_ms = self._delay_ms if self._paused else self._since_first_sound_ms()
        self._timer.stop()
        was_responding = call.watch.responding
        heard_ms = call.floor.interrupt()
        call.closing.on_caller_spoke()
        if heard_ms is not None or was_responding:
            call.watch.on_barge_in(by_key=cause == "key")
        if heard_ms is not None:
            call.emit(BargedIn(cause, heard_ms, None if cause == "key" else delay_ms))
        call.review()

    def _may_pause(self) -> bool:
        call = self._call
        if not (self._instant and call.line and call.line.traits.flushes_promptly):
            return False
        return call.floor.busy and not call.floor.shielded and not call.link.traits.full_duplex

    def _since_first_sound_ms(self) -> int | None:
        return self._call.hearing.since_first_sound_ms if self._call.hearing else None

    def _pause(self, sustained_s: float) -> None:
        call = self._call
        assert call.floor.playout is not None
        call.floor.playout.pause()
        self._paused_at, self._sustained_s = call.schedule.now(), sustained_s
        self._delay_ms = self._since_first_sound_ms()
        self._timer.start(sustained_s if call.caller_speaking else _CONFIRM_S)
        call.emit(Paused())

    def _decide(self) -> None:
        call = self._call
        if call.floor.playout is None or not self._paused:
            return
        if call.caller_speaking:
            would_report = call.link.traits.reports_turns and call.model and not call.manual_turns
            if would_report and not call.watch.turn_open:
                self._count_false_pause()
            self.barge_in("speech")
        elif call.caller_has_turn:  # its end will tell whether it was speech
            self._timer.start(_RESUME_AFTER_QUIET_S)
        else:
            self._count_false_pause()
            call.emit(Resumed())
            call.watch.on_false_alarm()
            call.floor.playout.resume()

    def _count_false_pause(self) -> None:
        now, recent = self._call.schedule.now(), self._unconfirmed
        recent.append(now)
        too_many = (
            recent and len(recent) == recent.maxlen and now - recent[0] < _FALSE_PAUSE_WINDOW_S
        )
        if too_many and self._instant:
            self._instant = False
            self._call.emit(Notice("instant_barge_in_off", "this line causes false pauses"))
