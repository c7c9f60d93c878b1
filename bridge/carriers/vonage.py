"""Vonage: the Voice API's webhooks, NCCOs and REST calls."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from aiohttp import web
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from pydantic import PlainValidator

from bridge.carriers import vonage_tokens
from bridge.carriers.addresses import is_sip, with_plus
from bridge.carriers.carrier import AccountId, Carrier, CarrierSettings, PublicUrls, Surroundings
from bridge.carriers.handover import Handover
from bridge.carriers.news import ENDINGS, TRANSFER_OUTCOMES, News
from bridge.carriers.rest import RestApi
from bridge.carriers.socket_line import SocketLine
from bridge.carriers.vonage_stream import VonageLine
from bridge.carriers.webhook import Webhook
from bridge.carriers.webhook_carrier import DETECTION_S, WebhookCarrier
from bridge.legs.call import Call, Refused
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import Transfer, TransferOutcome
from bridge.settings import BaseUrl, Secret

PrivateKey = Annotated[RSAPrivateKey, PlainValidator(vonage_tokens.read_private_key)]
Action = dict[str, Any]

_COMPLETED_WITHIN_S = 2
_ASKS_WITHIN_S = _COMPLETED_WITHIN_S + 8  # with time for the request to be sent twice
_ANSWER_FIELDS = {
    *("uuid", "conversation_uuid", "from", "from_user", "to", "to_user"),
    *("endpoint_type", "region_url", "custom_data"),
}


class VonageSettings(CarrierSettings):
    signature_secret: Secret
    application_id: AccountId | None = None
    private_key: PrivateKey | None = None
    codec: Literal["l16/8000", "l16/16000", "l16/24000"] = "l16/8000"
    signed_streams: bool = False
    api_url: BaseUrl = "https://api.nexmo.com"

    def how_to_connect(self, name: str, urls: PublicUrls) -> str:
        return (
            f"turn on the application's signed webhooks, and set its answer URL to "
            f"{urls.voice(name)} and its event URL to {urls.base}/{name}/event"
        )

    def build(self, name: str, surroundings: Surroundings) -> Carrier[Any]:
        return Vonage(name, self, surroundings)

    def cannot(self, action: str) -> str | None:
        return self.needs("application_id", "private_key")


class Vonage(WebhookCarrier[VonageSettings]):
    signature_hint = "check signature_secret and the clock, and turn on signed webhooks"

    def is_authentic(self, webhook: Webhook) -> bool:
        return vonage_tokens.verify(self.settings.signature_secret.get_secret_value(), webhook)

    def routes(self) -> Sequence[web.RouteDef]:
        return [*super().routes(), web.route("*", f"/{self.name}/event", self._on_any_event)]

    def facts(self, webhook: Webhook) -> CallFacts:
        fields = webhook.fields
        numbers = with_plus(fields.get("from", "")), with_plus(fields.get("to", ""))
        params = webhook.params(_is_vonages) if webhook.method == "GET" else {}  # else not signed
        return CallFacts(self.name, fields.get("uuid", ""), *numbers, params=params)

    def news(self, call: Call, kind: str, fields: Mapping[str, str]) -> News:
        """The caller, the socket and a transfer are each a leg, and each reports every status."""
        status = fields.get("status", "")
        if kind in ("transfer", "back"):
            handover = self.handover(call)
            return _transfer_news(handover, kind, status) if handover else News()
        uuid = fields.get("uuid") or fields.get("call_uuid", "")  # as a verdict calls it
        callers_leg = call.facts.carrier_call_id in ("", uuid)
        match kind, status:
            case "stream", "failed" | "unanswered" | "rejected" | "timeout":
                return News(stream_error=status)
            case "status", "human" | "machine" if callers_leg:
                return News(answered_by="human" if status == "human" else "machine")
            case "status" | "answer" | "detect", _ if callers_leg:
                return News(uuid, ENDINGS.get(status))
        return News()

    def answer(self, call: Call, kind: str, news: News) -> web.Response:
        """Any NCCO in an answer replaces the running one, so give one only when it is due."""
        if kind == "detect" and not call.facts.answered_by:
            return _ncco(*self._wait_then_ask(call, DETECTION_S, "decided"))
        if kind in ("transfer", "back"):
            returns = (kind == "back" or news.transfer) and self.wants_stream(call)
            return self.connect(call) if returns else self.acknowledge()
        verdict = news.answered_by and not call.is_answered  # it cuts the wait short
        return super().answer(call, "decided" if verdict else kind, news)

    def carry_on(self) -> web.Response:
        return self.acknowledge()

    def on_late_callback(self, kind: str) -> web.Response:
        return self.acknowledge() if kind == "transfer" else super().on_late_callback(kind)

    def new_line(self, call: Call) -> SocketLine:
        return VonageLine(call, None if self.settings.cannot("send digits") else self._api)

    def connect(self, call: Call) -> web.Response:
        content_type = f"audio/l16;rate={self.expected_format.rate_hz}"
        socket: Action = {"type": "websocket", "uri": self.stream_url(call)}
        socket["content-type"] = content_type
        if self.signs_streams:
            socket["authorization"] = {"type": "vonage"}
        return _ncco(_connect(call.facts, socket, self.urls.event(call, "stream")))

    def refuse(self, facts: CallFacts, refusal: Refused) -> web.Response:
        to = refusal.overflow_to
        return _ncco(_connect(facts, _endpoint(to))) if to else self.finish()

    def forward(self, call: Call, transfer: Transfer) -> web.Response:
        return _ncco(*self._ring(call, transfer))

    def say(self, text: str) -> web.Response:
        return _ncco(*[{"action": "talk", "text": text.replace("<", " ")}] if text else [])  # SSML

    def finish(self) -> web.Response:
        return _ncco()

    async def end_leg(self, call: Call) -> None:
        await self._act(call, {"action": "hangup"})

    async def redirect(self, call: Call, transfer: Transfer) -> bool:
        destination = {"type": "ncco", "ncco": self._ring(call, transfer)}
        return await self._act(call, {"action": "transfer", "destination": destination})

    async def place(self, call: Call, ring_s: float, detect_machine: bool) -> object:
        order = {
            "to": [_endpoint(call.facts.to_number)],
            "from": _endpoint(call.facts.from_number),
            "answer_url": [self.urls.event(call, "detect" if detect_machine else "answer")],
            "event_url": [self.urls.event(call, "status")],
            "ringing_timer": round(ring_s),
            **({"machine_detection": "continue"} if detect_machine else {}),
        }
        return (await self._api().create([], json=order)).get("uuid")

    def _ring(self, call: Call, transfer: Transfer) -> list[Action]:
        callee = _endpoint(transfer.to)
        if transfer.summary and not is_sip(transfer.to):
            callee["onAnswer"] = {"url": self.urls.event(call, "summary")}
        action = _connect(call.facts, callee, self.urls.event(call, "transfer"))
        action["timeout"] = round(transfer.ring_s)
        # A "completed" event takes no NCCO, so the caller's leg waits for it and then asks.
        return [action, *self._wait_then_ask(call, _COMPLETED_WITHIN_S, "back")]

    def _wait_then_ask(self, call: Call, wait_s: float, kind: str) -> list[Action]:
        ask = {"action": "notify", "payload": {}, "eventUrl": [self.urls.event(call, kind)]}
        return [{"action": "wait", "timeout": wait_s}, ask]

    async def _act(self, call: Call, action: Action) -> bool:
        path, repeatable = [call.facts.carrier_call_id], action["action"] == "hangup"
        return await self._api().change("PUT", path, repeatable=repeatable, json=action)

    def _api(self) -> RestApi:
        self.require("control calls")
        application, key = self.settings.application_id, self.settings.private_key
        assert application and key
        login = f"Bearer {vonage_tokens.for_request(application, key)}"
        return RestApi(self.http, f"{self.settings.api_url}/v1/calls", login)

    async def _on_any_event(self, request: web.Request) -> web.Response:
        """An application must have an event URL, though each call brings its own."""
        await self.verified(request)
        return self.acknowledge()


def _is_vonages(field: str) -> bool:
    return field in _ANSWER_FIELDS or field.startswith("SipHeader_")


def _transfer_news(handover: Handover, kind: str, status: str) -> News:
    """Events come in any order or not at all, but a caller who is left alone always asks."""
    match kind, status:
        case "back", _:
            return News(transfer=None if handover.destination_is_on else TransferOutcome.NO_ANSWER)
        case _, "answered":
            return News(picked_up=True)
        case _, "cancelled":
            return News(ending=EndReason.CALLER_HUNG_UP)
        case _, "started" | "ringing":
            ring_s, summary_s = handover.transfer.ring_s, handover.transfer.summary_s
            handover.presume_connected(ring_s + summary_s + _ASKS_WITHIN_S)
        case _, "completed":  # which follows a failure too
            handover.on_put_down(_ASKS_WITHIN_S)
        case _:
            return News(transfer=TRANSFER_OUTCOMES.get(status))
    return News()


def _ncco(*actions: Action) -> web.Response:
    return web.json_response(actions)


def _endpoint(address: str) -> Action:
    if is_sip(address):
        return {"type": "sip", "uri": address}
    return {"type": "phone", "number": address.removeprefix("+")}


def _connect(facts: CallFacts, endpoint: Action, event_url: str = "") -> Action:
    ours = (facts.from_number if facts.outbound else facts.to_number).removeprefix("+")
    action: Action = {"action": "connect", "endpoint": [endpoint]}
    action |= {"from": ours} if ours.isdecimal() else {"randomFromNumber": True}
    return action | ({"eventType": "synchronous", "eventUrl": [event_url]} if event_url else {})
