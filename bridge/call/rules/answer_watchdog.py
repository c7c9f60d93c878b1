"""Sees to it that a caller who is owed an answer gets one.

A model can miss a short "yes", take a cough for a turn, or go mute on a healthy socket. It is
nudged with a prompt; if its deadline passes even so, the session has failed.
"""

from bridge.audio.speech import HANGOVER_S, Heard
from bridge.call.actions import Action, CloseSession, Say
from bridge.call.dispatch import Message, Messages, on
from bridge.call.events import Answered, ModelReady, ToolFinished
from bridge.call.inputs import CallerHeard, CallerSaid, Input, Interrupted, TurnClosed
from bridge.call.rules.mute_deadline import ANSWER_TAKES_S, PAUSE_IN_TURN_S, MuteDeadline
from bridge.call.rules.rule import Rule
from bridge.call.state import Ending, Keying, LastReply, Request, Response, Session, Turn
from bridge.legs import prompts
from bridge.legs.model import ResponseEnded, ResponseStarted, SpeechStarted, ToolCalled, Working

_NUDGE_AFTER_S = 3.5
_MAX_NUDGES = 2  # in a row: a television in the room is not a caller
_MAX_PICK_UPS = 5  # more, since without one a reply stays half said
_SURELY_SPEECH_S = 1.0
_LOOK_AGAIN_S = 0.5


