"""The course of a call with any carrier that posts a webhook and then opens a stream."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from aiohttp import web

from bridge.carriers.base.rest import RequestRefused
from bridge.carriers.base.socket_line import SocketLine
from bridge.carriers.base.transfer import BEGIN_WITHIN_S, PendingTransfer
from bridge.carriers.webhook.callbacks import ANSWER_KINDS, TRANSFER_KINDS, CallbackReport
from bridge.carriers.webhook.dialect import Dialect, stream_conflict
from bridge.legs.call import Admission, Call, Refused, TakeBacks
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import ControlError, Transfer, TransferOutcome
from bridge.legs.schedule import timeout
from bridge.legs.ticket import Ticket

_ENDS_A_TRANSFER_TOO = (EndReason.OPERATOR_HUNG_UP, EndReason.TIME_LIMIT)
_WITHOUT_STREAM = (EndReason.NO_STREAM, EndReason.LINE_LOST, EndReason.LINE_STALLED)
_MAX_STREAMS = 20  # of one call, in all processes
_MAX_UNOPENED_STREAMS = 3  # in a row
_LAST_REQUEST_S = 2


class CallFlow:
    """Decides what each authenticated request does to its call, and which answer it gets.

    Any request may come twice, late or never. None of that may open a second stream, or end a leg
    that has been transferred. The dialect puts each decision in the vendor's words.
    """

    def __init__(self, dialect: Dialect[Any], admission: Admission, take_backs: TakeBacks) -> None:
        self._dialect, self._admission, self._take_backs = dialect, admission, take_backs
        self._unopened: WeakKeyDictionary[Call, int] = (
            WeakKeyDictionary()
        )  # failed streams in a row
        self._last_requests: dict[str, asyncio.Event] = {}  # that a shutdown waits for, by call id
        self._inbound: WeakValueDictionary[str, Call] = WeakValueDictionary()  # by carrier's id
        self._streamed: WeakSet[Call] = WeakSet()  # have had a stream on this node
        # Each call's latest transfer, kept until a new stream brings the caller back.
        self._transfers: WeakKeyDictionary[Call, PendingTransfer] = WeakKeyDictionary()

    # Call control.

    async def dial(self, call: Call, ring_s: float, detect_machine: bool) -> None:
        call.facts.asks_again = True
        call_id = await self._dialect.place(call, ring_s, detect_machine)
        if isinstance(call_id, str):  # else its first callback will name it
            call.facts.carrier_call_id = call.facts.carrier_call_id or call_id

    async def hang_up(self, call: Call) -> None:
        """End the leg through the API, but only if it is ours.

        A leg that is not on our stream may be talking to another node, or to a person. If it is
        doing neither, the answer to its next callback ends it.
        """
        if (pending := self._transfers.get(call)) and not pending.abandoned:
            is_ours = call.end_reason in _ENDS_A_TRANSFER_TOO
        else:
            is_ours = call.facts.outbound or call in self._streamed
        if not (is_ours and call.facts.carrier_call_id):
            return
        if self._dialect.settings.cannot("hang up"):
            await self._await_last_request(call)
            return
        may_have_moved = call.is_line_broken or call.end_reason in _WITHOUT_STREAM
        if not may_have_moved or await self._take_backs.is_still_ours(call) is True:
            await self._dialect.end_leg(call)

    async def _await_last_request(self, call: Call) -> None:
        """If nobody told the carrier to hang up, it would play an error, or use its fallback."""
        if self._admission.refusal_reason == "draining":
            self._last_requests[call.facts.id] = asked = asyncio.Event()
            with contextlib.suppress(TimeoutError):
                async with timeout(_LAST_REQUEST_S):
                    await asked.wait()
            del self._last_requests[call.facts.id]

    async def transfer(self, call: Call, transfer: Transfer) -> TransferOutcome:
        pending = self._transfers[call] = PendingTransfer(call, transfer)
        line, failure = call.line, ""
        if await self._take_backs.is_still_ours(call) is False:  # this stores the transfer too
            call.end(EndReason.LINE_LOST, "another process has taken it")
            return TransferOutcome.FAILED
        try:
            if not await self._dialect.redirect(call, transfer):
                call.end(EndReason.CALLER_HUNG_UP)
            with contextlib.suppress(TimeoutError):
                async with timeout(BEGIN_WITHIN_S):
                    await asyncio.shield(pending.outcome)
        except ControlError as error:
            if isinstance(error, RequestRefused) and not pending.begun:
                del self._transfers[call]
                if call.line is not line:  # the stream ended, though no transfer began
                    call.end(EndReason.CALLER_HUNG_UP)
                raise
            failure = str(error)
        if call.line is line and not pending.begun:
            pending.abandoned = True
            raise ControlError(failure or "the carrier accepted the transfer but did not begin it")
        if failure:  # the request failed, but the carrier began the transfer anyway
            call.notice("transfer_error", failure)
        return await pending.outcome

    # The carrier's requests.

    def on_call(self, call: Call, fields: Mapping[str, str]) -> web.Response:
        """A repeated webhook must neither open a second stream nor end the first."""
        self._inbound[call.facts.carrier_call_id] = call
        self._dialect.note_fields(call, fields)
        return self._dialect.connect(call) if self._wants_stream(call) else stream_conflict()

    def on_call_over(self, carrier_call_id: str) -> web.Response:
        """Plivo sends this to the voice URL by default. A transfer reports its own end."""
        call = self._inbound.get(carrier_call_id)
        if call and not self._transfer_in_progress(call):
            call.end(EndReason.CALLER_HUNG_UP)
        return self._dialect.acknowledge()

    def on_stream(self, call: Call) -> SocketLine:
        self._streamed.add(call)
        self._unopened.pop(call, None)
        if not self._transfer_in_progress(call):
            self._transfers.pop(call, None)
        line = self._dialect.new_line(call)
        line.on_stopped = self._on_stream_stopped
        return line

    def on_callback(
        self, call: Call, ticket: Ticket, kind: str, fields: Mapping[str, str]
    ) -> web.Response:
        """`ticket` is the callback's own, which says what stream it is about."""
        self._dialect.note_fields(call, fields)
        is_after_break = kind == "forward" and call.is_line_broken
        pending = self._transfers.get(call)
        if pending and kind in TRANSFER_KINDS and not (pending.abandoned and is_after_break):
            pending.on_begun()
        report = self._dialect.read_callback(call, kind, fields, self._transfer_in_progress(call))
        self._apply_report(call, report)
        kind = report.answer_as or kind
        if ticket.stream >= call.ticket.stream and not self._transfer_in_progress(call):
            self._note_end_of_stream(call, ticket, kind, report)
        return self._answer(call, kind, report)

    def on_taken_back(
        self, call: Call, ticket: Ticket, kind: str, fields: Mapping[str, str]
    ) -> web.Response:
        """The callback that a call was taken back for. It may say that the call is over."""
        if (transfer := call.transfer) and call not in self._transfers:
            self._transfers[call] = pending = PendingTransfer(call, transfer)
            call.on_transfer_begun_late(transfer, pending.outcome)
        report = self._dialect.read_callback(call, kind, fields, self._transfer_in_progress(call))
        if report.transfer is TransferOutcome.CONNECTED:
            call.end(EndReason.TRANSFERRED)
        elif not (report.ending or call.ended):
            if self._admission.is_overfull and not transfer:
                return self._give_up(call, EndReason.LINE_LOST, "no process had room for it")
            if kind not in ANSWER_KINDS:
                call.answered()
        if not call.facts.outbound:
            self._inbound[call.facts.carrier_call_id] = call
        return self.on_callback(call, ticket, kind, fields)

    def on_refused(self, facts: CallFacts, refusal: Refused) -> web.Response:
        """For a caller who was answered long ago, and so cannot be given a busy signal."""
        return (
            self._dialect.refuse(facts, refusal) if refusal.overflow_to else self._dialect.finish()
        )

    def on_late_callback(self, ticket: Ticket | None, kind: str) -> web.Response:
        """The call is over for us. Its leg may live on in a transfer, so hang up only if asked."""
        dialect = self._dialect
        if ticket and kind == "forward" and (asked := self._last_requests.get(ticket.call_id)):
            asked.set()
        if kind == "summary":
            return dialect.skip_briefing()
        if kind == "confirm":  # it repeats the right key, or else no agent is left to go back to
            return dialect.put_through()
        return dialect.finish() if kind in dialect.instruction_kinds else dialect.acknowledge()

    def _transfer_in_progress(self, call: Call) -> PendingTransfer | None:
        pending = self._transfers.get(call)
        return pending if pending and pending.in_progress else None

    def _wants_stream(self, call: Call) -> bool:
        return call.awaits_line and not self._transfer_in_progress(call)

    def _on_stream_stopped(self, call: Call) -> None:
        if pending := self._transfers.get(call):
            pending.on_stream_stopped()

    def _apply_report(self, call: Call, report: CallbackReport) -> None:
        pending = self._transfer_in_progress(call)
        if call.facts.outbound and report.call_id:
            call.facts.carrier_call_id = report.call_id
        call.facts.is_greeting_over |= report.is_greeting_over
        if report.answered_by and not call.facts.answered_by:
            call.on_answered_by(report.answered_by)
        if report.ending and call.facts.answered_by == "machine" and not call.is_answered:
            call.end(EndReason.MACHINE, "it hung up during its greeting")
        elif report.ending:
            connected = report.transfer is TransferOutcome.CONNECTED
            call.end(EndReason.TRANSFERRED if connected else report.ending)
        elif pending and report.transfer:
            pending.settle(report.transfer)
        elif pending and report.picked_up:
            pending.on_picked_up()
        elif report.stream_error is not None:
            call.notice("stream_error", report.stream_error[:40])

    def _note_end_of_stream(
        self, call: Call, ticket: Ticket, kind: str, report: CallbackReport
    ) -> None:
        """A callback may report the stream's end while its socket is still open but silent."""
        is_unopened = call.awaits_line
        if kind in ("forward", "again") or (is_unopened and report.stream_error is not None):
            call.ticket.stream = ticket.stream
            if is_unopened:
                call.on_line_broken(EndReason.NO_STREAM, "the carrier could not open the stream")
            else:
                call.on_line_broken(EndReason.LINE_LOST, "the carrier ended the stream")

    def _connect(self, call: Call) -> web.Response:
        """A new stream, unless one after another has failed."""
        if call.is_line_broken:
            self._unopened[call] = count = self._unopened.get(call, 0) + 1
            if count > _MAX_UNOPENED_STREAMS:
                return self._give_up(call, EndReason.NO_STREAM, "no stream could be opened")
            if call.ticket.stream > _MAX_STREAMS:
                return self._give_up(call, EndReason.LINE_LOST, "its streams kept breaking")
            call.on_carrier_back()
        return self._dialect.connect(call)

    def _give_up(self, call: Call, reason: EndReason, detail: str) -> web.Response:
        return self.on_refused(call.facts, self._admission.give_up(call, reason, detail))

    def _judge_key(self, call: Call, key: str) -> web.Response:
        """After a wrong key, the end of the destination's leg brings the caller back."""
        if (pending := self._transfers.get(call)) is None:  # they are back already
            return self._dialect.finish()
        if key != pending.transfer.confirm_key:
            return self._dialect.turn_away(call, pending)
        pending.settle(TransferOutcome.CONNECTED)
        return self._dialect.put_through()

    def _answer(self, call: Call, kind: str, report: CallbackReport) -> web.Response:
        dialect, pending = self._dialect, self._transfer_in_progress(call)
        if kind == "summary":
            return dialect.brief(call, pending.transfer) if pending else dialect.skip_briefing()
        if kind == "confirm":
            return self._judge_key(call, report.key)
        is_being_replaced = call.is_line_broken or call in self._unopened
        is_stream_due = kind == "back" or (kind == "again" and is_being_replaced)
        if is_stream_due and self._wants_stream(call):
            return self._connect(call)
        if kind not in dialect.instruction_kinds:
            return dialect.acknowledge()
        if kind == "forward" and pending:
            return dialect.forward(call, pending.transfer)
        undecided = kind == "detect" and not call.facts.answered_by
        if undecided and (wait := dialect.wait_for_verdict(call)) is not None:
            return wait
        if kind == "decided":
            call.facts.answered_by = call.facts.answered_by or "unknown"
        if kind in ANSWER_KINDS:
            call.answered()
        if call.ended or report.transfer is TransferOutcome.CONNECTED:
            return dialect.finish()
        return self._connect(call) if self._wants_stream(call) else dialect.answer_duplicate()
