"""What the conformance stories need of a fake carrier. Fakes import nothing of the bridge."""

import asyncio
import contextlib
from collections import deque

import aiohttp

from tests.support import MULAW, bytes_per_ms, encode, http_server

CALLER, DIALLED = "+12025550101", "+12025550102"


class FakeCarrier:
    """Rings the bridge and serves the REST API. What the real one refuses is a complaint."""

    def __init__(self):
        self.phones, self.complaints, self.tasks = [], [], []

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

    def __init__(self, carrier):
        self.carrier = carrier
        self.received = bytearray()  # everything that the bridge sent
        self.played = bytearray()  # the same, less what a flush discarded
        self.flushes = 0
        self.streaming = self.hung_up_by_bridge = False
        self.sends_frames = True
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

    def play(self, audio):
        self.received += audio
        self.played += audio
        duration_s = len(audio) / bytes_per_ms(self.outbound) / 1000
        self._plays_until = max(self._plays_until, self._now()) + duration_s

    def mark(self, name):
        self._marks.append((self._plays_until, name))

    def flush(self):
        """Returns the marks that were waiting."""
        del self.played[int(round(self.played_ms) * bytes_per_ms(self.outbound)) :]
        self.flushes, self._plays_until = self.flushes + 1, 0
        names, self._marks = [name for _, name in self._marks], deque()
        return names

    async def tick(self):
        silence = encode(bytes(self.inbound[1] // 25), self.inbound)
        due_at = self._now()
        while self.streaming:
            if self.sends_frames:
                frame = bytes(self._to_say[: len(silence)])
                del self._to_say[: len(silence)]
                await self.send_audio(frame + silence[len(frame) :])
            while self._marks and self._marks[0][0] <= self._now():
                await self.send_mark(self._marks.popleft()[1])
            due_at += 0.02
            await asyncio.sleep(due_at - self._now())

    async def send_audio(self, frame):
        raise NotImplementedError

    async def send_mark(self, name):
        raise NotImplementedError

    async def press(self, keys):
        raise NotImplementedError

    async def hang_up(self):
        raise NotImplementedError
