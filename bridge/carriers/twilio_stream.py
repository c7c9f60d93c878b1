"""Twilio's Media Streams messages."""

from binascii import b2a_base64

import msgspec
from msgspec import Struct

from bridge.audio.formats import ALAW, MULAW
from bridge.call.facts import EndReason
from bridge.call.line import LineTraits
from bridge.carriers.socket_line import BAD_JSON, SocketLine

_ENCODINGS = {"audio/x-mulaw": MULAW, "audio/x-alaw": ALAW}


class _Media(Struct, gc=False):
    payload: bytes
    track: str = "inbound"


class _MediaFormat(Struct, rename="camel"):
    encoding: str = "audio/x-mulaw"
    sample_rate: int = 8000
    channels: int = 1


class _Start(Struct, rename="camel"):
    stream_sid: str
    call_sid: str
    media_format: _MediaFormat = msgspec.field(default_factory=_MediaFormat)


class _Mark(Struct):
    name: str


class _Dtmf(Struct):
    digit: str


class _Message(Struct, gc=False):
    event: str
    media: _Media | None = None
    mark: _Mark | None = None
    dtmf: _Dtmf | None = None
    start: _Start | None = None


_decode = msgspec.json.Decoder(_Message).decode


class TwilioLine(SocketLine):
    _stream_sid = b'""'  # as JSON

    def on_text(self, message: memoryview) -> None:
        try:
            parsed = _decode(message)
        except BAD_JSON:
            self.skip("malformed")
            return
        if parsed.event == "media" and (media := parsed.media):
            if media.track == "inbound":
                self.hear(media.payload)
        else:
            self._on_control(parsed)

    def _on_control(self, message: _Message) -> None:
        match message:
            case _Message(event="mark", mark=_Mark(name)) if self.started:
                self.call.on_mark(name)
            case _Message(event="dtmf", dtmf=_Dtmf(digit)) if self.started:
                self.call.on_digit(digit)
            case _Message(event="start", start=_Start() as start) if not self.started:
                self._on_start(start)
            case _Message(event="stop"):
                self.end(EndReason.CALLER_HUNG_UP)
            case _Message(event="connected"):
                pass
            case _Message(event="media" | "mark" | "dtmf" | "start" as event):
                self.skip("out_of_order" if getattr(message, event) else "malformed")
            case _:
                self.skip("unknown")

    def _on_start(self, start: _Start) -> None:
        stated = start.media_format
        audio_format = _ENCODINGS.get(stated.encoding)
        if start.call_sid != self.call.facts.carrier_call_id:
            self.end(EndReason.LINE_MALFORMED, "the stream belongs to another call")
        elif audio_format is None or (stated.sample_rate, stated.channels) != (8000, 1):
            detail = f"{stated.encoding[:30]}, {stated.sample_rate} Hz, {stated.channels} channels"
            self.end(EndReason.LINE_MALFORMED, f"the audio format is not supported: {detail}")
        else:
            self._stream_sid = msgspec.json.encode(start.stream_sid)
            self.start(LineTraits(audio_format, audio_format))

    def play(self, audio: bytes) -> None:
        fields = (self._stream_sid, b2a_base64(audio, newline=False))
        self.socket.send_text(b'{"event":"media","streamSid":%b,"media":{"payload":"%b"}}' % fields)

    def mark(self, name: str) -> None:
        fields = (self._stream_sid, name.encode())
        self.socket.send_text(b'{"event":"mark","streamSid":%b,"mark":{"name":"%b"}}' % fields)

    def flush(self) -> None:
        self.socket.send_text(b'{"event":"clear","streamSid":%b}' % self._stream_sid)
