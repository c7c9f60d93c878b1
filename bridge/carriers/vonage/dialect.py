"""Vonage's settings, webhooks, NCCOs and REST API."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from aiohttp import web
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from pydantic import PlainValidator

from bridge.carriers.base.addresses import is_sip, with_plus
from bridge.carriers.base.carrier import (
    AccountId,
    Carrier,
    CarrierContext,
    CarrierSettings,
    PublicUrls,
)
from bridge.carriers.base.rest import RestApi
from bridge.carriers.base.socket_line import SocketLine
from bridge.carriers.base.transfer import PendingTransfer
from bridge.carriers.vonage import tokens
from bridge.carriers.vonage.line import VonageLine
from bridge.carriers.webhook.callbacks import (
    ANSWER_KINDS,
    ENDINGS,
    TRANSFER_OUTCOMES,
    CallbackReport,
)
from bridge.carriers.webhook.carrier import WebhookCarrier
from bridge.carriers.webhook.dialect import DETECTION_S, Dialect
from bridge.carriers.webhook.request import Webhook
from bridge.legs.call import Call, Refused
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import Transfer, TransferOutcome
from bridge.settings import BaseUrl, Secret

PrivateKey = Annotated[RSAPrivateKey, PlainValidator(tokens.read_private_key)]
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

    def build(self, name: str, context: CarrierContext) -> Carrier[Any]:
        return WebhookCarrier(name, self, context, VonageDialect)

    def cannot(self, action: str) -> str | None:
        return self.needs("application_id", "private_key")


class VonageDialect(Dialect[VonageSettings]):
    """Any NCCO in an answer replaces the running one, so it gives one only when that is due."""

    signature_hint = "check signature_secret and the clock, and turn on signed webhooks"
    instruction_kinds = (*ANSWER_KINDS, "forward")  # "transfer" is a stream of status events
    needs_event_url = True

    def is_authentic(self, webhook: Webhook) -> bool:
        return tokens.verify(self.settings.signature_secret.get_secret_value(), webhook)

    def facts(self, webhook: Webhook) -> CallFacts:
        fields = webhook.fields
        numbers = with_plus(fields.get("from", "")), with_plus(fields.get("to", ""))
        params = webhook.params(_is_vonages) if webhook.method == "GET" else {}  # else not signed
        return CallFacts(self.name, fields.get("uuid", ""), *numbers, params=params)

    def read_callback(
        self, call: Call, kind: str, fields: Mapping[str, str], pending: PendingTransfer | None
    ) -> CallbackReport:
        """The caller, the socket and a transfer are each a leg, and each reports every status."""
        status = fields.get("status", "")
        if kind in ("transfer", "back"):
            return _transfer_report(pending, kind, status) if pending else CallbackReport()
        uuid = fields.get("uuid") or fields.get("call_uuid", "")  # a verdict uses the second
        callers_leg = call.facts.carrier_call_id in ("", uuid)
        match kind, status:
            case "stream", "failed" | "unanswered" | "rejected" | "timeout":
                return CallbackReport(stream_error=status)
            case "status", "human" | "machine" if callers_leg:
                return CallbackReport(
                    answered_by="human" if status == "human" else "machine",
                    answer_as="" if call.is_answered else "decided",  # it cuts the wait short
                )
            case "status" | "answer" | "detect", _ if callers_leg:
                return CallbackReport(uuid, ENDINGS.get(status))
        return CallbackReport()

    def wait_for_verdict(self, call: Call) -> web.Response:
        return _ncco(*self._wait_then_ask(call, DETECTION_S, "decided"))

    def answer_duplicate(self) -> web.Response:
        return self.acknowledge()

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
        talk = {"action": "talk", "text": text.replace("<", " ")}  # or it would be read as SSML
        return _ncco(talk) if text else _ncco()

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
        login = f"Bearer {tokens.for_request(application, key)}"
        return RestApi(self.http, f"{self.settings.api_url}/v1/calls", login)


def _is_vonages(field: str) -> bool:
    return field in _ANSWER_FIELDS or field.startswith("SipHeader_")


def _transfer_report(pending: PendingTransfer, kind: str, status: str) -> CallbackReport:
    """Status events come in any order or not at all. A caller left alone always sends "back"."""
    match kind, status:
        case "back", _:
            return CallbackReport(
                transfer=None if pending.destination_is_connected else TransferOutcome.NO_ANSWER
            )
        case _, "answered":
            return CallbackReport(picked_up=True)
        case _, "cancelled":
            return CallbackReport(ending=EndReason.CALLER_HUNG_UP)
        case _, "started" | "ringing":
            ring_s, summary_s = pending.transfer.ring_s, pending.transfer.summary_s
            pending.presume_connected(ring_s + summary_s + _ASKS_WITHIN_S)
        case _, "completed":  # which follows a failure too
            pending.on_destination_hung_up(_ASKS_WITHIN_S)
        case _ if outcome := TRANSFER_OUTCOMES.get(status):  # a failure, which takes an NCCO
            return CallbackReport(transfer=outcome, answer_as="back")
    return CallbackReport()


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
