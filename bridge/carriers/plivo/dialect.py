"""Plivo's settings, XML and REST API."""

from collections.abc import Mapping
from typing import Any, Literal
from xml.etree.ElementTree import Element

from aiohttp import encode_basic_auth, web

from bridge.carriers.base.addresses import with_plus
from bridge.carriers.base.carrier import AccountId, Carrier, CarrierContext
from bridge.carriers.base.origin import with_origin
from bridge.carriers.base.rest import RestApi
from bridge.carriers.base.socket_line import SocketLine
from bridge.carriers.base.transfer import PendingTransfer
from bridge.carriers.plivo import signature
from bridge.carriers.plivo.line import PlivoLine, content_type
from bridge.carriers.webhook import markup
from bridge.carriers.webhook.briefing import key_prompt, summary_language
from bridge.carriers.webhook.callbacks import ENDINGS, CallbackReport, dial_outcome
from bridge.carriers.webhook.carrier import WebhookCarrier
from bridge.carriers.webhook.dialect import DETECTION_S, Dialect, WebhookSettings
from bridge.carriers.webhook.markup import party, verb
from bridge.carriers.webhook.request import Webhook
from bridge.legs.call import Call, Refused
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import Transfer, TransferOutcome
from bridge.settings import BaseUrl, Secret

# Plivo says "Not Verified" alike for a lower attestation, a failed check and no check.
_VERSTATS = {"Verified": "TN-Validation-Passed-A", "Not Verified": "No-TN-Validation"}


class PlivoSettings(WebhookSettings):
    auth_token: Secret
    auth_id: AccountId | None = None
    codec: Literal["pcmu", "l16/8000", "l16/16000", "l16/24000"] = "pcmu"
    signed_streams: bool = False
    api_url: BaseUrl = "https://api.plivo.com"

    def cannot(self, action: str) -> str | None:
        return self.needs("auth_id")

    def build(self, name: str, context: CarrierContext) -> Carrier[Any]:
        return WebhookCarrier(name, self, context, PlivoDialect)


