"""Exotel: the Voicebot applet."""

from collections.abc import Sequence
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Struct
from pybase64 import b64encode

from bridge.audio.formats import AudioFormat
from bridge.carriers.base.carrier import Carrier, CarrierContext, PublicUrls
from bridge.carriers.base.direct import DirectCarrier, DirectSettings
from bridge.carriers.base.json_line import JsonLine
from bridge.carriers.base.socket_line import LIMITS
from bridge.legs.call import Refused
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import LineTraits
from bridge.settings import Secret
from bridge.wire.websocket import Closure, WebSocket

# The smallest chunk that Exotel takes. A flush cannot stop a chunk, so larger ones delay barge-in.
_CHUNK_BYTES = 3200
# The most that a Connect applet takes. Unasked, it ends a conversation after 15 minutes.
_MAX_RING_S, _MAX_CONVERSATION_S = 60, 4500


class ExotelSettings(DirectSettings):
    carries_headers = False

    password: Secret

    def how_to_connect(self, name: str, urls: PublicUrls) -> str:
        url = urls.socket(f"/{name}/stream").replace("//", f"//{self.username}:PASSWORD@", 1)
        return f"give the flow's Voicebot applet the URL {url}"

    def cannot(self, action: str) -> str | None:
        return "only inbound calls are supported" if action == "dial" else None

    def cannot_confirm(self, to: str) -> str | None:
        return "its Connect applet cannot ask for a key"

    def build(self, name: str, context: CarrierContext) -> Carrier[Any]:
        return Exotel(name, self, context)


class Exotel(DirectCarrier[ExotelSettings]):
    """Takes a flow's streams, and tells its later applets where a transfer goes."""

    ids_are_unique = True

    def routes(self) -> Sequence[web.RouteDef]:
        return [
            web.get(f"/{self.name}/stream", self._on_stream, allow_head=False),
            web.get(f"/{self.name}/transfer", self._on_transfer),
        ]

    async def _on_stream(self, request: web.Request) -> web.StreamResponse:
        self.check_upgrade(request)
        if (answer := await self.peers.place(request)) is not None:
            return answer
        return await ExotelLine(self, request).accept(request)

    async def _on_transfer(self, request: web.Request) -> web.StreamResponse:
        """A Passthru applet branches on the status, and a Connect applet reads the body."""
        self.check_login(request)
        call_sid = request.query.get("CallSid", "")
        if (answer := await self.pass_question(request, call_sid)) is not None:
            return answer
        if (transfer := self.destination(call_sid)) is None:
            return web.Response(status=302)
        connect = {
            "destination": {"numbers": [transfer.to]},
            "max_ringing_duration": min(round(transfer.ring_s), _MAX_RING_S),
            "max_conversation_duration": _MAX_CONVERSATION_S,
        }
        if transfer.caller_id:
            connect["outgoing_phone_number"] = transfer.caller_id
        return web.json_response(connect)


class _MediaFormat(Struct):
    encoding: str = "raw"
    sample_rate: int = 8000


class _Start(Struct):
    stream_sid: str
    call_sid: str
    caller: str | None = msgspec.field(default=None, name="from")  # it may be withheld
    to: str | None = None
    custom_parameters: dict[str, Any] | list[Any] | None = None
    media_format: _MediaFormat = msgspec.field(default_factory=_MediaFormat)


class _ReplyRelay:
    """Passes to Exotel what the process that has a returning caller's call sends."""

    def __init__(self, exotel: WebSocket) -> None:
        self._exotel = exotel

    def on_open(self) -> None:
        pass

    def on_text(self, message: bytes) -> None:
        self._exotel.send_text(message)

    def on_binary(self, message: bytes) -> None:
        pass

    def on_closed(self, closure: Closure) -> None:
        pass


class ExotelLine(JsonLine):
    """Only its `start` says who is calling, so the call is admitted while audio already flows.

    By then it is too late to pass the socket on. So if the caller returns to a call that another
    process has, this line passes each message there.
    """

    def __init__(self, carrier: Exotel, request: web.Request) -> None:
        super().__init__(None)
        self._carrier = carrier
        self._request: web.Request | None = request  # until its `start`
        self._onward: WebSocket | None = None

    def on_closed(self, closure: Closure) -> None:
        if self._onward:
            self._onward.close()
            self.close()
        super().on_closed(closure)

    def on_event(self, event: dict[str, Any]) -> None:
        match event:
            case _ if self._onward:
                self._onward.send_text(msgspec.json.encode(event))
            case {"event": "dtmf", "digit": str(digit)}:
                self.on_digit(digit)
            case {"event": "start", "stream_sid": stream_sid, "start": dict(start)}:
                super().on_event(event | {"start": {"stream_sid": stream_sid} | start})
            case _:
                super().on_event(event)

    def on_start(self, start: dict[str, Any]) -> None:
        stream = msgspec.convert(start, _Start, strict=False)
        if self._request is None or not stream.call_sid:
            self.skip("malformed")
        elif audio := self.usable_format(*msgspec.structs.astuple(stream.media_format)):
            request, self._request = self._request, None
            self.stop_start_deadline()
            self.set_stream_id(b"stream_sid", stream.stream_sid)
            self._carrier.admission.spawn(self._begin(request, start, stream, audio))

    async def _begin(
        self, request: web.Request, start: dict[str, Any], stream: _Start, audio: AudioFormat
    ) -> None:
        carrier, onward = self._carrier, WebSocket(_ReplyRelay(self.socket), LIMITS)
        if await carrier.peers.follow(request, carrier.key_of(stream.call_sid), onward):
            carrier.admission.keep(self._pass_on(onward, start))
        else:
            await self._admit(stream, audio)

    async def _pass_on(self, onward: WebSocket, start: dict[str, Any]) -> None:
        def send_audio(audio: bytes) -> None:
            onward.send_text(b'{"event":"media","media":{"payload":"%b"}}' % b64encode(audio))

        try:
            onward.send_text(msgspec.json.encode({"event": "start", "start": start}))
            for audio in self._early:
                send_audio(audio)
            if not self.closed:
                self._onward, self.on_audio = onward, send_audio
                await onward.wait_closed()
        finally:
            onward.close()
            self.close()

    async def _admit(self, stream: _Start, audio: AudioFormat) -> None:
        params = stream.custom_parameters if isinstance(stream.custom_parameters, dict) else {}
        params.pop("sample-rate", None)
        numbers = stream.caller or "", stream.to or ""
        facts = CallFacts(self._carrier.name, stream.call_sid, *numbers, params=params)
        try:
            call = await self._carrier.call_for(stream.call_sid, facts, audio)
            if self.closed:
                call.end(EndReason.CALLER_HUNG_UP)
                return
            self.bind(call)
            self.start(LineTraits(audio, audio, _CHUNK_BYTES, _CHUNK_BYTES, flushes_promptly=False))
        except Refused:
            pass  # the flow goes on to its next applet
        finally:
            if not self.started:
                self.close()
