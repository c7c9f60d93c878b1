"""A caller who says nothing is asked whether they are there, and at last bid goodbye.

Only words and keys count as saying something: hold music makes turns too, and gets answers.
"""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

from bridge.audio.clips import shipped_clip
from bridge.legs import prompts
from bridge.legs.facts import EndReason

if TYPE_CHECKING:
    from bridge.call.call import Call

_LOOK_AGAIN_S = 0.5
_UNREPORTED_SPEECH_S = 3  # a voice that the model ignores for this long is not the caller


class SilenceTimer:
    def __init__(self, call: Call) -> None:
        self._call, self._settings, self._now = call, call.settings.silence, call.schedule.now
        self._timer = call.schedule.timer(self._on_due)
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

    def on_caller_active(self) -> None:
        self._prompts, self._untranscribed_at = 0, None
        self.restart()

    def on_untranscribed_turn(self) -> None:
        self._untranscribed_at = self._now()

    def on_wordless_turn(self) -> None:
        self._untranscribed_at, self._was_wordless = None, True
        if self._settings.prompt_after_s and self._overdue_s >= 0:
            self._ask()  # with one such turn after another, the agent is never idle

    def on_reply(self) -> None:
        if not self._was_wordless and self._untranscribed_at is None:
            self.restart()

    def restart(self) -> None:
        self._silent_since, self._was_wordless = None, False
        self._timer.stop()

    def review(self, *, is_idle: bool) -> None:
        if not is_idle:
            self._timer.stop()
        elif self._settings.prompt_after_s and not self._timer.running:
            self._idle_since = now = self._now()
            self._silent_since = self._silent_since or now
            self._timer.start(-self._overdue_s)

    def _on_due(self) -> None:
        call = self._call
        if self._is_caller_talking():
            self._timer.start(_LOOK_AGAIN_S)
            return
        if (spoke_at := self._untranscribed_at) is not None:
            self.on_caller_active()
            self._silent_since = max(self._idle_since, spoke_at)
            call.review()
        else:
            self._ask()

    def _ask(self) -> None:
        call = self._call
        self._prompts += 1
        self.restart()
        if call.manual_turns and call.hearing:  # else the model would hear a softer speaker
            call.hearing.forget_caller()
        if self._prompts > self._settings.prompts:
            # If sound without words has cancelled one goodbye, it does not cancel the next.
            is_first = self._prompts == self._settings.prompts + 1
            call.closing.hang_up(EndReason.SILENCE, prompts.GOODBYE_SILENT, cancellable=is_first)
        elif call.link.traits.takes_text:
            call.prompt(prompts.STILL_THERE)
        else:
            call.floor.play(shipped_clip("still-there"), protected=False, label="still there?")

    def _is_caller_talking(self) -> bool:
        call = self._call
        would_report = call.link.traits.reports_turns and not call.manual_turns
        if would_report and not call.watch.turn_open and self._overdue_s > _UNREPORTED_SPEECH_S:
            return False
        return call.caller_may_be_talking
