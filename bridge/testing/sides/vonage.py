"""Vonage's side of a call."""

from collections.abc import Sequence
from typing import Any

from msgspec.json import decode, encode

from bridge.carriers.vonage import tokens
from bridge.testing.sides.base import Request, Side


class VonageSide(Side):
    def webhook(self) -> Request:
        target = self.target
        numbers = {"from": target.from_number.lstrip("+"), "to": target.to_number.lstrip("+")}
        body = encode({"uuid": target.call_id.hex, **numbers})
        headers = self._bearer(body) | {"Content-Type": "application/json"}
        return Request(f"{target.public_url}/vonage/voice", headers, body)

    def stream(self, answer: str) -> Request | None:
        match decode(answer):
            case [{"endpoint": [{"type": "websocket", "uri": uri, "content-type": kind}]}, *_]:
                self._content_type = kind
                return Request(uri, self._bearer(b""))
        return None

    def start(self) -> Sequence[bytes]:
        return [encode({"event": "websocket:connected", "content-type": self._content_type})]

    def mark(self, name: str) -> bytes:
        return encode({"event": "websocket:notify", "payload": {"name": name}})

    def key(self, key: str) -> bytes:
        return encode({"event": "websocket:dtmf", "digit": key, "duration": 100})

    def obey(self, command: dict[str, Any]) -> Sequence[bytes]:
        match command:
            case {"action": "notify", "payload": {"name": name}}:
                self.earpiece.mark(name)
            case {"action": "clear"}:
                self.earpiece.flush()
                return [encode({"event": "websocket:cleared"})]
        return ()

    def _bearer(self, body: bytes) -> dict[str, str]:
        token = tokens.for_webhook(self.target.settings.signature_secret.get_secret_value(), body)
        return {"Authorization": f"Bearer {token}"}
