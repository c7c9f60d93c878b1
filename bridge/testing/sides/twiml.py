"""Twilio's and SignalWire's side of a call."""

import uuid
from collections.abc import Sequence

from msgspec.json import encode

from bridge.carriers.twiml.signature import sign
from bridge.testing.sides.base import Form, MarkupSide

MADE_UP_ACCOUNT = "AC" + "0" * 32


def twilio_signature(auth_token: str, url: str, form: Form) -> dict[str, str]:
    return {"X-Twilio-Signature": sign(auth_token, url, form.items())}


class TwilioSide(MarkupSide):
    name, stream_key, sequence_key = "twilio", "streamSid", "sequenceNumber"
    media_template = (
        b'{"event":"media","sequenceNumber":"%d","media":{"track":"inbound","chunk":"%d",'
        b'"timestamp":"%d","payload":"%b"},"streamSid":"STREAM"}'
    )

    @property
    def account_sid(self) -> str:
        return getattr(self.target.settings, "account_sid", None) or MADE_UP_ACCOUNT

    @property
    def call_sid(self) -> str:
        return f"CA{self.target.call_id.hex}"

    def form(self, status: str) -> Form:
        form = {"AccountSid": self.account_sid, "CallSid": self.call_sid, "CallStatus": status}
        numbers = {"From": self.target.from_number, "To": self.target.to_number}
        return form | numbers | {"Direction": "inbound"}

    def signature(self, url: str, form: Form) -> dict[str, str]:
        return twilio_signature(self.target.settings.auth_token.get_secret_value(), url, form)

    def start(self, stream_sid: str = "") -> Sequence[bytes]:
        self.begin(stream_sid or f"MZ{uuid.uuid4().hex}")
        encoding = "audio/x-mulaw" if self.format.is_g711 else "audio/x-L16"
        start = {
            "accountSid": self.account_sid,
            "streamSid": self.stream_id,
            "callSid": self.call_sid,
            "tracks": ["inbound"],
            "mediaFormat": {"encoding": encoding, "sampleRate": self.format.rate_hz, "channels": 1},
            "customParameters": {
                each.get("name"): each.get("value") for each in self.element.iter("Parameter")
            },
        }
        connected = {"event": "connected", "protocol": "Call", "version": "1.0.0"}
        return encode(connected), self.event("start", start)

    def stop(self) -> Sequence[bytes]:
        return [self.event("stop", {"accountSid": self.account_sid, "callSid": self.call_sid})]


class SignalWireSide(TwilioSide):
    name = "signalwire"

    @property
    def account_sid(self) -> str:
        return self.target.settings.project_id or MADE_UP_ACCOUNT

    def signature(self, url: str, form: Form) -> dict[str, str]:
        key = self.target.settings.signing_key.get_secret_value()
        return {"X-SignalWire-Signature": sign(key, url, form.items())}
