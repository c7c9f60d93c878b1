"""A folder for each vendor: its settings, webhook, signature, wire messages and call control."""

from pkgutil import resolve_name

from bridge.carriers.base.carrier import CarrierSettings

# By name, so that only the carriers in use are imported.
CARRIERS = {
    "twilio": "bridge.carriers.twiml.twilio:TwilioSettings",
    "signalwire": "bridge.carriers.twiml.signalwire:SignalWireSettings",
    "telnyx": "bridge.carriers.telnyx.dialect:TelnyxSettings",
    "plivo": "bridge.carriers.plivo.dialect:PlivoSettings",
    "vonage": "bridge.carriers.vonage.dialect:VonageSettings",
    "exotel": "bridge.carriers.exotel:ExotelSettings",
    "asterisk": "bridge.carriers.asterisk.chan_websocket:AsteriskSettings",
    "audiosocket": "bridge.carriers.asterisk.audiosocket.carrier:AudioSocketSettings",
}


def settings_class(carrier: str) -> type[CarrierSettings]:
    found: type[CarrierSettings] = resolve_name(CARRIERS[carrier])
    return found
