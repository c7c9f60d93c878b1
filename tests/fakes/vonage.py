"""Vonage. Its SDK checks the tokens that this signs, and the NCCOs and requests that it gets."""

import functools
import hashlib
import json
import time
import uuid

import jwt
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from vonage_jwt import verify_signature
from vonage_voice import models
from yarl import URL

from tests.fakes.carrier import CALLER, DIALLED, PCM_16K, FakeCarrier, FakePhone
from tests.support import bytes_per_ms, until

APPLICATION, SECRET = str(uuid.UUID(int=9)), "made-up-vonage-signature-secret-0123456789"


@functools.cache
def private_key():
    return rsa.generate_private_key(65537, 2048)


def private_pem():
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8)
    return private_key().private_bytes(*form, serialization.NoEncryption()).decode()


def check(model, value):
    """The SDK must write the same thing: it drops a key that it does not know."""
    named = (
        json.dumps(value).replace('"from"', '"from_"').replace('"content-type"', '"contentType"')
    )
    made = model(**json.loads(named))
    assert made.model_dump(mode="json", by_alias=True, exclude_none=True) == value


def checked(ncco):
    for action in ncco:
        check(getattr(models, action["action"].title()), action)
    return ncco


class VonagePhone(FakePhone):
    def __init__(self, carrier, caller=CALLER, to=DIALLED):
        super().__init__(carrier)
        self.uuid, self.ncco, self.dial = uuid.uuid4().hex, None, None
        self.fields = {"to": to.lstrip("+"), "from": caller.lstrip("+"), "uuid": self.uuid}
        carrier.phones.append(self)

    async def ask(self, url, method="POST", **fields):
        """Returns the NCCO, or else the HTTP status."""
        fields = self.fields | fields
        if fields.get("status") in ("human", "machine"):  # these name the call differently
            fields["call_uuid"] = fields.pop("uuid")
        query = dict(URL(url).query) if method == "GET" else {}
        body = json.dumps(query | fields, separators=(",", ":"))
        headers = self.carrier.signature(payload_hash=hashlib.sha256(body.encode()).hexdigest())
        sent = {"params": fields} if method == "GET" else {"data": body}
        request = self.carrier.http.request(
            method, self.carrier.local(url), headers=headers, **sent
        )
        async with request as response:
            return checked(await response.json()) if response.status == 200 else response.status

    async def webhook(self, query="", method="GET"):
        url = f"{self.carrier.public_url}/vonage/voice{query}"
        return await self.ask(url, method, **self.carrier.extra_fields)

    async def follow(self, ncco):
        """Returns whether that opened a stream."""
        self.ncco = ncco
        if isinstance(ncco, int) or not ncco or ncco[0]["action"] != "connect":
            return False
        action, (endpoint,) = ncco[0], ncco[0]["endpoint"]
        if endpoint["type"] != "websocket":
            self.dial, self.caller_id = action, f"+{action.get('from')}"
            return False
        self.inbound = self.outbound = ("pcm", int(endpoint["content-type"].split("=")[1]))
        headers = self.carrier.signature() if "authorization" in endpoint else {}
        url = self.carrier.local(endpoint["uri"])
        self.socket = await self.carrier.http.ws_connect(url, headers=headers)
        await self.send("connected", **{"content-type": endpoint["content-type"]})
        self.begin_stream()
        return True

    async def ask_again(self):
        connect, *rest = self.ncco
        assert connect["eventType"] == "synchronous"  # or the answer would be ignored
        leg = {"uuid": "the-sockets-leg", "to": connect["endpoint"][0]["uri"]}
        ncco = await self.ask(connect["eventUrl"][0], status="disconnected", **leg)
        while rest and not (ncco and isinstance(ncco, list)):  # with no NCCO, the flow goes on
            ncco, rest = rest, rest[1:]
            if ncco[0]["action"] == "notify":
                nameless = dict.fromkeys(self.fields, "")
                ncco = await self.ask(ncco[0]["eventUrl"][0], **nameless)
        return await self.follow(ncco)

    async def send(self, event, **fields):
        await self.socket.send_json({"event": f"websocket:{event}"} | fields)

    async def send_mark(self, name):
        await self.send("notify", payload=name)

    async def press(self, keys):
        for key in keys:
            await self.send("dtmf", digit=key, duration=180)

    async def hang_up(self):
        self.streaming = False
        await self.socket.close()

    def on_binary(self, data):
        assert len(data) == 20 * bytes_per_ms(self.outbound)
        self.play(data)

    async def on_text(self, text):
        if (command := json.loads(text)) == {"action": "clear"}:
            self.flush()
            await self.send("cleared")
        else:
            assert command == {"action": "notify", "payload": dict(command["payload"])}
            self.mark(command["payload"])

    async def transfer_event(self, status):
        return await self.ask(self.dial["eventUrl"][0], uuid="the-other-leg", status=status)

    async def transfer_target(self):
        await until(lambda: self.dial)
        assert self.dial["eventType"] == "synchronous"
        for status in ("started", "ringing"):
            assert await self.transfer_event(status) == 204  # an NCCO would end the ringing
        (endpoint,) = self.dial["endpoint"]
        return endpoint.get("uri") or f"+{endpoint['number']}"

    async def pick_up_transfer(self, key=None):
        on_answer = self.dial["endpoint"][0].get("onAnswer")
        ncco = await self.ask(on_answer["url"], "GET") if on_answer else []
        assert await self.transfer_event("answered") == 204
        for talk in (action for action in ncco if action["action"] == "talk"):
            self.summaries.append(talk["text"])
            self.languages.append(talk.get("language"))
        if ncco and ncco[-1]["action"] == "input":
            assert ncco[-1]["dtmf"]["maxDigits"] == 1
            dtmf = {"digits": key or "", "timed_out": not key}
            ncco = await self.ask(ncco[-1]["eventUrl"][0], uuid=None, dtmf=dtmf)
            if ncco != 204 and [action["action"] for action in ncco] == ["wait"]:
                await until(lambda: self.carrier.other_leg_ended)
                await self.put_down_transfer()
                return
        self.put_through = True  # no action hangs up: a leg whose NCCO has run out is joined

    async def put_down_transfer(self):
        assert await self.transfer_event("completed") == 204  # it takes no NCCO here
        await self.after_transfer()

    async def after_transfer(self):
        """Run what follows the transfer's `connect`. Returns whether that opened a stream."""
        assert [action["action"] for action in self.ncco[1:]] == ["wait", "notify"]
        return await self.follow(await self.ask(self.ncco[-1]["eventUrl"][0]))

    async def refuse_transfer(self):
        assert await self.transfer_event("completed") == 204  # events come in any order
        await self.follow(await self.transfer_event("busy"))

    async def pick_up(self, verdict=None):
        assert await self.report("answered") == 204
        ncco = await self.ask(self.order["answer_url"][0], "GET", **self.carrier.extra_fields)
        advanced = self.order.get("advanced_machine_detection")
        if advanced and verdict == "machine":
            assert (advanced["behavior"], advanced["mode"]) == ("continue", "detect_beep")
            assert await self.report("machine") == 204  # an NCCO would run during the greeting
            self.heard_the_beep = self.greeting_s < advanced["beep_timeout"]
            beep = "beep_start" if self.heard_the_beep else "beep_timeout"
            ncco = await self.ask(self.order["event_url"][0], status="machine", sub_state=beep)
        elif advanced or "machine_detection" in self.order:
            assert [action["action"] for action in ncco] == ["wait", "notify"]
            ncco = await (self.report(verdict) if verdict else self.ask(ncco[1]["eventUrl"][0]))
        await self.follow(ncco)

    async def report(self, status):
        return await self.ask(
            self.order["event_url"][0], status=status.replace("no-answer", "timeout")
        )


