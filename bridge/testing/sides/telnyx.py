"""Telnyx's side of a call."""

import uuid
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

import audioop
from msgspec.json import encode
from pybase64 import b64decode

from bridge.carriers.telnyx import signature
from bridge.testing.link import CallFailed
from bridge.testing.sides.base import Form
from bridge.testing.sides.twiml import TwilioSide


class TelnyxSide(TwilioSide):
    name, stream_key, sequence_key = "telnyx", "stream_id", "sequence_number"
    media_template = (
        b'{"event":"media","sequence_number":"%d","media":{"track":"inbound","chunk":"%d",'
        b'"timestamp":"%d","payload":"%b"},"stream_id":"STREAM"}'
    )

    @property
    def call_sid(self) -> str:
        return f"v3:{self.target.call_id.hex}"

    def form(self, status: str) -> Form:
        """With no account, as the bridge would use a made-up one for real calls."""
        return {key: text for key, text in super().form(status).items() if key != "AccountSid"}

    def signature(self, url: str, form: Form) -> dict[str, str]:
        if (secret := self.target.settings.test_call_secret) is None:
            raise CallFailed(
                "only Telnyx can sign for its public key; set carriers.telnyx.test_call_secret "
                "to 16 or more random characters, in the bridge's config too"
            )
        return signature.sign(signature.test_call_key(secret), urlencode(form).encode())

    def start(self, stream_sid: str = "") -> Sequence[bytes]:
        self.begin(stream_sid or str(uuid.uuid4()))
        encoding = self.format.encoding.upper() if self.format.is_g711 else "L16"
        media_format = {"encoding": encoding, "sample_rate": self.format.rate_hz, "channels": 1}
        start = {"call_control_id": self.call_sid, "media_format": media_format}
        return encode({"event": "connected", "version": "1.0.0"}), self.event("start", start)

    def audio(self, frame: bytes) -> bytes:
        return super().audio(audioop.byteswap(frame, 2) if self._is_big_endian else frame)

    def stop(self) -> Sequence[bytes]:
        return [self.event("stop", {"call_control_id": self.call_sid})]

    def obey(self, command: dict[str, Any]) -> Sequence[bytes]:
        if not (self._is_big_endian and command["event"] == "media"):
            return super().obey(command)
        self.earpiece.play(audioop.byteswap(b64decode(command["media"]["payload"]), 2))
        return ()

    @cached_property
    def _is_big_endian(self) -> bool:
        return not self.format.is_g711 and self.target.settings.l16_byte_order == "big"
