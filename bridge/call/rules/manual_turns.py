"""Manual turns: the bridge says when the caller has finished, by silence or by a key."""

from bridge.audio.speech import HANGOVER_S
from bridge.call.actions import Action, StartTurn
from bridge.call.dispatch import Messages, on
from bridge.call.events import ModelReady, TakenOver
from bridge.call.inputs import CallerHeard, Input, SessionLost, TurnWanted
from bridge.call.rules.rule import Rule
from bridge.call.state import Session, Turn

_PRE_ROLL_MS = 400  # speech is noticed a little after it begins
_MIN_SPEECH_S = 0.12  # anything shorter was a click or a cough
_MIN_TURN_MS = 100  # OpenAI refuses to commit less
_MAX_TURN_S = 120


class ManualTurns(Rule):
    def _set_up(self) -> None:
        self._silence = self._timer(self._end)
        self._limit = self._timer(self._end)
        self._speech_began_at = self._speech_s = 0.0
        self._is_uncommitted = False  # a finished turn that no session has yet

    @property
    def _is_open(self) -> bool:
        return self._state.turn is Turn.MANUAL

    @on(CallerHeard)
    def _on_heard(self, change: CallerHeard) -> Messages:
        state = self._state
        if not change.before:
            self._speech_began_at = self._now()
            self._silence.stop()
            if not (self._is_open or state.has_talk_key):
                yield self._begin(_PRE_ROLL_MS)
        elif self._is_open and not change.heard:
            self._speech_s += self._now() - self._speech_began_at - HANGOVER_S
            if not state.has_talk_key:
                self._silence.start(state.settings.turns.silence_ms / 1000 - HANGOVER_S)

    @on(Input.TALK_KEY_PRESSED)
    def _on_key(self) -> Messages:
        """One press begins a turn, and the next ends it."""
        return self._end() if self._is_open else (TurnWanted("key"), self._begin(0))

    @on(SessionLost)
    def _keep_unanswered_turn(self) -> None:
        self._is_uncommitted |= self._state.has_unanswered_speech and not self._is_open

    @on(ModelReady)
    def _send_again(self) -> Messages:
        if self._is_open:
            yield StartTurn()
        elif self._is_uncommitted:
            self._is_uncommitted = False
            yield from (StartTurn(), Action.COMMIT_TURN)

    @on(Input.CALLER_BACK)
    def _abandon(self) -> Messages:
        self._speech_s, self._speech_began_at = 0, self._now()
        return self._end() if self._is_open else ()

    @on(TakenOver)
    def _forget(self) -> Messages:
        self._silence.stop()
        self._limit.stop()
        self._is_uncommitted = False
        yield Action.CLEAR_TURN

    def settle(self) -> Messages:
        """It commits last, so that a reply that the turn cuts off is stopped first."""
        if self._is_uncommitted and self._state.session is Session.READY and not self._is_open:
            self._is_uncommitted = False
            yield Action.COMMIT_TURN

    def _begin(self, pre_roll_ms: int) -> StartTurn:
        self._speech_s = 0
        self._limit.start(_MAX_TURN_S)
        return StartTurn(None if self._is_uncommitted else pre_roll_ms)

    def _end(self) -> Messages:
        state = self._state
        self._silence.stop()
        self._limit.stop()
        if state.heard:
            self._speech_s += self._now() - self._speech_began_at
        is_long_enough = state.caller is not None and state.caller.kept_ms >= _MIN_TURN_MS
        is_noise = state.evidence is not None and state.evidence.sound.is_plainly_noise
        self._is_uncommitted |= is_long_enough and self._speech_s >= _MIN_SPEECH_S and not is_noise
        yield Input.MANUAL_TURN_ENDED if self._is_uncommitted else Action.CLEAR_TURN
