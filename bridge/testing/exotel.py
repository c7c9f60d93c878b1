"""Exotel's part in a call."""

import uuid

from bridge.audio.formats import PCM_8K
from bridge.testing.socket_link import JsonLink


class ExotelLink(JsonLink):
    format = PCM_8K

    async def connect(self) -> None:
        target = self.target
        await self.client.open(f"{target.public_url}/exotel/stream", self.client.login())
        start = {"call_sid": target.call_id.hex, "from": target.from_number, "to": target.to_number}
        media_format = {"encoding": "raw", "sample_rate": "8000"}
        await self.start({"stream_sid": uuid.uuid4().hex}, {**start, "media_format": media_format})
