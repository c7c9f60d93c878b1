"""The course of a call with any carrier that posts a webhook and then opens a stream."""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar
from weakref import WeakKeyDictionary, WeakSet

from aiohttp import web

from bridge.carriers.carrier import SettingsT, Surroundings
from bridge.carriers.handover import BEGIN_WITHIN_S, Handover
from bridge.carriers.news import ANSWERS, ASKS_WHAT_TO_DO, OF_A_TRANSFER, TRANSFER_OUTCOMES, News
from bridge.carriers.socket_line import SocketLine
from bridge.carriers.webhook_routes import WebhookRoutes
from bridge.legs.call import Call
from bridge.legs.facts import EndReason
from bridge.legs.line import ControlError, Transfer, TransferOutcome

DETECTION_S = 4  # how long a greeting is held for a verdict that comes by itself
_ENDS_A_TRANSFER_TOO = (EndReason.OPERATOR_HUNG_UP, EndReason.TIME_LIMIT)


class WebhookCarrier(WebhookRoutes[SettingsT]):
    news_status: ClassVar[int] = 204

    def __init__(self, name: str, settings: SettingsT, surroundings: Surroundings) -> None:
        super().__init__(name, settings, surroundings)
        self._streamed: WeakSet[Call] = WeakSet()  # have had a stream on this node
        self._handovers: WeakKeyDictionary[Call, Handover] = WeakKeyDictionary()  # until it is back

    # In the carrier's own words.

    @abstractmethod
    def news(self, call: Call, kind: str, fields: Mapping[str, str]) -> News: ...

    @abstractmethod
    def new_line(self, call: Call) -> SocketLine: ...

    @abstractmethod
    def connect(self, call: Call) -> web.Response:
        """The answer that opens a stream to `stream_url(call)`."""

    @abstractmethod
    def forward(self, call: Call, transfer: Transfer) -> web.Response:
        """The answer that rings a transfer's destination."""

    @abstractmethod
    def say(self, text: str) -> web.Response:
        """The answer that speaks, if there is any text, and then lets the leg go on."""

    @abstractmethod
    def finish(self) -> web.Response:
        """The answer that hangs up."""

    def acknowledge(self) -> web.Response:
        return web.Response(status=self.news_status)

    def carry_on(self) -> web.Response:
        """The answer to a repeated question, which must not end what the first answer began."""
        return _has_its_stream()

    @abstractmethod
    async def redirect(self, call: Call, transfer: Transfer) -> bool:
        """Have the carrier begin a transfer. Returns whether the call was still there."""

    @abstractmethod
    async def end_leg(self, call: Call) -> None:
        """Hang up through the REST API."""

    @abstractmethod
    async def place(self, call: Call, ring_s: float, detect_machine: bool) -> object:
        """Have the carrier ring a number. Returns what its answer gives as the call's id."""

    # Call control.

    def require(self, action: str) -> None:
        if lack := self.settings.cannot(action):
            raise ControlError(f"carriers.{self.name} cannot {action}: {lack}")

    async def dial(self, call: Call, ring_s: float, detect_machine: bool) -> None:
        call_id = await self.place(call, ring_s, detect_machine)
        if isinstance(call_id, str):  # else its first callback will name it
            call.facts.carrier_call_id = call.facts.carrier_call_id or call_id

    async def hang_up(self, call: Call) -> None:
        """A leg that is not on our stream may be talking to another node, or to a person.

        If it is not, the answers to its callbacks end it.
        """
        if (handover := self._handovers.get(call)) and not handover.given_up:
            is_ours = call.end_reason in _ENDS_A_TRANSFER_TOO
        else:
            is_ours = call.facts.outbound or call in self._streamed
        if is_ours and call.facts.carrier_call_id and not self.settings.cannot("hang up"):
            await self.end_leg(call)

    async def transfer(self, call: Call, transfer: Transfer) -> TransferOutcome:
        handover = self._handovers[call] = Handover(call, transfer)
        line, failure = call.line, ""
        try:
            if not await self.redirect(call, transfer):
                call.end(EndReason.CALLER_HUNG_UP)
            await asyncio.wait([handover.outcome], timeout=BEGIN_WITHIN_S)
        except ControlError as error:
            failure = str(error)
        if call.line is line and not handover.begun:
            handover.given_up = True
            raise ControlError(failure or "the carrier accepted the transfer but did not begin it")
        if failure:  # yet it has taken the caller
            call.notice("transfer_error", failure)
        return await handover.outcome

    def handover(self, call: Call) -> Handover | None:
        """The transfer that is under way."""
        handover = self._handovers.get(call)
        return handover if handover and handover.under_way else None

    def dial_outcome(self, call: Call, status: str, fields: Mapping[str, str]) -> TransferOutcome:
        outcome = TRANSFER_OUTCOMES.get(status, TransferOutcome.FAILED)
        if outcome is TransferOutcome.CONNECTED and self.hung_up_in_summary(call, fields):
            return TransferOutcome.NO_ANSWER
        return outcome

    def hung_up_in_summary(self, call: Call, fields: Mapping[str, str]) -> bool:
        """Whether a Dial that is now over ended before the caller was put through."""
        handover = self.handover(call)
        return handover is not None and handover.in_summary

    # The carrier's requests.

    def wants_stream(self, call: Call) -> bool:
        return call.awaits_line and not self.handover(call)

    def on_call(self, call: Call) -> web.Response:
        """A replay must not win a second stream, nor end the first."""
        return self.connect(call) if self.wants_stream(call) else _has_its_stream()

    def on_stream(self, call: Call) -> SocketLine:
        self._streamed.add(call)
        if not self.handover(call):
            self._handovers.pop(call, None)
        line = self.new_line(call)
        line.on_stopped = self._on_stream_stopped
        return line

    def _on_stream_stopped(self, call: Call) -> None:
        if handover := self._handovers.get(call):
            handover.on_stream_stopped()

    def on_callback(self, call: Call, kind: str, fields: Mapping[str, str]) -> web.Response:
        if kind in OF_A_TRANSFER and (handover := self._handovers.get(call)):
            handover.on_begun()
        news = self.news(call, kind, fields)
        self._take_in(call, news)
        return self.answer(call, kind, news)

    def answer(self, call: Call, kind: str, news: News) -> web.Response:
        handover = self.handover(call)
        if kind == "summary":
            return self.say(handover.transfer.summary if handover else "")
        if kind not in ASKS_WHAT_TO_DO:
            return self.acknowledge()
        if kind == "forward":
            return self.forward(call, handover.transfer) if handover else self.finish()
        if kind == "decided":
            call.facts.answered_by = call.facts.answered_by or "unknown"
        if kind in ANSWERS:
            call.answered()
        if call.ended or news.transfer is TransferOutcome.CONNECTED:
            return self.finish()
        return self.connect(call) if self.wants_stream(call) else self.carry_on()

    def on_late_callback(self, kind: str) -> web.Response:
        """The call is over for us. It may have been transferred, so news must not end it."""
        if kind == "summary":
            return self.say("")
        return self.finish() if kind in ASKS_WHAT_TO_DO else self.acknowledge()

    def _take_in(self, call: Call, news: News) -> None:
        handover = self.handover(call)
        if call.facts.outbound and news.call_id:
            call.facts.carrier_call_id = news.call_id
        if news.answered_by and not call.facts.answered_by:
            call.facts.answered_by = news.answered_by
            call.hang_up_on_machine()
        if news.ending:
            connected = news.transfer is TransferOutcome.CONNECTED
            call.end(EndReason.TRANSFERRED if connected else news.ending)
        elif handover and news.transfer:
            handover.settle(news.transfer)
        elif handover and news.picked_up:
            handover.on_picked_up()
        elif news.stream_error is not None:
            call.notice("stream_error", news.stream_error[:40])
            if call.awaits_line and call not in self._streamed:  # else it may be an old stream's
                call.end(EndReason.NO_STREAM, "the carrier could not open the stream")


def _has_its_stream() -> web.Response:
    return web.Response(status=409, text="This call has its stream already.")
