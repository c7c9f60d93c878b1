"""A caller who says nothing is asked whether they are there, and at last bid goodbye.

Only words and keys count as saying something: hold music makes turns too, and gets answers.
"""

from math import inf

from bridge.call.actions import Calibrate, Say
from bridge.call.dispatch import Messages, on
from bridge.call.inputs import CallerSaid, HangUpWanted, Input, KeyPressed
from bridge.call.rules.rule import Rule
from bridge.call.state import Response, Turn
from bridge.legs import prompts
from bridge.legs.facts import EndReason

_LOOK_AGAIN_S = 0.5
_UNREPORTED_SPEECH_S = 3  # a voice that the model ignores for this long is not the caller


class Silence(Rule):
    def _set_up(self) -> None:
        self._settings = self._state.settings.silence
        self._due = self._timer(self._on_due)
        self._prompts = 0
        self._silent_since: float | None = None  # None until the agent is next idle
        self._idle_since = 0.0
        self._untranscribed_at: float | None = None  # a turn that counts unless it proves wordless
        self._was_wordless = False  # the latest turn

    @property
    def _overdue_s(self) -> float:
        if self._silent_since is None:
            return -inf
        return self._now() - self._silent_since - self._settings.prompt_after_s

    @on(KeyPressed, Input.TALK_KEY_PRESSED)
    def _on_caller_active(self) -> None:
        self._prompts, self._untranscribed_at = 0, None
        self._restart()

    @on(Input.TURN_UNTRANSCRIBED)
    def _on_untranscribed_turn(self) -> None:
        self._untranscribed_at = self._now()

    @on(CallerSaid)
    def _on_transcript(self, said: CallerSaid) -> Messages:
        if said.has_words:
            self._on_caller_active()
        elif said.is_whole:
            self._untranscribed_at, self._was_wordless = None, True
            if self._settings.prompt_after_s and self._overdue_s >= 0:
                yield from self._ask()  # with one such turn after another, the agent is never idle

    @on(Input.REPLY_SOUNDED)
    def _on_reply(self) -> None:
        if not self._was_wordless and self._untranscribed_at is None:
            self._restart()

    def settle(self) -> None:
        state = self._state
        if state.is_line_held or not state.is_free_to_talk:
            self._restart()
        elif (
            state.response is not Response.NONE
            or state.agent.has_unheard_speech
            or (state.is_response_due and state.turn is not Turn.REPORTED)
        ):
            self._due.stop()
        elif self._settings.prompt_after_s and not self._due.running:
            self._idle_since = now = self._now()
            self._silent_since = self._silent_since or now
            self._due.start(-self._overdue_s)

    def _restart(self) -> None:
        self._silent_since, self._was_wordless = None, False
        self._due.stop()

    def _on_due(self) -> Messages:
        state = self._state
        would_report = state.traits.reports_turns and not state.has_manual_turns
        is_ignored = state.turn is Turn.NONE and self._overdue_s > _UNREPORTED_SPEECH_S
        if state.caller_may_be_talking and not (would_report and is_ignored):
            self._due.start(_LOOK_AGAIN_S)
        elif (spoke_at := self._untranscribed_at) is not None:
            self._on_caller_active()
            self._silent_since = max(self._idle_since, spoke_at)
        else:
            yield from self._ask()

    def _ask(self) -> Messages:
        self._prompts += 1
        self._restart()
        if self._state.has_manual_turns:  # else the model would hear a softer speaker
            yield Calibrate("forget_caller")
        if self._prompts <= self._settings.prompts:
            yield Say(prompts.STILL_THERE, "still-there")
        else:
            # If sound without words has cancelled one goodbye, it does not cancel the next.
            is_first = self._prompts == self._settings.prompts + 1
            yield HangUpWanted(EndReason.SILENCE, prompts.GOODBYE_SILENT, is_cancellable=is_first)
