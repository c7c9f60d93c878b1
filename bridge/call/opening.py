"""The first words of a call."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bridge.legs import prompts

if TYPE_CHECKING:
    from bridge.call.call import Call

_LOOK_AGAIN_S = 0.2


class Opening:
    def __init__(self, call: Call) -> None:
        self._call, self._greeting = call, call.settings.greeting
        self._wait = call.schedule.timer(self._begin)
        self._begun = False
        self._wanted = call.settings.model_greets  # until the model has spoken

    def on_answered(self) -> None:
        """An inbound greeting is asked for at once, so that it is ready when the stream opens."""
        if not self._call.facts.outbound:
            self._begin()

    def on_line(self) -> None:
        """Whoever answers a call of ours speaks first, so they are given a moment to."""
        if not self._begun:
            self._wait.start(0 if self._greeting.file else self._greeting.outbound_wait_s)

    def on_caller_spoke(self) -> None:
        if self._wait.running and not self._greeting.file:
            self._wait.stop()
            self._begun, self._wanted = True, False

    def on_reply(self) -> None:
        self._wanted = False

    def greet(self) -> bool:
        """Ask the model for its greeting, if that is still to come. Returns whether it was."""
        call, greeting = self._call, self._greeting
        if not (self._begun and self._wanted and call.model and call.link.traits.takes_text):
            return False
        if greeting.protected and not greeting.file:
            call.floor.protect_response()
        call.prompt(prompts.greet_with(greeting.text) if greeting.text else prompts.GREET)
        return True

    def _begin(self) -> None:
        if self._call.caller_may_be_talking and not self._greeting.file:
            self._wait.start(_LOOK_AGAIN_S)
            return
        self._begun = True
        if clip := self._greeting.file:
            self._call.floor.play(
                clip, protected=self._greeting.protected, label="recorded greeting"
            )
        self.greet()
