"""What the conformance stories need of a fake carrier. Fakes import nothing of the bridge."""

import asyncio
import base64
import contextlib
import inspect
from collections import deque

import aiohttp
from aiohttp import web

from tests.support import MULAW, bytes_per_ms, encode, http_server

CALLER, DIALLED = "+12025550101", "+12025550102"
PCM_8K, PCM_16K, PCM_24K = ("pcm", 8000), ("pcm", 16000), ("pcm", 24000)


def basic(username, password):
    return "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()


def known_to(function):
    """The XML attributes or fields that an SDK's function takes, in lower case."""
    return {name.replace("_", "").lower() for name in inspect.signature(function).parameters}


class FakeCarrier:
    """Rings the bridge and serves the REST API. What the real one refuses is a complaint."""

    name = ""
    # What the stories may expect of it.
    has_rest = has_flush = has_marks = flushes_promptly = names_the_caller = True
    sends_digits = False
    call_is_gone = (404, None)  # the REST error for that
    # Its other audio: changes to its table, options for `ring`, and the format in and out.
    variants = ()

    def __init__(self):
        self.phones, self.complaints, self.tasks = [], [], []
        self.rest_requests = []
        self.rest_errors = []  # (HTTP status, the carrier's code), used up one a request
        self.stalls = False  # set it to accept a transfer, and begin it only on `stalled.pop()`
        self.stalled = []
        self.extra_fields = {}  # for the webhook that announces a call
        self.forges = False  # set it to ring with the wrong credentials

    def secret(self, real):
        return real[::-1] if self.forges else real

    def note_rest(self, request, body):
        """Records a request, and returns the error that it is to get, if any."""
        self.rest_requests.append((request.path, body))
        if not self.rest_errors:
            return None
        status, code = self.rest_errors.pop(0)
        return web.json_response(self.error_body(code), status=status)

    async def begin_transfer(self, begin):
        if self.stalls:
            self.stalled.append(begin)
        else:
            await begin()

    def error_body(self, code):
        return {"code": code, "message": f"About {CALLER}"}

    def tables(self):
        """The config tables that turn this carrier on."""
        raise NotImplementedError

    async def ring(self, to=DIALLED, caller=CALLER, **options):
        """A phone whose stream has started, or None if the bridge turned it away."""
        raise NotImplementedError

    async def on_rest(self, request):
        raise NotImplementedError

    def point_at(self, service, public_url):
        self.local_url, self.public_url = service.local_url, public_url

    def local(self, url):
        public = self.public_url.removeprefix("https")
        assert url.startswith((f"https{public}/", f"wss{public}/")), url
        return self.local_url + url.partition(public)[2]

    def spawn(self, work):
        self.tasks.append(asyncio.create_task(work))

    @contextlib.asynccontextmanager
    async def running(self):
        async def rest(request):
            try:
                return await self.on_rest(request)
            except AssertionError as error:
                self.complaints.append(repr(error))
                raise

        async with http_server(rest) as self.address, aiohttp.ClientSession() as self.http:
            yield self
            for task in self.tasks:
                task.cancel()
            for error in await asyncio.gather(*self.tasks, return_exceptions=True):
                if isinstance(error, Exception) and not isinstance(error, ConnectionError):
                    self.complaints.append(repr(error))


