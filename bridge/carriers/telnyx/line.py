"""Telnyx's media stream."""

import heapq
import itertools
from datetime import datetime
from math import inf
from typing import Any

import audioop
import msgspec
from msgspec import Struct

from bridge.audio.formats import AudioFormat
from bridge.carriers.base.json_line import JsonLine, Media
from bridge.carriers.base.rest import RestApi
from bridge.legs.call import Call
from bridge.legs.line import LineTraits
from bridge.legs.schedule import Timer
from bridge.wire.messages import BAD_JSON

_MIN_MESSAGE_MS = 20
_MAX_HELD_FRAMES = 3  # while one is missing
_KEY_WAIT_S = 0.15  # for a key that was pressed earlier and is still on its way


class _Media(Media, gc=False):
    chunk: int = 0


class _Message(Struct, gc=False):
    event: str
    media: _Media | None = None


class _MediaFormat(Struct):
    encoding: str
    sample_rate: int = 8000
    channels: int = 1


class _Start(Struct):
    media_format: _MediaFormat
    call_control_id: str = ""


_decode = msgspec.json.Decoder(_Message, strict=False).decode  # its numbers are strings


class TelnyxLine(JsonLine):
    """Puts frames and keys back in order. Its two directions can differ in codec."""

    def __init__(
        self, call: Call, outbound: AudioFormat, big_endian: bool, api: RestApi | None
    ) -> None:
        super().__init__(call)
        self._outbound, self._big_endian, self._api = outbound, big_endian, api
        self._control_id = ""
        self._next_chunk: int | None = None
        self._held: dict[int, bytes] = {}
        self._keys: list[tuple[float, int, str]] = []  # a heap, by time and then by arrival
        self._arrivals = itertools.count()

    def on_text(self, message: bytes) -> None:
        try:
            media = (parsed := _decode(message)).media
        except BAD_JSON:
            self.skip("malformed")
            return
        if media is None or parsed.event != "media":
            super().on_text(message)
        elif media.track == "outbound":
            pass
        elif media.chunk == self._next_chunk and not self._held:
            self._next_chunk = media.chunk + 1
            self.on_audio(media.payload)
        else:
            self._put_in_order(media.chunk, media.payload)

    def on_event(self, event: dict[str, Any]) -> None:
        match event:
            case {"event": "error", "payload": {"code": int(code)}}:
                self.call.notice("stream_error", str(code)[:20])
            case {"event": "dtmf", "dtmf": {"digit": str(digit)}, "occurred_at": str(when)}:
                self._hold_key(digit, when)
            case _:
                super().on_event(event)

    def on_start(self, start: dict[str, Any]) -> None:
        stream = msgspec.convert(start, _Start, strict=False)
        if inbound := self.usable_format(*msgspec.structs.astuple(stream.media_format)):
            self._control_id = stream.call_control_id
            frame_bytes = self._outbound.byte_count(_MIN_MESSAGE_MS)
            sends_digits = bool(self._api and self._control_id)
            self.start(LineTraits(inbound, self._outbound, frame_bytes, sends_digits=sends_digits))

    def _on_pcm(self, audio: bytes) -> None:
        super()._on_pcm(_swapped(audio) if self._big_endian and len(audio) % 2 == 0 else audio)

    def play(self, audio: bytes) -> None:
        super().play(_swapped(audio) if self._big_endian and not self._outbound.is_g711 else audio)

    def send_digits(self, digits: str) -> None:
        assert self._api
        path = ["calls", self._control_id, "actions", "send_dtmf"]
        self._api.send_digits(self.call, "POST", path, digits)

    def _hold_key(self, digit: str, when: str) -> None:
        try:
            pressed_at = datetime.fromisoformat(when).timestamp()
        except ValueError, OverflowError:
            pressed_at = inf
        heapq.heappush(self._keys, (pressed_at, next(self._arrivals), digit))
        Timer(self.call.schedule.loop, self._release_key).start(_KEY_WAIT_S)

    def _release_key(self) -> None:
        if not self.closed:
            self.on_digit(heapq.heappop(self._keys)[-1])

    def _put_in_order(self, chunk: int, audio: bytes) -> None:
        expected, held = chunk if self._next_chunk is None else self._next_chunk, self._held
        if chunk < expected or chunk in held:  # too late for its place
            self.on_audio(audio)
            return
        held[chunk] = audio
        if len(held) > _MAX_HELD_FRAMES:
            expected = min(held)
        while expected in held:
            self.on_audio(held.pop(expected))
            expected += 1
        self._next_chunk = expected


def _swapped(pcm: bytes) -> bytes:
    swapped: bytes = audioop.byteswap(pcm, 2)
    return swapped
