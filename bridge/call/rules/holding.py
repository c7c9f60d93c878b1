"""The holding sound fills the line whenever the caller is kept waiting and nothing else plays."""

from math import inf

from bridge.call.actions import Action, CloseSession, StartTransfer
from bridge.call.dispatch import Messages, on
from bridge.call.events import HandedBack, HandedOver, ToolFinished
from bridge.call.inputs import Input, KeyPressed, ToolsRunning
from bridge.call.rules.rule import Rule
from bridge.call.state import Ending, Request, Session
from bridge.legs.model import Working

_SLOW_SESSION_S = 1.5
_QUICK_TOOL_S = 0.5  # a first tool gets this long, however late the model called it
_LOOK_AGAIN_S = 0.5  # a reply that is playing may yet stall


class Holding(Rule):
    def _set_up(self) -> None:
        self._after_s = self._state.settings.hold_after_s
        self._look_again = self._timer()
        self._hosted_tool = self._timer(self._on_hosted_tool_slow)
        self._session_due_at = self._transfer_due_at = self._tools_due_at = inf
        self._retry_due_at = inf
        self._last_key_at = -inf
        self._is_answer_cut_off = False
        self._awaits_answer = False  # once it has begun, it goes on until the answer does

    @on(Input.TALK_BEGAN, HandedOver, CloseSession)
    def _on_session_wanted(self) -> None:
        self._session_due_at, self._is_answer_cut_off = self._now() + _SLOW_SESSION_S, False

    @on(HandedBack)
    def _on_handed_back(self) -> None:
        self._session_due_at, self._is_answer_cut_off = self._now() + _SLOW_SESSION_S, True

    @on(Input.ANSWER_CUT_OFF)
    def _on_answer_cut_off(self) -> None:
        self._is_answer_cut_off = True

    @on(Request)
    def _on_request(self) -> None:
        self._retry_due_at = self._now() + self._after_s

    @on(StartTransfer)
    def _on_transfer(self) -> None:
        self._transfer_due_at = self._now() + self._after_s

    @on(KeyPressed)
    def _on_key(self) -> None:
        self._last_key_at = self._now()

    @on(ToolsRunning, ToolFinished)
    def _on_tool(self, step: ToolsRunning | ToolFinished) -> None:
        """The wait counts from the caller's last word, through any number of quick tools."""
        state, now = self._state, self._now()
        is_error = isinstance(step, ToolFinished) and step.outcome == "error"
        if self._tools_due_at == inf and (state.tools.is_working or is_error):
            waited_s = min(
                state.caller.since_words_s if state.caller else inf, now - self._last_key_at
            )
            if state.agent_spoke_last or waited_s == inf:
                waited_s = 0
            self._tools_due_at = now + max(
                self._after_s - waited_s, min(self._after_s, _QUICK_TOOL_S)
            )
        self._awaits_answer |= is_error and now >= self._tools_due_at

    @on(Input.REPLY_SOUNDED, Input.TURN_TAKEN)
    def _on_spoken(self) -> None:
        self._hosted_tool.stop()
        if not self._state.tools.is_working:
            self._tools_due_at = inf

    @on(Working)
    def _on_hosted_tool(self) -> None:
        if not self._hosted_tool.running:
            self._hosted_tool.start(self._after_s)

    def _on_hosted_tool_slow(self) -> None:
        state = self._state
        is_occupied = state.agent.has_unheard_speech or state.tools.names or state.caller_has_turn
        self._awaits_answer |= state.is_response_pending and not is_occupied

    @on(Input.ANSWER_OVERDUE, Input.REPLY_BEGAN)
    def _on_overdue_or_begun(self, answer: Input) -> None:
        self._awaits_answer = answer is Input.ANSWER_OVERDUE

    def settle(self) -> Messages:
        state, agent = self._state, self._state.agent
        if self._awaits_answer and (state.heard or not state.is_exchange_in_progress):
            self._awaits_answer = False
        due_at = self._due_at()
        if due_at == inf:
            return (Action.STOP_HOLDING_SOUND,) if agent.is_holding else ()
        wait_s = due_at - self._now()
        self._look_again.start(wait_s if wait_s > 0 else _LOOK_AGAIN_S)
        if wait_s > 0:
            return (Action.STOP_HOLDING_SOUND,) if agent.is_holding else ()
        self._awaits_answer |= agent.is_holding
        return (Action.START_HOLDING_SOUND,) if agent.has_run_dry else ()

    def _due_at(self) -> float:
        state, session = self._state, self._state.session
        if state.is_taken_over:
            return inf
        if state.ending is Ending.TRANSFERRING:
            return self._transfer_due_at
        if self._awaits_answer or session is Session.RECOVERING:
            return -inf
        due_at = self._tools_due_at if state.tools.is_working else inf
        if state.request is Request.RETRY and not state.heard:
            due_at = min(due_at, self._retry_due_at)
        is_awaited = state.caller_waits or self._is_answer_cut_off
        is_first = session is Session.OPENING or session is Session.HANDING_OVER
        if is_first or (session is Session.RENEWING and is_awaited):
            return min(due_at, self._session_due_at)
        return due_at
