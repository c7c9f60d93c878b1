"""Exotel's side of a call."""

import uuid
from collections.abc import Sequence

from bridge.audio.formats import PCM_8K
from bridge.testing.sides.base import JsonSide, Request


class ExotelSide(JsonSide):
    format = PCM_8K
    stream_key, sequence_key, sequence_type = "stream_sid", "sequence_number", int
    media_template = (
        b'{"event":"media","sequence_number":%d,"media":{"chunk":%d,"timestamp":"%d",'
        b'"payload":"%b"},"stream_sid":"STREAM"}'
    )

    def stream(self, answer: str) -> Request:
        return Request(f"{self.target.public_url}/exotel/stream", self.login())

    def start(self) -> Sequence[bytes]:
        self.begin(uuid.uuid4().hex)
        start = {
            "stream_sid": self.stream_id,
            "call_sid": self.target.call_id.hex,
            "from": self.target.from_number,
            "to": self.target.to_number,
            "media_format": {"encoding": "raw", "sample_rate": "8000"},
        }
        return [self.event("start", start)]
