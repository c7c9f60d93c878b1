"""Stereo recordings, streamed to WAV files from a thread of their own."""

import asyncio
import contextlib
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path

import structlog

from bridge.audio.formats import AudioFormat
from bridge.call.call import Call
from bridge.legs.schedule import timeout
from bridge.records.folders import DISK_DEADLINE_S
from bridge.records.mixdown import RATE_HZ, Frames, Mixdown, Sounds
from bridge.records.worker import Worker

_MAX_WAITING_BYTES = 1 << 20  # of one call, while the disk stalls; what follows is silence
_OVERHEAD_BYTES = 100  # of each piece of audio
_MAX_UNFINISHED = 200  # recordings of ended calls that wait for a stalled disk
_AT_ONCE = 5  # about a millisecond of the thread's work
_FINISH_WAIT_S = 1

log = structlog.get_logger()


class Recording:
    """A call's `AudioTap`. The loop only collects; the work is done in the thread."""

    def __init__(self, call: Call, folder: Path, *, hides_tones: bool) -> None:
        self.name = f"{call.facts.started_at:%Y-%m-%d}/{call.facts.id}.wav"
        self.ended_at: float | None = None
        self.error: OSError | None = None
        self._path = folder / self.name
        self._mixdown = Mixdown(call.began_at, hides_tones=hides_tones)
        self._sounds, self._room_bytes = Sounds(), _MAX_WAITING_BYTES
        self._open_files = contextlib.ExitStack()
        self._wav: wave.Wave_write | None = None

    def on_caller_audio(self, arrived_at: float, audio: bytes, audio_format: AudioFormat) -> None:
        if self._room_bytes > 0:
            self._room_bytes -= len(audio) + _OVERHEAD_BYTES
            caller = self._sounds.caller
            if not caller or caller[-1].format is not audio_format:
                caller.append(Frames(audio_format))
            caller[-1].arrivals.append(arrived_at)
            caller[-1].audio.append(audio)

    def on_agent_audio(
        self, starts_at: float, audio: bytes, audio_format: AudioFormat | None
    ) -> None:
        if self._room_bytes > 0:
            self._room_bytes -= len(audio) + _OVERHEAD_BYTES
            self._sounds.agent.append((starts_at, audio, audio_format))

    def on_agent_cut(self, at: float) -> None:
        self.on_agent_audio(at, b"", None)

    def take_job(self, now: float) -> Callable[[], None]:
        """Return a job that writes the audio collected since the previous job."""
        sounds, self._sounds, self._room_bytes = self._sounds, Sounds(), _MAX_WAITING_BYTES
        return partial(self._write, sounds, self.ended_at or now, last=self.ended_at is not None)

    def give_up(self) -> None:
        self._sounds, self._room_bytes = Sounds(), 0

    def _write(self, sounds: Sounds, until: float, *, last: bool) -> None:
        """The header is mended after each write, so the file plays even after a crash."""
        if self.error:  # from an earlier job, which had timed out
            return
        try:
            (self._wav or self._open()).writeframes(self._mixdown.mix(sounds, until, last=last))
            self._file.flush()
            self._path.stat()  # writing to a removed file raises nothing
            if last:
                self._open_files.close()
        except OSError as error:
            self.error = error.with_traceback(None)  # which would hold this recording
            with contextlib.suppress(OSError):
                self._open_files.close()

    def _open(self) -> wave.Wave_write:
        for folder in (self._path.parent.parent, self._path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        self._path.touch(0o600)
        # Buffered, because a raw write to a full disk can stop short without an error.
        self._file = self._open_files.enter_context(self._path.open("wb"))
        self._wav = wav = self._open_files.enter_context(wave.Wave_write(self._file))
        wav.setparams((2, 2, RATE_HZ, 0, "NONE", ""))
        return wav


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
