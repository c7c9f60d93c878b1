"""What `callbridge init` writes for each line, and the secrets that it makes up."""

import base64
import secrets

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

LINES = {
    "twilio": """
[carriers.twilio]
auth_token = "${TWILIO_AUTH_TOKEN}"
# account_sid = "AC..."  # needed for transfers and for calling out
""",
    "signalwire": """
[carriers.signalwire]
signing_key = "${SIGNALWIRE_SIGNING_KEY}"  # not the API token
# Transfers and calling out need project_id, api_token and your space's api_url.
""",
    "telnyx": """
[carriers.telnyx]
public_key = "${TELNYX_PUBLIC_KEY}"
test_call_secret = "${TELNYX_TEST_CALL_SECRET}"  # lets `callbridge call` ring
# Transfers need api_key. Calling out needs account_sid and application_sid too.
""",
    "plivo": """
[carriers.plivo]
auth_token = "${PLIVO_AUTH_TOKEN}"
# auth_id = "MA..."  # needed for transfers and for calling out
""",
    "vonage": """
[carriers.vonage]
signature_secret = "${VONAGE_SIGNATURE_SECRET}"  # not the API secret
# Transfers and calling out need application_id and private_key.
""",
    "exotel": """
[carriers.exotel]
username = "exotel"
password = "${EXOTEL_STREAM_PASSWORD}"  # it goes into the Voicebot applet's URL
""",
    "asterisk": """
[carriers.asterisk]
username = "asterisk"
password = "${ASTERISK_PASSWORD}"  # copy it to websocket_client.conf
""",
    "audiosocket": """
[carriers.audiosocket]
port = 9092
allow = ["127.0.0.1"]  # Asterisk's address; the protocol has no login
password = "${ASTERISK_PASSWORD}"  # lets the dialplan ask where to transfer
""",
    "sip": """
[sip]
host = "127.0.0.1"  # "0.0.0.0" for a trunk or a PBX on another machine
port = 5060
allow = ["127.0.0.1"]  # add its signalling addresses; `callbridge call` needs this one
""",
}

# A made-up value lets `callbridge call` ring at once, and nobody else.
OWNERS = {
    "TWILIO_AUTH_TOKEN": "Twilio",
    "SIGNALWIRE_SIGNING_KEY": "SignalWire",
    "TELNYX_PUBLIC_KEY": "Telnyx",
    "PLIVO_AUTH_TOKEN": "Plivo",
    "VONAGE_SIGNATURE_SECRET": "Vonage",
}
_ANY_VALUE_DOES = (
    "CALLBRIDGE_ADMIN_TOKEN",
    "CALLBRIDGE_METRICS_TOKEN",
    "TELNYX_TEST_CALL_SECRET",
    "EXOTEL_STREAM_PASSWORD",
    "ASTERISK_PASSWORD",
    "BOOKING_SECRET",
)


def made_up_value(variable: str) -> str:
    """Empty if the user has to fill it in."""
    if variable == "TELNYX_PUBLIC_KEY":
        key = Ed25519PrivateKey.generate().public_key()
        return base64.b64encode(key.public_bytes_raw()).decode()
    return secrets.token_hex(16) if variable in (*OWNERS, *_ANY_VALUE_DOES) else ""
