"""SignalWire's part in a call."""

from bridge.carriers import twilio_signature
from bridge.testing.twilio import TwilioLink


class SignalWireLink(TwilioLink):
    carrier = "signalwire"

    def signature(self, url: str, form: dict[str, str]) -> dict[str, str]:
        key = self.target.settings.signing_key.get_secret_value()
        return {"X-SignalWire-Signature": twilio_signature.sign(key, url, form.items())}
