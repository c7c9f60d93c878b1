"""Vonage's socket: linear PCM in binary messages, and JSON for the rest."""

import re
from collections.abc import Callable
from typing import Any

from bridge.carriers.base.codecs import stated_format
from bridge.carriers.base.rest import RestApi
from bridge.carriers.base.socket_line import SocketLine
from bridge.legs.call import Call
from bridge.legs.line import LineTraits

_FRAME_MS = 20


class VonageLine(SocketLine):
    """Sends whole 20 ms frames. Keys go through the REST API, if there are credentials for it."""

    def __init__(self, call: Call, api: Callable[[], RestApi] | None) -> None:
        super().__init__(call)
        self._api = api  # made for each request, as its token expires

    def on_binary(self, message: bytes) -> None:
        self.on_audio(message)

    def on_event(self, event: dict[str, Any]) -> None:
        match event:
            case {"event": "websocket:notify", "payload": {"name": str(name)}}:
                self.on_mark(name)
            case {"event": "websocket:dtmf", "digit": str(digit)}:
                self.on_digit(digit)
            case {"event": "websocket:dtmf", "dtmf": {"digit": str(digit)}}:
                self.on_digit(digit)
            case {"event": "websocket:connected", "content-type": str(kind)} if not self.started:
                self._on_connected(kind)
            case {"event": "websocket:cleared"}:
                pass
            case _:
                self.skip("unknown")

    def play(self, audio: bytes) -> None:
        self.socket.send_binary_pieces(audio, self.traits.frame_bytes)  # one frame a message

    def mark(self, name: str) -> None:
        self.socket.send_text(b'{"action":"notify","payload":{"name":"%b"}}' % name.encode())

    def flush(self) -> None:
        self.socket.send_text(b'{"action":"clear"}')

    def send_digits(self, digits: str) -> None:
        assert self._api
        path = [self.call.facts.carrier_call_id, "dtmf"]
        self._api().send_digits(self.call, "PUT", path, digits)

    def _on_connected(self, content_type: str) -> None:
        rate = re.search(r"rate=([0-9]{1,6})\b", content_type)
        if audio := rate and stated_format(content_type, int(rate[1])):
            frame_bytes = audio.byte_count(_FRAME_MS)
            self.start(LineTraits(audio, audio, frame_bytes, sends_digits=self._api is not None))
        else:
            self.refuse_format(content_type)
