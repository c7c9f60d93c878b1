"""Pause on suspicion, and end a reply only on evidence that a person has taken the turn."""

from collections import deque
from collections.abc import Generator
from math import inf

from bridge.audio.speech import Heard
from bridge.call.actions import Action, Calibrate, Interrupt, Say, StartTurn
from bridge.call.dispatch import Message, Messages, on
from bridge.call.events import Paused, Resumed
from bridge.call.evidence import SUSPECT_FOR_S, Evidence, Verdict
from bridge.call.inputs import (
    CallerHeard,
    CallerSaid,
    Cause,
    Input,
    InstantPausesOff,
    ResponseAnnounced,
    SessionLost,
    TurnWanted,
)
from bridge.call.rules.rule import Rule
from bridge.call.state import Ending, LastReply, Session, Turn
from bridge.legs import prompts
from bridge.legs.model import Notice, ResponseStarted, SpeechStarted, SpeechStopped, Transcribed
from bridge.legs.words import has_words, words_of

_LOOK_EVERY_S = 0.1
_FALSE_PAUSE_WINDOW_S = 60
_LATE_TRANSCRIPT_S = 10  # words that come later than this no longer overturn a verdict
_OWED_TRANSCRIPT_S = 3


class BargeIn(Rule):
    """Gathers the `Evidence` on one possible turn at a time, and acts on its verdict.

    It alone decides whether the caller may interrupt, by voice or by key.
    """

    def _set_up(self) -> None:
        self._look_again = self._timer()
        self._earlier: Evidence | None = None  # the one before the state's
        self._open_id = ""  # of the turn that the model reported last
        self._has_new_speech = False  # since the last response began
        self._paused_at = -inf
        self._pause_delay_ms: int | None = None
        self._unconfirmed: Evidence | None = None  # a turn whose loudness is yet to be learnt
        self._false_pauses: deque[float] = deque(
            maxlen=self._state.settings.barge_in.max_false_pauses
        )

    @property
    def _undecided(self) -> Evidence | None:
        turn = self._state.evidence
        return turn if turn and turn.verdict is None else None

    # Signs of a turn.

    @on(CallerHeard, Input.REPLY_BEGAN)
    def _on_voice(self) -> Messages:
        state, heard = self._state, self._state.heard
        self._has_new_speech |= heard is Heard.WORDS
        turn = (yield from self._current()) if heard else state.evidence
        if turn is None:
            return
        turn.on_heard(heard, self._now())
        if heard and turn.verdict is None:
            self._note_overlap(turn)
            if state.pauses_instantly:
                yield from self._pause()
        if heard is Heard.WORDS and not state.traits.reports_turns:
            yield Input.SPEECH_RENEWED

    @on(SpeechStarted, Input.MANUAL_TURN_ENDED)
    def _on_report(self, report: Message) -> Messages:
        state, is_by_model = self._state, isinstance(report, SpeechStarted)
        if state.is_barge_in_blocked:
            return
        self._open_id = report.turn_id if isinstance(report, SpeechStarted) else ""
        turn = yield from self._current()
        if turn is None:
            if is_by_model and state.traits.full_duplex and state.agent.is_playing_reply:
                yield Input.TURN_TAKEN  # the model itself decides whether to give way
            else:
                yield TurnWanted("model" if is_by_model else "speech")
            return
        yield Input.SPEECH_RENEWED
        turn.is_open, turn.closed_at = state.traits.reports_turns, None
        if self._open_id:
            turn.unfinished_ids.add(self._open_id)
        if turn.verdict is None:
            yield from self._note_report(turn)
        if not (state.agent.has_unheard_speech or turn.overlaps):
            yield self._interrupt("model")  # nothing would be lost, and its next response will do
        elif turn.verdict is None and not turn.is_echo:
            yield from self._pause()

    @on(TurnWanted)
    def _on_turn_wanted(self, wanted: TurnWanted) -> Messages:
        if not self._state.is_barge_in_blocked:
            if turn := self._undecided:
                turn.verdict = Verdict.TURN
            yield from (Input.SPEECH_RENEWED, self._interrupt(wanted.cause), Input.TURN_TAKEN)

    @on(StartTurn)
    def _on_manual_turn_begun(self) -> None:
        if turn := self._state.evidence:
            turn.is_open = True

    @on(SpeechStopped, Action.COMMIT_TURN, Action.CLEAR_TURN)
    def _on_turn_ended(self) -> Messages:
        if turn := self._state.evidence:
            turn.is_open, turn.closed_at = False, self._now()
            if turn.lacks_transcript:
                yield Input.TURN_UNTRANSCRIBED

    @on(ResponseAnnounced, ResponseStarted)
    def _on_response(self, response: Message) -> Messages:
        """From a model that reports no turns, an answer may be the only sign that it heard one."""
        state, turn = self._state, self._undecided
        if state.traits.reports_turns:
            return
        if isinstance(response, ResponseStarted):
            has_new_speech, self._has_new_speech = self._has_new_speech, False
            if has_new_speech and state.has_unanswered_speech:
                yield Input.TURN_TAKEN
        elif turn and not turn.heard and (state.has_held_response or not turn.overlaps):
            is_answer = turn.is_reported or turn.sound.is_likely_words
            if is_answer:
                turn.reported_at = turn.reported_at or self._now()
                yield from self._on_turn_ended()

    @on(Transcribed)
    def _on_transcribed(self, said: Transcribed) -> Messages:
        if said.speaker != "caller":
            return
        known_text = self._state.transcript.text_of("caller", said.id)
        if turn := self._turn_of(said.id, is_new=not known_text):
            turn.on_transcribed(said, len(known_text))
            if turn is self._undecided:
                if not turn.is_reported:
                    yield from self._note_report(turn)
                self._note_echo(turn)
            elif turn.verdict is not Verdict.TURN and turn.shows_words():
                yield from self._overturn(turn)
        text = "" if turn and turn.is_echo else said.text
        yield CallerSaid(said.id, text, has_words(text), said.is_whole)

    @on(Input.ANSWER_DROPPED)
    def _on_answer_dropped(self) -> None:
        if (turn := self._state.evidence) and turn.is_dismissed:
            turn.has_lost_answer = True

    @on(SessionLost)
    def _on_session_lost(self) -> Messages:
        """The next session is sent the caller's words again, and reports them afresh."""
        self._open_id = ""
        if turn := self._state.evidence:
            turn.forget_reports()
            if turn.verdict is None and turn.overlaps and turn.sound.words_ms:
                yield from self._take(turn)  # no transcript can come, nor the rest of the reply

    # Gathering.

    def _current(self) -> Generator[Message, None, Evidence | None]:
        """The turn that a new sign of speech belongs to."""
        state, turn, now = self._state, self._state.evidence, self._now()
        # A full-duplex model decides for itself, and with push-to-talk the key does.
        if state.traits.full_duplex or state.has_talk_key or state.caller is None:
            return None
        goes_on = turn and turn.verdict is Verdict.TURN and turn.is_open
        if turn and (turn.verdict is None or (goes_on and not state.agent.has_unheard_speech)):
            return turn
        yield from self._learn_loudness()
        self._earlier, turn = turn, Evidence(state.settings, state.traits, now)
        turn.on_heard(state.heard, now)
        turn.is_open = state.turn is not Turn.NONE
        if state.turn is Turn.REPORTED:
            turn.reported_at = now
            turn.unfinished_ids.update([self._open_id] if self._open_id else [])
        yield turn
        return turn

    def _note_overlap(self, turn: Evidence) -> None:
        agent = self._state.agent
        if agent.has_unheard_speech:
            turn.overlaps = turn.holds_answers = True
            is_whole = self._state.last_reply is not LastReply.CUT_BY_PROVIDER
            turn.may_be_answer |= is_whole if agent.is_finishing else agent.has_just_asked()
        else:
            turn.may_be_answer |= turn.overlaps

    def _note_report(self, turn: Evidence) -> Messages:
        state = self._state
        turn.reported_at = turn.reported_at or self._now()
        if not state.has_manual_turns:
            yield Calibrate("strain")
        self._note_echo(turn)
        if not (turn.overlaps or turn.texts):
            self._note_overlap(turn)
        # While an earlier answer is owed, the response to this turn has to give that as well.
        if not state.is_response_pending:
            is_uncut = state.traits.reports_turns and state.last_reply is not LastReply.INTERRUPTED
            turn.holds_answers |= is_uncut or state.has_manual_turns
        turn.needs_answer |= not (turn.overlaps or turn.holds_answers)

    def _note_echo(self, turn: Evidence) -> None:
        state = self._state
        if turn.echoed_words is None and state.caller and state.caller.awaits_echo:
            turn.echoed_words = frozenset(words_of(state.agent.latest_words))

    def _turn_of(self, turn_id: str, *, is_new: bool) -> Evidence | None:
        latest, earlier = self._state.evidence, self._earlier
        for turn in (latest, earlier):
            if turn and turn_id in turn.unfinished_ids:
                return turn
        if self._open_id:  # this model names its turns, so that was none of these
            return next((t for t in (latest, earlier) if t and turn_id in t.texts), None)
        if is_new and earlier and earlier.verdict is Verdict.TURN and not earlier.texts:
            ended_at = earlier.closed_at or earlier.voice_ended_at
            if self._now() < ended_at + _OWED_TRANSCRIPT_S:
                return earlier
        return latest

    # The verdict.

    def settle(self) -> Messages:
        turn = self._state.evidence
        if turn is not None and turn.verdict is None:
            return self._weigh(turn)
        if self._state.agent.is_paused:  # the turn has not cut it, as it became protected meanwhile
            return (Action.RESUME,)
        return self._learn_loudness() if self._unconfirmed and not self._state.heard else ()

    def _weigh(self, turn: Evidence) -> Messages:
        now = self._now()
        self._note_echo(turn)
        if verdict := Verdict.TURN if self._would_be_cut_off(turn) else turn.weigh(now):
            self._look_again.stop()
            yield from self._take(turn) if verdict is Verdict.TURN else self._dismiss(turn, verdict)
            return
        is_early = now < self._paused_at + SUSPECT_FOR_S and not turn.is_echo
        if self._state.agent.is_paused and not (is_early or turn.calls_for_silence(now)):
            yield from self._resume(turn)
        self._look_again.start(max(_LOOK_EVERY_S, turn.began_at + SUSPECT_FOR_S - now))

    def _would_be_cut_off(self, turn: Evidence) -> bool:
        """With no session to transcribe a "wait!", the hang-up would come before any verdict."""
        state = self._state
        is_urgent = (
            state.ending is Ending.CANCELLABLE_GOODBYE and state.session is not Session.READY
        )
        return is_urgent and turn.sound.is_certainly_words

    def _take(self, turn: Evidence) -> Messages:
        state = self._state
        turn.verdict, self._unconfirmed = Verdict.TURN, turn
        if turn.has_false_pause and self._false_pauses:
            self._false_pauses.pop()  # late, but it was no false alarm
            yield InstantPausesOff(until=-inf)
        yield Calibrate("trust")
        if turn.overlaps and not state.is_barge_in_blocked:
            is_by_model = turn.is_reported and not state.has_manual_turns
            yield self._interrupt("model" if is_by_model else "speech")
        yield Input.TURN_TAKEN
        if turn.lacks_transcript:
            yield Input.TURN_UNTRANSCRIBED

    def _dismiss(self, turn: Evidence, verdict: Verdict) -> Messages:
        state = self._state
        turn.verdict, turn.dismissed_at = verdict, self._now()
        yield Calibrate("dismiss", turn.sound if verdict is Verdict.NOISE else None)
        if state.agent.is_paused:
            yield from self._resume(turn)
        # A model that cannot be asked for the rest of a reply can only go on by answering.
        is_only_way = state.last_reply is LastReply.CUT_BY_PROVIDER and not state.traits.takes_text
        if turn.is_reported and not (turn.needs_answer or is_only_way):
            yield from (Input.TURN_DISMISSED, Action.DROP_ANSWER)

    def _overturn(self, turn: Evidence) -> Messages:
        """Its words came too late for the verdict, and they call for an answer."""
        if turn is not self._state.evidence or self._now() > turn.dismissed_at + _LATE_TRANSCRIPT_S:
            return
        if not turn.is_reported:  # then its answer was not dropped, and may be what is playing
            turn.overlaps &= self._state.agent.reply_began_at <= turn.dismissed_at
        yield from self._take(turn)
        if turn.has_lost_answer:
            yield Say(prompts.ANSWER_AFTER_ALL, "say-again")

    def _learn_loudness(self) -> Messages:
        if turn := self._unconfirmed:
            self._unconfirmed = None
            yield Calibrate("confirm", turn.sound)

    # Acting on the reply.

    def _pause(self) -> Messages:
        state, agent = self._state, self._state.agent
        is_playing = agent.has_unheard_speech and not agent.is_paused
        if state.caller and is_playing and not state.is_barge_in_blocked:
            self._paused_at, self._pause_delay_ms = self._now(), state.caller.since_onset_ms
            yield from (Action.PAUSE, Paused())

    def _resume(self, turn: Evidence) -> Messages:
        state, recent = self._state, self._false_pauses
        is_backchannel = turn.verdict is Verdict.BACKCHANNEL
        yield from (Action.RESUME, Resumed("backchannel" if is_backchannel else "noise"))
        if is_backchannel:
            return
        if not turn.is_reported:
            yield Calibrate("dismiss", turn.sound)
            if turn.sound.words_ms and (state.ending is not Ending.NONE or not turn.may_be_answer):
                yield Input.FALSE_ALARM  # else the model is nudged, should it have missed them
        turn.has_false_pause = True
        recent.append(self._now())
        if recent and len(recent) == recent.maxlen:
            if state.pauses_instantly and self._now() < recent[0] + _FALSE_PAUSE_WINDOW_S:
                yield Notice("instant_barge_in_off", "this line causes false pauses")
            yield InstantPausesOff(until=recent[0] + _FALSE_PAUSE_WINDOW_S)

    def _interrupt(self, cause: Cause) -> Interrupt:
        state = self._state
        if cause == "key" or state.caller is None:
            return Interrupt(cause)
        is_paused = state.agent.is_paused
        return Interrupt(cause, self._pause_delay_ms if is_paused else state.caller.since_onset_ms)
