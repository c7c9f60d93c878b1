"""Twilio: webhooks signed by its own SDK, a strict media stream, and the REST API."""

import base64
import itertools
import json
import re
import uuid
from urllib.parse import urlencode
from xml.etree import ElementTree

from aiohttp import web
from twilio.request_validator import RequestValidator
from twilio.twiml import voice_response
from yarl import URL

from tests.fakes.carrier import CALLER, DIALLED, FakeCarrier, FakePhone, basic, known_to
from tests.support import ALAW, MULAW, until

ACCOUNT, TOKEN = "AC" + "1" * 32, "made-up-twilio-auth-token"
WITHHELD = "+266696687"  # ANONYMOUS, on a keypad


class TwilioPhone(FakePhone):
    screening_verbs = ("Say", "Gather", "Hangup")

    def __init__(self, carrier, caller=CALLER, to=DIALLED, audio_format=MULAW):
        super().__init__(carrier)
        self.inbound = self.outbound = audio_format
        self.sid = carrier.new_sid()
        self.fields = {"AccountSid": carrier.account, "CallSid": self.sid, "From": caller, "To": to}
        self.twiml = self.dial = None
        self._sequence = itertools.count(1)
        carrier.phones.append(self)

    async def post(self, url, method="POST", **fields):
        """A signed webhook. Returns the TwiML, or else the HTTP status."""
        form = self.fields | {"CallStatus": "in-progress"} | fields
        if method == "GET":
            url, form = f"{url}{'&' if '?' in url else '?'}{urlencode(form)}", {}
        headers, local = (
            self.carrier.signature(url, form),
            URL(self.carrier.local(url), encoded=True),
        )
        async with self.carrier.http.request(
            method, local, data=form or None, headers=headers
        ) as r:
            if r.status != 200:
                return r.status
            assert r.content_type == "text/xml"
            return ElementTree.fromstring(await r.text())

    def check_attributes(self, element):
        known = known_to(getattr(voice_response.VoiceResponse, element.tag.lower()))
        assert {name.lower() for name in element.attrib} <= known

    def language_of(self, say):
        return say.get("language")

    def begin_dial(self, dial):
        self.check_attributes(dial)
        self.dial, self.caller_id = dial, dial.get("callerId", self.fields["From"])
        is_number = re.fullmatch(r"\+\d+", self.caller_id) and self.caller_id != WITHHELD
        assert is_number or dial[0].tag == "Sip", "13214: invalid callerId"

    async def webhook(self, query="", method="POST"):
        url = f"{self.carrier.public_url}/{self.carrier.name}/voice{query}"
        self.twiml = await self.post(url, method, CallStatus="ringing", **self.carrier.extra_fields)
        return self.twiml

    async def open(self):
        url = self.twiml.find("Connect/Stream").get("url")
        assert url.startswith("wss://") and "?" not in url
        headers = self.carrier.signature(url, {})
        self.socket = await self.carrier.http.ws_connect(self.carrier.local(url), headers=headers)
        self.stream_sid = f"MZ{uuid.uuid4().hex}"
        await self.socket.send_json({"event": "connected", "protocol": "Call", "version": "1.0.0"})

    def start_body(self):
        encoding = {"mulaw": "audio/x-mulaw", "alaw": "audio/x-alaw", "pcm": "audio/x-L16"}
        audio = {"encoding": encoding[self.inbound[0]], "sampleRate": self.inbound[1]}
        ids = {
            "accountSid": self.carrier.account,
            "streamSid": self.stream_sid,
            "callSid": self.sid,
        }
        return ids | {"mediaFormat": audio | {"channels": 1}, "tracks": ["inbound"]}

    async def start(self, listen=True, **changes):
        await self.send("start", self.start_body() | changes)
        self.begin_stream(listen)

    async def follow(self, twiml):
        """Do as a TwiML document says. Returns whether that opened a stream."""
        self.twiml = twiml
        if not isinstance(twiml, int) and (dial := twiml.find("Dial")) is not None:
            self.begin_dial(dial)
        if isinstance(twiml, int) or twiml.find("Connect/Stream") is None:
            return False
        await self.open()
        await self.start()
        return True

    async def ask_again(self):
        assert [verb.tag for verb in self.twiml] == ["Connect", "Redirect"]
        return await self.follow(await self.post(self.twiml[1].text, self.twiml[1].get("method")))

    async def send(self, event, body):
        head = {"event": event, "sequenceNumber": str(next(self._sequence))}
        await self.socket.send_json(head | {"streamSid": self.stream_sid, event: body})

    async def send_audio(self, frame):
        media = {"track": "inbound", "chunk": "1", "timestamp": "20"}
        await self.send("media", media | {"payload": base64.b64encode(frame).decode()})

    async def send_mark(self, name):
        await self.send("mark", {"name": name})

    async def press(self, keys):
        for key in keys:
            await self.send("dtmf", {"track": "inbound_track", "digit": key})

    async def hang_up(self):
        self.streaming = False
        await self.send("stop", {"accountSid": ACCOUNT, "callSid": self.sid})
        await self.socket.close()

    async def on_text(self, text):
        event = json.loads(text)
        assert event.pop("streamSid") == self.stream_sid
        await self.on_command(event.pop("event"), event)

    async def on_command(self, kind, event):
        if kind == "clear":
            assert not event
            for name in self.flush():
                await self.send_mark(name)
        elif kind == "mark":
            assert event == {"mark": {"name": str(event["mark"]["name"])}}
            self.mark(event["mark"]["name"])
        else:
            assert event == {kind: {"payload": event["media"]["payload"]}}
            self.play(base64.b64decode(event["media"]["payload"], validate=True))

    async def redirect(self, twiml):
        self.begin_dial(twiml.find("Dial"))
        assert self.dial[0].get("statusCallbackEvent") == "initiated"
        progress = self.dial[0].get("statusCallback")
        assert await self.post(progress, CallSid="another", CallStatus="initiated") == 204
        await self.hang_up()  # the stream only: the leg goes on to the new TwiML

    async def transfer_target(self):
        await until(lambda: self.dial is not None and self.socket.closed)
        assert 5 <= int(self.dial.get("timeout")) <= 120
        return self.dial[0].text

    async def put_down_transfer(self):
        bridged = {"DialBridged": "false"} if self.carrier.name == "twilio" else {}
        await self.end_transfer("completed", **bridged)

    async def refuse_transfer(self):
        await self.end_transfer("busy")

    async def pick_up(self, verdict=None):
        assert bool(self.order.get("MachineDetection")) == bool(verdict)
        await self.answer(**{"AnsweredBy": self.answered_by(verdict)} if verdict else {})

    def answered_by(self, verdict):
        if verdict != "machine":
            return verdict
        if self.order["MachineDetection"] == "Enable":
            return "machine_start"
        assert self.order["MachineDetection"] == "DetectMessageEnd"
        self.heard_the_beep = self.greeting_s < self.detection_timeout_s()
        return "machine_end_beep" if self.heard_the_beep else "machine_end_other"

    def detection_timeout_s(self):
        timeout_s = int(self.order.get("MachineDetectionTimeout", 30))
        assert 3 <= timeout_s <= 59
        return timeout_s

    async def pick_up_transfer(self, key=None):
        self.put_through = await self.screen(self.dial[0].get("url"), key)
        if not self.put_through:
            await self.put_down_transfer()

    async def screen(self, url, key, **fields):
        """Runs a document on the destination's leg. Returns whether that leg is still up."""
        for verb in await self.post(url, CallSid="the-other-leg", **fields):
            assert verb.tag in self.screening_verbs
            self.check_attributes(verb)
            self.summaries += [say.text for say in verb.iter("Say")]
            self.languages += [self.language_of(say) for say in verb.iter("Say")]
            if verb.tag == "Gather" and key:
                assert verb.get("numDigits") == "1"
                return await self.screen(verb.get("action", url), None, Digits=key)
            if verb.tag == "Hangup":
                return False
        return True

    async def end_transfer(self, status, **fields):
        return await self.follow(
            await self.post(self.dial.get("action"), DialCallStatus=status, **fields)
        )

    async def answer(self, **fields):
        """For a call that the bridge placed."""
        return await self.follow(await self.post(self.order["Url"], **fields))

    async def report(self, status):
        await self.post(self.order["StatusCallback"], CallStatus=status)


