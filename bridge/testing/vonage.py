"""Vonage's part in a call."""

import json
from typing import Any

from bridge.carriers.vonage import tokens
from bridge.testing.link import CallFailed
from bridge.testing.socket_link import TURNED_AWAY, BinaryLink


class VonageLink(BinaryLink):
    async def connect(self) -> None:
        target = self.target
        fields = {"uuid": target.call_id.hex, "from": target.from_number, "to": target.to_number}
        body = json.dumps(fields).encode()
        token = tokens.for_webhook(target.settings.signature_secret.get_secret_value(), body)
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        match json.loads(await self.client.post(self.client.voice_url("vonage"), body, headers)):
            case [{"endpoint": [{"type": "websocket", "uri": uri, "content-type": kind}]}, *_]:
                await self.client.open(uri, headers)
                await self.client.socket.send_json(
                    {"event": "websocket:connected", "content-type": kind}
                )
            case _:
                raise CallFailed(TURNED_AWAY)

    async def on_command(self, command: dict[str, Any]) -> None:
        match command:
            case {"action": "notify", "payload": {"name": name}}:
                self.earpiece.mark(name)
            case {"action": "clear"}:
                self.earpiece.flush()

    async def send_mark(self, name: str) -> None:
        await self.client.socket.send_json({"event": "websocket:notify", "payload": {"name": name}})

    async def send_key(self, key: str) -> None:
        await self.client.socket.send_json(
            {"event": "websocket:dtmf", "digit": key, "duration": 100}
        )
