"""Vonage's settings, webhooks, NCCOs and REST API."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

from aiohttp import web
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from pydantic import PlainValidator

from bridge.carriers.base.addresses import is_sip, with_plus
from bridge.carriers.base.carrier import AccountId, Carrier, CarrierContext, PublicUrls
from bridge.carriers.base.origin import with_origin
from bridge.carriers.base.rest import RestApi
from bridge.carriers.base.socket_line import SocketLine
from bridge.carriers.base.transfer import PendingTransfer
from bridge.carriers.vonage import ringback, tokens
from bridge.carriers.vonage.line import VonageLine
from bridge.carriers.webhook.briefing import KEY_WAIT_S, key_prompt, summary_language
from bridge.carriers.webhook.callbacks import (
    ANSWER_KINDS,
    ENDINGS,
    TRANSFER_OUTCOMES,
    CallbackReport,
)
from bridge.carriers.webhook.carrier import WebhookCarrier
from bridge.carriers.webhook.dialect import DETECTION_S, Dialect, WebhookSettings
from bridge.carriers.webhook.request import Webhook
from bridge.legs.call import Call, Refused
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import ControlError, Transfer, TransferOutcome
from bridge.settings import BaseUrl, Secret

PrivateKey = Annotated[RSAPrivateKey, PlainValidator(tokens.read_private_key)]
Action = dict[str, Any]

_STREAM_IS_OVER = ("disconnected", "failed", "unanswered", "rejected", "timeout")
_COMPLETED_WITHIN_S = 2
_SHORTEST_WAIT_S = 0.1
# The shortest timeout that Vonage takes. After it, the call listens for the greeting's end itself.
_BEEP_DETECTION = {"behavior": "continue", "mode": "detect_beep", "beep_timeout": 45}
_ASKS_WITHIN_S = _COMPLETED_WITHIN_S + 8  # with time for the request to be sent twice
_HANG_UP_WITHIN_S = 20  # with time for the request to be sent three times
_VONAGES_API = re.compile(r"https://api(-[a-z0-9]+)*\.(vonage|nexmo)\.com")
_ANSWER_FIELDS = {
    *("uuid", "conversation_uuid", "from", "from_user", "to", "to_user"),
    *("endpoint_type", "region_url", "custom_data"),
}


class VonageSettings(WebhookSettings):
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

    def cannot_confirm(self, to: str) -> str | None:
        if is_sip(to):
            return "it can ask only a phone number for a key, and no SIP destination"
        return None


class VonageDialect(Dialect[VonageSettings]):
    """An NCCO in any answer replaces the running one, so most events get an empty answer."""

    signature_hint = "check signature_secret and the clock, and turn on signed webhooks"
    instruction_kinds = (*ANSWER_KINDS, "forward")  # "transfer" is a stream of status events
    needs_event_url = True

    def routes(self) -> list[web.RouteDef]:
        return [web.get(f"/{self.name}/ringback.wav", ringback.serve)]

    def can_show_caller(self, facts: CallFacts, to: str) -> bool:
        return False  # `from` has to be one of the account's numbers

    def is_authentic(self, webhook: Webhook) -> bool:
        return tokens.verify(self.settings.signature_secret.get_secret_value(), webhook)

    def facts(self, webhook: Webhook) -> CallFacts:
        fields = webhook.fields
        numbers = with_plus(fields.get("from", "")), with_plus(fields.get("to", ""))
        params = webhook.params(_is_vonages) if webhook.method == "GET" else {}  # else not signed
        facts = CallFacts(self.name, fields.get("uuid", ""), *numbers, params=params)
        return with_origin(facts, self.settings.headers, webhook.sip_headers)

    def reports_end(self, webhook: Webhook) -> bool:
        return webhook.method == "POST" and webhook.fields.get("status") in ENDINGS

    def is_inbound(self, webhook: Webhook) -> bool:
        return False  # its requests after a stream do not name the caller

    def asks_what_to_do(self, kind: str, fields: Mapping[str, str]) -> bool:
        is_stream_over = kind == "stream" and fields.get("status") in _STREAM_IS_OVER
        return is_stream_over or kind == "back" or super().asks_what_to_do(kind, fields)

    def note_fields(self, call: Call, fields: Mapping[str, str]) -> None:
        call.facts.region_url = call.facts.region_url or fields.get("region_url", "")

    def reports_stop(self, fields: Mapping[str, str]) -> bool:
        return fields.get("status") == "completed"

    def read_callback(
        self, call: Call, kind: str, fields: Mapping[str, str], pending: PendingTransfer | None
    ) -> CallbackReport:
        """The caller, the socket and a transfer are each a leg, and each reports every status."""
        status = fields.get("status", "")
        uuid = fields.get("uuid") or fields.get("call_uuid", "")  # a verdict uses the second
        callers_leg = call.facts.carrier_call_id in ("", uuid)
        if pending and kind in ("transfer", "summary", "confirm") and not callers_leg:
            pending.destination_id = pending.destination_id or uuid
        if kind == "confirm":
            return CallbackReport(picked_up=True, key=fields.get("dtmf.digits", ""))
        if kind in ("transfer", "back"):
            return _transfer_report(pending, kind, status) if pending else CallbackReport()
        match kind, status:
            case "stream", _ if status in _STREAM_IS_OVER:
                error = None if status == "disconnected" else status
                return CallbackReport(stream_error=error, answer_as="again")
            case "status", "human" | "machine" if callers_leg:
                beep = fields.get("sub_state")  # a second event tells of the beep, or of none
                awaits_beep = status == "machine" and call.leaves_voicemail and not beep
                return CallbackReport(
                    answered_by="human" if status == "human" else "machine",
                    is_greeting_over=beep == "beep_start",
                    # An answer to the verdict cuts the wait short.
                    answer_as="" if call.is_answered or awaits_beep else "decided",
                )
            case "status" | "answer" | "detect", _ if callers_leg:
                return CallbackReport(uuid, ENDINGS.get(status))
        return CallbackReport()

    def wait_for_verdict(self, call: Call) -> web.Response:
        return _ncco(*self._wait_then_ask(call, DETECTION_S, "decided"))

    def answer_duplicate(self) -> web.Response:
        return self.acknowledge()

    def new_line(self, call: Call) -> SocketLine:
        api = partial(self._api, call.facts.region_url)
        return VonageLine(call, None if self.settings.cannot("send digits") else api)

    def connect(self, call: Call) -> web.Response:
        content_type = f"audio/l16;rate={self.expected_format.rate_hz}"
        socket: Action = {"type": "websocket", "uri": self.stream_url(call)}
        socket["content-type"] = content_type
        if self.signs_streams:
            socket["authorization"] = {"type": "vonage"}
        stream = _connect(self.own_number(call.facts), socket, self.urls.event(call, "stream"))
        if not (to := self._carrier.admission.last_resort_for(call)):
            return _ncco(stream)
        # Vonage goes on to the next action only if a question gets no NCCO, or no answer at all.
        last_resort = _connect(self.caller_id(call.facts, to), _endpoint(to))
        return _ncco(stream, self._ask(call, "forward"), last_resort)

    def answer_unknown(self) -> web.Response:
        return self.acknowledge()

    def refuse(self, facts: CallFacts, refusal: Refused) -> web.Response:
        if not (to := refusal.overflow_to):
            return _ncco()
        return _ncco(_connect(self.caller_id(facts, to), _endpoint(to)))

    def forward(self, call: Call, transfer: Transfer) -> web.Response:
        return _ncco(*self._ring(call, transfer))

    def brief(self, call: Call, transfer: Transfer) -> web.Response:
        talks = [_talk(transfer.summary, summary_language(transfer))] if transfer.summary else []
        if not transfer.confirm_key:
            return _ncco(*talks)
        talks.append(_talk(key_prompt(transfer.confirm_key)))
        listen = {
            "action": "input",
            "type": ["dtmf"],
            "dtmf": {"maxDigits": 1, "timeOut": KEY_WAIT_S},
            "eventUrl": [self.urls.event(call, "confirm")],
        }
        return _ncco(*(talk | {"bargeIn": True} for talk in talks), listen)

    def skip_briefing(self) -> web.Response:
        return _ncco()

    def put_through(self) -> web.Response:
        return self.acknowledge()

    def turn_away(self, call: Call, pending: PendingTransfer) -> web.Response:
        """Hang up through the API, as no NCCO action can. Meanwhile the leg has to wait.

        If its NCCO ran out, Vonage would join it to the caller.
        """
        call.schedule.spawn(self._end_destination(call, pending.destination_id))
        return _ncco({"action": "wait", "timeout": _HANG_UP_WITHIN_S})

    def finish(self) -> web.Response:
        """An empty NCCO might count as none, and leave the last resort to run."""
        return _ncco({"action": "wait", "timeout": _SHORTEST_WAIT_S})

    async def end_leg(self, call: Call) -> None:
        await self._act(call, call.facts.carrier_call_id, {"action": "hangup"})

    async def redirect(self, call: Call, transfer: Transfer) -> bool:
        destination = {"type": "ncco", "ncco": self._ring(call, transfer)}
        action = {"action": "transfer", "destination": destination}
        return await self._act(call, call.facts.carrier_call_id, action)

    async def place(self, call: Call, ring_s: float, detect_machine: bool) -> object:
        order: dict[str, Any] = {
            "to": [_endpoint(call.facts.to_number)],
            "from": _endpoint(call.facts.from_number),
            "answer_url": [self.urls.event(call, "detect" if detect_machine else "answer")],
            "event_url": [self.urls.event(call, "status")],
            "ringing_timer": round(ring_s),
        }
        if detect_machine and call.leaves_voicemail:
            order["advanced_machine_detection"] = _BEEP_DETECTION
        elif detect_machine:
            order["machine_detection"] = "continue"
        return (await self._api().create([], json=order)).get("uuid")

    def _ring(self, call: Call, transfer: Transfer) -> list[Action]:
        callee = _endpoint(transfer.to)
        if (transfer.summary or transfer.confirm_key) and not is_sip(transfer.to):
            # `connect` takes a tone too, but Vonage's SDKs disagree on whether that is a list.
            tone = f"{self.urls.base}/{self.name}/ringback.wav"
            callee["onAnswer"] = {"url": self.urls.event(call, "summary"), "ringbackTone": tone}
        caller_id = self.caller_id(call.facts, transfer.to, transfer.caller_id)
        action = _connect(caller_id, callee, self.urls.event(call, "transfer"))
        action["timeout"] = round(transfer.ring_s)
        # Vonage ignores an NCCO in answer to "completed", so the caller's leg waits, then asks.
        return [action, *self._wait_then_ask(call, _COMPLETED_WITHIN_S, "back")]

    def _wait_then_ask(self, call: Call, wait_s: float, kind: str) -> list[Action]:
        return [{"action": "wait", "timeout": wait_s}, self._ask(call, kind)]

    def _ask(self, call: Call, kind: str) -> Action:
        return {"action": "notify", "payload": {}, "eventUrl": [self.urls.event(call, kind)]}

    async def _end_destination(self, call: Call, uuid: str) -> None:
        try:
            if not uuid:
                raise ControlError("the carrier did not name its leg")
            await self._act(call, uuid, {"action": "hangup"})
        except ControlError as error:
            call.notice("transfer_error", f"the destination could not be hung up: {error}")

    async def _act(self, call: Call, uuid: str, action: Action) -> bool:
        api = self._api(call.facts.region_url)
        return await api.change("PUT", [uuid], hangs_up=action["action"] == "hangup", json=action)

    def _api(self, region_url: str = "") -> RestApi:
        self.require("control calls")
        application, key = self.settings.application_id, self.settings.private_key
        assert application and key
        login = f"Bearer {tokens.for_request(application, key)}"
        url = api_for_region(self.settings.api_url, region_url)
        return RestApi(self.http, f"{url}/v1/calls", login)


def api_for_region(api_url: str, region_url: str) -> str:
    """A call is known only in its region. A webhook cannot send our token outside Vonage.

    An `api_url` that is not Vonage's own, such as a gateway's, is never bypassed.
    """
    region_url = region_url.removesuffix("/")
    return region_url if all(map(_VONAGES_API.fullmatch, (api_url, region_url))) else api_url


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


def _talk(text: str, language: str | None = None) -> Action:
    talk = {"action": "talk", "text": text.replace("<", " ")}  # or it would be read as SSML
    return talk | ({"language": language} if language else {})


def _endpoint(address: str) -> Action:
    if is_sip(address):
        return {"type": "sip", "uri": address}
    return {"type": "phone", "number": address.removeprefix("+")}


def _connect(caller_id: str | None, endpoint: Action, event_url: str = "") -> Action:
    ours = (caller_id or "").removeprefix("+")
    action: Action = {"action": "connect", "endpoint": [endpoint]}
    action |= {"from": ours} if ours.isdecimal() else {"randomFromNumber": True}
    return action | ({"eventType": "synchronous", "eventUrl": [event_url]} if event_url else {})
