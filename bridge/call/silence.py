"""A caller who says nothing is asked whether they are there, and at last bid goodbye."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bridge.audio.clips import shipped_clip
from bridge.call import cues
from bridge.call.facts import EndReason

if TYPE_CHECKING:
    from bridge.call.call import Call


class SilenceTimer:
    def __init__(self, call: Call) -> None:
        self._call, self._settings = call, call.settings.silence
        self._timer = call.schedule.timer(self._on_silence)
        self._prompts = 0

    def on_caller_active(self) -> None:
        self._prompts = 0

    def review(self, quiet: bool) -> None:
        if not quiet:
            self._timer.stop()
        elif self._settings.prompt_after_s and not self._timer.running:
            self._timer.start(self._settings.prompt_after_s)

    def _on_silence(self) -> None:
        call = self._call
        self._prompts += 1
        if self._prompts > self._settings.prompts:
            call.closing.hang_up(EndReason.SILENCE, cues.GOODBYE_SILENT, cancellable=True)
        elif call.link.traits.takes_text:
            call.prompt(cues.STILL_THERE)
        else:
            call.floor.play(shipped_clip("still-there"), protected=False, label="still there?")
