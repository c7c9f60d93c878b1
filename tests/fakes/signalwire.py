"""SignalWire: Twilio's protocol with fewer fields. Its own SDK checks what this signs."""

import re
import uuid
from urllib.parse import urlencode

from signalwire.core.security.webhook_validator import validate_webhook_signature
from twilio.request_validator import RequestValidator

from tests.fakes.carrier import PCM_16K, PCM_24K, basic
from tests.fakes.twilio import FakeTwilio, TwilioPhone
from tests.support import MULAW

PROJECT, API_TOKEN, SIGNING_KEY = str(uuid.UUID(int=7)), "made-up-api-token", "made-up-signing-key"
CODECS = {"PCMU@8000h": MULAW, "L16@16000h": PCM_16K, "L16@24000h": PCM_24K}


class SignalWirePhone(TwilioPhone):
    async def open(self):
        self.inbound = self.outbound = CODECS[self.twiml.find("Connect/Stream").get("codec")]
        await super().open()

    async def send(self, event, body):
        message = {"event": event} | ({} if event == "stop" else {event: body})
        message |= {} if event == "mark" else {"sequenceNumber": str(next(self._sequence))}
        message |= {"streamSid": self.stream_sid} if event in ("mark", "dtmf") else {}
        await self.socket.send_json(message)

    async def on_command(self, kind, event):
        if kind == "dtmf":
            assert len(event["dtmf"]["digit"]) == 1
            self.digits += event["dtmf"]["digit"]
        else:
            await super().on_command(kind, event)


class FakeSignalWire(FakeTwilio):
    name, account, phone_class = "signalwire", PROJECT, SignalWirePhone
    sends_digits, call_is_gone = True, (404, 20404)
    variants = (({"codec": "l16/24000"}, {}, PCM_24K, PCM_24K),)

    def tables(self):
        table = {"signing_key": SIGNING_KEY, "project_id": PROJECT, "api_token": API_TOKEN}
        return {"carriers": {"signalwire": table | {"api_url": f"http://{self.address}"}}}

    def new_sid(self):
        return str(uuid.uuid4())

    def signature(self, url, form):
        if url.startswith("wss:"):
            return {}
        key = self.secret(SIGNING_KEY)
        signature = RequestValidator(key).compute_signature(url, form)
        assert validate_webhook_signature(key, signature, url, urlencode(form))
        return {"X-SignalWire-Signature": signature}

    async def read_rest(self, request):
        assert request.headers["Authorization"] == basic(PROJECT, API_TOKEN)
        calls = f"/api/laml/2010-04-01/Accounts/{PROJECT}/Calls"
        return re.fullmatch(rf"{calls}(?:/([\w-]+))?", request.path)[1], dict(await request.post())

    async def new_document(self, phone, body):
        assert body.keys() <= {"Url", "Method"}  # it takes no inline XML
        return await phone.post(body["Url"])