class PlivoDialect(Dialect[PlivoSettings]):
    acknowledge_status = 200

    def is_authentic(self, webhook: Webhook) -> bool:
        return signature.verify(self.settings.auth_token.get_secret_value(), webhook)

    def facts(self, webhook: Webhook) -> CallFacts:
        fields = webhook.fields
        caller, dialled = (with_plus(fields.get(name, "")) for name in ("From", "To"))
        uuid = fields.get("CallUUID", "")
        facts = CallFacts(self.name, uuid, caller, dialled, params=webhook.params())
        # This comes as the forwarding network wrote it: perhaps national, or with parameters.
        forwarded_from = fields.get("ForwardedFrom", "").partition(";")[0]
        if len(forwarded_from) >= len(dialled.removeprefix("+")):
            forwarded_from = with_plus(forwarded_from)
        verstat = _VERSTATS.get(fields.get("STIRVerification", ""))
        return with_origin(facts, self.settings.headers, fields.items(), forwarded_from, verstat)

    def reports_end(self, webhook: Webhook) -> bool:
        return webhook.fields.get("Event") == "Hangup" or super().reports_end(webhook)

    def can_show_caller(self, facts: CallFacts, to: str) -> bool:
        # In India, only a number that is rented from Plivo may be shown.
        return not facts.to_number.startswith("+91") and super().can_show_caller(facts, to)

    def reports_stop(self, fields: Mapping[str, str]) -> bool:
        return fields.get("Event") in ("StopStream", "stopped")

    def read_callback(
        self, call: Call, kind: str, fields: Mapping[str, str], pending: PendingTransfer | None
    ) -> CallbackReport:
        ending = ENDINGS.get(fields.get("CallStatus", ""))
        match kind:
            case "summary":  # this may be fetched before anyone has picked up
                return CallbackReport()
            case "progress":
                action = fields.get("DialAction")
                if action == "connected" and pending and pending.transfer.confirm_key:
                    return CallbackReport(transfer=TransferOutcome.CONNECTED)
                return CallbackReport(picked_up=action in ("answer", "connected"))
            case "machine":
                is_machine = fields.get("Machine", "").lower() == "true"
                return CallbackReport(answered_by="machine" if is_machine else "human")
            case "transfer":
                status = fields.get("DialStatus", "")
                ending = EndReason.CALLER_HUNG_UP if status == "cancel" else ending
                outcome = dial_outcome(status, pending is not None and pending.keeps_caller_apart)
                return CallbackReport(ending=ending, transfer=outcome)
            case "stream":
                failed = (event := fields.get("Event")) in ("DroppedStream", "failed")
                return CallbackReport(stream_error=event if failed else None)
        return CallbackReport(fields.get("CallUUID", ""), ending)

    def wait_for_verdict(self, call: Call) -> web.Response:
        wait = verb("Wait", length=str(DETECTION_S))
        return markup.answer(wait, verb("Redirect", self.urls.event(call, "decided")))

    def new_line(self, call: Call) -> SocketLine:
        return PlivoLine(call)

    def connect(self, call: Call) -> web.Response:
        audio = self.expected_format
        stream = verb(
            "Stream",
            self.stream_url(call),
            bidirectional="true",
            keepCallAlive="true",
            contentType=f"{content_type(audio)};rate={audio.rate_hz}",
            statusCallbackUrl=self.urls.event(call, "stream"),
            statusCallbackMethod="POST",
        )
        return markup.answer(stream, verb("Redirect", self.urls.after_stream(call)))

    def refuse(self, facts: CallFacts, refusal: Refused) -> web.Response:
        to = refusal.overflow_to
        return markup.answer(self._dial(facts, to) if to else verb("Hangup", reason="busy"))

    def forward(self, call: Call, transfer: Transfer) -> web.Response:
        event = self.urls.event
        options = {"action": event(call, "transfer"), "callbackUrl": event(call, "progress")}
        if transfer.summary or transfer.confirm_key:
            options["confirmSound"] = event(call, "summary")
        options["timeout"] = str(round(transfer.ring_s))
        if key := transfer.confirm_key:  # Plivo checks it, and times it from the answer
            options |= {"confirmKey": key, "confirmTimeout": str(round(transfer.summary_s))}
        return markup.answer(self._dial(call.facts, transfer.to, transfer.caller_id, **options))

    def brief(self, call: Call, transfer: Transfer) -> web.Response:
        speak = verb("Speak", transfer.summary, language=summary_language(transfer))
        summary = [speak] if transfer.summary else []
        ask = [verb("Speak", key_prompt(key))] if (key := transfer.confirm_key) else []
        return markup.answer(*summary, *ask)

    async def end_leg(self, call: Call) -> None:
        uuid = call.facts.carrier_call_id
        found = await self._api().change("DELETE", ["Call", uuid, ""], hangs_up=True)
        if not found and not call.is_answered:  # it may still be ringing
            await self._api().change("DELETE", ["Request", uuid, ""], hangs_up=True)

    async def redirect(self, call: Call, transfer: Transfer) -> bool:
        path, line = ["Call", call.facts.carrier_call_id, ""], call.line
        change = {"legs": "aleg", "aleg_url": self.urls.event(call, "forward")}
        found = await self._api().change("POST", path, json=change)
        if call.line is line:
            call.drop_line()  # the new XML runs only once the stream has ended
        return found

    async def place(self, call: Call, ring_s: float, detect_machine: bool) -> object:
        order: dict[str, Any] = {
            "from": call.facts.from_number,
            "to": call.facts.to_number,
            "answer_url": self.urls.event(call, "detect" if detect_machine else "answer"),
            "hangup_url": self.urls.event(call, "status"),
            "ring_timeout": round(ring_s),
        }
        if detect_machine:
            order["machine_detection"] = "true"
            order["machine_detection_time"] = (DETECTION_S - 1) * 1000
            order["machine_detection_url"] = self.urls.event(call, "machine")
        return (await self._api().create(["Call", ""], json=order)).get("request_uuid")

    def _dial(
        self, facts: CallFacts, to: str, configured_id: str | None = None, **options: str
    ) -> Element:
        """Without `dialMusic`, the caller would hear silence while it rings."""
        caller_id = self.caller_id(facts, to, configured_id)
        return verb("Dial", party(to, "User"), callerId=caller_id, dialMusic="real", **options)

    def _api(self) -> RestApi:
        self.require("control calls")
        account, url = str(self.settings.auth_id), self.settings.api_url
        login = encode_basic_auth(account, self.settings.auth_token.get_secret_value())
        return RestApi(self.http, f"{url}/v1/Account/{account}", login)
