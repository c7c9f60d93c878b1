"""A bridge in a process of its own, with default settings, between our phones and our provider."""

import asyncio
import contextlib
import itertools
import re
import sys
import tempfile
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import numpy as np
from aiohttp import web
from aiohttp.test_utils import unused_port

from bridge.audio.formats import MULAW
from bridge.config import load_config
from bridge.testing.link import Target
from bridge.testing.links import link_class
from scripts.detection.provider import Provider
from scripts.detection.signals import RATE_HZ, Samples, to_pcm

FRAME = 160
_LONGEST_CALL_S = 900
_CONFIG = """
[server]
host = "127.0.0.1"
port = {port}
public_url = "https://bridge.test"
max_lag_ms = 10000

[carriers.twilio]
account_sid = "AC00000000000000000000000000000000"
auth_token = "0123456789abcdef0123456789abcdef"
api_url = "http://127.0.0.1:{our_port}"

[agents.default]
instructions = "The caller is {{{{caller}}}}."
speak_first = false

[agents.default.model]
provider = "openai"
url = "ws://127.0.0.1:{our_port}/v1/realtime"
api_key = "made-up"
"""


@dataclass(frozen=True)
class Speech:
    start_s: float
    end_s: float
    text: str
    onset_s: float | None = None

    def later_by(self, delay_s: float) -> Speech:
        onset_s = None if self.onset_s is None else self.onset_s + delay_s
        return Speech(self.start_s + delay_s, self.end_s + delay_s, self.text, onset_s)


@dataclass(frozen=True)
class Recording:
    name: str
    samples: Samples
    speech: list[Speech]

    @property
    def duration_s(self) -> float:
        return len(self.samples) / RATE_HZ


@dataclass(frozen=True)
class Echo:
    response: Samples  # with its gain
    delay_s: float


