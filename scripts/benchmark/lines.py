"""The carriers besides Twilio."""

from base64 import b64encode

from pydantic import SecretStr

from bridge.carriers.telnyx.signature import test_call_key

from .paced import AudioSocket, Sip, Sips
from .twilio import SECRET, Line, Twilio

PCM = ("pcm", 8000)
LOGIN = {"username": "bench", "password": SECRET}


class SignalWire(Line):
    name, table = "signalwire", {"signing_key": SECRET}


class Telnyx(Line):
    """The key that it signs with is the account's too, so a signature is checked only once."""

    name, key = "telnyx", test_call_key(SecretStr(SECRET)).public_key().public_bytes_raw()
    table = {"public_key": b64encode(key).decode(), "test_call_secret": SECRET}


class Plivo(Line):
    name, table = "plivo", {"auth_token": SECRET}


class Exotel(Line):
    """It sends 100 ms at a time; the rig sends 20, so that its delays stay comparable."""

    name, table, format, chunk_s = "exotel", LOGIN, PCM, 0.2


class Vonage(Line):
    name, table, format = "vonage", {"signature_secret": SECRET}, PCM


class Asterisk(Line):
    name, table = "asterisk", LOGIN


_SOCKET_LINES = Twilio, SignalWire, Telnyx, Plivo, Vonage, Exotel, Asterisk
LINES = {line.__name__.lower(): line for line in (*_SOCKET_LINES, AudioSocket, Sip, Sips)}
