"""One module per carrier: its settings, webhook, signature, wire messages and call control."""

from pkgutil import resolve_name

from bridge.carriers.carrier import CarrierSettings

# By name, so that only the carriers in use are imported.
CARRIERS = {
    "twilio": "bridge.carriers.twilio:TwilioSettings",
}


def settings_class(carrier: str) -> type[CarrierSettings]:
    found: type[CarrierSettings] = resolve_name(CARRIERS[carrier])
    return found
