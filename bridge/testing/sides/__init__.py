"""What each carrier says in a call, with no I/O. The simulated phone and the benchmark share it."""

from pkgutil import resolve_name

from bridge.testing.sides.base import Side

SIDES = {
    "twilio": "bridge.testing.sides.twiml:TwilioSide",
    "signalwire": "bridge.testing.sides.twiml:SignalWireSide",
    "telnyx": "bridge.testing.sides.telnyx:TelnyxSide",
    "plivo": "bridge.testing.sides.plivo:PlivoSide",
    "vonage": "bridge.testing.sides.vonage:VonageSide",
    "exotel": "bridge.testing.sides.exotel:ExotelSide",
    "asterisk": "bridge.testing.sides.asterisk:AsteriskSide",
}


def side_class(carrier: str) -> type[Side]:
    found: type[Side] = resolve_name(SIDES[carrier])
    return found
