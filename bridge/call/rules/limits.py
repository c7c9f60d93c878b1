"""What ends a call from outside the conversation: time, cost, a shutdown or a missing stream."""

from bridge.call.actions import End, Interrupt
from bridge.call.dispatch import Messages, on
from bridge.call.events import LineAttached, StreamLost
from bridge.call.inputs import HangUpWanted, Input, WrapUpWanted
from bridge.call.rules.rule import Rule
from bridge.call.state import Callee, Ending
from bridge.legs import prompts
from bridge.legs.call import RETURN_DEADLINE_S
from bridge.legs.facts import EndReason
from bridge.legs.model import Usage

STREAM_DEADLINE_S = 15
_GOODBYE_BEFORE_LIMIT_S = 10


class Limits(Rule):
    outlasts_hand_over = True

    def _set_up(self) -> None:
        self._stream_deadline = self._timer(lambda: [self._without_stream])
        self._without_stream = End(EndReason.NO_STREAM)
        self._over_cost = self._timer(lambda: [WrapUpWanted(EndReason.COST_LIMIT)])
        self._reason: EndReason | None = None  # kept through a transfer, which may fail

    @on(Input.ANSWERED)
    def _start_clock(self) -> None:
        assert self._state.time_limit_s is not None
        limit_s = self._state.time_limit_s - self._state.elapsed_s
        self._timer(lambda: [End(EndReason.TIME_LIMIT)]).start(limit_s)
        goodbye = self._timer(lambda: [WrapUpWanted(EndReason.TIME_LIMIT)])
        goodbye.start(max(limit_s - _GOODBYE_BEFORE_LIMIT_S, limit_s * 0.8))

    @on(Input.ANSWERED, Input.CALLER_BACK, LineAttached)
    def _await_stream(self, step: object) -> None:
        if step is Input.ANSWERED and self._state.ending is Ending.TRANSFERRING:
            return  # taken back while it rings, which has a deadline of its own
        if self._state.caller is None:
            self._stream_deadline.start(STREAM_DEADLINE_S)
        else:
            self._without_stream = End(EndReason.NO_STREAM)
            self._stream_deadline.stop()

    @on(StreamLost)
    def _await_carrier(self, lost: StreamLost) -> None:
        self._without_stream = End(lost.reason, lost.detail)
        self._stream_deadline.start(RETURN_DEADLINE_S)

    @on(Usage)
    def _on_usage(self) -> None:
        if self._state.bill.is_over_limit:
            self._over_cost.start(0)  # the response that it came with ends first

    @on(WrapUpWanted)
    def _on_wrap_up(self, wanted: WrapUpWanted) -> Messages:
        self._reason = self._reason or wanted.reason
        return () if self._state.callee is Callee.TALKING else (End(wanted.reason),)

    def settle(self) -> Messages:
        if self._reason and self._state.ending in (Ending.NONE, Ending.CANCELLABLE_GOODBYE):
            goodbye = HangUpWanted(self._reason, prompts.GOODBYE_FORCED)
            return Input.SPEECH_RENEWED, Interrupt("bridge"), goodbye
        return ()
