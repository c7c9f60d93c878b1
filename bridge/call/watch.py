"""Follows whose move it is, and sees to it that a caller who is owed an answer gets one.

A model can miss a short "yes", take a cough for a turn, answer with nothing, or go mute on a
healthy socket. It is nudged with a prompt; if its deadline passes even so, the session has failed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from bridge.audio.speech import Heard
from bridge.call.deadline import ANSWER_TAKES_S, PAUSE_IN_TURN_S, MuteDeadline
from bridge.call.events import Answered
from bridge.call.hearing import HANGOVER_S
from bridge.legs import prompts
from bridge.legs.model import Failed, Fault, Notice, ResponseEnded

if TYPE_CHECKING:
    from bridge.call.call import Call

_NUDGE_AFTER_S = 3.5
_MAX_NUDGES = 2  # in a row: a television in the room is not a caller
_MAX_RETRIES = 2
_SURELY_SPEECH_S = 1.0
_LOOK_AGAIN_S = 0.5


class ReplyWatch:
    """An exchange passes through `turn_open`, `asked` and `responding`. They can overlap."""

    def __init__(self, call: Call) -> None:
        self._call, self._now = call, call.schedule.now
        self.deadline = MuteDeadline(call)
        self._nudge = call.schedule.timer(self._on_nudge)
        self.turn_open = False  # the caller is speaking, by the model's account
        self.asked = False  # a response is due and has not begun
        self.responding = False
        self.interrupted = False  # a reply was cut, and none has followed
        self.was_cut_short = False  # by the provider, and the caller has not taken the turn
        self.unanswered_speech = False
        self._is_prompted = False  # `asked` for more than an answer to the caller
        self._lone_turn_id: str | None = None  # the latest turn, if nothing was owed before it
        self._voice_began_at = self._speech_began_at = 0.0
        self._speech_ended_at: float | None = None  # None once it has been answered
        self._noticed = False  # the model has reacted to the caller's latest speech
        self._produced = False  # the running response has spoken or called a tool
        self._nudges = self._retries = 0

    @property
    def owed(self) -> bool:
        return self.asked or self.responding

    @property
    def expecting(self) -> bool:
        return self.owed or self.turn_open or self._nudge.running

    # What the bridge does.

    def expect(self, *, for_turn: bool = False) -> None:
        """The model has been asked for a response."""
        self.asked = True
        if not for_turn:
            self._is_prompted = True
            self._call.link.gate.on_asked()
        self._nudge.stop()
        self.deadline.on_prompt()
        self._call.review()

    def await_reaction(self, speech_s: float = _SURELY_SPEECH_S) -> None:
        """The caller has spoken, and the model has given no sign of hearing it."""
        traits = self._call.link.traits
        # A model that cannot be nudged would fail for ignoring a cough.
        if self._nudges < _MAX_NUDGES and (traits.takes_text or speech_s >= _SURELY_SPEECH_S):
            patience_s = 0 if traits.reports_turns else traits.turn_patience_s
            self.deadline.on_speech_ended(self._speech_began_at, patience_s)
            in_time_s = max(self.deadline.left_s - ANSWER_TAKES_S, PAUSE_IN_TURN_S)
            self._nudge.start(min(_NUDGE_AFTER_S + patience_s, in_time_s))

    def on_session_lost(self) -> None:
        self.turn_open = self.responding = self.asked = False
        self.was_cut_short = self._is_prompted = False
        self._nudges = self._retries = 0
        self._nudge.stop()
        self.deadline.stop()

    # What the caller does, by our own detector.

    def on_caller_sound(self, before: Heard, heard: Heard) -> None:
        """Only words are owed an answer, unless the sound is part of a turn anyway."""
        call, now = self._call, self._now()
        if not before:
            self._voice_began_at = now
        if not (Heard.WORDS in (before, heard) or self.turn_open or call.manual_turns):
            return
        if heard:
            self._speech_began_at, self._speech_ended_at = self._voice_began_at, None
            self._noticed = self.turn_open
            self.unanswered_speech |= call.caller_has_turn
            return
        if call.manual_turns and not self.unanswered_speech:
            return
        self._speech_ended_at = now - HANGOVER_S
        if call.manual_turns or not call.model:
            return
        if self.turn_open:
            self.deadline.on_speech_ended(self._speech_began_at, call.link.traits.turn_patience_s)
        elif not self._noticed and call.hearing and call.hearing.is_certain_of_words:
            self.await_reaction(now - self._speech_began_at)

    def on_barge_in(self, *, by_key: bool) -> None:
        self.interrupted, self.was_cut_short, self._noticed = True, False, self.turn_open
        if not (by_key or self.turn_open or self._call.caller_speaking or self._call.manual_turns):
            self.await_reaction(0)

    def on_false_alarm(self) -> None:
        """What seemed to be a turn needs no answer, but a reply that it cut must go on."""
        self.unanswered_speech, self._speech_ended_at = False, None
        self._nudge.stop()
        if self.interrupted and self._call.link.traits.takes_text:
            self._nudge.start(0)
        elif not self.expecting:
            self.deadline.stop()

    def on_turn_dismissed(self) -> None:
        """The model took a sound for a turn, and its answer to that is not wanted."""
        self.asked, self._noticed = self._is_prompted, True
        self.on_false_alarm()

    def on_caller_back(self) -> None:
        """From a transfer: the time away was no delay of the model's."""
        self._speech_ended_at = None
        self.deadline.extend()

    # What the model reports.

    def on_turn_started(self, turn_id: str) -> None:
        self._lone_turn_id = None if self.owed or self.interrupted else turn_id
        self._nudges, self.unanswered_speech = 0, True
        if self._call.link.traits.reports_turns and not self.turn_open:
            self.turn_open = self._noticed = True
            self._nudge.stop()
            if not self._call.caller_speaking:
                self._speech_began_at = self._now()
            self.deadline.start()

    def on_turn_ended(self) -> None:
        self.turn_open = False
        self._speech_ended_at = self._speech_ended_at or self._now()
        if self.asked:
            self.deadline.on_speech_ended(self._speech_began_at)
        else:
            self.deadline.restart()
        self.asked = True
        if self.interrupted:  # if that turn was only a cough, the model may not respond to it
            self._nudge.start(_NUDGE_AFTER_S)

    def on_wordless_turn(self, turn_id: str) -> None:
        """The model may answer it or not."""
        if turn_id == self._lone_turn_id and not (self.turn_open or self.interrupted):
            self.on_turn_dismissed()

    def on_caller_transcribed(self) -> None:
        self._nudges = 0
        if not self.owed:
            self.deadline.extend()

    def on_response_started(self) -> None:
        self.asked, self.responding, self._produced, self._noticed = False, True, False, True
        self._is_prompted = False
        self._nudge.stop()
        self.deadline.start()

    def on_output(self, *, spoken: bool) -> None:
        """A reply or a tool call has begun."""
        self._produced, self._retries = True, 0
        self.interrupted = self.was_cut_short = False
        if not self._call.caller_has_turn and not self.turn_open:
            self.unanswered_speech = False
            self._call.uplink.forget()
        if spoken and self._speech_ended_at is not None:
            self._call.emit(Answered(round((self._now() - self._speech_ended_at) * 1000)))
            self._speech_ended_at = None

    def on_response_ended(self, event: ResponseEnded) -> None:
        was_responding, self.responding = self.responding, False
        if not was_responding and event.outcome != "cancelled":
            self.asked = self._is_prompted = self._produced = False  # it ended without beginning
        if was_responding and event.outcome == "cancelled" and not self.interrupted:
            self.was_cut_short = self._call.floor.playing_reply
        if self.asked or self.turn_open:
            self.deadline.extend()
            return
        if not self._nudge.running:
            self.deadline.stop()
        empty = event.outcome == "completed" and not self._produced
        if event.outcome == "failed" or (empty and not self._call.caller_speaking):
            self._retry(event)

    # When no answer comes.

    def _retry(self, event: ResponseEnded) -> None:
        call, failed = self._call, event.outcome == "failed"
        takes_text = call.link.traits.takes_text
        call.emit(Notice("response_failed" if failed else "response_empty", event.detail))
        if call.closing.under_way or call.ledger.busy or not (failed or takes_text):
            return
        self._retries += 1
        if self._retries > _MAX_RETRIES or not takes_text:
            call.link.fail(Failed(Fault.BAD_RESPONSE, event.detail or "its responses were empty"))
            return
        call.prompt(prompts.PICK_UP if self.interrupted else prompts.TRY_AGAIN)
        if failed:
            call.floor.fill_silence()

    def _on_nudge(self) -> None:
        call = self._call
        occupied = call.keypad.busy or call.ledger.busy or call.closing.transferring
        if call.hearing and call.hearing.heard is Heard.VOICE:
            self._nudge.start(_LOOK_AGAIN_S)  # it may be only a noise, whose end starts nothing
        elif call.caller_speaking or call.floor.busy or occupied:
            if not self.owed:  # the next end of speech starts over
                self.deadline.stop()
        elif call.link.traits.takes_text and not self.responding:
            self._nudges += 1
            call.prompt(prompts.PICK_UP if self.interrupted else prompts.UNANSWERED)
        call.review()
