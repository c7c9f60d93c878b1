"""Twilio: webhooks signed by its own SDK, a strict media stream, and the REST API."""

import asyncio
import base64
import itertools
import json
import uuid
from xml.etree import ElementTree

from aiohttp import WSMsgType, web
from twilio.request_validator import RequestValidator

from tests.fakes.carrier import CALLER, DIALLED, FakeCarrier, FakePhone
from tests.support import ALAW, MULAW

ACCOUNT, TOKEN = "AC" + "1" * 32, "made-up-twilio-auth-token"


class TwilioPhone(FakePhone):
    def __init__(self, carrier, caller=CALLER, to=DIALLED, audio_format=MULAW):
        super().__init__(carrier)
        self.inbound = self.outbound = audio_format
        self.sid = f"CA{uuid.uuid4().hex}"
        self.fields = {"AccountSid": ACCOUNT, "CallSid": self.sid, "From": caller, "To": to}
        self.twiml = self.socket = self.dial = None
        self.summaries = []
        self._sequence = itertools.count(1)
        carrier.phones.append(self)

    async def post(self, url, **fields):
        """A signed webhook. Returns the TwiML, or else the HTTP status."""
        form = self.fields | {"CallStatus": "in-progress"} | fields
        headers = {"X-Twilio-Signature": RequestValidator(TOKEN).compute_signature(url, form)}
        async with self.carrier.http.post(self.carrier.local(url), data=form, headers=headers) as r:
            if r.status != 200:
                return r.status
            assert r.content_type == "text/xml"
            return ElementTree.fromstring(await r.text())

    async def webhook(self, query=""):
        url = f"{self.carrier.public_url}/twilio/voice{query}"
        self.twiml = await self.post(url, CallStatus="ringing")
        return self.twiml

    async def open(self):
        url = self.twiml.find("Connect/Stream").get("url")
        assert url.startswith("wss://") and "?" not in url
        self.socket = await self.carrier.http.ws_connect(self.carrier.local(url))
        self.stream_sid = f"MZ{uuid.uuid4().hex}"
        await self.socket.send_json({"event": "connected", "protocol": "Call", "version": "1.0.0"})

    async def start(self, listen=True, **changes):
        encoding = {MULAW: "audio/x-mulaw", ALAW: "audio/x-alaw"}[self.inbound]
        start = {"accountSid": ACCOUNT, "streamSid": self.stream_sid, "callSid": self.sid}
        start["mediaFormat"] = {"encoding": encoding, "sampleRate": 8000, "channels": 1}
        await self.send("start", start | {"tracks": ["inbound"], "customParameters": {}} | changes)
        self.streaming = True
        self.carrier.spawn(self.tick())
        if listen:
            self.carrier.spawn(self._listen(self.socket))

    async def follow(self, twiml):
        """Do as a TwiML document says. Returns whether that opened a stream."""
        self.twiml = twiml
        if twiml.find("Connect/Stream") is None:
            return False
        await self.open()
        await self.start()
        return True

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

    async def _listen(self, socket):
        async for message in socket:
            assert message.type is WSMsgType.TEXT
            event = json.loads(message.data)
            kind = event.pop("event")
            assert event.pop("streamSid") == self.stream_sid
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
        self.streaming = False

    async def redirect(self, twiml):
        self.dial = twiml.find("Dial")
        await asyncio.sleep(0)
        await self.hang_up()  # the stream only: the leg goes on to the new TwiML

    async def pick_up_transfer(self):
        whisper = await self.post(self.dial[0].get("url"), CallSid=f"CA{uuid.uuid4().hex}")
        self.summaries += [say.text for say in whisper.iter("Say")]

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
    def __init__(self):
        super().__init__()
        self.rest_requests = []
        self.rest_errors = []  # (HTTP status, Twilio's code), used up one a request

    def tables(self):
        table = {"account_sid": ACCOUNT, "auth_token": TOKEN, "api_url": f"http://{self.address}"}
        return {"carriers": {"twilio": table}}

    async def ring(self, to=DIALLED, caller=CALLER, query="", **options):
        phone = TwilioPhone(self, caller, to, **options)
        return phone if await phone.follow(await phone.webhook(query)) else None

    async def on_rest(self, request):
        login = base64.b64encode(f"{ACCOUNT}:{TOKEN}".encode()).decode()
        assert (request.method, request.headers["Authorization"]) == ("POST", f"Basic {login}")
        assert request.content_type == "application/x-www-form-urlencoded"
        path, form = (
            request.path.removeprefix(f"/2010-04-01/Accounts/{ACCOUNT}/"),
            await request.post(),
        )
        self.rest_requests.append((request.path, dict(form)))
        if self.rest_errors:
            status, code = self.rest_errors.pop(0)
            return web.json_response({"code": code, "message": f"About {CALLER}"}, status=status)
        if path == "Calls.json":
            assert {"To", "From", "Url"} <= form.keys() and int(form["Timeout"]) <= 600
            phone = TwilioPhone(self, form["From"], form["To"])
            phone.order = dict(form)
            return web.json_response({"sid": phone.sid}, status=201)
        phone = next((each for each in self.phones if path == f"Calls/{each.sid}.json"), None)
        if phone is None:
            return web.json_response({"code": 20404}, status=404)
        if "Twiml" in form:
            assert form.keys() == {"Twiml"} and len(form["Twiml"]) <= 4000
            self.spawn(phone.redirect(ElementTree.fromstring(form["Twiml"])))
        else:
            assert dict(form) == {"Status": "completed"}
            phone.hung_up_by_bridge = True
        return web.json_response({"sid": phone.sid})
