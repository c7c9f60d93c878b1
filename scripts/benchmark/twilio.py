"""A carrier's end of a call: what every line shares, and Twilio. `Side` makes the messages."""

import uuid
from functools import cache, cached_property
from types import SimpleNamespace
from urllib.parse import urlsplit

import picows

from bridge import carriers
from bridge.testing.link import Target
from bridge.testing.sides import side_class
from bridge.testing.sides.twiml import MADE_UP_ACCOUNT as ACCOUNT
from bridge.testing.sides.twiml import twilio_signature

from .sockets import Socket
from .sound import MULAW

PUBLIC_URL = "https://bridge.test"  # only ever signed; every connection goes to 127.0.0.1
SECRET = "0123456789abcdef" * 2
DIALLED = "+15555550199"


class Line(Socket):
    """A subclass has its carrier's `name` and config `table`."""

    format = MULAW
    chunk_s = 0  # how much of its audio a line cannot cut short

    def __init__(self, phone):
        self.phone = phone
        self.call_id, self.caller, self.to = uuid.uuid4().hex, f"+1555{phone.number:07}", DIALLED

    @classmethod
    def tables(cls, bridge):
        has_api = "api_url" in cls.settings().known_keys()
        return {
            "carriers": {cls.name: cls.table | ({"api_url": bridge.rest_url} if has_api else {})}
        }

    @classmethod
    @cache
    def settings(cls):
        return carriers.settings_class(cls.name).model_validate(cls.table)

    @cached_property
    def side(self):
        phone, call_id = self.phone, uuid.UUID(self.call_id)
        earpiece = SimpleNamespace(play=phone.play, mark=phone.mark, flush=phone.clear)
        target = Target("", PUBLIC_URL, self.settings(), self.caller, self.to, call_id)
        return side_class(self.name)(target, earpiece)

    async def dial(self, bridge, to=DIALLED):
        """Post the webhook, then open the stream that it names. Returns whether there was one."""
        if stream := await self.webhook(bridge, to):
            url = urlsplit(stream.url)._replace(scheme="ws", netloc=f"127.0.0.1:{bridge.port}")
            await picows.ws_connect(lambda: self, url.geturl(), extra_headers=stream.headers)
            self.start()
        return bool(stream)

    async def webhook(self, bridge, to=DIALLED):
        self.to, answer = to, ""
        if request := self.side.webhook():
            path = urlsplit(request.url).path
            answer = await bridge.post(path, data=request.body, headers=request.headers)
        return self.side.stream(answer)

    def start(self, *stream_id):
        self.frame_type = picows.WSMsgType["BINARY" if self.side.has_binary_audio else "TEXT"]
        self.send_all(self.side.start(*stream_id))

    def send_frame(self, frame):
        self.socket.send(self.frame_type, self.side.audio(frame))

    def send_mark(self, name):
        self.send_text(self.side.mark(name))

    def hang_up(self):
        self.send_all(self.side.stop())

    def send_all(self, messages):
        for message in messages:
            self.send_text(message)

    def on_binary(self, audio):
        self.phone.play(audio)

    def on_json(self, message):
        if replies := self.side.obey(message):
            self.send_all(replies)


def signed(url, form):
    return twilio_signature(SECRET, url, form)


class Twilio(Line):
    name, table = "twilio", {"account_sid": ACCOUNT, "auth_token": SECRET}
