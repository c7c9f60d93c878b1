"""The part of Asterisk's chan_websocket in a call."""

from typing import Any
from urllib.parse import urlencode

from bridge.testing.socket_link import BinaryLink


class AsteriskLink(BinaryLink):
    async def connect(self) -> None:
        numbers = {"from": self.target.from_number, "to": self.target.to_number}
        query = urlencode(numbers | {"call": self.target.call_id.hex})
        await self.client.open(
            f"{self.target.public_url}/asterisk/stream?{query}", self.client.login()
        )
        await self._send("MEDIA_START", format="ulaw", optimal_frame_size=160, ptime=20)

    async def on_command(self, command: dict[str, Any]) -> None:
        if command["command"] == "MARK_MEDIA":
            self.earpiece.mark(command["correlation_id"])
        elif command["command"] == "FLUSH_MEDIA":
            self.earpiece.flush()

    async def send_key(self, key: str) -> None:
        await self._send("DTMF_END", digit=key)

    async def send_mark(self, name: str) -> None:
        await self._send("MEDIA_MARK_PROCESSED", correlation_id=name)

    async def _send(self, event: str, **fields: str | int) -> None:
        await self.client.socket.send_json({"event": event, **fields})
