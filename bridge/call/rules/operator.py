"""What an operator does to a live call: telling the agent something, and taking over from it."""

from bridge.call.actions import Action, CloseSession, Interrupt, Note, Say
from bridge.call.dispatch import Messages, on
from bridge.call.events import HandedBack, OperatorMessage, TakenOver
from bridge.call.rules.rule import Rule
from bridge.call.state import Ending, Turn
from bridge.legs import prompts

_PATIENCE_S = 10  # with a caller who does not stop talking
_MAX_WAITING = 20


class Operator(Rule):
    """While a person has the call there is no session, so no model speaks, acts or costs."""

    outlasts_hand_over = True

    def _set_up(self) -> None:
        self._waiting: list[str] = []
        self._patience = self._timer()
        self._taken_at = 0.0

    @on(OperatorMessage)
    def _on_message(self, message: OperatorMessage) -> None:
        if not self._waiting:
            self._patience.start(_PATIENCE_S)
        self._waiting.append(prompts.from_operator(message.text))

    @on(TakenOver)
    def _on_taken_over(self) -> Messages:
        self._taken_at = self._now()
        return Ending.NONE, Interrupt("bridge"), CloseSession(), Note(prompts.TAKEN_OVER)

    @on(HandedBack)
    def _on_handed_back(self, back: HandedBack) -> Messages:
        yield Note(prompts.person_spoke(round(self._now() - self._taken_at), back.text))
        if self._state.ending is not Ending.FORCED_GOODBYE:
            yield Action.OPEN_SESSION

    def settle(self) -> Messages:
        state = self._state
        if state.is_taken_over and state.ending is not Ending.NONE:  # a transfer, or a limit
            return (HandedBack(),)
        if not self._waiting:
            return ()
        is_urgent = not self._patience.running or len(self._waiting) >= _MAX_WAITING
        if (state.caller_has_turn or state.turn is not Turn.NONE) and not is_urgent:
            return ()
        told, self._waiting = "\n".join(self._waiting), []
        return (Say(told, is_news=True),)
