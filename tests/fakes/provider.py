"""What the conformance stories need of a fake provider. Fakes import nothing of the bridge."""

import asyncio
import contextlib
import json

from aiohttp import WSMsgType, web

from tests.support import bytes_per_ms, http_server, tone, until

KEY = "made-up-model-key"


class FakeProvider:
    """Listens on loopback. Whatever the real service would refuse goes into `complaints`."""

    session_class = None
    # What the stories may expect of it.
    takes_g711 = takes_text = takes_tools = takes_manual_turns = takes_history = True
    truncates = reports_usage = signals_barge_in = sends_late_audio = True

    def __init__(self):
        self.sessions, self.complaints = [], []
        self.refusal = None  # an HTTP status for every handshake
        self.refusal_headers = {}
        self.may_get_ready = asyncio.Event()  # clear it to make sessions slow to open
        self.may_get_ready.set()

    def table(self):
        """The `model` table of a config that reaches this fake."""
        raise NotImplementedError

    def check_request(self, request):
        """Assert what the real service demands of the upgrade request."""
        raise NotImplementedError

    @contextlib.asynccontextmanager
    async def running(self, tls=None):
        async with http_server(self.handle, tls) as self.address:
            yield self

    async def session(self, number=0):
        await until(lambda: len(self.sessions) > number and self.sessions[number].ready)
        return self.sessions[number]

    async def handle(self, request):
        if self.refusal:
            return web.Response(status=self.refusal, headers=self.refusal_headers)
        socket = web.WebSocketResponse(max_msg_size=16 << 20)
        await socket.prepare(request)
        session = self.session_class(self, socket, request)
        self.sessions.append(session)
        try:
            self.check_request(request)
            await session.on_open()
            async for message in socket:
                if message.type is WSMsgType.TEXT:
                    await session.on_json(json.loads(message.data))
                elif message.type is WSMsgType.BINARY:
                    await session.on_binary(message.data)
        except ConnectionError:
            pass
        except Exception as error:
            self.complaints.append(repr(error))
        finally:
            session.closed = True
        return socket


class FakeSession:
    """A subclass decodes the wire into these records, and encodes the actions below."""

    def __init__(self, provider, socket, request):
        self.provider, self.socket, self.request = provider, socket, request
        self.ready = self.closed = False
        self.input_format = self.output_format = ("pcm", 24000)
        self.instructions, self.tool_names, self.manual_turns = "", [], False
        self.heard = bytearray()  # in `input_format`
        self.texts = []  # every text turn, history included, as ("user" or "assistant", text)
        self.responses_due = 0  # how many the bridge has caused, in whatever way
        self.committed_ms = []  # the length of each manual turn
        self.truncations = []  # (reply id, milliseconds)
        self.tool_results = []  # (call id, output as a JSON value)

    @property
    def heard_ms(self):
        return len(self.heard) / bytes_per_ms(self.input_format)

    async def on_open(self):
        pass

    async def on_json(self, message):
        raise NotImplementedError

    async def on_binary(self, data):
        raise AssertionError("a binary frame")

    async def send(self, message):
        await self.socket.send_json(message)

    async def speak(self, duration_ms, text="Hello there.", pitch_hz=500):
        """One whole response, far faster than real time. Returns the reply's id."""
        reply_id = await self.begin_reply()
        await self.send_tone(duration_ms, pitch_hz)
        await self.end_reply(text)
        return reply_id

    async def send_tone(self, duration_ms, pitch_hz=500):
        audio = tone(pitch_hz, duration_ms, self.output_format)
        size = int(100 * bytes_per_ms(self.output_format))
        for at in range(0, len(audio), size):
            await self.send_audio(audio[at : at + size])

    def drop(self):
        self.request.transport.abort()

    async def begin_reply(self):
        raise NotImplementedError

    async def send_audio(self, audio):
        raise NotImplementedError

    async def end_reply(self, text, cancelled=False):
        """With its transcript, and with usage of 30 audio tokens out or some billed seconds."""
        raise NotImplementedError

    async def hear_speech(self):
        """Signal a barge-in."""
        raise NotImplementedError

    async def end_turn(self, text):
        """The caller's turn is over, and this is its transcript."""
        raise NotImplementedError

    async def call_tools(self, *calls):
        """One response that holds these calls, each (call id, name, arguments)."""
        raise NotImplementedError