class Line:
    """The caller's end of one call. Its clock starts with the stream, and runs in real time."""

    def __init__(self, provider: Provider, background: Samples, echo: Echo | None) -> None:
        self.provider = provider
        self.flushes_s: list[float] = []  # those that silenced something
        self.answer_heard_s: float | None = None  # when the provider's brief answer began to play
        self.lags_s: list[float] = []  # how late each frame left
        self._background = background[: len(background) // FRAME * FRAME].reshape(-1, FRAME)
        self._echo = echo
        self._said = np.zeros(_LONGEST_CALL_S * RATE_HZ, np.float32)
        self._played = np.zeros(_LONGEST_CALL_S * RATE_HZ, np.int16)
        self._sounded: list[list[float]] = []
        self._has_played = asyncio.Event()
        self._speech: list[Speech] = []
        self._marks: deque[tuple[float, str]] = deque()
        self._time = asyncio.get_running_loop().time
        self._began_at = self._time()

    @property
    def now_s(self) -> float:
        return self._time() - self._began_at

    @property
    def plays_until_s(self) -> float:
        return self._sounded[-1][1] if self._sounded else 0

    @property
    def heard_s(self) -> float:
        return sum(min(end, self.now_s) - start for start, end in self._sounded)

    def sounded_until_s(self, at_s: float) -> float | None:
        """When the agent fell silent, if it was talking then."""
        return next((end for start, end in self._sounded if start <= at_s < end), None)

    def say(self, recording: Recording) -> list[Speech]:
        """From the next frame on. Returns its labels on this call's clock."""
        at = (int(self.now_s * RATE_HZ) // FRAME + 2) * FRAME
        self._said[at : at + len(recording.samples)] += recording.samples
        speech = [each.later_by(at / RATE_HZ) for each in recording.speech]
        self._speech += speech
        return speech

    async def until_agent_starts(self) -> None:
        await asyncio.wait_for(self._has_played.wait(), 20)

    async def until_quiet(self, quiet_s: float) -> None:
        since_s = self.now_s
        while (wait_s := max(since_s, self.plays_until_s) + quiet_s - self.now_s) > 0:  # noqa: ASYNC110
            await asyncio.sleep(min(wait_s, 0.5))

    def play(self, audio: bytes) -> None:
        self._has_played.set()
        start_s = max(self.now_s, self.plays_until_s)
        if start_s > self.plays_until_s:
            self._sounded.append([start_s, start_s])
        self._sounded[-1][1] += len(audio) / RATE_HZ
        at = round(start_s * RATE_HZ)
        self._played[at : at + len(audio)] = np.frombuffer(MULAW.decode(audio), "<i2")
        if audio[:800] == self.provider.answer[:800]:
            self.answer_heard_s = self.answer_heard_s or start_s

    def mark(self, name: str) -> None:
        self._marks.append((self.plays_until_s, name))

    def flush(self) -> list[str]:
        if (now_s := self.now_s) < self.plays_until_s:
            self._played[round(now_s * RATE_HZ) : round(self.plays_until_s * RATE_HZ) + 1] = 0
            self._sounded[-1][1] = now_s
            self.flushes_s.append(now_s)
        names, self._marks = [name for _, name in self._marks], deque()
        return names

    async def run(self, link) -> None:
        """A frame leaves when its last sample has been spoken, as on a real line."""
        self._began_at = self._time()
        for at in range(0, len(self._said), FRAME):
            now_s = (at + FRAME) / RATE_HZ
            await asyncio.sleep(now_s - self.now_s)
            self.lags_s.append(self.now_s - now_s)
            frame = (
                self._said[at : at + FRAME] + self._background[at // FRAME % len(self._background)]
            )
            if self._echo:
                frame += self._echo_at(at, self._echo)
            await link.send_audio(MULAW.encode(to_pcm(frame)))
            while self._marks and self._marks[0][0] <= self.now_s:
                await link.send_mark(self._marks.popleft()[1])
            words = next((s.text for s in self._speech if s.start_s <= now_s <= s.end_s), None)
            await self.provider.tick(now_s, words, "the agent's words" if self._echo else None)

    def _echo_at(self, at: int, echo: Echo) -> Samples:
        end = at + FRAME - round(echo.delay_s * RATE_HZ)
        start = end - FRAME - len(echo.response) + 1
        if start < 0:
            return np.zeros(FRAME)
        return np.convolve(self._played[start:end], echo.response, "valid")


class Rig:
    def __init__(self, most_calls: int) -> None:
        self.lags_s: list[float] = []
        self._providers: dict[str, Provider] = {}
        self._numbers = itertools.count(12025550000)
        self._room = asyncio.Semaphore(most_calls)
        self._dialling = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Rig]:
        async with contextlib.AsyncExitStack() as stack:
            runner, our_port = web.ServerRunner(web.Server(self._on_request)), unused_port()
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", our_port).start()
            path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "callbridge.toml"
            path.write_text(_CONFIG.format(port=unused_port(), our_port=our_port))
            self._config, log_path = load_config(path), path.with_name("log")
            log = stack.enter_context(log_path.open("wb"))
            command = (sys.executable, "-m", "bridge", "serve", "--config", path)
            bridge = await asyncio.create_subprocess_exec(
                *command, stdout=log, stderr=log, cwd=path.parent
            )
            stack.push_async_callback(bridge.wait)
            stack.callback(bridge.kill)
            connector = aiohttp.TCPConnector(limit=0)
            self._http = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
            if not await self._comes_up():
                raise SystemExit(f"the bridge did not start:\n{log_path.read_text()}")
            yield self
            if "crashed" in (text := log_path.read_text()):
                raise SystemExit(f"something crashed in the bridge:\n{text}")

    @contextlib.asynccontextmanager
    async def call(
        self, provider: Provider, background: Samples, echo: Echo | None = None
    ) -> AsyncIterator[Line]:
        async with self._room:
            number, config = f"+{next(self._numbers)}", self._config
            self._providers[number], line = provider, Line(provider, background, echo)
            urls = config.server.local_url(), config.server.public_url
            target = Target(*urls, config.lines["twilio"], number, "+12025550199")
            link = link_class("twilio")(target, self._http, line)
            async with self._dialling, asyncio.timeout(20):
                await link.connect()
                await provider.is_ready.wait()
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(work) for work in (link.listen(), line.run(link))]
                await asyncio.sleep(0.5)
                yield line
                for task in tasks:
                    task.cancel()
            await link.hang_up()
            self.lags_s += line.lags_s

    async def _comes_up(self) -> bool:
        for _ in range(300):
            with contextlib.suppress(aiohttp.ClientError):
                async with self._http.get(f"{self._config.server.local_url()}/ready"):
                    return True
            await asyncio.sleep(0.1)
        return False

    async def _on_request(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path != "/v1/realtime":
            return web.json_response({})  # the carrier's API
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        session = (await socket.receive_json(timeout=20))["session"]
        with contextlib.suppress(ConnectionError):
            number = re.search(r"\+\d+", session["instructions"])[0]
            await self._providers[number].serve(socket, session)
        return socket
