"""Stereo recordings, streamed to WAV files from a thread of their own."""

import asyncio
import contextlib
import os
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

import structlog

from bridge.call.call import Call
from bridge.legs.schedule import timeout
from bridge.records.folders import DISK_DEADLINE_S
from bridge.records.mixdown import RATE_HZ, Collector, Mixdown, Sounds
from bridge.records.worker import Worker

_MAX_UNFINISHED = 200  # recordings of ended calls that wait for a stalled disk
_AT_ONCE = 5  # about a millisecond of the thread's work
_FINISH_WAIT_S = 1
_FRAME_BYTES = 4  # two channels of 16 bits
# The `wave` module cannot add to a file, as a process must that has taken a call back.
_HEADER = struct.Struct("<4sI4s4sIHHIIHH4sI")

log = structlog.get_logger()


class Recording(Collector):
    """A call's `AudioTap`. The loop only collects; the work is done in the thread."""

    def __init__(self, call: Call, folder: Path, *, hides_tones: bool) -> None:
        super().__init__()
        self.name = f"{call.facts.started_at:%Y-%m-%d}/{call.facts.id}.wav"
        self.ended_at: float | None = None
        self.error: OSError | None = None
        self._path = folder / self.name
        earlier_s = call.past.elapsed_s if call.past else 0
        self._earlier_bytes = round(earlier_s * RATE_HZ) * _FRAME_BYTES
        self._mixdown = Mixdown(call.began_at + earlier_s, hides_tones=hides_tones)
        self._open_files = contextlib.ExitStack()
        self._file: BinaryIO | None = None

    def take_job(self, now: float) -> Callable[[], None]:
        """Return a job that writes the audio collected since the previous job."""
        until, is_last = self.ended_at or now, self.ended_at is not None
        return partial(self._write, self.take(), until, last=is_last)

    def _write(self, sounds: Sounds, until: float, *, last: bool) -> None:
        """The header is mended after each write, so the file plays even after a crash."""
        if self.error:  # from an earlier job, which had timed out
            return
        try:
            file = self._file or self._open()
            # If it has grown, a process that has taken the call back is writing it.
            if os.fstat(file.fileno()).st_size <= file.tell():
                file.write(self._mixdown.mix(sounds, until, last=last))
                file.flush()
                os.pwrite(file.fileno(), _header(file.tell() - _HEADER.size), 0)
            self._path.stat()  # writing to a removed file raises nothing
            if last:
                self._open_files.close()
        except OSError as error:
            self.error = error.with_traceback(None)  # which would hold this recording
            with contextlib.suppress(OSError):
                self._open_files.close()

    def _open(self) -> BinaryIO:
        for folder in (self._path.parent.parent, self._path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        self._path.touch(0o600)
        # Buffered, because a raw write to a full disk can stop short without an error.
        self._file = file = self._open_files.enter_context(self._path.open("r+b"))
        stored_bytes = file.seek(0, os.SEEK_END) - _HEADER.size
        start = _HEADER.size + max(self._earlier_bytes, stored_bytes - stored_bytes % _FRAME_BYTES)
        file.truncate(file.seek(start))  # a gap reads as silence
        return file


def _header(audio_bytes: int) -> bytes:
    pcm = (1, 2, RATE_HZ, RATE_HZ * _FRAME_BYTES, _FRAME_BYTES, 16)
    size = _HEADER.size - 8 + audio_bytes
    return _HEADER.pack(b"RIFF", size, b"WAVE", b"fmt ", 16, *pcm, b"data", audio_bytes)


class Recordings:
    """Owns the open recordings. `write` stores what they have collected, and never raises.

    A recording that fails is dropped, its call goes on, and `problem` gives the cause.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._worker = Worker("recordings")
        self._open: dict[Call, Recording] = {}
        self._writing = asyncio.Lock()
        self._finishing: asyncio.Task[None] | None = None
        self._is_stalled = False
        self._failure, self._failed_at = "", 0.0

    @property
    def problem(self) -> str:
        """A failure shows until a recording that began after it is being written."""
        return "the recordings' disk does not answer" if self._is_stalled else self._failure

    def begin(self, call: Call, *, hides_tones: bool) -> str | None:
        """Start on a call, and return its file's path inside the folder."""
        if self._is_stalled and sum(each.ended for each in self._open) >= _MAX_UNFINISHED:
            return None
        call.tap = self._open[call] = recording = Recording(
            call, self._folder, hides_tones=hides_tones
        )
        return recording.name

    def end(self, call: Call) -> None:
        if recording := self._open.get(call):
            recording.ended_at = call.schedule.now()

    async def write(self, *, only_ended: bool = False) -> None:
        async with self._writing:
            try:
                if self._is_stalled:  # audio must not pile up behind a write that is stuck
                    await self._worker.run(lambda: None, DISK_DEADLINE_S)
                    self._is_stalled = False
                calls = [call for call in self._open if call.ended or not only_ended]
                for at in range(0, len(calls), _AT_ONCE):
                    await self._write_some(calls[at : at + _AT_ONCE])
            except TimeoutError:
                self._is_stalled = True

    async def finish_ended(self) -> None:
        """Complete the files of the calls that have ended. It waits only briefly for the disk."""
        if self._is_stalled:
            return
        with contextlib.suppress(TimeoutError):
            async with timeout(_FINISH_WAIT_S):
                while self._finishing and not self._finishing.done():  # it may have missed some
                    await asyncio.shield(self._finishing)
                self._finishing = asyncio.create_task(self.write(only_ended=True))
                await asyncio.shield(self._finishing)

    def stop(self) -> None:
        if self._finishing:
            self._finishing.cancel()
        self._worker.stop()

    async def _write_some(self, calls: list[Call]) -> None:
        recordings, jobs = {call: self._open[call] for call in calls}, []
        for call, recording in recordings.items():
            jobs.append(recording.take_job(call.schedule.now()))
            if recording.ended_at is not None:
                del self._open[call]
        await self._worker.run(lambda: [job() for job in jobs], DISK_DEADLINE_S)
        for call, recording in recordings.items():
            if error := recording.error:
                self._failure = f"a recording cannot be written: {error.strerror}"
                self._failed_at = call.schedule.now()
                log.error("recording failed", call=call.facts.id, detail=str(error))
                self._open.pop(call, None)
                recording.give_up()
            elif call.began_at > self._failed_at:
                self._failure = ""
