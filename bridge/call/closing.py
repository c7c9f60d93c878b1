"""The agent's two ways off a call, hang-up and transfer. Each waits for its words to be heard."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bridge.audio.clips import shipped_clip
from bridge.call.events import TransferFinished
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from bridge.legs.line import ControlError, Transfer, TransferOutcome
from bridge.legs.model import Notice

if TYPE_CHECKING:
    from bridge.call.call import Call

MAX_LAST_WORDS_S = 45
_CONTINUATION_S = 2.5  # how long a model that goes on by itself after a tool is given to do so
_PAUSE_IN_SPEECH_S = 1.5  # a full-duplex model may only be drawing breath when its response ends
_TRANSFER_SLACK_S = 20
_MAX_SUMMARY_CHARS = 300


@dataclass
class _Plan:
    act: Callable[[], None]
    cue: str | None  # asks for the last words, should the model not have said them
    cancellable: bool = False
    ends_call: bool = True


class Closing:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._plan: _Plan | None = None
        self._cap = call.schedule.timer(self._act)
        self._grace = call.schedule.timer(call.review)
        self._slow_transfer = call.schedule.timer(call.review)
        self.transferring = False

    @property
    def keeps_caller_waiting(self) -> bool:
        return self.transferring and not self._slow_transfer.running

    @property
    def under_way(self) -> bool:
        return self._plan is not None or self.transferring

    @property
    def certain(self) -> bool:
        """Whether a hang-up or a transfer is coming, whatever the caller says."""
        return self.transferring or (self._plan is not None and not self._plan.cancellable)

    @property
    def final(self) -> bool:
        """Whether the call is ending, with no way back to the agent."""
        return self._plan is not None and self._plan.ends_call and not self._plan.cancellable

    def hang_up(self, reason: EndReason, cue: str, *, cancellable: bool) -> None:
        """The bridge's own decision: have the agent say why, then hang up."""
        call = self._call
        if self.final or self.transferring:
            return
        self._plan = None
        if not cancellable:
            call.floor.shield(True)
        if call.model and call.link.traits.takes_text:
            call.prompt(cue)
        else:
            call.floor.play(shipped_clip("goodbye"), protected=False, label="goodbye")
        self._begin(_Plan(lambda: call.end(reason), None, cancellable))

    def hang_up_for_agent(self) -> None:
        end = _Plan(
            lambda: self._call.end(EndReason.AGENT_HUNG_UP), prompts.GOODBYE, cancellable=True
        )
        self._begin(end, after_tool=True)

    def transfer(self, name: str, summary: str = "", *, by_agent: bool = False) -> None:
        destination = self._call.settings.transfers[name]
        summary = " ".join(summary.split())[:_MAX_SUMMARY_CHARS] if destination.summary else ""
        transfer = Transfer(name, destination.to, destination.ring_s, summary)
        plan = _Plan(
            lambda: self.start_transfer(transfer), prompts.ANNOUNCE_TRANSFER, ends_call=False
        )
        self._begin(plan, after_tool=by_agent)

    def start_transfer(
        self, transfer: Transfer, begun: Awaitable[TransferOutcome] | None = None
    ) -> None:
        """At once. `begun` is the outcome of one that was given up on, and has begun after all."""
        self._plan, self.transferring = None, True
        self._cap.stop()
        self._slow_transfer.start(self._call.settings.hold_after_s)
        self._call.floor.shield(True)
        self._call.schedule.spawn(self._run_transfer(transfer, begun))

    def apologise(self, detail: str) -> None:
        """No model is left: hand the caller to a person, or say sorry and hang up."""
        call, name = self._call, self._call.settings.recovery.transfer_to
        if self.under_way:
            return
        if name:
            call.floor.play(shipped_clip("transferring"), protected=True, label="transferring")
            self.transfer(name)
        else:
            self._give_up(detail)

    def on_caller_spoke(self) -> None:
        self._call.floor.spoke_last = False
        if self._plan and self._plan.cancellable and self._call.model:
            self._plan = None
            self._cap.stop()
            self._call.emit(Notice("hang_up_cancelled"))

    def on_response_started(self) -> None:
        self._grace.stop()
        if self._call.watch.unanswered_speech and not self._call.link.traits.reports_turns:
            self.on_caller_spoke()  # its answer is the only sign that it heard them

    def on_response_ended(self) -> None:
        if self._plan and self._call.link.traits.full_duplex:
            self._grace.start(_PAUSE_IN_SPEECH_S)

    def review(self) -> None:
        call, plan = self._call, self._plan
        if plan is None or self._grace.running or call.floor.busy or call.ledger.busy:
            return
        if call.watch.owed or (plan.cancellable and (call.caller_has_turn or call.watch.expecting)):
            return
        cue, plan.cue = plan.cue, None
        if cue and not call.floor.spoke_last and call.model and call.link.traits.takes_text:
            call.prompt(cue)
        elif call.line or plan.ends_call:
            self._act()

    def _begin(self, plan: _Plan, *, after_tool: bool = False) -> None:
        if self.final or self.transferring:
            return
        # Asked for its last words, a model may call the tool again, or end_call after a transfer.
        earlier = self._plan if after_tool else None
        if earlier is None or (earlier.ends_call and not plan.ends_call):
            self._plan = plan
            self._cap.start(MAX_LAST_WORDS_S)
        elif not plan.ends_call:
            earlier.act = plan.act  # it may have changed its mind about the destination
        if after_tool and self._call.link.traits.continues_after_tools:
            self._grace.start(_CONTINUATION_S)
        self._call.review()

    def _act(self) -> None:
        plan, self._plan = self._plan, None
        self._cap.stop()
        if plan:
            plan.act()

    def _give_up(self, detail: str) -> None:
        call = self._call
        apology = call.settings.recovery.apology or shipped_clip("apology")
        call.floor.play(apology, protected=True, label="apology")
        self._begin(_Plan(lambda: call.end(EndReason.MODEL_FAILED, detail), None))

    async def _run_transfer(
        self, transfer: Transfer, begun: Awaitable[TransferOutcome] | None
    ) -> None:
        call = self._call
        try:
            async with asyncio.timeout(transfer.ring_s + transfer.summary_s + _TRANSFER_SLACK_S):
                outcome = await (begun or call.transfer_leg(transfer))
        except (ControlError, TimeoutError) as error:
            call.emit(Notice("transfer_error", str(error) or "the carrier reported no outcome"))
            outcome = TransferOutcome.FAILED
        call.emit(TransferFinished(transfer.name, outcome))
        if outcome is TransferOutcome.CONNECTED:
            call.end(EndReason.TRANSFERRED, transfer.name)
            return
        if call.manual_turns:
            call.manual_turns.abandon()
        self.transferring = False
        call.floor.shield(False)
        call.watch.on_caller_back()
        call.await_line()
        if call.link.exhausted:
            self._give_up("no model was left, and the transfer failed")
        else:
            call.prompt(prompts.transfer_failed(transfer.name, outcome), remember=True)
