"""Twilio's media stream, which SignalWire shares."""

from typing import Any

import msgspec
from msgspec import Struct

from bridge.carriers.base.json_line import JsonLine, MediaFormat
from bridge.legs.call import Call
from bridge.legs.facts import EndReason
from bridge.legs.line import LineTraits


class _Start(Struct, rename="camel"):
    stream_sid: str
    call_sid: str = ""
    media_format: MediaFormat = msgspec.field(default_factory=MediaFormat)


class TwimlLine(JsonLine):
    """The defaults are Twilio's: it takes no keys, and its `start` repeats the webhook's id."""

    def __init__(
        self, call: Call, *, sends_digits: bool = False, checks_call_sid: bool = True
    ) -> None:
        super().__init__(call)
        self._sends_digits, self._checks_call_sid = sends_digits, checks_call_sid

    def on_start(self, start: dict[str, Any]) -> None:
        stream = msgspec.convert(start, _Start, strict=False)
        if self._checks_call_sid and stream.call_sid != self.call.facts.carrier_call_id:
            self.end(EndReason.LINE_MALFORMED, "the stream belongs to another call")
        elif audio := self.usable_format(*msgspec.structs.astuple(stream.media_format)):
            self.set_stream_id(b"streamSid", stream.stream_sid)
            self.start(LineTraits(audio, audio, sends_digits=self._sends_digits))

    def send_digits(self, digits: str) -> None:
        for digit in digits:
            fields = (self.stream_member, digit.encode())
            self.socket.send_text(b'{"event":"dtmf"%b,"dtmf":{"digit":"%b"}}' % fields)