class FakePhone:
    """One phone leg. It sends a frame every 20 ms, and plays in real time what it is sent."""

    inbound = outbound = MULAW
    frame_ms = 20
    greeting_s = 10  # how long a machine that picks up talks before its beep; nobody waits for it
    heard_the_beep = False  # the carrier has, so the stream begins after it

    def __init__(self, carrier):
        self.carrier = carrier
        self.received = bytearray()  # everything that the bridge sent
        self.played = bytearray()  # the same, less what a flush discarded
        self.flushes = 0
        self.streaming = self.hung_up_by_bridge = False
        self.sends_frames = self.returns_marks = True
        self.digits = ""  # that the bridge pressed
        self.summaries = []  # spoken to whoever picked up a transfer
        self.caller_id = None  # what the destination of a transfer or an overflow sees
        self.put_through = False  # to that destination
        self.languages = []  # of the summaries
        self.socket = None
        self._to_say = bytearray()
        self._marks = deque()
        self._plays_until = 0
        self._now = asyncio.get_running_loop().time

    @property
    def played_ms(self):
        """How much has sounded so far."""
        waiting_ms = max(0, self._plays_until - self._now()) * 1000
        return len(self.played) / bytes_per_ms(self.outbound) - waiting_ms

    @property
    def has_said_it(self):
        return not self._to_say

    def say(self, audio):
        self._to_say += audio

    def fall_silent(self):
        self._to_say = self._to_say[:0]

    def play(self, audio):
        self.received += audio
        self.played += audio
        duration_s = len(audio) / bytes_per_ms(self.outbound) / 1000
        self._plays_until = max(self._plays_until, self._now()) + duration_s

    def mark(self, name):
        if self.returns_marks:
            self._marks.append((self._plays_until, name))

    def flush(self):
        """Returns the marks that were waiting."""
        del self.played[int(round(self.played_ms) * bytes_per_ms(self.outbound)) :]
        self.flushes, self._plays_until = self.flushes + 1, 0
        names, self._marks = [name for _, name in self._marks], deque()
        return names

    async def tick(self):
        silence = encode(bytes(self.inbound[1] * self.frame_ms // 500), self.inbound)
        due_at, socket = self._now(), self.socket
        while self.streaming and self.socket is socket:
            if self.sends_frames:
                frame = bytes(self._to_say[: len(silence)])
                del self._to_say[: len(silence)]
                await self.send_audio(frame + silence[len(frame) :])
            while self._marks and self._marks[0][0] <= self._now():
                await self.send_mark(self._marks.popleft()[1])
            due_at += self.frame_ms / 1000
            await asyncio.sleep(due_at - self._now())

    def begin_stream(self, listen=True):
        self.streaming = True
        self.carrier.spawn(self.tick())
        if listen:
            self.carrier.spawn(self._listen(self.socket))

    async def _listen(self, socket):
        async for message in socket:
            with contextlib.suppress(ConnectionError):
                if message.type is aiohttp.WSMsgType.BINARY:
                    self.on_binary(message.data)
                else:
                    await self.on_text(message.data)
        if self.socket is socket:
            self.streaming = False
            await self.on_stream_closed()

    def on_binary(self, data):
        raise AssertionError("a binary frame")

    async def on_text(self, text):
        raise NotImplementedError

    async def on_stream_closed(self):
        pass

    def reset_stream(self):
        self.streaming = False
        self.socket._conn.transport.abort()

    async def ask_again(self):
        """Do what follows the end of a stream. Returns whether that opened another."""
        raise NotImplementedError

    async def send_junk(self):
        """Messages that mean nothing. Returns how many."""
        junk = ["", "{", "[]", "null", '{"event":7}', '{"event":"new"}', '{"event":"media"}']
        junk += ['{"event":"media","media":{"payload":"*"}}', '{"a":' * 5000]
        for text in junk:
            await self.socket.send_str(text)
        return len(junk)

    async def transfer_target(self):
        """Waits for a transfer to ring, and returns whom."""
        raise NotImplementedError

    async def pick_up_transfer(self, key=None):
        """The destination answers, and presses that key if it is asked for one."""
        raise NotImplementedError

    async def put_down_transfer(self):
        """Whoever picked up hangs up again."""
        raise NotImplementedError

    async def refuse_transfer(self):
        """The destination is busy."""
        raise NotImplementedError

    async def pick_up(self, verdict=None):
        """Answer a call that the bridge placed, as a "human" or "machine" if it asked."""
        raise NotImplementedError

    async def report(self, status):
        """The end of a call that the bridge placed: "busy" or "no-answer"."""
        raise NotImplementedError

    async def send_audio(self, frame):
        await self.socket.send_bytes(frame)

    async def send_mark(self, name):
        raise NotImplementedError

    async def press(self, keys):
        raise NotImplementedError

    async def hang_up(self):
        raise NotImplementedError
