"""Twilio's and SignalWire's part in a call."""

import uuid
from collections.abc import Callable
from functools import partial
from urllib.parse import urlencode

from pydantic import SecretStr

from bridge.carriers.twiml.signature import sign
from bridge.testing.socket_link import FORM, CarrierClient, JsonLink, stream_element

Signer = Callable[[str, dict[str, str]], dict[str, str]]  # from a URL and a form to headers


class TwilioLink(JsonLink):
    sends_stop = True

    async def connect(self) -> None:
        signer = partial(_signature, "X-Twilio-Signature", self.target.settings.auth_token)
        await _connect(self, "twilio", signer)


class SignalWireLink(JsonLink):
    sends_stop = True

    async def connect(self) -> None:
        signer = partial(_signature, "X-SignalWire-Signature", self.target.settings.signing_key)
        await _connect(self, "signalwire", signer)


async def open_stream(client: CarrierClient, carrier: str, call_sid: str, signer: Signer) -> None:
    """Post the voice webhook, and open the stream that its answer names."""
    url = client.voice_url(carrier)
    form = {"CallSid": call_sid, "CallStatus": "ringing"}
    form |= {"From": client.target.from_number, "To": client.target.to_number}
    twiml = await client.post(url, urlencode(form).encode(), FORM | signer(url, form))
    stream_url = stream_element(twiml).attrib["url"]
    await client.open(stream_url, signer(stream_url, {}))
    await client.socket.send_json({"event": "connected"})


async def _connect(link: JsonLink, carrier: str, signer: Signer) -> None:
    call_sid, stream_sid = f"CA{link.target.call_id.hex}", f"MZ{uuid.uuid4().hex}"
    await open_stream(link.client, carrier, call_sid, signer)
    encoding = "audio/x-mulaw" if link.format.is_g711 else "audio/x-L16"
    media_format = {"encoding": encoding, "sampleRate": link.format.rate_hz, "channels": 1}
    start = {"callSid": call_sid, "streamSid": stream_sid, "mediaFormat": media_format}
    await link.start({"streamSid": stream_sid}, start)


def _signature(header: str, key: SecretStr, url: str, form: dict[str, str]) -> dict[str, str]:
    return {header: sign(key.get_secret_value(), url, form.items())}
