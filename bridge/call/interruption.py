"""Barge-in: pause on suspicion, and end a reply only on evidence that a person has the turn."""

from __future__ import annotations

from collections import deque
from math import inf
from typing import TYPE_CHECKING, Literal

from bridge.audio.speech import Heard
from bridge.call.events import BargedIn, Paused, Resumed
from bridge.call.evidence import SUSPECT_FOR_S, Evidence, Verdict
from bridge.legs import prompts
from bridge.legs.model import Notice, Transcribed
from bridge.legs.words import words_of

if TYPE_CHECKING:
    from bridge.call.call import Call

_LOOK_EVERY_S = 0.1
_FALSE_PAUSE_WINDOW_S = 60
_LATE_TRANSCRIPT_S = 10  # words that come later than this no longer overturn a verdict
_OWED_TRANSCRIPT_S = 3
_UNWANTED_ANSWER_S = 1.0  # how long a request for the rest of a reply waits for that to pass


class Interruption:
    """Gathers the `Evidence` on one possible turn at a time, and acts on its verdict."""

    def __init__(self, call: Call) -> None:
        self._call, self._settings, self._now = call, call.settings.barge_in, call.schedule.now
        self._timer = call.schedule.timer(self._look)
        self._carry_on = call.schedule.timer(self._ask_for_the_rest)
        self._turn: Evidence | None = None  # the latest
        self._earlier: Evidence | None = None
        self._open_id = ""  # of the turn that the model reported last
        self._decided_at = self._paused_at = -inf
        self._delay_ms: int | None = None
        self._is_level_due = self._has_false_pause = False
        self._false_pauses: deque[float] = deque(maxlen=self._settings.max_false_pauses)

    @property
    def caller_may_be_talking(self) -> bool:
        """Whether the latest sound is too new to tell, or is a turn that we cannot hear."""
        turn = self._turn
        if turn is None or turn.verdict in (Verdict.NOISE, Verdict.BACKCHANNEL):
            return False
        is_new = self._now() < turn.began_at + SUSPECT_FOR_S
        return is_new or (turn.is_open and turn.sound.best_odds == -inf)

    @property
    def hears_only_noise(self) -> bool:
        return self._turn is not None and self._turn.sound.is_plainly_noise

    @property
    def _paused(self) -> bool:
        playout = self._call.floor.playout
        return playout is not None and playout.paused

    @property
    def _undecided(self) -> Evidence | None:
        return self._turn if self._turn and self._turn.verdict is None else None

    @property
    def _weighs_turns(self) -> bool:
        """A full-duplex model decides for itself, and with push-to-talk the key does."""
        call = self._call
        return not (call.link.traits.full_duplex or call.settings.turns.ended_by == "key")

    # From our own detector.

    def on_caller_sound(self, heard: Heard) -> None:
        """It changed its mind, or a reply began while the caller speaks."""
        turn = self._current() if heard else self._turn
        if turn is None:
            return
        turn.on_heard(heard, self._now())
        if heard and turn.verdict is None:
            self._note_overlap(turn)
            if self._may_pause_at_once():
                self._pause()
        if heard is Heard.WORDS and not self._call.link.traits.reports_turns:
            self._call.link.gate.expect_new_turn()
        self._look()

    # From the model, or from manual turns.

    def on_model_heard_speech(self, turn_id: str = "") -> None:
        call = self._call
        if call.floor.shielded:
            return
        self._open_id = turn_id
        turn = self._current()
        if turn is None:
            if call.link.traits.full_duplex and call.floor.playing_reply:
                call.closing.on_caller_spoke()  # the model itself decides whether to give way
            else:
                self.barge_in("model")
            call.opening.on_caller_spoke()
            return
        call.link.gate.expect_new_turn()
        turn.is_open, turn.closed_at = call.link.traits.reports_turns, None
        if turn_id:
            turn.unfinished_ids.add(turn_id)
        if turn.verdict is None:
            self._note_report(turn)
        if not call.floor.busy and not turn.overlaps:
            self._cut_short("model")  # nothing would be lost, and its next response will do
        elif turn.verdict is None and not turn.is_echo:
            self._pause()
        self._look()

    def on_manual_turn_begun(self) -> None:
        if self._turn:
            self._turn.is_open = True

    def on_manual_turn_committed(self) -> None:
        if self._weighs_turns:
            self.on_model_heard_speech()
        else:
            self.barge_in("speech")

    def on_turn_ended(self) -> None:
        if turn := self._turn:
            turn.is_open, turn.closed_at = False, self._now()
            self._note_if_untranscribed(turn)
            self._look()

    def on_response_announced(self) -> None:
        """From a model that reports no turns, an answer may be the only sign that it heard one."""
        turn, gate = self._undecided, self._call.link.gate
        if turn and not (turn.heard or self._call.link.traits.reports_turns):
            is_answer = gate.has_response or not turn.overlaps
            if is_answer and (turn.is_reported or turn.sound.is_likely_words):
                turn.reported_at = turn.reported_at or self._now()
                self.on_turn_ended()

    def on_transcribed(self, said: Transcribed, known_text: str) -> bool:
        """Returns false for the agent's own echo. `known_text` is what that turn had before."""
        turn = self._turn_of(said.id, is_new=not known_text)
        if turn is None:
            return True
        turn.texts[said.id] = said.text[turn.text_starts.setdefault(said.id, len(known_text)) :]
        if said.is_whole:
            turn.unfinished_ids.discard(said.id)
        else:
            turn.unfinished_ids.add(said.id)
        if turn is self._undecided:
            if not turn.is_reported:
                self._note_report(turn)
            self._look()
        elif turn.verdict is not Verdict.TURN and turn.shows_words():
            self._overturn(turn)
        return not turn.is_echo

    def on_session_lost(self) -> None:
        """The next session is sent the caller's words again, and reports them afresh."""
        self._open_id = ""
        self._carry_on.stop()
        if turn := self._turn:
            turn.is_open, turn.reported_at, turn.closed_at = False, None, None
            turn.texts.clear()
            turn.unfinished_ids.clear()
            if turn.verdict is None and turn.overlaps and turn.sound.words_ms:
                self._take(turn)  # no transcript of it can come, and the reply cannot be finished

    def on_line_lost(self) -> None:
        self._timer.stop()
        self._turn = self._earlier = None
        self._call.link.gate.open()

    def barge_in(self, cause: Literal["model", "speech", "key"]) -> None:
        """The caller takes the turn with no need for evidence, if they may interrupt at all."""
        call = self._call
        if call.floor.shielded:
            return
        if turn := self._undecided:
            turn.verdict = Verdict.TURN
        call.link.gate.expect_new_turn()
        self._cut_short(cause)
        call.closing.on_caller_spoke()
        call.link.gate.open()
        call.review()

    # Gathering.

    def _current(self) -> Evidence | None:
        """The turn that a new sign of speech belongs to."""
        call, turn = self._call, self._turn
        if not self._weighs_turns or call.hearing is None:
            return None
        goes_on = turn and turn.verdict is Verdict.TURN and turn.is_open and not call.floor.busy
        if turn and (turn.verdict is None or goes_on):
            return turn
        self._learn_level()
        self._earlier, now = turn, self._now()
        self._turn = turn = Evidence(
            self._settings, call.link.traits, call.hearing.new_sound(), now
        )
        self._has_false_pause = False
        turn.on_heard(call.hearing.heard, now)
        turn.is_open = call.watch.turn_open or bool(call.manual_turns and call.manual_turns.open)
        if call.watch.turn_open:
            turn.reported_at = now
            turn.unfinished_ids.update([self._open_id] if self._open_id else [])
        return turn

    def _note_overlap(self, turn: Evidence) -> None:
        floor, gate = self._call.floor, self._call.link.gate
        turn.may_be_answer |= turn.overlaps and not floor.busy
        if floor.busy:
            turn.overlaps = gate.holds_answers = True
            turn.may_be_answer |= floor.invites_answer()

    def _note_report(self, turn: Evidence) -> None:
        call = self._call
        turn.reported_at = turn.reported_at or self._now()
        if call.hearing and not call.manual_turns:
            call.hearing.strain()
        self._note_echo(turn)
        if not (turn.overlaps or turn.texts):
            self._note_overlap(turn)
        # While an earlier answer is owed, the response to this turn has to give that as well.
        may_hold = call.link.traits.reports_turns and not (
            call.watch.owed or call.watch.interrupted
        )
        call.link.gate.holds_answers |= may_hold or bool(call.manual_turns and not call.watch.owed)
        if not (turn.overlaps or call.link.gate.holds_answers):
            turn.needs_answer = True

    def _note_echo(self, turn: Evidence) -> None:
        call = self._call
        if turn.echoed_words is None and call.hearing and call.hearing.awaits_echo:
            turn.echoed_words = frozenset(words_of(call.floor.latest_words()))

    def _turn_of(self, turn_id: str, *, is_new: bool) -> Evidence | None:
        latest, earlier = self._turn, self._earlier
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

    def _look(self) -> None:
        turn, now = self._undecided, self._now()
        if turn is None:
            if self._turn and not self._turn.heard:
                self._learn_level()
            return
        self._note_echo(turn)
        verdict = turn.weigh(now)
        if verdict is Verdict.TURN:
            self._take(turn)
        elif verdict:
            self._dismiss(turn, verdict)
        else:
            is_early = now < self._paused_at + SUSPECT_FOR_S and not turn.is_echo
            if self._paused and not (is_early or turn.calls_for_silence(now)):
                self._resume(turn, Verdict.NOISE)
            self._timer.start(max(_LOOK_EVERY_S, turn.began_at + SUSPECT_FOR_S - now))

    def _take(self, turn: Evidence) -> None:
        call = self._call
        turn.verdict, self._is_level_due = Verdict.TURN, True
        self._timer.stop()
        if self._has_false_pause and self._false_pauses:
            self._false_pauses.pop()  # late, but it was no false alarm
        if not turn.heard:
            self._learn_level()
        if call.hearing:
            call.hearing.trust()
        if turn.overlaps and not call.floor.shielded:
            self._cut_short("model" if turn.is_reported and not call.manual_turns else "speech")
        call.closing.on_caller_spoke()
        call.opening.on_caller_spoke()
        self._note_if_untranscribed(turn)
        call.link.gate.open()
        call.review()

    def _dismiss(self, turn: Evidence, verdict: Verdict) -> None:
        call, gate = self._call, self._call.link.gate
        turn.verdict, self._decided_at = verdict, self._now()
        self._timer.stop()
        if call.hearing:
            call.hearing.dismiss(turn.sound if verdict is Verdict.NOISE else None)
        if self._paused:
            self._resume(turn, verdict)
        # A model that cannot be asked for the rest of a reply can only go on by answering.
        is_only_way_on = call.watch.was_cut_short and not call.link.traits.takes_text
        if turn.is_reported and not (turn.needs_answer or is_only_way_on):
            call.watch.on_turn_dismissed()
            gate.drop_answer()
            if call.watch.was_cut_short:
                self._carry_on.start(0 if gate.has_dropped else _UNWANTED_ANSWER_S)
        else:
            gate.open()
        call.review()

    def _overturn(self, turn: Evidence) -> None:
        """Its words came too late for the verdict, and they call for an answer."""
        call = self._call
        if turn is not self._turn or self._now() > self._decided_at + _LATE_TRANSCRIPT_S:
            return
        if not turn.is_reported:  # then its answer was not dropped, and may be what is playing
            turn.overlaps &= not call.floor.has_begun_reply_since(self._decided_at)
        has_lost_answer = turn.is_reported and call.link.gate.has_dropped
        self._take(turn)
        if has_lost_answer:
            call.prompt(prompts.ANSWER_AFTER_ALL)

    def _ask_for_the_rest(self) -> None:
        call = self._call
        if self._undecided and self._undecided.is_reported:
            return  # the next verdict sees to it
        if call.watch.was_cut_short and not (call.watch.owed or call.closing.under_way):
            call.watch.was_cut_short = False
            call.prompt(prompts.carry_on(call.floor.latest_words()))

    def _note_if_untranscribed(self, turn: Evidence) -> None:
        is_over = turn.verdict is Verdict.TURN and turn.is_reported and not turn.is_open
        if is_over and not (turn.texts or turn.sound.is_noise):
            self._call.silence.on_untranscribed_turn()

    def _learn_level(self) -> None:
        if self._is_level_due and self._turn and self._call.hearing:
            self._call.hearing.confirm(self._turn.sound)
        self._is_level_due = False

    # Acting on the reply.

    def _may_pause_at_once(self) -> bool:
        call, recent = self._call, self._false_pauses
        if self._settings.mode != "instant" or not (
            call.line and call.line.traits.flushes_promptly
        ):
            return False
        is_full = bool(recent) and len(recent) == recent.maxlen
        return not (is_full and self._now() < recent[0] + _FALSE_PAUSE_WINDOW_S)

    def _pause(self) -> None:
        call, playout = self._call, self._call.floor.playout
        if playout and call.floor.busy and not (playout.paused or call.floor.shielded):
            playout.pause()
            call.link.gate.holds_all = True
            self._paused_at, self._delay_ms = self._now(), self._since_first_sound_ms()
            call.emit(Paused())

    def _resume(self, turn: Evidence, verdict: Verdict) -> None:
        call = self._call
        assert call.floor.playout is not None
        is_backchannel = verdict is Verdict.BACKCHANNEL
        call.emit(Resumed("backchannel" if is_backchannel else "noise"))
        call.floor.playout.resume()
        call.link.gate.let_reply_go_on()
        if is_backchannel:
            return
        if call.hearing and not turn.is_reported:
            call.hearing.dismiss(turn.sound)
            if turn.sound.words_ms and (call.closing.under_way or not turn.may_be_answer):
                call.watch.on_false_alarm()  # else the model is nudged, should it have missed them
        was_instant = self._may_pause_at_once()
        self._false_pauses.append(self._now())
        self._has_false_pause = True
        if was_instant and not self._may_pause_at_once():
            call.emit(Notice("instant_barge_in_off", "this line causes false pauses"))

    def _cut_short(self, cause: Literal["model", "speech", "key"]) -> None:
        call, gate = self._call, self._call.link.gate
        delay_ms = self._delay_ms if self._paused else self._since_first_sound_ms()
        was_responding = call.watch.responding
        self._carry_on.stop()
        heard_ms = call.floor.interrupt(stops_model=not gate.has_response)
        if heard_ms is not None or was_responding:
            call.watch.on_barge_in(by_key=cause == "key")
        if heard_ms is not None:
            call.emit(BargedIn(cause, heard_ms, None if cause == "key" else delay_ms))
        gate.refuse_tools()

    def _since_first_sound_ms(self) -> int | None:
        return self._call.hearing.since_first_sound_ms if self._call.hearing else None
