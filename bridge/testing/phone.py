"""A phone that plays what it is sent in real time, as a carrier's line does."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import aiohttp
import audioop

from bridge.audio.clips import Clip, read_clip, write_stereo_wav
from bridge.audio.formats import pcm16
from bridge.config import Config
from bridge.settings import plain_number, suggestion
from bridge.testing.link import CallFailed, Connection, Earpiece, Target
from bridge.testing.links import link_class
from bridge.testing.record import RecordFinder
from bridge.wire.outgoing import new_http_client

FRAME_S = 0.02
MAX_CALL_S = 3600
_AUDIBLE = 500  # peak of a frame, out of 32,767

MomentKind = Literal[
    "dialled",
    "connected",
    "caller starts",
    "caller stops",
    "key",
    "agent starts",
    "agent stops",
    "agent cut off",
    "caller hangs up",
    "bridge hangs up",
]


@dataclass(frozen=True)
class Moment:
    at_s: float  # since dialling
    what: MomentKind


@contextlib.contextmanager
def _explaining_failure(url: str) -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientResponseError as error:
        advice = "is that the bridge's address, with no route after it, and is this its config?"
        raise CallFailed(f"{url} answered HTTP {error.status}; {advice}") from None
    except aiohttp.ClientSSLError:
        raise CallFailed(f"{url} does not speak TLS, or its certificate is not valid") from None
    except OSError, aiohttp.ClientError:
        raise CallFailed(f"nothing answers at {url}; is `callbridge serve` running?") from None


class Phone:
    """Use `async with Phone.ring(config) as phone`. Leaving the block hangs up."""

    def __init__(self, new_link: Callable[[Earpiece], Connection]) -> None:
        self._link = new_link(self)
        self._now = asyncio.get_running_loop().time
        self._dialled_at = self._connected_at = self._now()
        self.timeline = [Moment(0, "dialled")]
        self.connected = False
        self.agent_speaking = False
        self._said = bytearray()  # both are PCM16 tracks that start when the call connects
        self._heard = bytearray()
        self._to_say = bytearray()
        self._caller_speaking = False
        self._last_sound_at = 0.0
        self._plays_until = 0.0
        self._marks: deque[tuple[float, str]] = deque()
        self._record_finder: RecordFinder | None = None

    @classmethod
    @contextlib.asynccontextmanager
    async def ring(
        cls,
        config: Config,
        *,
        url: str | None = None,
        carrier: str | None = None,
        from_number: str = "+12025550100",
        to_number: str | None = None,
    ) -> AsyncIterator[Self]:
        """Call the bridge that runs this config, at `url` or at the config's own address."""
        carrier = carrier or next(iter(config.lines))
        if carrier not in config.lines:
            advice = suggestion(carrier, config.lines)
            raise CallFailed(f"the config has no [carriers.{carrier}] table; {advice}")
        local_url = (url or config.server.local_url()).rstrip("/")
        if not local_url.startswith(("http://", "https://")):
            raise CallFailed(f"the bridge's address must start with http:// or https://, not {url}")
        listed = [number for agent in config.agents.values() for number in agent.numbers]
        to_number = to_number or ("+12025550199" if config.agent_for("") else [*listed, ""][0])
        public_url = config.server.public_url or local_url
        numbers = plain_number(from_number), plain_number(to_number)  # as a carrier sends them
        target = Target(local_url, public_url, config.lines[carrier], *numbers)
        link, finder = link_class(carrier), RecordFinder(config, target.call_id, datetime.now(UTC))
        async with contextlib.AsyncExitStack() as stack:
            http = await stack.enter_async_context(new_http_client(use_proxy=False))
            with _explaining_failure(local_url):
                phone = await stack.enter_async_context(cls.over(partial(link, target, http)))
            phone._record_finder = finder
            yield phone

    @classmethod
    @contextlib.asynccontextmanager
    async def over(cls, new_link: Callable[[Earpiece], Connection]) -> AsyncIterator[Self]:
        """Call through any connection."""
        phone = cls(new_link)
        await asyncio.wait_for(phone._link.connect(), 15)
        phone.connected, phone._connected_at = True, phone._now()
        phone._note("connected")
        tasks = [asyncio.create_task(work) for work in (phone._listen(), phone._tick())]
        try:
            yield phone
        finally:
            await phone.hang_up()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            for task in tasks:
                if not task.cancelled():
                    task.result()

    @property
    def heard(self) -> Clip:
        """What the agent has said so far, silences included."""
        pcm = bytes(self._heard[: self._offset(self._now())])
        return Clip(pcm, pcm16(self._link.format.rate_hz))

    async def say(self, speech: Clip | Path | str) -> None:
        """Speak a recording, and return when it is over or the bridge has hung up."""
        clip = speech if isinstance(speech, Clip) else read_clip(Path(speech))
        self._to_say += clip.in_format(self._link.format)
        await self.wait_until(lambda: not self._to_say, clip.duration_ms / 1000 + 30)
        self._caller_stops()

    async def press(self, keys: str) -> None:
        for key in keys:
            if self.connected:
                self._note("key")
                await self._link.send_key(key)
                await asyncio.sleep(0.1)

    async def wait_for_agent(self, timeout_s: float = 10) -> bool:
        """Wait until the agent is speaking. Returns whether it is."""
        return await self.wait_until(lambda: self.agent_speaking, timeout_s)

    async def wait_for_silence(self, quiet_s: float = 0.5, timeout_s: float = 60) -> bool:
        since = self._now()
        return await self.wait_until(
            lambda: self._now() - max(since, self._plays_until) >= quiet_s, timeout_s
        )

    async def wait_for_hang_up(self, timeout_s: float = 60) -> bool:
        return await self.wait_until(lambda: not self.connected, timeout_s)

    async def wait_until(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        """Returns whether it came true, in time and before the call ended."""
        deadline = self._now() + timeout_s
        while not condition():
            if not self.connected or self._now() > deadline:
                return False
            await asyncio.sleep(FRAME_S / 2)
        return True

    async def hang_up(self) -> None:
        if self.connected:
            self._disconnect("caller hangs up")
            with contextlib.suppress(ConnectionError, TimeoutError):
                await asyncio.wait_for(self._link.hang_up(), 5)

    async def record(self, timeout_s: float = 60) -> dict[str, Any]:
        """Hang up, and wait for the call's whole record, with its review. Raises `CallFailed`."""
        if self._record_finder is None:
            raise CallFailed("only a call from Phone.ring has a record")
        await self.hang_up()
        return await self._record_finder.read_record(timeout_s)

    def save(self, path: Path) -> None:
        """Write the call as a stereo WAV: the caller on the left, the agent on the right."""
        write_stereo_wav(path, bytes(self._said), self.heard.audio, self._link.format.rate_hz)

    # The earpiece, for the link.

    def play(self, audio: bytes) -> None:
        starts_at = max(self._now(), self._plays_until)
        if not self.connected or starts_at - self._connected_at > MAX_CALL_S:
            return
        if not self.agent_speaking:
            self.agent_speaking = True
            self._note("agent starts")
        gap = self._offset(starts_at) - len(self._heard) if starts_at > self._plays_until else 0
        self._heard += bytes(max(0, gap)) + self._link.format.decode(audio)
        self._plays_until = starts_at + self._link.format.duration_ms(len(audio)) / 1000

    def mark(self, name: str) -> None:
        self._marks.append((self._plays_until, name))

    def flush(self) -> list[str]:
        now = self._now()
        if self._plays_until > now:
            self._plays_until, self.agent_speaking = now, False
            del self._heard[self._offset(now) :]
            self._note("agent cut off")
        names, self._marks = [name for _, name in self._marks], deque()
        return names

    async def _listen(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self._link.listen()
        if self.connected:
            self._disconnect("bridge hangs up")

    async def _tick(self) -> None:
        line_format = self._link.format
        size = line_format.byte_count(FRAME_S * 1000)
        with contextlib.suppress(ConnectionError):
            for count in range(round(MAX_CALL_S / FRAME_S)):
                await asyncio.sleep(self._connected_at + count * FRAME_S - self._now())
                if not self.connected:
                    return
                frame = bytes(self._to_say[:size])
                del self._to_say[:size]
                frame += line_format.silence(size - len(frame))
                self._note_frame(line_format.decode(frame))
                await self._link.send_audio(frame)
                while self._marks and self._marks[0][0] <= self._now():
                    await self._link.send_mark(self._marks.popleft()[1])
        await self.hang_up()

    def _note_frame(self, pcm: bytes) -> None:
        now = self._now()
        self._said += pcm
        if audioop.max(pcm, 2) > _AUDIBLE:
            self._last_sound_at = now + FRAME_S
            if not self._caller_speaking:
                self._caller_speaking = True
                self._note("caller starts")
        if self.agent_speaking and now > self._plays_until + 0.2:
            self.agent_speaking = False
            self._note("agent stops", self._plays_until)

    def _caller_stops(self) -> None:
        if self._caller_speaking:
            self._caller_speaking = False
            self._note("caller stops", self._last_sound_at)

    def _disconnect(self, what: MomentKind) -> None:
        if self.agent_speaking:
            self._note("agent stops", min(self._now(), self._plays_until))
        del self._heard[self._offset(self._now()) :]
        self.connected = self.agent_speaking = False
        self._note(what)

    def _note(self, what: MomentKind, at: float | None = None) -> None:
        self.timeline.append(Moment((at or self._now()) - self._dialled_at, what))
        self.timeline.sort(key=lambda moment: moment.at_s)

    def _offset(self, at: float) -> int:
        return 2 * round((at - self._connected_at) * self._link.format.rate_hz)