class FakeVonage(FakeCarrier):
    name, sends_digits, phone_class = "vonage", True, VonagePhone
    variants = (({"codec": "l16/16000", "signed_streams": True}, {}, PCM_16K, PCM_16K),)
    clock_error_s, other_leg_ended = 0, False

    def tables(self):
        table = {"signature_secret": SECRET, "api_url": f"http://{self.address}"}
        table |= {"application_id": APPLICATION, "private_key": private_pem()}
        return {"carriers": {"vonage": table}}

    def signature(self, **claims):
        claims |= {"iat": int(time.time()), "jti": str(uuid.uuid4()), "iss": "Vonage"}
        assert verify_signature(jwt.encode(claims, jwt.Key.load(SECRET, "HS256")), SECRET)
        claims["iat"] += self.clock_error_s
        token = jwt.encode(claims, jwt.Key.load(self.secret(SECRET), "HS256"))
        return {"Authorization": f"Bearer {token}"}

    async def ring(self, to=DIALLED, caller=CALLER, method="GET", query=""):
        phone = VonagePhone(self, caller, to)
        return phone if await phone.follow(await phone.webhook(query, method)) else None

    async def on_rest(self, request):
        token = request.headers["Authorization"].removeprefix("Bearer ")
        required = {"require": ["iat", "jti", "exp"]}
        key = jwt.Key.load(private_key().public_key(), "RS256")
        claims = jwt.decode(token, key, options=required)
        assert claims["application_id"] == APPLICATION
        if (error := self.note_rest(request, body := await request.json())) is not None:
            return error
        if (request.method, request.path) == ("POST", "/v1/calls"):
            check(models.CreateCallRequest, body)
            phone = VonagePhone(self, body["from"]["number"], body["to"][0]["number"])
            phone.order = body
            return web.json_response({"uuid": phone.uuid, "status": "started"}, status=201)
        leg, _, part = request.path.removeprefix("/v1/calls/").partition("/")
        if (request.method, leg, body) == ("PUT", "the-other-leg", {"action": "hangup"}):
            self.other_leg_ended = True
            return web.Response(status=204)
        if (phone := next((each for each in self.phones if each.uuid == leg), None)) is None:
            return web.json_response({"title": "Not Found"}, status=404)
        match request.method, part, body:
            case "PUT", "dtmf", {"digits": digits}:
                phone.digits += digits
            case "PUT", "", {"action": "hangup"}:
                phone.hung_up_by_bridge = True
            case "PUT", "", {"action": "transfer", "destination": {"type": "ncco", "ncco": ncco}}:
                # The socket is a leg of its own, and stays.
                await self.begin_transfer(functools.partial(phone.follow, checked(ncco)))
            case other:
                raise AssertionError(other)
        return web.Response(status=204)
