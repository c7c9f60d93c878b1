"""Plivo's part in a call."""

import uuid
from typing import Any
from urllib.parse import urlencode

from bridge.carriers.plivo.signature import sign
from bridge.testing.socket_link import FORM, JsonLink, stream_element


class PlivoLink(JsonLink):
    async def connect(self) -> None:
        url, target = self.client.voice_url("plivo"), self.target
        form = {"CallUUID": str(target.call_id), "From": target.from_number, "To": target.to_number}
        xml = await self.client.post(
            url, urlencode(form).encode(), FORM | self._signature(url, form)
        )
        stream = stream_element(xml)
        await self.client.open(stream.text or "", self._signature(stream.text or "", {}))
        encoding = stream.attrib["contentType"].partition(";")[0]
        address = {"streamId": str(uuid.uuid4())}
        media_format = {"encoding": encoding, "sampleRate": self.format.rate_hz}
        await self.start(address, {**address, "mediaFormat": media_format})

    async def on_command(self, command: dict[str, Any]) -> None:
        if command["event"] == "checkpoint":
            self.earpiece.mark(command["name"])
        elif command["event"] == "clearAudio":
            self.earpiece.flush()
        else:
            await super().on_command(command)

    async def send_mark(self, name: str) -> None:
        await self.client.socket.send_json({"event": "playedStream", "name": name})

    def _signature(self, url: str, form: dict[str, str]) -> dict[str, str]:
        token, nonce = self.target.settings.auth_token.get_secret_value(), uuid.uuid4().hex
        signature = sign(token, url, [], [*form.items()], nonce)
        return {"X-Plivo-Signature-V3": signature, "X-Plivo-Signature-V3-Nonce": nonce}
