"""With no model left, the caller leaves a message on the call's recording."""

from bridge.call.actions import Say
from bridge.call.dispatch import Messages, on
from bridge.call.events import MessageTaken
from bridge.call.inputs import CallerHeard, HangUpWanted, KeyPressed, RecordedMessageWanted
from bridge.call.rules.rule import Rule
from bridge.call.state import Ending
from bridge.legs.facts import EndReason

_FIRST_WORD_S = 8
_PAUSE_S = 5
_LONGEST_S = 120


class RecordedMessage(Rule):
    """Asks for the message, and says goodbye at #, at a long pause, or after two minutes."""

    def _set_up(self) -> None:
        self._silence = self._timer(self._finish)
        self._limit = self._timer(self._finish)
        self._detail = ""
        self._has_begun = False

    @property
    def _is_taking(self) -> bool:
        return self._state.ending is Ending.TAKING_MESSAGE

    @on(RecordedMessageWanted)
    def _ask(self, wanted: RecordedMessageWanted) -> Messages:
        self._detail, self._has_begun = wanted.detail, False
        self._silence.stop()
        self._limit.stop()
        yield Ending.TAKING_MESSAGE
        yield from (Say(clip=name, is_protected=True) for name in ("leave-message", "beep"))

    def settle(self) -> None:
        if self._is_taking and not (self._limit.running or self._state.agent.has_unheard_speech):
            self._limit.start(_LONGEST_S)
            self._silence.start(_FIRST_WORD_S)

    @on(CallerHeard)
    def _on_heard(self, change: CallerHeard) -> Messages:
        if not (self._is_taking and self._limit.running):
            return
        if not change.heard:
            self._silence.start(_PAUSE_S)
            return
        self._silence.stop()
        if not self._has_begun:  # noted at once, since most callers end it by hanging up
            self._has_begun = True
            yield MessageTaken(is_recorded=True)

    @on(KeyPressed)
    def _on_key(self, pressed: KeyPressed) -> Messages:
        return self._finish() if pressed.key == "#" and self._limit.running else ()

    def _finish(self) -> Messages:
        if self._is_taking:
            yield HangUpWanted(EndReason.MODEL_FAILED, "", "goodbye", self._detail)
