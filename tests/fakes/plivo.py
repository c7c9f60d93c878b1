"""Plivo: signed by its own SDK, which also says what attributes its XML has."""

import base64
import itertools
import json
import re
import uuid
from xml.etree import ElementTree

from aiohttp import web
from plivo import plivoxml
from plivo.resources.calls import Calls
from plivo.utils import signature_v3

from tests.fakes.carrier import (
    CALLER,
    DIALLED,
    PCM_8K,
    PCM_16K,
    FakeCarrier,
    FakePhone,
    basic,
    known_to,
)
from tests.support import MULAW, until

AUTH_ID, TOKEN = "MA" + "X" * 18, "made-up-plivo-auth-token"
CONTENT_TYPES = {
    "audio/x-mulaw;rate=8000": MULAW,
    "audio/x-l16;rate=8000": PCM_8K,
    "audio/x-l16;rate=16000": PCM_16K,
}


class PlivoPhone(FakePhone):
    def __init__(self, carrier, caller=CALLER, to=DIALLED):
        super().__init__(carrier)
        self.uuid, self.request_uuid = str(uuid.uuid4()), str(uuid.uuid4())
        self.fields = {"CallUUID": self.uuid, "From": caller.lstrip("+"), "To": to.lstrip("+")}
        self.xml = self.dial = self.transfer_url = None
        self.is_up = False
        self._sequence = itertools.count(1)
        carrier.phones.append(self)

    async def post(self, url, method="POST", **fields):
        """Returns the XML, or else the HTTP status."""
        form = self.fields | {"CallStatus": "in-progress"} | fields
        signed = getattr(signature_v3, f"construct_{method.lower()}_url")(url, dict(form))
        sent = {
            "data" if method == "POST" else "params": form,
            "headers": self.carrier.signature(signed),
        }
        async with self.carrier.http.request(method, self.carrier.local(url), **sent) as r:
            assert r.status in (200, 403)
            if r.content_type != "text/xml":
                return r.status
            xml = ElementTree.fromstring(await r.text())
        for element in xml.iterfind(".//*"):
            known = known_to(getattr(plivoxml, f"{element.tag}Element"))
            assert {name.lower() for name in element.attrib} <= known
        return xml

    async def webhook(self, query="", method="POST"):
        url = f"{self.carrier.public_url}/plivo/voice{query}"
        return await self.post(url, method, CallStatus="ringing", **self.carrier.extra_fields)

    def begin_dial(self, dial):
        self.dial, self.caller_id = dial, dial.get("callerId", self.fields["From"])
        self.caller_id = "+" + self.caller_id.lstrip("+")
        assert self.caller_id[1:].isdecimal() or dial[0].tag == "User", "3030: unknown caller ID"
        if self.fields["To"].startswith("91"):
            assert self.caller_id[1:] == self.fields["To"], "India: not a rented number"
        assert "confirmSound" in dial.attrib or "confirmKey" not in dial.attrib

    async def follow(self, xml):
        """Returns whether that opened a stream."""
        self.xml, self.is_up = xml, True
        if isinstance(xml, int) or (stream := xml.find("Stream")) is None:
            self.dial = None
            if not isinstance(xml, int) and (dial := xml.find("Dial")) is not None:
                self.begin_dial(dial)
            return False
        assert stream.get("bidirectional") == stream.get("keepCallAlive") == "true"
        self.inbound = self.outbound = CONTENT_TYPES[stream.get("contentType")]
        self.encoding, self.stream_id = stream.get("contentType").split(";")[0], str(uuid.uuid4())
        headers = self.carrier.signature(signature_v3.construct_get_url(stream.text, {}))
        url = self.carrier.local(stream.text)
        self.socket = await self.carrier.http.ws_connect(url, headers=headers, max_msg_size=65536)
        audio = {"encoding": self.encoding, "sampleRate": self.inbound[1]}
        start = {"callId": self.uuid, "streamId": self.stream_id, "mediaFormat": audio}
        await self.socket.send_json({"event": "start", "start": start, "extra_headers": "{}"})
        self.begin_stream()
        return True

    async def ask_again(self):
        assert [element.tag for element in self.xml] == ["Stream", "Redirect"]
        return await self.follow(await self.post(self.xml[1].text))

    async def send(self, event, **fields):
        head = {"event": event, "sequenceNumber": next(self._sequence), "streamId": self.stream_id}
        await self.socket.send_json(head | fields)

    async def send_audio(self, frame):
        media = {"track": "inbound", "chunk": 1, "payload": base64.b64encode(frame).decode()}
        await self.send("media", media=media, extra_headers="{}")

    async def send_mark(self, name):
        await self.send("playedStream", name=name)

    async def press(self, keys):
        for key in keys:
            await self.send("dtmf", dtmf={"track": "inbound", "digit": key, "timestamp": "1"})

    async def hang_up(self):
        self.streaming = self.is_up = False
        await self.socket.close()

    async def on_text(self, text):
        match json.loads(text):
            case {"event": "playAudio", "media": {"payload": payload, **audio}}:
                assert audio == {"contentType": self.encoding, "sampleRate": self.outbound[1]}
                assert len(payload) <= 16_000
                self.play(base64.b64decode(payload, validate=True))
            case {"event": "checkpoint", "streamId": self.stream_id, "name": str(name)}:
                self.mark(name)
            case {"event": "clearAudio", "streamId": self.stream_id}:
                self.flush()  # its checkpoints never come back
                await self.send("clearedAudio")
            case {"event": "sendDTMF", "dtmf": str(digits)}:
                self.digits += digits
            case other:
                raise AssertionError(other)

    async def on_stream_closed(self):
        if url := self.transfer_url:
            self.transfer_url = None
            await self.follow(await self.post(url))

    async def transfer_target(self):
        await until(lambda: self.dial is not None)
        if url := self.dial.get("confirmSound"):
            for speak in await self.post(url):
                self.summaries.append(speak.text)
                self.languages.append(speak.get("language"))
        return self.dial[0].text

    async def pick_up_transfer(self, key=None):
        await self.post(self.dial.get("callbackUrl"), DialAction="answer")
        if "confirmKey" not in self.dial.attrib:
            return
        assert int(self.dial.get("confirmTimeout", 120)) < 60
        self.put_through = key == self.dial.get("confirmKey")
        if self.put_through:
            await self.post(self.dial.get("callbackUrl"), DialAction="connected")
        else:
            await self.put_down_transfer()

    async def put_down_transfer(self):
        await self.follow(await self.post(self.dial.get("action"), DialStatus="completed"))

    async def refuse_transfer(self):
        await self.post(self.dial.get("callbackUrl"), DialAction="hangup", CallStatus="completed")
        await self.follow(await self.post(self.dial.get("action"), DialStatus="busy"))

    async def pick_up(self, verdict=None):
        self.is_up = True
        xml = await self.post(self.order["answer_url"])
        if "machine_detection" in self.order:
            assert int(xml.find("Wait").get("length")) * 1000 > self.order["machine_detection_time"]
            if verdict:
                machine = str(verdict == "machine").lower()
                await self.post(self.order["machine_detection_url"], Machine=machine)
            xml = await self.post(xml.findtext("Redirect"))
        await self.follow(xml)

    async def report(self, status):
        await self.post(self.order["hangup_url"], CallStatus=status)