class AnswerWatchdog(Rule):
    def _set_up(self) -> None:
        self._deadline = MuteDeadline(self._state, self._schedule, self._post)
        self._nudge = self._timer(self._on_nudge_due)
        self._nudges = 0
        self._lone_turn_id: str | None = None  # the latest turn, if nothing was owed before it
        self._voice_began_at = self._speech_began_at = 0.0
        self._speech_ended_at: float | None = None  # None once it has been answered
        self._is_noticed = False  # the model has reacted to the caller's latest speech

    @property
    def _is_interrupted(self) -> bool:
        return self._state.last_reply is LastReply.INTERRUPTED

    def settle(self) -> Messages:
        request = self._state.request
        if self._nudge.running:
            return (Request.REACTION,) if request is Request.NONE else ()
        return (Request.NONE,) if request is Request.REACTION else ()

    # What the bridge does.

    @on(Input.PROMPTED, Action.COMMIT_TURN)
    def _on_asked(self) -> None:
        self._nudge.stop()
        self._deadline.on_prompt()

    @on(ToolFinished, Working)
    def _on_work(self) -> None:
        self._deadline.extend()

    @on(ModelReady)
    def _on_ready(self) -> None:
        if self._state.caller_waits and not self._state.has_manual_turns:
            self._await_reaction(_SURELY_SPEECH_S)

    @on(CloseSession)
    def _on_session_closed(self) -> None:
        self._nudges = 0
        self._nudge.stop()
        self._deadline.stop()

    @on(Input.CALLER_BACK)
    def _on_caller_back(self) -> None:
        """The time away was no delay of the model's."""
        self._speech_ended_at = None
        self._deadline.extend()

    # What the caller does, by our own detector.

    @on(CallerHeard)
    def _on_heard(self, change: CallerHeard) -> None:
        state, now = self._state, self._now()
        is_reported, is_manual = state.turn is Turn.REPORTED, state.has_manual_turns
        if not change.before:
            self._voice_began_at = now
        if not (Heard.WORDS in (change.before, change.heard) or is_reported or is_manual):
            return
        if change.heard:
            self._speech_began_at, self._speech_ended_at = self._voice_began_at, None
            self._is_noticed = is_reported
            return
        if state.has_unanswered_speech or not is_manual:
            self._speech_ended_at = now - HANGOVER_S
        if is_manual or state.session is not Session.READY:
            return
        if is_reported:
            self._deadline.on_speech_ended(self._speech_began_at, state.traits.turn_patience_s)
        elif not self._is_noticed and state.caller and state.caller.is_certain_of_words:
            self._await_reaction(now - self._speech_began_at)

    @on(Interrupted)
    def _on_interrupted(self, interrupted: Interrupted) -> None:
        state = self._state
        self._is_noticed = state.turn is Turn.REPORTED
        is_by_voice = interrupted.cause in ("model", "speech") and not state.has_manual_turns
        if is_by_voice and not (self._is_noticed or state.heard):
            self._await_reaction(0)

    @on(Input.FALSE_ALARM, Input.TURN_DISMISSED, Action.CLEAR_TURN)
    def _on_no_turn(self, how: Message) -> None:
        """What seemed to be a turn needs no answer, but a reply that it cut must go on."""
        state = self._state
        self._speech_ended_at = None
        self._is_noticed |= how is Input.TURN_DISMISSED
        self._nudge.stop()
        if self._is_interrupted and state.traits.takes_text:
            self._nudge.start(0)
        elif not (state.is_response_pending or state.turn is Turn.REPORTED):
            self._deadline.stop()

    # What the model reports.

    @on(SpeechStarted)
    def _on_turn_started(self, started: SpeechStarted) -> None:
        state = self._state
        is_lone = not (state.is_response_pending or self._is_interrupted)
        self._lone_turn_id, self._nudges = started.turn_id if is_lone else None, 0
        if state.turn is Turn.REPORTED:
            self._is_noticed = True
            self._nudge.stop()
            if not state.heard:
                self._speech_began_at = self._now()
            self._deadline.start()

    @on(TurnClosed)
    def _on_turn_closed(self, closed: TurnClosed) -> None:
        self._speech_ended_at = self._speech_ended_at or self._now()
        if closed.was_answer_due:
            self._deadline.on_speech_ended(self._speech_began_at)
        else:
            self._deadline.restart()
        if self._is_interrupted:  # if that turn was only a cough, the model may not respond to it
            self._nudge.start(_NUDGE_AFTER_S)

    @on(CallerSaid)
    def _on_transcript(self, said: CallerSaid) -> Messages:
        state = self._state
        if said.has_words:
            self._nudges = 0
            if not state.is_response_pending:
                self._deadline.extend()
        elif said.is_whole and said.turn_id == self._lone_turn_id:
            is_more_owed = state.turn is Turn.REPORTED or self._is_interrupted
            if not is_more_owed:
                yield Input.TURN_DISMISSED  # the model may answer it or not

    @on(ResponseStarted)
    def _on_response_started(self) -> None:
        self._is_noticed = True
        self._nudge.stop()
        self._deadline.start()

    @on(Input.REPLY_SOUNDED, ToolCalled)
    def _on_output(self, output: Message) -> Messages:
        state = self._state
        has_words = state.heard is Heard.WORDS and state.caller_has_turn
        if state.turn is Turn.NONE and not has_words:
            yield Input.SPEECH_ANSWERED
        if output is Input.REPLY_SOUNDED and self._speech_ended_at is not None:
            yield Answered(round((self._now() - self._speech_ended_at) * 1000))
            self._speech_ended_at = None

    @on(ResponseEnded, Input.ANSWER_DROPPED)
    def _on_response_ended(self) -> None:
        if self._state.is_response_due or self._state.turn is Turn.REPORTED:
            self._deadline.extend()
        elif not self._nudge.running:
            self._deadline.stop()

    # When the model shows no sign of having heard the caller.

    def _await_reaction(self, speech_s: float) -> None:
        traits = self._state.traits
        # A model that cannot be nudged would fail for ignoring a cough.
        most = _MAX_PICK_UPS if self._is_interrupted else _MAX_NUDGES
        if self._nudges < most and (traits.takes_text or speech_s >= _SURELY_SPEECH_S):
            patience_s = 0 if traits.reports_turns else traits.turn_patience_s
            self._deadline.on_speech_ended(self._speech_began_at, patience_s)
            in_time_s = max(self._deadline.left_s - ANSWER_TAKES_S, PAUSE_IN_TURN_S)
            self._nudge.start(min(_NUDGE_AFTER_S + patience_s, in_time_s))

    def _on_nudge_due(self) -> Messages:
        state = self._state
        is_occupied = state.keying is not Keying.NONE or bool(state.tools.names)
        is_occupied |= state.ending is Ending.TRANSFERRING or state.agent.has_unheard_speech
        if state.heard is Heard.VOICE:
            self._nudge.start(_LOOK_AGAIN_S)  # it may be only a noise, whose end starts nothing
        elif state.heard or is_occupied:
            if not state.is_response_pending:  # the next end of speech starts over
                self._deadline.stop()
        elif state.response is Response.NONE:
            self._nudges += state.traits.takes_text
            yield Say(prompts.PICK_UP if self._is_interrupted else prompts.UNANSWERED)
