"""Hanging up: by the agent's choice, or because the bridge must."""

from bridge.call.actions import End, Say
from bridge.call.dispatch import Messages, on
from bridge.call.inputs import HangUpWanted, Input
from bridge.call.rules.last_words import LastWords
from bridge.call.state import Ending, Session
from bridge.legs.model import Notice


class Goodbye(LastWords):
    @on(HangUpWanted)
    def _on_wanted(self, wanted: HangUpWanted) -> Messages:
        state, say = self._state, Say(wanted.prompt, wanted.clip)
        if wanted.by_agent:
            self._allow_continuation()
        # Asked for its last words, a model may call the tool again, or call it after a transfer.
        if state.is_caller_leaving or (wanted.by_agent and state.ending is not Ending.NONE):
            return
        self._end = End(wanted.reason, wanted.detail)
        ending = Ending.CANCELLABLE_GOODBYE if wanted.is_cancellable else Ending.FORCED_GOODBYE
        yield self._await_words(ending, say if wanted.by_agent else None, by_agent=wanted.by_agent)
        if not wanted.by_agent:
            yield self._ask(say)

    @on(Input.TURN_TAKEN)
    def _on_caller_spoke(self) -> Messages:
        state = self._state
        if state.ending is Ending.CANCELLABLE_GOODBYE and state.session is not Session.EXHAUSTED:
            yield from (Ending.NONE, Notice("hang_up_cancelled"))

    def _leave(self) -> Messages:
        yield self._end
