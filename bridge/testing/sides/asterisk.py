"""The side of Asterisk's chan_websocket in a call."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

from msgspec.json import encode

from bridge.testing.sides.base import Request, Side


class AsteriskSide(Side):
    def stream(self, answer: str) -> Request:
        numbers = {"from": self.target.from_number, "to": self.target.to_number}
        query = urlencode(numbers | {"call": self.target.call_id.hex})
        return Request(f"{self.target.public_url}/asterisk/stream?{query}", self.login())

    def start(self) -> Sequence[bytes]:
        start = {"event": "MEDIA_START", "format": "ulaw", "optimal_frame_size": 160, "ptime": 20}
        return [encode(start)]

    def mark(self, name: str) -> bytes:
        return encode({"event": "MEDIA_MARK_PROCESSED", "correlation_id": name})

    def key(self, key: str) -> bytes:
        return encode({"event": "DTMF_END", "digit": key})

    def obey(self, command: dict[str, Any]) -> Sequence[bytes]:
        if command["command"] == "MARK_MEDIA":
            self.earpiece.mark(command["correlation_id"])
        elif command["command"] == "FLUSH_MEDIA":
            self.earpiece.flush()
        return ()
