"""Sees to it that a caller who is owed an answer gets one.

A model can miss a short "yes", take a cough for a turn, answer with nothing, or go mute on a
healthy socket. First it is prompted; if that fails too, the session counts as failed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from bridge.call import cues
from bridge.call.events import Answered
from bridge.call.hearing import HANGOVER_S
from bridge.call.model import Failed, Fault, Notice, ResponseEnded

if TYPE_CHECKING:
    from bridge.call.call import Call

_NUDGE_AFTER_S = 3.5
_MAX_NUDGES = 2  # in a row: a television in the room is not a caller
_MAX_RETRIES = 2
_SHORT_REMARK_S = 2.0
_QUICK_RESUME_S = 1.5
_SURELY_SPEECH_S = 1.0
_ANSWER_TAKES_S = 2.0  # a prompt gets this long before the holding sound


class ReplyWatch:
    def __init__(self, call: Call) -> None:
        self._call, self._now = call, call.schedule.now
        self._mute_s = call.settings.recovery.mute_s
        self._deadline = call.schedule.timer(self._on_deadline)
        self._nudge = call.schedule.timer(self._on_nudge)
        self.turn_open = False  # by the model's account
        self.responding = False
        self.asked = False  # a response is due and has not begun
        self.interrupted = False  # a reply was cut, and none has followed
        self.unanswered_speech = False
        self._due_at = self._waiting_since = 0.0
        self._speech_began_at = 0.0
        self._speech_ended_at: float | None = None
        self._noticed = self._produced = False
        self._nudges = self._retries = 0

    @property
    def owed(self) -> bool:
        return self.asked or self.responding

    @property
    def expecting(self) -> bool:
        return self.owed or self.turn_open or self._nudge.running

    def expect(self) -> None:
        self.asked = True
        self._nudge.stop()
        if self._deadline.running:
            self._deadline.start(min(_ANSWER_TAKES_S, self._due_at - self._now()))
        else:
            self._restart_deadline()
        self._call.review()

    def on_progress(self) -> None:
        self._due_at = max(self._due_at, self._now() + self._mute_s)

    def on_caller_speech(self, speaking: bool) -> None:
        call, now = self._call, self._now()
        if speaking:
            self._speech_began_at, self._speech_ended_at = now, None
            self._noticed = self.turn_open
            self.unanswered_speech |= call.caller_has_turn
            return
        if call.manual_turns and not self.unanswered_speech:
            return
        self._speech_ended_at = now - HANGOVER_S
        if call.manual_turns or not call.model:
            return
        if self.turn_open:
            self._wait_from_end_of_speech(call.link.traits.turn_patience_s)
        elif not self._noticed:
            self.await_reaction(now - self._speech_began_at)

    def await_reaction(self, speech_s: float = _SURELY_SPEECH_S) -> None:
        """The caller has spoken, and the model has given no sign of hearing it."""
        if self._nudges < _MAX_NUDGES and (
            self._call.link.traits.takes_text or speech_s >= _SURELY_SPEECH_S
        ):
            traits = self._call.link.traits
            patience_s = 0 if traits.reports_turns else traits.turn_patience_s
            self._wait_from_end_of_speech(patience_s)
            in_time_s = max(self._due_at - self._now() - _ANSWER_TAKES_S, _QUICK_RESUME_S)
            self._nudge.start(min(_NUDGE_AFTER_S + patience_s, in_time_s))

    def on_false_alarm(self) -> None:
        self.unanswered_speech, self._speech_ended_at = False, None
        self._nudge.stop()
        if self.interrupted and self._call.link.traits.takes_text:
            self._nudge.start(0)
        elif not self.expecting:
            self._deadline.stop()

    def on_caller_back(self) -> None:
        """From a transfer: the time away was no delay of the model's."""
        self._speech_ended_at = None
        self.on_progress()

    def on_barge_in(self, *, by_key: bool) -> None:
        self.interrupted, self._noticed = True, self.turn_open
        if not (by_key or self.turn_open or self._call.caller_speaking or self._call.manual_turns):
            self.await_reaction(0)

    def on_turn_started(self) -> None:
        self._nudges, self.unanswered_speech = 0, True
        if self._call.link.traits.reports_turns and not self.turn_open:
            self.turn_open = self._noticed = True
            self._nudge.stop()
            if not self._call.caller_speaking:
                self._speech_began_at = self._now()
            if not self._deadline.running:
                self._restart_deadline()

    def on_turn_ended(self) -> None:
        self.turn_open = False
        self._speech_ended_at = self._speech_ended_at or self._now()
        if self.asked:
            self._wait_from_end_of_speech()
        else:
            self._restart_deadline()
        self.asked = True
        if self.interrupted:
            self._nudge.start(_NUDGE_AFTER_S)

    def on_caller_transcribed(self) -> None:
        self._nudges = 0
        if not self.owed:
            self.on_progress()

    def on_response_started(self) -> None:
        self.asked, self.responding, self._produced, self._noticed = False, True, False, True
        self._nudge.stop()
        if not self._deadline.running:
            self._restart_deadline()

    def on_output(self, *, spoken: bool) -> None:
        """A reply or a tool call has begun."""
        self._produced, self._retries, self.interrupted = True, 0, False
        if not self._call.caller_has_turn and not self.turn_open:
            self.unanswered_speech = False
            self._call.uplink.forget(keep_ms=0)
        if spoken and self._speech_ended_at is not None:
            self._call.emit(Answered(round((self._now() - self._speech_ended_at) * 1000)))
            self._speech_ended_at = None

    def on_response_ended(self, event: ResponseEnded) -> None:
        call = self._call
        was_responding, self.responding = self.responding, False
        if not was_responding and event.outcome != "cancelled":
            self.asked = self._produced = False  # it ended without having begun
        if self.asked or self.turn_open:
            self.on_progress()
            return
        if not self._nudge.running:
            self._deadline.stop()
        empty = event.outcome == "completed" and not self._produced
        if event.outcome == "failed" or (empty and not call.caller_speaking):
            self._retry(event)

    def on_session_lost(self) -> None:
        self.turn_open = self.responding = self.asked = False
        self._nudges = self._retries = 0
        self._nudge.stop()
        self._deadline.stop()

    def _retry(self, event: ResponseEnded) -> None:
        call, failed = self._call, event.outcome == "failed"
        call.emit(Notice("response_failed" if failed else "response_empty", event.detail))
        if (
            call.closing.under_way
            or call.ledger.busy
            or not (failed or call.link.traits.takes_text)
        ):
            return
        self._retries += 1
        if self._retries > _MAX_RETRIES or not call.link.traits.takes_text:
            call.link.fail(Failed(Fault.BAD_RESPONSE, event.detail or "its responses were empty"))
            return
        call.prompt(cues.PICK_UP if self.interrupted else cues.TRY_AGAIN)
        if failed:
            call.floor.fill_silence()

    def _restart_deadline(self, extra_s: float = 0) -> None:
        self._waiting_since = self._now()
        self._due_at = self._waiting_since + self._mute_s + extra_s
        self._deadline.start(self._mute_s / 2 + extra_s)

    def _wait_from_end_of_speech(self, extra_s: float = 0) -> None:
        """A caller who says "hello?" into the silence must not put the deadline off for ever."""
        now = self._now()
        short = now - self._speech_began_at < _SHORT_REMARK_S
        after_a_wait = self._speech_began_at - self._waiting_since > _QUICK_RESUME_S
        if self._deadline.running and short and after_a_wait:
            self._due_at = max(self._due_at, now + _SHORT_REMARK_S)
        else:
            self._restart_deadline(extra_s)

    def _on_nudge(self) -> None:
        call = self._call
        occupied = call.keypad.busy or call.ledger.busy or call.closing.transferring
        if call.caller_speaking or call.floor.busy or occupied:
            if not self.owed:  # the next end of speech starts over
                self._deadline.stop()
        elif call.link.traits.takes_text and not self.responding:
            self._nudges += 1
            call.prompt(cues.PICK_UP if self.interrupted else cues.UNANSWERED)
        call.review()

    def _on_deadline(self) -> None:
        call = self._call
        softly_speaking = self.turn_open and call.hearing and call.hearing.quiet_s < 2
        if talking := call.caller_has_turn or softly_speaking:
            self._due_at = max(self._due_at, self._now() + 1)
        if self.responding and call.floor.sounding:
            self.on_progress()  # some models end a response only when they reckon it has played
        if call.ledger.busy or call.closing.transferring:
            self.on_progress()  # it may be waiting for a tool's result, or for the caller's audio
        wait_s = self._due_at - self._now()
        if wait_s > self._mute_s / 2:
            self._deadline.start(wait_s - self._mute_s / 2)
        elif wait_s > 0:
            self._deadline.start(min(wait_s, 1))
            if self.expecting and not talking:
                call.floor.fill_silence()  # half the time is up: let the caller know we are here
        else:
            call.link.fail(Failed(Fault.MUTE, f"no answer within {self._mute_s:g} s"))
