"""Telnyx's TeXML. Its SDK cannot sign, so PyNaCl does, and a test has the SDK check that."""

import base64
import itertools
import json
import re
import time
import uuid
from datetime import UTC, datetime
from urllib.parse import urlencode
from xml.etree import ElementTree

import audioop
from aiohttp import web
from nacl.signing import SigningKey

from tests.fakes.carrier import CALLER, DIALLED, PCM_16K
from tests.fakes.twilio import FakeTwilio, TwilioPhone
from tests.support import ALAW, MULAW, bytes_per_ms

ACCOUNT, APPLICATION, API_KEY = str(uuid.UUID(int=8)), "1234567890", "made-up-telnyx-api-key"
SEED = bytes(range(100, 132))
PUBLIC_KEY = base64.b64encode(bytes(SigningKey(SEED).verify_key)).decode()
CODECS = {"PCMU": MULAW, "PCMA": ALAW, "L16": PCM_16K}


class TelnyxPhone(TwilioPhone):
    screening_verbs = ("Gather", "Hangup")  # all that its reference lists

    def __init__(self, carrier, caller=CALLER, to=DIALLED, own_codec=None, big_endian=True):
        """`own_codec` is that of a leg which is not transcoded."""
        super().__init__(carrier, caller, to)
        self.own_codec, self.big_endian, self.chunks = own_codec, big_endian, itertools.count(1)

    def start_body(self):
        stream = self.twiml.find("Connect/Stream").attrib
        assert (stream["bidirectionalMode"], stream["enableReconnect"]) == ("rtp", "false")
        codec = self.own_codec or stream["codec"]
        self.inbound, self.outbound = CODECS.get(codec, MULAW), CODECS[stream["bidirectionalCodec"]]
        assert int(stream["bidirectionalSamplingRate"]) == self.outbound[1]
        audio = {"encoding": codec, "sample_rate": self.inbound[1], "channels": 1}
        return {"call_control_id": self.sid, "client_state": None, "media_format": audio}

    def language_of(self, say):
        return say.get("language") if say.get("voice") == "alice" else None

    def on_wire(self, audio, audio_format):
        return audioop.byteswap(audio, 2) if audio_format[0] == "pcm" and self.big_endian else audio

    async def press(self, keys):
        for key in keys:
            await self.send("dtmf", {"digit": key}, occurred_at=datetime.now(UTC).isoformat())

    async def send(self, event, body, **more):
        head = {"event": event, "sequence_number": str(next(self._sequence))} | more
        await self.socket.send_json(head | {"stream_id": self.stream_sid, event: body})

    async def send_audio(self, frame, chunk=None):
        payload = base64.b64encode(self.on_wire(frame, self.inbound)).decode()
        chunk = str(chunk or next(self.chunks))
        await self.send("media", {"track": "inbound", "chunk": chunk, "payload": payload})

    async def on_text(self, text):
        event = json.loads(text)
        await self.on_command(event.pop("event"), event)

    def play(self, audio):
        assert 20 <= len(audio) / bytes_per_ms(self.outbound) <= 30_000
        super().play(self.on_wire(audio, self.outbound))

    async def pick_up(self, verdict=None):
        assert bool(self.order.get("MachineDetection")) == bool(verdict)
        assert self.order["UrlMethod"] == "POST" and self.order["ApplicationSid"] == APPLICATION
        fields = {"AnsweredBy": self.answered_by(verdict)} if verdict else {}
        await self.post(self.order["StatusCallback"], **fields)
        await self.answer()

    def detection_timeout_s(self):
        timeout_ms = self.order.get("MachineDetectionTimeout", 30_000)
        assert type(timeout_ms) is int and 500 <= timeout_ms <= 60_000
        return timeout_ms / 1000


class FakeTelnyx(FakeTwilio):
    name, account, phone_class = "telnyx", ACCOUNT, TelnyxPhone
    sends_digits, call_is_gone = True, (422, "90018")
    variants = (
        ({}, {"own_codec": "PCMA"}, ALAW, MULAW),
        ({"codec": "pcma"}, {}, ALAW, ALAW),
        ({"codec": "l16/16000"}, {}, PCM_16K, PCM_16K),
        ({"codec": "l16/16000", "l16_byte_order": "little"}, {"big_endian": False}, *[PCM_16K] * 2),
    )
    clock_error_s = 0

    def tables(self):
        table = {"public_key": PUBLIC_KEY, "api_key": API_KEY, "api_url": f"http://{self.address}"}
        table |= {"account_sid": ACCOUNT, "application_sid": APPLICATION}
        return {"carriers": {"telnyx": table}}

    def new_sid(self):
        return f"v3:{uuid.uuid4().hex}"

    def signature(self, url, form):
        sent_at = str(int(time.time()) + self.clock_error_s)
        signed = SigningKey(self.secret(SEED)).sign(f"{sent_at}|{urlencode(form)}".encode())
        signature = base64.b64encode(signed.signature).decode()
        return {"Telnyx-Timestamp": sent_at, "Telnyx-Signature-Ed25519": signature}

    def error_body(self, code):
        return {"errors": [{"code": str(code), "detail": f"About {CALLER}"}]}

    async def on_rest(self, request):
        assert request.headers["Authorization"] == f"Bearer {API_KEY}"
        assert request.content_type == "application/json"
        for phone in self.phones:
            if request.path == f"/v2/calls/{phone.sid}/actions/send_dtmf":
                phone.digits += (body := await request.json())["digits"]
                error = self.note_rest(request, body)
                return web.json_response({"data": {}}) if error is None else error
        return await super().on_rest(request)

    async def read_rest(self, request):
        path = re.fullmatch(rf"/v2/texml/Accounts/{ACCOUNT}/Calls(?:/(v3:\w+))?", request.path)
        return path[1], await request.json()

    def created(self, phone):
        """Its answer names no call."""
        self.spawn(phone.report("initiated"))
        return web.json_response({"from": phone.order["From"], "status": "queued"})

    async def new_document(self, phone, body):
        assert body.keys() == {"Texml"}
        return ElementTree.fromstring(body["Texml"])
