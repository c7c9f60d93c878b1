"""Twilio: its webhook, TwiML, status callbacks and REST API."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element

from aiohttp import encode_basic_auth, web
from pydantic import Field

from bridge.call.call import Call
from bridge.call.facts import AnsweredBy, CallFacts, EndReason
from bridge.call.line import ControlError, Refused, Transfer, TransferOutcome
from bridge.call.model import Notice
from bridge.carriers import markup, rest, twilio_signature
from bridge.carriers.carrier import Carrier, CarrierSettings, Surroundings
from bridge.carriers.markup import verb
from bridge.carriers.socket_line import SocketLine
from bridge.carriers.transfers import PendingTransfers
from bridge.carriers.twilio_stream import TwilioLine
from bridge.carriers.webhook import Webhook, WebhookCarrier
from bridge.settings import BaseUrl, Secret

_CALL_IS_GONE = (20404, 21220)
_SHARED_KEY_DIGESTS = {"HMAC_SHA1": "sha1", "HMAC_SHA256": "sha256"}
_ENDINGS = {
    "completed": EndReason.CALLER_HUNG_UP,
    "busy": EndReason.BUSY,
    "no-answer": EndReason.NO_ANSWER,
    "canceled": EndReason.NO_ANSWER,
    "failed": EndReason.DIAL_FAILED,
}
_TRANSFER_OUTCOMES = {
    "completed": TransferOutcome.CONNECTED,
    "answered": TransferOutcome.CONNECTED,
    "busy": TransferOutcome.BUSY,
    "no-answer": TransferOutcome.NO_ANSWER,
}
_ANSWERED_BY: dict[str, AnsweredBy] = {
    "human": "human",
    "machine": "machine",
    "fax": "fax",
    "screener": "screener",
}


class TwilioSettings(CarrierSettings):
    auth_token: Secret
    account_sid: str | None = Field(None, pattern=r"^AC\w+$")
    shared_key: Secret | None = None
    api_url: BaseUrl = "https://api.twilio.com"

    def build(self, name: str, surroundings: Surroundings) -> Carrier[Any]:
        return Twilio(name, self, surroundings)

    def cannot(self, action: str) -> str | None:
        return None if self.account_sid else "it needs account_sid"


class Twilio(WebhookCarrier[TwilioSettings]):
    def __init__(self, name: str, settings: TwilioSettings, surroundings: Surroundings) -> None:
        super().__init__(name, settings, surroundings)
        self._transfers = PendingTransfers()

    def is_authentic(self, webhook: Webhook) -> bool:
        return is_authentic(self.settings, webhook)

    def facts(self, webhook: Webhook) -> CallFacts:
        sid, caller, dialled = (webhook.fields.get(name, "") for name in ("CallSid", "From", "To"))
        return CallFacts(self.name, sid, caller, dialled, params=webhook.params)

    def new_line(self, call: Call) -> SocketLine:
        return TwilioLine(call)

    def connect(self, call: Call) -> web.Response:
        status_url = self.urls.event(call, "stream")
        stream = verb("Stream", url=self.stream_url(call), statusCallback=status_url)
        # A transfer replaces this whole document, so the Hangup cannot end a transferred call.
        return markup.answer(verb("Connect", stream), verb("Hangup"))

    def refuse(self, refusal: Refused) -> web.Response:
        if refusal.overflow_to:
            return markup.answer(verb("Dial", _party(refusal.overflow_to)))
        return markup.answer(verb("Reject", reason="busy"))

    def finish(self) -> web.Response:
        return markup.answer(verb("Hangup"))

    def on_late_event(self, kind: str) -> web.Response:
        return markup.answer() if kind == "summary" else self.finish()

    def on_event(self, call: Call, kind: str, webhook: Webhook) -> web.Response:
        fields = webhook.fields
        if kind == "summary":  # asked for by the leg that has picked up a transfer
            transfer = self._transfers.get(call)
            self._transfers.picked_up(call)
            return markup.answer(
                *[verb("Say", transfer.summary)] if transfer and transfer.summary else []
            )
        if ending := _ENDINGS.get(fields.get("CallStatus", "")):
            connected = self._transfer_outcome(fields) is TransferOutcome.CONNECTED
            call.end(EndReason.TRANSFERRED if kind == "transfer" and connected else ending)
        elif kind == "answer":
            call.facts.carrier_call_id = call.facts.carrier_call_id or fields.get("CallSid", "")
            if answered_by := fields.get("AnsweredBy"):
                call.facts.answered_by = _ANSWERED_BY.get(answered_by.split("_")[0], "unknown")
            call.answered()
        elif kind == "transfer":
            self._transfers.settle(call, outcome := self._transfer_outcome(fields))
            if outcome is TransferOutcome.CONNECTED:
                return self.finish()
        elif fields.get("StreamEvent") == "stream-error":
            call.emit(Notice("stream_error", fields.get("StreamErrorCode", "")[:20]))
            if call.awaits_line and not call.closing.transferring:
                call.end(EndReason.NO_STREAM, "the carrier could not open the stream")
        if kind not in ("answer", "transfer"):
            return web.Response(status=204)
        return self.connect(call) if call.awaits_line else self.finish()

    async def hang_up(self, call: Call) -> None:
        if call.facts.carrier_call_id and self.settings.account_sid:
            await self._update(call, {"Status": "completed"})

    async def transfer(self, call: Call, transfer: Transfer) -> TransferOutcome:
        party = _party(transfer.to, url=self.urls.event(call, "summary"))
        outcome_url = self.urls.event(call, "transfer")
        dial = verb("Dial", party, action=outcome_url, timeout=str(round(transfer.ring_s)))
        return await self._transfers.run(
            call, transfer, self._redirect(call, markup.document(dial))
        )

    async def dial(self, call: Call, ring_s: float, detect_machine: bool) -> None:
        form = {
            "To": call.facts.to_number,
            "From": call.facts.from_number,
            "Url": self.urls.event(call, "answer"),
            "StatusCallback": self.urls.event(call, "status"),
            "Timeout": str(round(ring_s)),
        }
        if detect_machine:  # Twilio then asks for `Url` only once it has decided
            form["MachineDetection"] = "Enable"
        answer = await self._post(["Calls.json"], form, repeatable=False)
        if not answer.ok or not isinstance(answer.json.get("sid"), str):
            raise answer.error(answer.json.get("code"))
        call.facts.carrier_call_id = answer.json["sid"]

    @staticmethod
    def _transfer_outcome(fields: dict[str, str]) -> TransferOutcome:
        outcome = _TRANSFER_OUTCOMES.get(fields.get("DialCallStatus", ""), TransferOutcome.FAILED)
        declined = outcome is TransferOutcome.CONNECTED and fields.get("DialBridged") == "false"
        return TransferOutcome.NO_ANSWER if declined else outcome

    async def _redirect(self, call: Call, twiml: str) -> None:
        if not await self._update(call, {"Twiml": twiml}):
            call.end(EndReason.CALLER_HUNG_UP)

    async def _update(self, call: Call, form: dict[str, str]) -> bool:
        """Returns whether the call was still there."""
        path = ["Calls", f"{call.facts.carrier_call_id}.json"]
        answer = await self._post(path, form, repeatable="Status" in form)
        if not answer.ok and answer.status != 404 and answer.json.get("code") not in _CALL_IS_GONE:
            raise answer.error(answer.json.get("code"))
        return answer.ok

    async def _post(
        self, path: Sequence[str], form: dict[str, str], *, repeatable: bool
    ) -> rest.RestAnswer:
        settings = self.settings
        if settings.account_sid is None:
            raise ControlError(f"carriers.{self.name}.account_sid is not set")
        parts = ("2010-04-01", "Accounts", settings.account_sid, *path)
        url = "/".join([settings.api_url, *(quote(part, safe="") for part in parts)])
        login = encode_basic_auth(settings.account_sid, settings.auth_token.get_secret_value())
        return await rest.request(
            self.http,
            "POST",
            url,
            repeatable=repeatable,
            data=form,
            headers={"Authorization": login},
        )


def is_authentic(settings: TwilioSettings, webhook: Webhook) -> bool:
    key, digest = settings.auth_token, "sha1"
    if shared := webhook.headers.get("X-Twilio-Webhooks-Signature-Settings"):
        algorithm = dict(part.strip().partition("=")[::2] for part in shared.split(","))
        if settings.shared_key is None or algorithm.get("algorithm") not in _SHARED_KEY_DIGESTS:
            return False
        key, digest = settings.shared_key, _SHARED_KEY_DIGESTS[algorithm["algorithm"]]
    signature = webhook.headers.get("X-Twilio-Signature", "")
    return twilio_signature.verify(key.get_secret_value(), webhook, signature, digest)


def _party(address: str, **attributes: str) -> Element:
    return verb("Sip" if address.startswith(("sip:", "sips:")) else "Number", address, **attributes)
