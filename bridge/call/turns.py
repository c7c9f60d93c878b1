"""Manual turns: the bridge says when the caller has finished, by silence or by a key."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bridge.call.hearing import HANGOVER_S

if TYPE_CHECKING:
    from bridge.call.call import Call

_PRE_ROLL_MS = 400  # speech is noticed a little after it begins
_MIN_SPEECH_S = 0.12  # anything shorter was a click or a cough
_MIN_TURN_MS = 100  # OpenAI refuses to commit less
_MAX_TURN_S = 120


class ManualTurns:
    def __init__(self, call: Call) -> None:
        self._call, self._settings = call, call.settings.turns
        self._by_key = self._settings.ended_by == "key"
        self._silence = call.schedule.timer(self._end)
        self._limit = call.schedule.timer(self._end)
        self._speech_began_at = 0.0
        self._speech_s = 0.0
        self._awaits_model = False  # a finished turn that no session has yet
        self.open = False
        call.uplink.keeps = not self._by_key

    def on_caller_speech(self, speaking: bool) -> None:
        now = self._call.schedule.now()
        if speaking:
            self._speech_began_at = now
            self._silence.stop()
            if not self.open and not self._by_key:
                self._begin(_PRE_ROLL_MS)
        elif self.open:
            self._speech_s += now - self._speech_began_at - HANGOVER_S
            if not self._by_key:
                self._silence.start(self._settings.silence_ms / 1000 - HANGOVER_S)

    def on_key(self, key: str) -> bool:
        """Whether the key was ours: one press begins a turn, and the next ends it."""
        if not self._by_key or key != self._settings.key:
            return False
        if self.open:
            self._end()
        else:
            self._call.interruption.barge_in("key")
            self._begin(0)
        return True

    def on_model_ready(self, *, resend: bool) -> None:
        if self.open or self._awaits_model or resend:
            self._start_at_model()
            if not self.open:
                self._commit()

    def abandon(self) -> None:
        if self.open:
            self._speech_s, self._speech_began_at = 0, self._call.schedule.now()
            self._end()

    def _begin(self, pre_roll_ms: int) -> None:
        if not self._awaits_model:
            self._call.uplink.forget(pre_roll_ms)
        self.open, self._speech_s = True, 0
        self._call.uplink.keeps = True
        self._limit.start(_MAX_TURN_S)
        self._call.interruption.on_manual_turn_begun()
        self._start_at_model()

    def _start_at_model(self) -> None:
        if model := self._call.model:
            model.start_turn()
            self._call.uplink.open(model)

    def _end(self) -> None:
        call, now = self._call, self._call.schedule.now()
        self.open = False
        call.uplink.keeps = not self._by_key
        self._silence.stop()
        self._limit.stop()
        if call.caller_speaking:
            self._speech_s += now - self._speech_began_at
        long_enough = call.uplink.kept_ms >= _MIN_TURN_MS
        is_speech = self._speech_s >= _MIN_SPEECH_S and not call.interruption.hears_only_noise
        if self._awaits_model or (long_enough and is_speech):
            call.interruption.on_manual_turn_committed()
            self._commit()
        else:
            call.uplink.shut()
            if call.model:
                call.model.clear_turn()
            call.watch.on_false_alarm()
        call.interruption.on_turn_ended()
        call.review()

    def _commit(self) -> None:
        call = self._call
        self._awaits_model, call.watch.unanswered_speech = call.model is None, True
        call.uplink.shut()
        if call.model:
            call.model.commit_turn()
            call.watch.expect(for_turn=True)