class FakeTwilio(FakeCarrier):
    name, account, phone_class = "twilio", ACCOUNT, TwilioPhone
    call_is_gone = (400, 21220)
    variants = (({"signed_streams": True}, {"audio_format": ALAW}, ALAW, ALAW),)

    def tables(self):
        table = {"account_sid": ACCOUNT, "auth_token": TOKEN, "api_url": f"http://{self.address}"}
        return {"carriers": {"twilio": table}}

    def new_sid(self):
        return f"CA{uuid.uuid4().hex}"

    def signature(self, url, form):
        signer = RequestValidator(self.secret(TOKEN))
        return {"X-Twilio-Signature": signer.compute_signature(url, form)}

    async def ring(self, to=DIALLED, caller=CALLER, query="", method="POST", **options):
        phone = self.phone_class(self, caller, to, **options)
        return phone if await phone.follow(await phone.webhook(query, method)) else None

    async def read_rest(self, request):
        """Checks a request, and returns the id of the call that it names, if any, and its body."""
        assert request.headers["Authorization"] == basic(ACCOUNT, TOKEN)
        assert request.content_type == "application/x-www-form-urlencoded"
        path = re.fullmatch(rf"/2010-04-01/Accounts/{ACCOUNT}/Calls(?:/(\w+))?\.json", request.path)
        return path[1], dict(await request.post())

    async def on_rest(self, request):
        assert request.method == "POST"
        sid, body = await self.read_rest(request)
        if (error := self.note_rest(request, body)) is not None:
            return error
        if sid is None:
            assert {"To", "From", "Url"} <= body.keys() and int(body["Timeout"]) <= 600
            phone = self.phone_class(self, body["From"], body["To"])
            phone.order = body
            return self.created(phone)
        phone = next((each for each in self.phones if each.sid == sid), None)
        if phone is None:
            return web.json_response(self.error_body(20404), status=404)
        if body == {"Status": "completed"}:
            phone.hung_up_by_bridge = True
        else:
            await self.begin_transfer(lambda: self.redirect(phone, body))
        return web.json_response({"sid": phone.sid})

    async def redirect(self, phone, body):
        self.spawn(phone.redirect(await self.new_document(phone, body)))

    def created(self, phone):
        return web.json_response({"sid": phone.sid}, status=201)

    async def new_document(self, phone, body):
        assert body.keys() == {"Twiml"} and len(body["Twiml"]) <= 4000
        return ElementTree.fromstring(body["Twiml"])
