"""The wait that a hang-up and a transfer share: the agent's last words are heard to their end."""

from abc import ABC, abstractmethod

from bridge.call.actions import Say
from bridge.call.dispatch import Messages, on
from bridge.call.inputs import Input
from bridge.call.rules.rule import Rule
from bridge.call.state import Ending
from bridge.legs.model import ResponseEnded, ResponseStarted

_MAX_LAST_WORDS_S = 45
_CONTINUATION_S = 2.5  # how long a model that goes on by itself after a tool is given to do so
_PAUSE_IN_SPEECH_S = 1.5  # a full-duplex model may only be drawing breath when its response ends


class LastWords(Rule, ABC):
    """Calls `_leave` once all has been heard, if the state's `ending` is still the one it set."""

    def _set_up(self) -> None:
        self._ending: Ending | None = None
        self._unsaid: Say | None = None
        self._asking: Say | None = None
        self._stand_in: Say | None = None  # the clip, should the model say nothing when asked
        self._may_be_said = False  # by the agent, unasked
        self._limit = self._timer(self._stop_waiting)
        self._more_may_come = self._timer()

    @abstractmethod
    def _leave(self) -> Messages: ...

    def _await_words(self, ending: Ending, say: Say | None, *, by_agent: bool) -> Ending:
        self._ending, self._unsaid, self._may_be_said = ending, say, by_agent
        self._stand_in = None
        self._limit.start(_MAX_LAST_WORDS_S)
        return ending

    def _ask(self, say: Say) -> Say:
        self._asking = say
        return say

    @on(Input.PROMPTED, Input.REPLY_SOUNDED)
    def _follow_asking(self, step: Input) -> None:
        if step is Input.REPLY_SOUNDED:
            self._stand_in = None
        elif self._asking:
            self._stand_in = Say(clip=self._asking.clip)

    def _allow_continuation(self) -> None:
        """Call it when the agent has called the tool."""
        if self._state.traits.continues_after_tools:
            self._more_may_come.start(_CONTINUATION_S)

    @on(ResponseStarted, ResponseEnded)
    def _on_response(self, step: ResponseStarted | ResponseEnded) -> None:
        state = self._state
        if isinstance(step, ResponseStarted):
            self._more_may_come.stop()
        elif state.ending is self._ending and state.traits.full_duplex:
            self._more_may_come.start(_PAUSE_IN_SPEECH_S)

    def settle(self) -> Messages:
        state, self._asking = self._state, None
        if state.ending is not self._ending or self._more_may_come.running:
            return ()
        if state.agent.has_unheard_speech or state.tools.names or state.is_response_pending:
            return ()
        if state.ending is Ending.CANCELLABLE_GOODBYE and not state.is_quiet:
            return ()
        say, self._unsaid = self._unsaid, None
        if say and not (self._may_be_said and state.agent_spoke_last):
            return (self._ask(say),)
        if stand_in := self._stand_in:
            self._stand_in = None
            return (stand_in,)
        has_no_line = state.ending is Ending.ANNOUNCING_TRANSFER and state.caller is None
        return () if has_no_line else self._stop_waiting()

    def _stop_waiting(self) -> Messages:
        awaited, self._ending = self._ending, None
        return self._leave() if self._state.ending is awaited else ()
