"""Real-time pacing for lines that have no queue, flush or marks of their own."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque

import structlog

from bridge.audio.formats import AudioFormat
from bridge.legs.call import Call
from bridge.legs.line import LineTraits

FRAME_MS = 20
_FRAME_S = FRAME_MS / 1000
_LINES_PER_BEAT = 32  # few enough that the last of them is still on time
_MAX_CATCH_UP_FRAMES = 8
_JITTER_BUFFER_FRAMES = 2  # a far end hides no more lateness than this

log = structlog.get_logger()


class _Beat:
    """One 20 ms timer, shared by several lines."""

    def __init__(self, loop: asyncio.AbstractEventLoop, due_at: float) -> None:
        self.loop, self.due_at = loop, due_at
        self.lines: list[PacedLine] = []
        self.timer = loop.call_at(due_at, self._tick)

    def _tick(self) -> None:
        # Counting from the last due time, and not from now, lets a late tick catch up.
        frames = 1 + max(0, int((self.loop.time() - self.due_at) / _FRAME_S))
        self.due_at += frames * _FRAME_S
        self.timer = self.loop.call_at(self.due_at, self._tick)
        if (missed := frames - 1) > _JITTER_BUFFER_FRAMES:
            for line in self.lines:
                line.on_stall(missed * FRAME_MS)
        for _ in range(min(frames, _MAX_CATCH_UP_FRAMES)):
            for line in tuple(self.lines):
                try:
                    line.tick()
                except Exception:
                    log.exception("paced line crashed")
                    line.stop_pacing()


class Pacer:
    """The clock of all the paced lines of a process."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._beats: list[_Beat] = []

    def add(self, line: PacedLine) -> None:
        beat = next((beat for beat in self._beats if len(beat.lines) < _LINES_PER_BEAT), None)
        if beat is None:
            after = self._beats[-1].due_at + 0.007 if self._beats else 0
            now = self._loop.time()
            beat = _Beat(self._loop, now + (after - now) % _FRAME_S)
            self._beats.append(beat)
        beat.lines.append(line)

    def remove(self, line: PacedLine) -> None:
        for beat in tuple(self._beats):
            if line in beat.lines:
                beat.lines.remove(line)
            if not beat.lines:
                beat.timer.cancel()
                self._beats.remove(beat)


class PacedLine(ABC):
    """Gives a bare audio channel the queue, marks and flush that a call expects of a line."""

    def __init__(
        self,
        pacer: Pacer,
        inbound: AudioFormat,
        outbound: AudioFormat,
        call: Call,
        *,
        sends_digits: bool = False,
    ) -> None:
        frame_bytes = outbound.byte_count(FRAME_MS)
        self.traits = LineTraits(inbound, outbound, frame_bytes, sends_digits=sends_digits)
        self._pacer, self._call = pacer, call
        self._queue: deque[bytes | str] = deque()  # frames and marks; the playout bounds it
        pacer.add(self)

    @abstractmethod
    def send_frame(self, frame: bytes | None) -> None:
        """Called every 20 ms, with None while the agent is silent."""

    def play(self, audio: bytes) -> None:
        size = self.traits.frame_bytes
        self._queue.extend(audio[at : at + size] for at in range(0, len(audio), size))

    def mark(self, name: str) -> None:
        self._queue.append(name)

    def flush(self) -> None:
        self._queue.clear()

    def stop_pacing(self) -> None:
        self._queue.clear()
        self._pacer.remove(self)

    def on_stall(self, late_ms: int) -> None:
        if any(isinstance(each, bytes) for each in self._queue):
            self._call.on_underrun(late_ms)

    def tick(self) -> None:
        queue = self._queue
        while queue:
            head = queue.popleft()
            if isinstance(head, bytes):
                self.send_frame(head)
                return
            self._call.on_mark(head)
        self.send_frame(None)
