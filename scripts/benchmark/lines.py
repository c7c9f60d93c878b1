"""The carriers besides Twilio."""

import hashlib
import hmac
import time
import uuid
from base64 import urlsafe_b64encode
from binascii import a2b_base64
from urllib.parse import urlencode

import orjson
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from .paced import AudioSocket, Sip
from .sockets import base64
from .twilio import ACCOUNT, DIALLED, SECRET, Line, Twilio

PCM = ("pcm", 8000)
LOGIN = {"Authorization": "Basic " + base64(f"bench:{SECRET}".encode()).decode()}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


class SignalWire(Twilio):
    name = "signalwire"

    @staticmethod
    def tables(bridge):
        return {"carriers": {"signalwire": {"signing_key": SECRET, "api_url": bridge.rest_url}}}


class Telnyx(Twilio):
    name, key = "telnyx", Ed25519PrivateKey.generate()

    @classmethod
    def tables(cls, bridge):
        public_key = base64(cls.key.public_key().public_bytes_raw()).decode()
        return {"carriers": {"telnyx": {"public_key": public_key, "api_url": bridge.rest_url}}}

    def sign(self, url, form):
        body, at = urlencode(form), str(int(time.time()))
        signature = base64(self.key.sign(f"{at}|{body}".encode())).decode()
        headers = {"Telnyx-Signature-Ed25519": signature, "Telnyx-Timestamp": at}
        return {"data": body, "headers": FORM | headers}

    def start(self):
        self.sid = str(uuid.uuid4())
        self.template = (
            b'{"event":"media","sequence_number":"%d","media":{"track":"inbound","chunk":"%d",'
            b'"timestamp":"%d","payload":"%b"},"stream_id":"' + self.sid.encode() + b'"}'
        )
        media = {"encoding": "PCMU", "sample_rate": 8000, "channels": 1}
        self.say("start", {"call_control_id": f"CA{self.call_id}", "media_format": media})


class Plivo(Twilio):
    name = "plivo"

    @staticmethod
    def tables(bridge):
        return {"carriers": {"plivo": {"auth_token": SECRET, "api_url": bridge.rest_url}}}

    def sign(self, url, form):
        form = {"CallUUID": self.call_id, "From": form["From"], "To": form["To"]}
        text = url + "?" + "".join(key + value for key, value in sorted(form.items())) + ".1"
        signature = base64(hmac.digest(SECRET.encode(), text.encode(), "sha256")).decode()
        headers = {"X-Plivo-Signature-V3": signature, "X-Plivo-Signature-V3-Nonce": "1"}
        return {"data": form, "headers": headers}

    def start(self):
        self.sid = str(uuid.uuid4())
        self.template = (
            b'{"event":"media","sequenceNumber":%d,"media":{"track":"inbound","chunk":%d,'
            b'"timestamp":"%d","payload":"%b"},"extra_headers":"","streamId":"'
        ) + f'{self.sid}"}}'.encode()
        media = {"encoding": "audio/x-mulaw", "sampleRate": 8000}
        self.say("start", {"callId": self.call_id, "streamId": self.sid, "mediaFormat": media})

    def send_mark(self, name):
        self.send({"event": "playedStream", "streamId": self.sid, "name": name})

    def on_json(self, message):
        if message["event"] == "playAudio":
            self.phone.play(a2b_base64(message["media"]["payload"]))
        elif message["event"] == "checkpoint":
            self.phone.mark(message["name"])
        elif message["event"] == "clearAudio":
            self.phone.clear()
            self.send({"event": "clearedAudio", "streamId": self.sid})


class Exotel(Twilio):
    """It sends 100 ms at a time; the rig sends 20, so that its delays stay comparable."""

    format, chunk_s = PCM, 0.2

    @staticmethod
    def tables(bridge):
        return {"carriers": {"exotel": {"username": "bench", "password": SECRET}}}

    async def dial(self, bridge):
        await self.open_stream(bridge, "/exotel/stream", LOGIN)
        self.sid = self.call_id
        self.template = (
            b'{"event":"media","sequence_number":%d,"media":{"chunk":%d,"timestamp":"%d",'
            b'"payload":"%b"},"stream_sid":"' + self.sid.encode() + b'"}'
        )
        start = {"stream_sid": self.sid, "call_sid": self.call_id, "account_sid": ACCOUNT}
        start |= {"from": self.caller, "to": DIALLED}
        self.say("start", start | {"media_format": {"encoding": "raw", "sample_rate": "8000"}})
        return True


class BinaryLine(Line):
    def send_frame(self, frame):
        self.send_binary(frame)

    def on_binary(self, audio):
        self.phone.play(audio)


class Vonage(BinaryLine):
    format = PCM

    @staticmethod
    def tables(bridge):
        return {"carriers": {"vonage": {"signature_secret": SECRET, "api_url": bridge.rest_url}}}

    async def dial(self, bridge):
        body = orjson.dumps({"uuid": self.call_id, "from": self.caller[1:], "to": DIALLED[1:]})
        claims = {"iat": int(time.time()), "jti": self.call_id, "iss": "Vonage"}
        claims["payload_hash"] = hashlib.sha256(body).hexdigest()
        text = b".".join(map(_unpadded, (b'{"alg":"HS256","typ":"JWT"}', orjson.dumps(claims))))
        token = text + b"." + _unpadded(hmac.digest(SECRET.encode(), text, "sha256"))
        headers = {"Authorization": f"Bearer {token.decode()}", "Content-Type": "application/json"}
        ncco = orjson.loads(await bridge.post("/vonage/voice", data=body, headers=headers))
        (endpoint,) = ncco[0]["endpoint"]
        await self.open_stream(bridge, endpoint["uri"])
        self.send({"event": "websocket:connected", "content-type": endpoint["content-type"]})
        return True

    def send_mark(self, name):
        self.send({"event": "websocket:notify", "payload": name})

    def on_json(self, message):
        if message["action"] == "notify":
            self.phone.mark(message["payload"])
        else:
            self.phone.clear()
            self.send({"event": "websocket:cleared"})


def _unpadded(data):
    return urlsafe_b64encode(data).rstrip(b"=")


class Asterisk(BinaryLine):
    @staticmethod
    def tables(bridge):
        return {"carriers": {"asterisk": {"username": "bench", "password": SECRET}}}

    async def dial(self, bridge):
        await self.open_stream(bridge, "/asterisk/stream", LOGIN)
        start = {"event": "MEDIA_START", "channel_id": self.call_id, "connection_id": self.call_id}
        self.send(start | {"format": "ulaw", "optimal_frame_size": 160, "ptime": 20})
        return True

    def send_mark(self, name):
        self.send({"event": "MEDIA_MARK_PROCESSED", "correlation_id": name})

    def on_json(self, message):
        if message["command"] == "MARK_MEDIA":
            self.phone.mark(message["correlation_id"])
        elif message["command"] == "FLUSH_MEDIA":
            self.phone.clear()


LINES = {
    line.__name__.lower(): line
    for line in (Twilio, SignalWire, Telnyx, Plivo, Vonage, Exotel, Asterisk, AudioSocket, Sip)
}
