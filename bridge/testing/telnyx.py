"""Telnyx's part in a call."""

import base64
import uuid
from typing import Any
from urllib.parse import urlencode

import audioop

from bridge.carriers.telnyx import signature
from bridge.testing.link import CallFailed
from bridge.testing.socket_link import JsonLink
from bridge.testing.twiml import open_stream


class TelnyxLink(JsonLink):
    sends_stop = True

    def _sign(self, url: str, form: dict[str, str]) -> dict[str, str]:
        if (secret := self.target.settings.test_call_secret) is None:
            raise CallFailed(
                "only Telnyx can sign for its public key; set carriers.telnyx.test_call_secret "
                "to 16 or more random characters, in the bridge's config too"
            )
        key = signature.test_call_key(secret)
        return signature.sign(key, urlencode(form).encode())

    async def connect(self) -> None:
        await open_stream(self.client, "telnyx", f"v3:{self.target.call_id.hex}", self._sign)
        encoding = self.format.encoding.upper() if self.format.is_g711 else "L16"
        media_format = {"encoding": encoding, "sample_rate": self.format.rate_hz, "channels": 1}
        await self.start({"stream_id": str(uuid.uuid4())}, {"media_format": media_format})

    async def on_command(self, command: dict[str, Any]) -> None:
        if command["event"] == "media":
            self.earpiece.play(self._reordered(base64.b64decode(command["media"]["payload"])))
        else:
            await super().on_command(command)

    async def send_audio(self, frame: bytes) -> None:
        await super().send_audio(self._reordered(frame))

    def _reordered(self, audio: bytes) -> bytes:
        as_is = self.format.is_g711 or self.target.settings.l16_byte_order == "little"
        return audio if as_is else bytes(audioop.byteswap(audio, 2))