class FakePlivo(FakeCarrier):
    name, sends_digits, phone_class = "plivo", True, PlivoPhone
    variants = (({"codec": "l16/16000", "signed_streams": True}, {}, PCM_16K, PCM_16K),)

    def tables(self):
        table = {"auth_id": AUTH_ID, "auth_token": TOKEN, "api_url": f"http://{self.address}"}
        return {"carriers": {"plivo": table}}

    def signature(self, text):
        nonce = str(uuid.uuid4().int)[:20]
        signature = signature_v3.get_signature_v3(self.secret(TOKEN), text.decode(), nonce).decode()
        return {"X-Plivo-Signature-V3": signature, "X-Plivo-Signature-V3-Nonce": nonce}

    async def ring(self, to=DIALLED, caller=CALLER, query="", method="POST"):
        phone = PlivoPhone(self, caller, to)
        return phone if await phone.follow(await phone.webhook(query, method)) else None

    async def on_rest(self, request):
        assert request.headers["Authorization"] == basic(AUTH_ID, TOKEN)
        path = re.fullmatch(rf"/v1/Account/{AUTH_ID}/(Call|Request)/(?:([\w-]+)/)?", request.path)
        body = await request.json() if request.method == "POST" else {}
        if (error := self.note_rest(request, body)) is not None:
            return error
        if not path[2]:
            assert {name.replace("_", "") for name in body} <= known_to(Calls.create)
            phone = PlivoPhone(self, body["from"], body["to"])
            phone.order = body
            return web.json_response({"request_uuid": phone.request_uuid}, status=201)
        legs = {
            ("Call", p.uuid) if p.is_up else ("Request", p.request_uuid): p for p in self.phones
        }
        if (phone := legs.get(path.groups())) is None:
            return web.json_response({"error": "not found"}, status=404)
        if request.method == "DELETE":
            phone.hung_up_by_bridge = True
            return web.Response(status=204)
        assert body.keys() == {"legs", "aleg_url"} and body["legs"] == "aleg"
        phone.transfer_url = body["aleg_url"]  # fetched only once the stream has ended
        return web.json_response({"message": "call transferred"}, status=202)
