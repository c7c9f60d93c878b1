"""Asterisk's chan_websocket: raw audio in binary messages, with JSON or plain-text control."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Struct

from bridge.audio.formats import MULAW, AudioFormat
from bridge.carriers.asterisk.dialplan import DialplanSettings, call_facts, transfer_route
from bridge.carriers.base.carrier import Carrier, CarrierContext, PublicUrls
from bridge.carriers.base.codecs import stated_format
from bridge.carriers.base.direct import DirectCarrier
from bridge.carriers.base.origin import with_origin
from bridge.carriers.base.socket_line import SocketLine
from bridge.legs.call import Call, Refused
from bridge.legs.facts import EndReason
from bridge.legs.line import LineTraits
from bridge.settings import Secret
from bridge.wire.upgrade import offered_subprotocols

_MAX_MESSAGE_BYTES = 8000  # a LOW_MEMORY build hangs up past 8192
_MAX_HELD_S = 20
_SLIN_RATES_HZ = {"slin": 8000, "slin44": 44100} | {
    f"slin{khz}": khz * 1000 for khz in (12, 16, 24, 32, 48)
}


class AsteriskSettings(DialplanSettings):
    password: Secret

    def build(self, name: str, context: CarrierContext) -> Carrier[Any]:
        return Asterisk(name, self, context)

    def how_to_connect(self, name: str, urls: PublicUrls) -> str:
        return f"set uri = {urls.socket(f'/{name}/stream')} in websocket_client.conf"


class Asterisk(DirectCarrier[AsteriskSettings]):
    """Admits the call from the stream's query, before it accepts the WebSocket."""

    def routes(self) -> Sequence[web.RouteDef]:
        stream = web.get(f"/{self.name}/stream", self._on_stream, allow_head=False)
        return [stream, transfer_route(self)]

    async def _on_stream(self, request: web.Request) -> web.StreamResponse:
        self.check_upgrade(request)
        if (answer := await self.pass_stream(request, request.query.get("call", ""))) is not None:
            return answer
        params = dict(request.query)
        # A plus that the dialplan did not encode arrives as a space.
        caller, dialled, forwarded_from = (
            params.pop(key, "").replace(" ", "+", 1) for key in ("from", "to", "forwarded_from")
        )
        peer_id, verification = params.pop("call", ""), params.pop("verification", "")
        chosen = {name.lower() for name in self.settings.headers}
        headers = [(key, params.pop(key)) for key in list(params) if key.lower() in chosen]
        facts = call_facts(self.name, peer_id, caller, dialled, params)
        facts = with_origin(facts, self.settings.headers, headers, forwarded_from, verification)
        try:
            call = await self.call_for(peer_id, facts, MULAW)
        except Refused:  # before the upgrade, so that Dial fails
            raise web.HTTPServiceUnavailable(text="The call cannot be taken.") from None
        subprotocol = "media" if "media" in offered_subprotocols(request) else ""
        return await AsteriskLine(call).accept(request, subprotocol)


class _Start(Struct):
    format: str
    optimal_frame_size: int


class AsteriskLine(SocketLine):
    """Between MEDIA_XOFF and MEDIA_XON, it keeps what Asterisk's queue has no room for."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._speaks_json = False
        self._held: deque[bytes | str] | None = None  # audio and marks, while its queue is full
        self._held_bytes = 0

    def on_binary(self, message: bytes) -> None:
        self.on_audio(message)

    def decode(self, message: bytes) -> dict[str, Any]:
        if message.startswith(b"{"):
            return super().decode(message)
        name, *pairs = message.decode().split(" ")
        return dict(pair.partition(":")[::2] for pair in pairs) | {"event": name, "plain": True}

    def play(self, audio: bytes) -> None:
        if self._held is None:
            self.socket.send_binary(audio)
            return
        self._held.append(audio)
        self._held_bytes += len(audio)
        if self._held_bytes > _MAX_HELD_S * self.traits.outbound.bytes_per_s:
            stalled = (EndReason.LINE_STALLED, "Asterisk's queue stayed full")
            asyncio.get_running_loop().call_soon(self.end, *stalled)

    def mark(self, name: str) -> None:
        if self._held is None:
            command = b'{"command":"MARK_MEDIA","correlation_id":"%b"}'
            self.socket.send_text(command % name.encode())
        else:
            self._held.append(name)

    def flush(self) -> None:
        self._held, self._held_bytes = None, 0  # an empty queue has room
        self.socket.send_text(b'{"command":"FLUSH_MEDIA"}' if self._speaks_json else b"FLUSH_MEDIA")

    def on_event(self, event: dict[str, Any]) -> None:
        match event:
            case {"event": "MEDIA_MARK_PROCESSED", "correlation_id": str(name)}:
                self.on_mark(name)
            case {"event": "DTMF_END", "digit": str(digit)}:
                self.on_digit(digit)
            case {"event": "MEDIA_START"} if not self.started:
                self._speaks_json = "plain" not in event
                self._on_start(msgspec.convert(event, _Start, strict=False))
            case {"event": "MEDIA_XOFF"}:
                self._held = self._held or deque()
            case {"event": "MEDIA_XON"}:
                self._release()
            case {"event": "ERROR"}:
                self.call.notice("stream_error", "Asterisk refused a command")
            case _:
                self.skip("unknown")

    def _on_start(self, start: _Start) -> None:
        audio, frame_bytes = _format(start.format), start.optimal_frame_size
        if audio and 0 < frame_bytes <= _MAX_MESSAGE_BYTES and not frame_bytes % audio.sample_bytes:
            # Asterisk gained marks together with JSON, so one that sends plain text may lack them.
            marks = self._speaks_json
            self.start(LineTraits(audio, audio, frame_bytes, _MAX_MESSAGE_BYTES, has_marks=marks))
        else:
            self.refuse_format(f"{start.format[:20]} in frames of {frame_bytes} bytes")

    def _release(self) -> None:
        held, self._held, self._held_bytes = self._held or (), None, 0
        for each in held:
            if isinstance(each, str):
                self.mark(each)
            else:
                self.play(each)


def _format(name: str) -> AudioFormat | None:
    rate_hz = _SLIN_RATES_HZ.get(name)
    return stated_format("slin", rate_hz) if rate_hz else stated_format(name, 8000)
