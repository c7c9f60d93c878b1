"""After a break in the conversation, the agent speaks first."""

from bridge.call.actions import End, Interrupt, Note, Say
from bridge.call.dispatch import Messages, on
from bridge.call.events import HandedBack, StreamLost, TakenBack, TakenOver
from bridge.call.inputs import Input
from bridge.call.rules.rule import Rule
from bridge.call.state import Callee, Ending
from bridge.legs import prompts


class Resumption(Rule):
    """The break is a stream that was lost, a process that died, or a person who took over."""

    outlasts_hand_over = True

    def _set_up(self) -> None:
        self._prompt = ""

    @on(StreamLost)
    def _on_stream_lost(self) -> Messages:
        if self._state.had_line and self._state.callee is Callee.TALKING:
            self._prompt = self._prompt or prompts.LINE_DROPPED
            yield Interrupt("bridge")

    @on(TakenBack)
    def _on_taken_back(self, taken: TakenBack) -> Messages:
        if reason := self._state.goodbye:
            yield End(reason, "its process died during the goodbye")
        elif self._state.transfer:  # if it fails, that is what the agent is asked to speak of
            yield from () if taken.has_history else (Note(prompts.LOST_THREAD),)
        elif self._state.had_line:
            self._prompt = prompts.LINE_DROPPED if taken.has_history else prompts.LOST_THREAD

    @on(HandedBack)
    def _on_handed_back(self) -> None:
        self._prompt = prompts.TAKE_UP_AGAIN

    @on(TakenOver, Input.REPLY_SOUNDED)
    def _on_needless(self) -> None:
        self._prompt = ""

    def settle(self) -> Messages:
        state = self._state
        if state.ending is not Ending.NONE and state.ending is not Ending.CANCELLABLE_GOODBYE:
            self._prompt = ""
        if not (self._prompt and state.is_free_to_talk) or state.is_response_pending:
            return ()
        prompt, self._prompt = self._prompt, ""
        return (Say(prompt, "say-again"),)
