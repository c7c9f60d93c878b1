"""A carrier's side of a call: what every line shares, and Twilio."""

import hmac
import uuid
from binascii import a2b_base64
from urllib.parse import urlsplit
from xml.etree import ElementTree

import picows

from .sockets import Socket, base64
from .sound import MULAW

PUBLIC_URL = "https://bridge.test"  # only ever signed; every connection goes to 127.0.0.1
ACCOUNT, SECRET = "AC" + "0" * 32, "0123456789abcdef" * 2
DIALLED = "+15555550199"


class Line(Socket):
    format = MULAW
    chunk_s = 0  # how much of its audio a line cannot cut short

    def __init__(self, phone):
        self.phone = phone
        self.call_id, self.caller = uuid.uuid4().hex, f"+1555{phone.number:07}"
        self.sequence = self.chunks = 0

    async def open_stream(self, bridge, url, headers=()):
        local = f"ws://127.0.0.1:{bridge.port}{urlsplit(url).path}"
        await picows.ws_connect(lambda: self, local, extra_headers=dict(headers))


def signed(url, form):
    text = url + "".join(key + value for key, value in sorted(form.items()))
    return {
        "X-Twilio-Signature": base64(hmac.digest(SECRET.encode(), text.encode(), "sha1")).decode()
    }


class Twilio(Line):
    name = "twilio"

    @staticmethod
    def tables(bridge):
        table = {"account_sid": ACCOUNT, "auth_token": SECRET, "api_url": bridge.rest_url}
        return {"carriers": {"twilio": table}}

    async def dial(self, bridge, to=DIALLED):
        """Post the webhook, then open the stream that it names. Returns whether there was one."""
        if url := await self.webhook(bridge, to):
            await self.open_stream(bridge, url, signed(url, {}))
            self.start()
        return bool(url)

    async def webhook(self, bridge, to=DIALLED):
        form = {"AccountSid": ACCOUNT, "CallSid": f"CA{self.call_id}", "CallStatus": "ringing"}
        form |= {"From": self.caller, "To": to, "Direction": "inbound"}
        path = f"/{self.name}/voice"
        answer = await bridge.post(path, **self.sign(PUBLIC_URL + path, form))
        self.stream = ElementTree.fromstring(answer.strip()).find(".//Stream")
        return None if self.stream is None else self.stream.get("url") or self.stream.text

    def sign(self, url, form):
        return {"data": form, "headers": signed(url, form)}

    def start(self, sid=None):
        self.sid = sid or f"MZ{self.call_id}"
        self.template = (
            b'{"event":"media","sequenceNumber":"%d","media":{"track":"inbound","chunk":"%d",'
            b'"timestamp":"%d","payload":"%b"},"streamSid":"' + self.sid.encode() + b'"}'
        )
        self.send({"event": "connected", "protocol": "Call", "version": "1.0.0"})
        start = {"accountSid": ACCOUNT, "streamSid": self.sid, "callSid": f"CA{self.call_id}"}
        media = {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1}
        custom = {each.get("name"): each.get("value") for each in self.stream.iter("Parameter")}
        details = {"tracks": ["inbound"], "mediaFormat": media, "customParameters": custom}
        self.say("start", start | details)

    def say(self, event, body):
        self.sequence += 1
        head = {"event": event, "sequenceNumber": str(self.sequence), "streamSid": self.sid}
        self.send(head | {event: body})

    def send_frame(self, frame):
        self.sequence += 1
        self.chunks += 1
        self.send_text(
            self.template % (self.sequence, self.chunks, self.chunks * 20, base64(frame))
        )

    def send_mark(self, name):
        self.say("mark", {"name": name})

    def hang_up(self):
        self.say("stop", {"accountSid": ACCOUNT, "callSid": f"CA{self.call_id}"})

    def on_json(self, message):
        kind = message.get("event")
        if kind == "media":
            self.phone.play(a2b_base64(message["media"]["payload"]))
        elif kind == "mark":
            self.phone.mark(message["mark"]["name"])
        elif kind == "clear":
            for name in self.phone.clear():
                self.send_mark(name)
