"""One module per carrier: its settings, webhook, signature, wire messages and call control."""

from pkgutil import resolve_name

from bridge.carriers.carrier import CarrierSettings

# By name, so that only the carriers in use are imported.
CARRIERS = {
    "twilio": "bridge.carriers.twilio:TwilioSettings",
    "signalwire": "bridge.carriers.signalwire:SignalWireSettings",
    "telnyx": "bridge.carriers.telnyx:TelnyxSettings",
    "plivo": "bridge.carriers.plivo:PlivoSettings",
    "vonage": "bridge.carriers.vonage:VonageSettings",
    "exotel": "bridge.carriers.exotel:ExotelSettings",
    "asterisk": "bridge.carriers.asterisk:AsteriskSettings",
    "audiosocket": "bridge.carriers.audiosocket:AudioSocketSettings",
}


def settings_class(carrier: str) -> type[CarrierSettings]:
    found: type[CarrierSettings] = resolve_name(CARRIERS[carrier])
    return found
