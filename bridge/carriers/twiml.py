"""Twilio's markup, callbacks and stream, which SignalWire and Telnyx share."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import Element

import msgspec
from aiohttp import web
from msgspec import Struct

from bridge.carriers import markup
from bridge.carriers.carrier import SettingsT
from bridge.carriers.json_line import JsonLine
from bridge.carriers.markup import party, verb
from bridge.carriers.news import ENDINGS, News
from bridge.carriers.webhook import Webhook
from bridge.carriers.webhook_carrier import WebhookCarrier
from bridge.legs.call import Call, Refused
from bridge.legs.facts import AnsweredBy, CallFacts, EndReason
from bridge.legs.line import LineTraits, Transfer

_ANSWERED_BY: dict[str, AnsweredBy] = {
    "human": "human",
    "machine": "machine",
    "fax": "fax",
    "screener": "screener",
}


class TwimlCarrier(WebhookCarrier[SettingsT]):
    @abstractmethod
    async def update(self, call: Call, change: dict[str, str], *, repeatable: bool = False) -> bool:
        """Change a call through the REST API. Returns whether it was still there."""

    def stream_attributes(self) -> dict[str, str]:
        return {}

    def after_stream(self, call: Call) -> Element:
        """Asks us again, so that it cannot end a call whose transfer has stopped the stream."""
        return verb("Redirect", self.urls.event(call, "forward"), method="POST")

    def facts(self, webhook: Webhook) -> CallFacts:
        sid, caller, dialled = (webhook.fields.get(name, "") for name in ("CallSid", "From", "To"))
        return CallFacts(self.name, sid, caller, dialled, params=webhook.params())

    def news(self, call: Call, kind: str, fields: Mapping[str, str]) -> News:
        if kind == "summary":  # asked for by the leg that has picked up a transfer
            return News(picked_up=True)
        if kind == "progress":  # its status is that of the transfer's leg
            return News()
        news = News(ending=ENDINGS.get(fields.get("CallStatus", "")))
        if kind == "transfer":
            news.transfer = self.dial_outcome(call, fields.get("DialCallStatus", ""), fields)
        elif kind in ("answer", "status"):
            news.call_id = fields.get("CallSid", "")
            if answered_by := fields.get("AnsweredBy"):
                news.answered_by = _ANSWERED_BY.get(answered_by.split("_")[0], "unknown")
        elif fields.get("StreamEvent") in ("stream-error", "stream-failed"):
            text = fields.get("StreamError", "")  # prose may quote the stream's URL
            news.stream_error = fields.get("StreamErrorCode", text if text.isidentifier() else "")
        return news

    def connect(self, call: Call) -> web.Response:
        urls = {"url": self.stream_url(call), "statusCallback": self.urls.event(call, "stream")}
        stream = verb("Stream", **urls, **self.stream_attributes())
        return markup.answer(verb("Connect", stream), self.after_stream(call))

    def refuse(self, facts: CallFacts, refusal: Refused) -> web.Response:
        if refusal.overflow_to:
            return markup.answer(verb("Dial", party(refusal.overflow_to)))
        return markup.answer(verb("Reject", reason="busy"))

    def forward(self, call: Call, transfer: Transfer) -> web.Response:
        return markup.answer(self.dial_verb(call, transfer))

    def say(self, text: str) -> web.Response:
        return markup.answer(*[verb("Say", text)] if text else [])

    def finish(self) -> web.Response:
        return markup.answer(verb("Hangup"))

    async def end_leg(self, call: Call) -> None:
        await self.update(call, {"Status": "completed"}, repeatable=True)

    def dial_verb(self, call: Call, transfer: Transfer) -> Element:
        callee = party(
            transfer.to,
            url=self.urls.event(call, "summary"),
            statusCallback=self.urls.event(call, "progress"),
            statusCallbackEvent="initiated",
        )
        outcome_url = self.urls.event(call, "transfer")
        return verb("Dial", callee, action=outcome_url, timeout=str(round(transfer.ring_s)))

    def order(self, call: Call, ring_s: float, detect_machine: bool) -> dict[str, Any]:
        """The request that places a call."""
        order = {
            "To": call.facts.to_number,
            "From": call.facts.from_number,
            "Url": self.urls.event(call, "answer"),
            "StatusCallback": self.urls.event(call, "status"),
            "Timeout": round(ring_s),
        }
        # With this, the carrier asks for `Url` only once it has decided.
        return order | ({"MachineDetection": "Enable"} if detect_machine else {})


class MediaFormat(Struct, rename="camel"):
    encoding: str = "audio/x-mulaw"
    sample_rate: int = 8000
    channels: int = 1


class _Start(Struct, rename="camel"):
    stream_sid: str
    call_sid: str = ""
    media_format: MediaFormat = msgspec.field(default_factory=MediaFormat)


class TwimlLine(JsonLine):
    sends_digits = False
    checks_call_sid = True

    def on_start(self, start: dict[str, Any]) -> None:
        stream = msgspec.convert(start, _Start, strict=False)
        if self.checks_call_sid and stream.call_sid != self.call.facts.carrier_call_id:
            self.end(EndReason.LINE_MALFORMED, "the stream belongs to another call")
        elif audio := self.usable_format(*msgspec.structs.astuple(stream.media_format)):
            self.set_address(b"streamSid", stream.stream_sid)
            self.start(LineTraits(audio, audio, sends_digits=self.sends_digits))
