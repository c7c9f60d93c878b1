"""Twilio's part in a call."""

import base64
import itertools
import uuid
from typing import Any
from xml.etree import ElementTree

import aiohttp

from bridge.carriers.twilio_signature import sign
from bridge.testing.link import CallFailed, Link


class TwilioLink(Link):
    async def connect(self) -> None:
        target = self.target
        self._sequence, self._chunks = itertools.count(1), itertools.count(1)
        self._stream_sid = f"MZ{uuid.uuid4().hex}"
        self._ids = {"accountSid": target.settings.account_sid or "AC" + "0" * 32}
        self._ids["callSid"] = f"CA{uuid.uuid4().hex}"
        self._socket = await self.http.ws_connect(target.local(await self._post_webhook()))
        await self._socket.send_json({"event": "connected", "protocol": "Call", "version": "1.0.0"})
        media_format = {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1}
        start = {"streamSid": self._stream_sid, "tracks": ["inbound"], "mediaFormat": media_format}
        await self._send("start", self._ids | start | {"customParameters": {}})

    async def _post_webhook(self) -> str:
        target = self.target
        form = {"AccountSid": self._ids["accountSid"], "CallSid": self._ids["callSid"]}
        form |= {"From": target.from_number, "To": target.to_number, "CallStatus": "ringing"}
        url = f"{target.public_url}/twilio/voice"
        signature = sign(target.settings.auth_token.get_secret_value(), url, form.items())
        headers = {"X-Twilio-Signature": signature}
        async with self.http.post(target.local(url), data=form, headers=headers) as response:
            if response.status == 403:
                raise CallFailed("the bridge refused the signature; use the config that it runs")
            response.raise_for_status()
            stream = ElementTree.fromstring(await response.text()).find("Connect/Stream")
        if stream is None:
            raise CallFailed("the bridge turned the call away; its log says why")
        return stream.attrib["url"]

    async def listen(self) -> None:
        async for message in self._socket:
            match message.json() if message.type is aiohttp.WSMsgType.TEXT else None:
                case {"event": "media", "media": {"payload": payload}}:
                    self.earpiece.play(base64.b64decode(payload))
                case {"event": "mark", "mark": {"name": name}}:
                    self.earpiece.mark(name)
                case {"event": "clear"}:
                    for name in self.earpiece.flush():
                        await self.send_mark(name)

    async def send_audio(self, frame: bytes) -> None:
        chunk = next(self._chunks)
        media = {"track": "inbound", "chunk": str(chunk), "timestamp": str(chunk * 20)}
        await self._send("media", media | {"payload": base64.b64encode(frame).decode()})

    async def send_mark(self, name: str) -> None:
        await self._send("mark", {"name": name})

    async def send_key(self, key: str) -> None:
        await self._send("dtmf", {"track": "inbound_track", "digit": key})

    async def hang_up(self) -> None:
        await self._send("stop", self._ids)
        await self._socket.close()

    async def _send(self, event: str, body: dict[str, Any]) -> None:
        head = {"event": event, "sequenceNumber": str(next(self._sequence))}
        await self._socket.send_json(head | {"streamSid": self._stream_sid, event: body})
