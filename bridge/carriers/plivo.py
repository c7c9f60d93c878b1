"""Plivo: its XML, Audio Streams and REST API."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from aiohttp import encode_basic_auth, web
from msgspec import Struct
from pybase64 import b64encode

from bridge.audio.formats import AudioFormat
from bridge.carriers import markup, plivo_signature
from bridge.carriers.addresses import with_plus
from bridge.carriers.carrier import AccountId, Carrier, CarrierSettings, Surroundings
from bridge.carriers.json_line import JsonLine
from bridge.carriers.markup import party, verb
from bridge.carriers.news import ENDINGS, News
from bridge.carriers.rest import RestApi
from bridge.carriers.socket_line import SocketLine
from bridge.carriers.twiml import MediaFormat
from bridge.carriers.webhook import Webhook
from bridge.carriers.webhook_carrier import DETECTION_S, WebhookCarrier
from bridge.legs.call import Call, Refused
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import LineTraits, Transfer
from bridge.settings import BaseUrl, Secret

_MAX_AUDIO_BYTES = 12_000  # 16 KB as base64


class PlivoSettings(CarrierSettings):
    auth_token: Secret
    auth_id: AccountId | None = None
    codec: Literal["pcmu", "l16/8000", "l16/16000", "l16/24000"] = "pcmu"
    signed_streams: bool = False
    api_url: BaseUrl = "https://api.plivo.com"

    def cannot(self, action: str) -> str | None:
        return self.needs("auth_id")

    def build(self, name: str, surroundings: Surroundings) -> Carrier[Any]:
        return Plivo(name, self, surroundings)


class Plivo(WebhookCarrier[PlivoSettings]):
    news_status = 200

    def is_authentic(self, webhook: Webhook) -> bool:
        return plivo_signature.verify(self.settings.auth_token.get_secret_value(), webhook)

    def facts(self, webhook: Webhook) -> CallFacts:
        caller, dialled = (with_plus(webhook.fields.get(name, "")) for name in ("From", "To"))
        uuid = webhook.fields.get("CallUUID", "")
        return CallFacts(self.name, uuid, caller, dialled, params=webhook.params())

    def news(self, call: Call, kind: str, fields: Mapping[str, str]) -> News:
        ending = ENDINGS.get(fields.get("CallStatus", ""))
        match kind:
            case "summary":  # this may be fetched before anyone has picked up
                return News()
            case "progress":
                return News(picked_up=fields.get("DialAction") in ("answer", "connected"))
            case "machine":
                is_machine = fields.get("Machine", "").lower() == "true"
                return News(answered_by="machine" if is_machine else "human")
            case "transfer":
                status = fields.get("DialStatus", "")
                ending = EndReason.CALLER_HUNG_UP if status == "cancel" else ending
                return News(ending=ending, transfer=self.dial_outcome(call, status, fields))
            case "stream":
                failed = (event := fields.get("Event")) in ("DroppedStream", "failed")
                return News(stream_error=event if failed else None)
        return News(fields.get("CallUUID", ""), ending)

    def answer(self, call: Call, kind: str, news: News) -> web.Response:
        if kind != "detect" or call.facts.answered_by:
            return super().answer(call, kind, news)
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
            contentType=f"{_content_type(audio)};rate={audio.rate_hz}",
            statusCallbackUrl=self.urls.event(call, "stream"),
            statusCallbackMethod="POST",
        )
        return markup.answer(stream, verb("Redirect", self.urls.event(call, "forward")))

    def refuse(self, facts: CallFacts, refusal: Refused) -> web.Response:
        to = refusal.overflow_to
        refused = verb("Dial", party(to, "User")) if to else verb("Hangup", reason="busy")
        return markup.answer(refused)

    def forward(self, call: Call, transfer: Transfer) -> web.Response:
        kinds = {"action": "transfer", "callbackUrl": "progress"}
        kinds |= {"confirmSound": "summary"} if transfer.summary else {}
        urls = {attribute: self.urls.event(call, kind) for attribute, kind in kinds.items()}
        callee = party(transfer.to, "User")
        return markup.answer(verb("Dial", callee, timeout=str(round(transfer.ring_s)), **urls))

    def say(self, text: str) -> web.Response:
        return markup.answer(*[verb("Speak", text)] if text else [])

    def finish(self) -> web.Response:
        return markup.answer(verb("Hangup"))

    async def end_leg(self, call: Call) -> None:
        uuid = call.facts.carrier_call_id
        found = await self._api().change("DELETE", ["Call", uuid, ""], repeatable=True)
        if not found and not call.is_answered:  # it may still be ringing
            await self._api().change("DELETE", ["Request", uuid, ""], repeatable=True)

    async def redirect(self, call: Call, transfer: Transfer) -> bool:
        path, line = ["Call", call.facts.carrier_call_id, ""], call.line
        change = {"legs": "aleg", "aleg_url": self.urls.event(call, "forward")}
        found = await self._api().change("POST", path, repeatable=False, json=change)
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

    def _api(self) -> RestApi:
        self.require("control calls")
        account, url = str(self.settings.auth_id), self.settings.api_url
        login = encode_basic_auth(account, self.settings.auth_token.get_secret_value())
        return RestApi(self.http, f"{url}/v1/Account/{account}", login)


class _Start(Struct, rename="camel"):
    stream_id: str
    media_format: MediaFormat


class PlivoLine(JsonLine):
    _audio_head = b""

    def on_start(self, start: dict[str, Any]) -> None:
        stream = msgspec.convert(start, _Start, strict=False)
        if audio := self.usable_format(
            stream.media_format.encoding, stream.media_format.sample_rate
        ):
            self.set_address(b"streamId", stream.stream_id)
            head = b'{"event":"playAudio","media":{"contentType":"%b","sampleRate":%d'
            self._audio_head = head % (_content_type(audio).encode(), audio.rate_hz)
            self.start(LineTraits(audio, audio, max_send_bytes=_MAX_AUDIO_BYTES, sends_digits=True))

    def on_event(self, event: dict[str, Any]) -> None:
        match event:
            case {"event": "playedStream" | "played", "name": str(name)}:
                self.on_mark(name)
            case {"event": "clearedAudio"}:
                pass
            case _:
                super().on_event(event)

    def play(self, audio: bytes) -> None:
        fields = (self._audio_head, b64encode(audio))
        self.socket.send_text(b'%b,"payload":"%b"}}' % fields)

    def mark(self, name: str) -> None:
        self.socket.send_text(
            b'{"event":"checkpoint"%b,"name":"%b"}' % (self.address, name.encode())
        )

    def flush(self) -> None:
        self.socket.send_text(b'{"event":"clearAudio"%b}' % self.address)

    def send_digits(self, digits: str) -> None:
        self.socket.send_text(b'{"event":"sendDTMF","dtmf":"%b"}' % digits.encode())


def _content_type(audio: AudioFormat) -> str:
    return {"pcmu": "audio/x-mulaw", "pcma": "audio/x-alaw"}.get(audio.encoding, "audio/x-l16")
