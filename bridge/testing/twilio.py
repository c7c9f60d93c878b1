"""Twilio's part in a call."""

import uuid
from urllib.parse import urlencode

from bridge.carriers import twilio_signature
from bridge.testing.socket_link import FORM, JsonLink, stream_element


class TwilioLink(JsonLink):
    carrier = "twilio"

    def signature(self, url: str, form: dict[str, str]) -> dict[str, str]:
        token = self.target.settings.auth_token.get_secret_value()
        return {"X-Twilio-Signature": twilio_signature.sign(token, url, form.items())}

    async def connect(self) -> None:
        call_sid, stream_sid = f"CA{uuid.uuid4().hex}", f"MZ{uuid.uuid4().hex}"
        await self.open_stream(call_sid)
        encoding = "audio/x-mulaw" if self.format.is_g711 else "audio/x-L16"
        media_format = {"encoding": encoding, "sampleRate": self.format.rate_hz, "channels": 1}
        start = {"callSid": call_sid, "streamSid": stream_sid, "mediaFormat": media_format}
        await self.start({"streamSid": stream_sid}, start)

    async def open_stream(self, call_sid: str) -> None:
        target, url = self.target, self.voice_url(self.carrier)
        form = {"CallSid": call_sid, "CallStatus": "ringing"}
        form |= {"From": target.from_number, "To": target.to_number}
        twiml = await self.post(url, urlencode(form).encode(), FORM | self.signature(url, form))
        stream_url = stream_element(twiml).attrib["url"]
        await self.open(stream_url, self.signature(stream_url, {}))
        await self.socket.send_json({"event": "connected"})

    async def hang_up(self) -> None:
        await self.send("stop", {})
        await super().hang_up()
