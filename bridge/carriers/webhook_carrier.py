"""The course of a call with any carrier that posts a webhook and then opens a stream.

Each callback's URL ends in its kind:

    answer    an outbound call was picked up; asks what to do
    detect    the same, from a carrier that has yet to say whether it is a machine
    decided   the time for that is over; asks what to do
    forward   the stream has ended, perhaps for a transfer; asks what to do
    summary   asks what to say to whoever picks up a transfer
    transfer  how a transfer went; asks what to do
    any other is news only

Any of them can come twice, late or never.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar
from weakref import WeakSet

import structlog
from aiohttp import web

from bridge.audio.formats import MULAW, AudioFormat
from bridge.call.call import Call
from bridge.call.facts import AnsweredBy, CallFacts, EndReason
from bridge.call.line import ControlError, Refused, Transfer, TransferOutcome
from bridge.call.model import Notice
from bridge.carriers.carrier import Carrier, SettingsT, Surroundings
from bridge.carriers.socket_line import SocketLine
from bridge.carriers.transfers import PendingTransfers
from bridge.carriers.webhook import Webhook
from bridge.wire.websocket import is_upgrade

DETECTION_S = 4  # how long a greeting is held for a verdict that comes by itself
_ANSWERS = ("answer", "detect", "decided")
_ASKS_WHAT_TO_DO = (*_ANSWERS, "forward", "transfer")
_ENDS_A_TRANSFER_TOO = (EndReason.OPERATOR_HUNG_UP, EndReason.TIME_LIMIT)

# The carriers' words for the end of a phone leg, and for the end of a transfer's.
ENDINGS = {
    "completed": EndReason.CALLER_HUNG_UP,
    "busy": EndReason.BUSY,
    "rejected": EndReason.BUSY,
    **dict.fromkeys(("no-answer", "unanswered", "timeout"), EndReason.NO_ANSWER),
    **dict.fromkeys(("cancel", "canceled", "cancelled"), EndReason.NO_ANSWER),
    "failed": EndReason.DIAL_FAILED,
}
TRANSFER_OUTCOMES = {
    **dict.fromkeys(("completed", "answered"), TransferOutcome.CONNECTED),
    **dict.fromkeys(("busy", "rejected"), TransferOutcome.BUSY),
    **dict.fromkeys(("no-answer", "unanswered", "timeout"), TransferOutcome.NO_ANSWER),
    "failed": TransferOutcome.FAILED,
}

log = structlog.get_logger()


@dataclass
class News:
    """What one callback says."""

    call_id: str = ""  # of a call that we placed
    ending: EndReason | None = None  # the caller's leg is over
    answered_by: AnsweredBy | None = None
    picked_up: bool = False  # the transfer was
    put_down: bool = False  # the transfer's leg is over, for a reason that is not given
    transfer: TransferOutcome | None = None
    stream_error: str | None = None  # its code


class WebhookCarrier(Carrier[SettingsT]):
    news_status: ClassVar[int] = 204
    signature_hint: ClassVar[str] = (
        "this must be the URL that the carrier calls; see server.public_url"
    )

    def __init__(self, name: str, settings: SettingsT, surroundings: Surroundings) -> None:
        super().__init__(name, settings, surroundings)
        self._transfers = PendingTransfers()
        self._streamed: WeakSet[Call] = WeakSet()  # have had a stream on this node
        self._sent_away: WeakSet[Call] = WeakSet()  # by a transfer, and not back yet

    @property
    def expected_format(self) -> AudioFormat:
        """What we ask for. The model is opened before the stream says what it really is."""
        return MULAW

    @property
    def signs_streams(self) -> bool:
        """Whether a stream needs a signature besides its single-use token."""
        return False

    @abstractmethod
    def is_authentic(self, webhook: Webhook) -> bool: ...

    @abstractmethod
    def facts(self, webhook: Webhook) -> CallFacts:
        """Only from what the signature covers."""

    @abstractmethod
    def news(self, call: Call, kind: str, fields: Mapping[str, str]) -> News: ...

    @abstractmethod
    def new_line(self, call: Call) -> SocketLine: ...

    @abstractmethod
    def connect(self, call: Call) -> web.Response:
        """The answer that opens a stream to `stream_url(call)`."""

    @abstractmethod
    def refuse(self, facts: CallFacts, refusal: Refused) -> web.Response: ...

    @abstractmethod
    def forward(self, call: Call, transfer: Transfer) -> web.Response:
        """The answer that rings a transfer's destination."""

    @abstractmethod
    def say(self, text: str) -> web.Response:
        """The answer that speaks, if there is any text, and then lets the leg go on."""

    @abstractmethod
    def finish(self) -> web.Response:
        """The answer that hangs up."""

    @abstractmethod
    async def redirect(self, call: Call, transfer: Transfer) -> bool:
        """Have the carrier begin a transfer. Returns whether the call was still there."""

    @abstractmethod
    async def end_leg(self, call: Call) -> None:
        """Hang up through the REST API."""

    @abstractmethod
    async def place(self, call: Call, ring_s: float, detect_machine: bool) -> object:
        """Have the carrier ring a number. Returns what its answer gives as the call's id."""

    async def dial(self, call: Call, ring_s: float, detect_machine: bool) -> None:
        call_id = await self.place(call, ring_s, detect_machine)
        if isinstance(call_id, str):  # else its first callback will name it
            call.facts.carrier_call_id = call.facts.carrier_call_id or call_id

    async def hang_up(self, call: Call) -> None:
        """A leg that is not on our stream may be talking to another node, or to a person.

        If it is not, the answers to its callbacks end it.
        """
        if call in self._sent_away:
            is_ours = call.end_reason in _ENDS_A_TRANSFER_TOO
        else:
            is_ours = call.facts.outbound or call in self._streamed
        if is_ours and call.facts.carrier_call_id and not self.settings.cannot("hang up"):
            await self.end_leg(call)

    async def transfer(self, call: Call, transfer: Transfer) -> TransferOutcome:
        line = call.line

        async def begin() -> None:
            try:
                if not await self.redirect(call, transfer):
                    call.end(EndReason.CALLER_HUNG_UP)
            except ControlError as error:
                if call.line is line:
                    raise
                call.emit(Notice("transfer_error", str(error)))  # yet it has taken the caller

        self._sent_away.add(call)
        try:
            return await self._transfers.run(call, transfer, begin())
        finally:
            if call.line:  # it never left, or is back
                self._sent_away.discard(call)

    def hung_up_in_summary(self, call: Call, fields: Mapping[str, str]) -> bool:
        """Whether a Dial that is now over ended before the caller was put through."""
        return self._transfers.in_summary(call)

    def dial_outcome(self, call: Call, status: str, fields: Mapping[str, str]) -> TransferOutcome:
        outcome = TRANSFER_OUTCOMES.get(status, TransferOutcome.FAILED)
        if outcome is TransferOutcome.CONNECTED and self.hung_up_in_summary(call, fields):
            return TransferOutcome.NO_ANSWER
        return outcome

    def on_event(self, call: Call, kind: str, news: News) -> web.Response:
        self.take_in(call, news)
        transfer = self._transfers.get(call)
        if kind == "summary":
            return self.say(transfer.summary if transfer else "")
        if kind not in _ASKS_WHAT_TO_DO:
            return self.acknowledge()
        if kind == "forward":
            return self.forward(call, transfer) if transfer else self.finish()
        if kind == "decided":
            call.facts.answered_by = call.facts.answered_by or "unknown"
        if kind in _ANSWERS:
            call.answered()
        if call.ended or news.transfer is TransferOutcome.CONNECTED:
            return self.finish()
        return self.connect(call) if call.awaits_line else self.on_repeated_question()

    def on_repeated_question(self) -> web.Response:
        """The call has its stream, which this answer must not end."""
        return _has_its_stream()

    def on_late_event(self, kind: str) -> web.Response:
        """The call is over for us. It may have been transferred, so news must not end it."""
        if kind == "summary":
            return self.say("")
        return self.finish() if kind in _ASKS_WHAT_TO_DO else self.acknowledge()

    def acknowledge(self) -> web.Response:
        return web.Response(status=self.news_status)

    def stream_url(self, call: Call) -> str:
        return self.urls.stream(self.name, self.exchange.stream_token(call))

    def require(self, action: str) -> None:
        if lack := self.settings.cannot(action):
            raise ControlError(f"carriers.{self.name} cannot {action}: {lack}")

    def routes(self) -> Sequence[web.RouteDef]:
        webhooks = {"voice": self._on_voice, "event/{node}/{token}/{kind}": self._on_event}
        return [
            web.get(f"/{self.name}/stream/{{node}}/{{token}}", self._on_stream, allow_head=False),
            *(
                web.route(method, f"/{self.name}/{path}", handler)
                for path, handler in webhooks.items()
                for method in ("GET", "POST")
            ),
        ]

    async def verified(self, request: web.Request, base: str = "") -> Webhook:
        base = base or self.urls.base
        body = await request.read()
        webhook = Webhook(request.method, base + request.raw_path, request.headers, body)
        if not self.is_authentic(webhook):
            token = request.match_info.get("token")
            path = request.rel_url.raw_path
            shown = base + (path.replace(token, "TOKEN") if token else path)
            log.warning(
                "signature refused",
                carrier=self.name,
                checked_url=shown + ("?..." if request.query_string else ""),  # it holds numbers
                hint=self.signature_hint,
            )
            raise web.HTTPForbidden(text="The signature does not match.")
        return webhook

    def take_in(self, call: Call, news: News) -> None:
        if call.facts.outbound and news.call_id:
            call.facts.carrier_call_id = news.call_id
        if news.answered_by and not call.facts.answered_by:
            call.facts.answered_by = news.answered_by
            call.hang_up_on_machine()
        if news.ending:
            connected = news.transfer is TransferOutcome.CONNECTED
            call.end(EndReason.TRANSFERRED if connected else news.ending)
        elif news.transfer:
            self._transfers.settle(call, news.transfer)
        elif news.picked_up:
            self._transfers.on_picked_up(call)
        elif news.put_down:
            self._transfers.on_put_down(call)
        elif news.stream_error is not None:
            call.emit(Notice("stream_error", news.stream_error[:40]))
            if call.awaits_line and call not in self._streamed:  # else it may be an old stream's
                call.end(EndReason.NO_STREAM, "the carrier could not open the stream")

    async def _on_voice(self, request: web.Request) -> web.Response:
        facts = self.facts(await self.verified(request))
        if not facts.carrier_call_id:
            raise web.HTTPBadRequest(text="The webhook names no call.")
        try:
            call = await self.exchange.admit(facts, self, self.expected_format)
        except Refused as refusal:
            if refusal.why == "draining" and "Callbridge-Retries" in request.headers:
                raise web.HTTPServiceUnavailable from None  # the balancer will try another node
            return self.refuse(facts, refusal)
        if not call.awaits_line:  # a replay must not win a second stream, nor end the first
            return _has_its_stream()
        return self.connect(call)

    async def _on_event(self, request: web.Request) -> web.Response:
        webhook, kind = await self.verified(request), request.match_info["kind"]
        call = self.exchange.find(self.name, request.match_info["token"])
        if call is None:
            return self.on_late_event(kind)
        return self.on_event(call, kind, self.news(call, kind, webhook.fields))

    async def _on_stream(self, request: web.Request) -> web.Response:
        if not is_upgrade(request):
            raise web.HTTPBadRequest(text="This address takes a WebSocket.")
        if self.signs_streams:
            await self.verified(request, self.urls.socket(""))
        call = self.exchange.redeem(self.name, request.match_info["token"])
        if call is None:
            log.warning("stream refused", carrier=self.name, why="unknown, used or expired token")
            raise web.HTTPForbidden(text="The token is unknown, used or expired.")
        self._streamed.add(call)
        self._sent_away.discard(call)
        return await self.new_line(call).accept(request)


def _has_its_stream() -> web.Response:
    return web.Response(status=409, text="This call has its stream already.")
