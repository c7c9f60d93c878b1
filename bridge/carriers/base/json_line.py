"""Streams of JSON events with base64 audio. Twilio's is the pattern, which others vary."""

from abc import abstractmethod
from typing import Any

import msgspec
from msgspec import Struct
from pybase64 import b64encode

from bridge.audio.formats import AudioFormat
from bridge.carriers.base.codecs import stated_format
from bridge.carriers.base.socket_line import SocketLine
from bridge.legs.facts import EndReason
from bridge.wire.messages import BAD_JSON


class Media(Struct, gc=False):
    payload: bytes
    track: str = "inbound"


class MediaFormat(Struct, rename="camel"):
    encoding: str = "audio/x-mulaw"
    sample_rate: int = 8000
    channels: int = 1


class _Message(Struct, gc=False):
    event: str
    media: Media | None = None


_decode = msgspec.json.Decoder(_Message).decode


class JsonLine(SocketLine):
    """Handles Twilio's events. A subclass reads `start`, and overrides what its carrier varies."""

    stream_member = b""  # the JSON member that names the stream in our messages, if any

    @abstractmethod
    def on_start(self, start: dict[str, Any]) -> None:
        """Start the line, or end it."""

    def on_text(self, message: bytes) -> None:
        try:
            parsed = _decode(message)
        except BAD_JSON:
            self.skip("malformed")
            return
        if parsed.event == "media" and (media := parsed.media):
            if media.track != "outbound":
                self.on_audio(media.payload)
        else:
            super().on_text(message)

    def on_event(self, event: dict[str, Any]) -> None:
        match event:
            case {"event": "mark", "mark": {"name": str(name)}}:
                self.on_mark(name)
            case {"event": "dtmf", "dtmf": {"digit": str(digit)}}:
                self.on_digit(digit)
            case {"event": "start", "start": dict(start)}:
                if self.started:
                    self.skip("out_of_order")
                else:
                    self.on_start(start)
            case {"event": "stop"}:
                self.end(EndReason.CALLER_HUNG_UP)
            case {"event": "connected"}:
                pass
            case {"event": "media" | "mark" | "dtmf" | "start"}:
                self.skip("malformed")
            case _:
                self.skip("unknown")

    def usable_format(self, encoding: str, rate_hz: int, channels: int = 1) -> AudioFormat | None:
        """The stated format. If it is not supported, the line is ended and this returns None."""
        if channels == 1 and (audio_format := stated_format(encoding, rate_hz)):
            return audio_format
        self.refuse_format(f"{encoding[:30]}, {rate_hz} Hz, {channels} channels")
        return None

    def set_stream_id(self, member: bytes, stream_id: str) -> None:
        self.stream_member = b',"%b":%b' % (member, msgspec.json.encode(stream_id))

    def play(self, audio: bytes) -> None:
        fields = (self.stream_member, b64encode(audio))
        self.socket.send_text(b'{"event":"media"%b,"media":{"payload":"%b"}}' % fields)

    def mark(self, name: str) -> None:
        fields = (self.stream_member, name.encode())
        self.socket.send_text(b'{"event":"mark"%b,"mark":{"name":"%b"}}' % fields)

    def flush(self) -> None:
        self.socket.send_text(b'{"event":"clear"%b}' % self.stream_member)
