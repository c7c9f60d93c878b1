"""Plivo's audio stream."""

from typing import Any

import msgspec
from msgspec import Struct
from pybase64 import b64encode

from bridge.audio.formats import AudioFormat
from bridge.carriers.base.json_line import JsonLine, MediaFormat
from bridge.legs.line import LineTraits

_MAX_AUDIO_BYTES = 12_000  # 16 KB as base64


class _Start(Struct, rename="camel"):
    stream_id: str
    media_format: MediaFormat


class PlivoLine(JsonLine):
    """Reads Twilio's events, but has commands of its own."""

    _audio_head = b""

    def on_start(self, start: dict[str, Any]) -> None:
        stream = msgspec.convert(start, _Start, strict=False)
        if audio := self.usable_format(
            stream.media_format.encoding, stream.media_format.sample_rate
        ):
            self.set_stream_id(b"streamId", stream.stream_id)
            head = b'{"event":"playAudio","media":{"contentType":"%b","sampleRate":%d'
            self._audio_head = head % (content_type(audio).encode(), audio.rate_hz)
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
            b'{"event":"checkpoint"%b,"name":"%b"}' % (self.stream_member, name.encode())
        )

    def flush(self) -> None:
        self.socket.send_text(b'{"event":"clearAudio"%b}' % self.stream_member)

    def send_digits(self, digits: str) -> None:
        self.socket.send_text(b'{"event":"sendDTMF","dtmf":"%b"}' % digits.encode())


def content_type(audio: AudioFormat) -> str:
    return {"pcmu": "audio/x-mulaw", "pcma": "audio/x-alaw"}.get(audio.encoding, "audio/x-l16")
