"""Twilio's markup and callbacks, which SignalWire and Telnyx share."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar
from xml.etree.ElementTree import Element

from aiohttp import web

from bridge.carriers.base.origin import with_origin
from bridge.carriers.base.transfer import PendingTransfer
from bridge.carriers.webhook import markup
from bridge.carriers.webhook.briefing import KEY_WAIT_S, key_prompt, summary_language
from bridge.carriers.webhook.callbacks import ENDINGS, CallbackReport, dial_outcome
from bridge.carriers.webhook.dialect import Dialect, WebhookSettings
from bridge.carriers.webhook.markup import party, verb
from bridge.carriers.webhook.request import Webhook
from bridge.legs.call import Call, Refused
from bridge.legs.facts import AnsweredBy, CallFacts
from bridge.legs.line import Transfer

_ANSWERED_BY: dict[str, AnsweredBy] = {
    "human": "human",
    "machine": "machine",
    "fax": "fax",
    "screener": "screener",
}
# After "machine_end_other" the carrier has given up, and the greeting may still be playing.
_GREETING_IS_OVER = ("machine_end_beep", "machine_end_silence")
_LONGEST_GREETING_S = 59  # the most that Twilio takes; its default is 30
# ANONYMOUS, RESTRICTED, BLOCKED, UNKNOWN and UNAVAILABLE, as spelt on a keypad.
_WITHHELD = {"+266696687", "+7378742833", "+2562533", "+8656696", "+86282452253"}


class TwimlDialect[SettingsT: WebhookSettings](Dialect[SettingsT]):
    """A vendor adds its signature, its line and its REST API."""

    detection_timeout_units_per_s: ClassVar[int] = 1

    @abstractmethod
    async def update(self, call: Call, change: dict[str, str], *, hangs_up: bool = False) -> bool:
        """Change a call through the REST API. Returns whether it was still there."""

    def stream_attributes(self) -> dict[str, str]:
        return {}

    def ended_apart(self, fields: Mapping[str, str], pending: PendingTransfer | None) -> bool:
        """Whether a Dial that is now over ended before the caller was put through."""
        return pending is not None and pending.keeps_caller_apart

    def verification(self, fields: Mapping[str, str]) -> str | None:
        return fields.get("StirVerstat")

    def say_verb(self, text: str, language: str | None) -> Element:
        return verb("Say", text, language=language)

    def summary_verb(self, say: Element) -> Element:
        """What speaks a summary that no key follows."""
        return say

    def can_show_caller(self, facts: CallFacts, to: str) -> bool:
        return facts.from_number not in _WITHHELD and super().can_show_caller(facts, to)

    def facts(self, webhook: Webhook) -> CallFacts:
        fields = webhook.fields
        sid, caller, dialled = (fields.get(name, "") for name in ("CallSid", "From", "To"))
        facts = CallFacts(self.name, sid, caller, dialled, params=webhook.params())
        origin = fields.get("ForwardedFrom"), self.verification(fields)
        return with_origin(facts, self.settings.headers, webhook.sip_headers, *origin)

    def reports_stop(self, fields: Mapping[str, str]) -> bool:
        return fields.get("StreamEvent") == "stream-stopped"

    def read_callback(
        self, call: Call, kind: str, fields: Mapping[str, str], pending: PendingTransfer | None
    ) -> CallbackReport:
        if kind in ("summary", "confirm"):  # from the leg that has picked up a transfer
            return CallbackReport(picked_up=True, key=fields.get("Digits", ""))
        if kind == "progress":  # its status is that of the transfer's leg
            return CallbackReport()
        report = CallbackReport(ending=ENDINGS.get(fields.get("CallStatus", "")))
        if kind == "transfer":
            status = fields.get("DialCallStatus", "")
            report.transfer = dial_outcome(status, self.ended_apart(fields, pending))
        elif kind in ("answer", "status"):
            report.call_id = fields.get("CallSid", "")
            if answered_by := fields.get("AnsweredBy"):
                report.answered_by = _ANSWERED_BY.get(answered_by.split("_")[0], "unknown")
                report.is_greeting_over = answered_by in _GREETING_IS_OVER
        elif fields.get("StreamEvent") in ("stream-error", "stream-failed"):
            text = fields.get("StreamError", "")  # prose may quote the stream's URL
            report.stream_error = fields.get("StreamErrorCode", text if text.isidentifier() else "")
        return report

    def connect(self, call: Call) -> web.Response:
        urls = {"url": self.stream_url(call), "statusCallback": self.urls.event(call, "stream")}
        stream = verb("Stream", **urls, **self.stream_attributes())
        ask_again = verb("Redirect", self.urls.after_stream(call), method="POST")
        return markup.answer(verb("Connect", stream), ask_again)

    def refuse(self, facts: CallFacts, refusal: Refused) -> web.Response:
        if to := refusal.overflow_to:
            return markup.answer(verb("Dial", party(to), callerId=self.caller_id(facts, to)))
        return markup.answer(verb("Reject", reason="busy"))

    def forward(self, call: Call, transfer: Transfer) -> web.Response:
        return markup.answer(self.dial_verb(call, transfer))

    def brief(self, call: Call, transfer: Transfer) -> web.Response:
        say = self.say_verb(transfer.summary, summary_language(transfer))
        summary = [say] if transfer.summary else []
        if not transfer.confirm_key:
            return markup.answer(*map(self.summary_verb, summary))
        ask, url = verb("Say", key_prompt(transfer.confirm_key)), self.urls.event(call, "confirm")
        gather = verb("Gather", *summary, ask, action=url, numDigits="1", timeout=str(KEY_WAIT_S))
        return markup.answer(gather, verb("Hangup"))

    async def end_leg(self, call: Call) -> None:
        await self.update(call, {"Status": "completed"}, hangs_up=True)

    def dial_verb(self, call: Call, transfer: Transfer) -> Element:
        callee = party(
            transfer.to,
            url=self.urls.event(call, "summary"),
            statusCallback=self.urls.event(call, "progress"),
            statusCallbackEvent="initiated",
        )
        return verb(
            "Dial",
            callee,
            action=self.urls.event(call, "transfer"),
            timeout=str(round(transfer.ring_s)),
            callerId=self.caller_id(call.facts, transfer.to, transfer.caller_id),
        )

    def order(self, call: Call, ring_s: float, detect_machine: bool) -> dict[str, Any]:
        """The request that places a call."""
        order = {
            "To": call.facts.to_number,
            "From": call.facts.from_number,
            "Url": self.urls.event(call, "answer"),
            "StatusCallback": self.urls.event(call, "status"),
            "Timeout": round(ring_s),
        }
        # With either, the carrier asks for `Url` only once it has decided.
        if detect_machine and call.leaves_voicemail:  # a person is still reported at once
            timeout = _LONGEST_GREETING_S * self.detection_timeout_units_per_s
            order |= {"MachineDetection": "DetectMessageEnd", "MachineDetectionTimeout": timeout}
        elif detect_machine:
            order["MachineDetection"] = "Enable"
        return order
