"""Stereo recordings, streamed to WAV files from a thread of their own."""

import asyncio
import contextlib
import wave
from functools import partial
from pathlib import Path

import structlog

from bridge.audio.formats import MULAW, AudioFormat
from bridge.call.call import Call
from bridge.records.mixdown import RATE_HZ, Mixdown, Step
from bridge.records.worker import Worker

_MAX_WAITING_BYTES = 1 << 20  # of one call, while the disk stalls; what follows is silence
_MAX_UNFINISHED = 200  # recordings of ended calls that wait for a stalled disk
_DISK_DEADLINE_S = 5

log = structlog.get_logger()


class Recording:
    """A call's `AudioTap`. The loop only collects; `write` does the work, in the thread."""

    def __init__(self, call: Call, folder: Path, *, hides_tones: bool) -> None:
        self.name = f"{call.facts.started_at:%Y-%m-%d}/{call.facts.id}.wav"
        self.ended_at: float | None = None
        self._path, self._began_at = folder / self.name, call.began_at
        self._mixdown = Mixdown(hides_tones=hides_tones)
        self._steps: list[Step] = []
        self._waiting_bytes = 0
        self._open_files = contextlib.ExitStack()
        self._wav: wave.Wave_write | None = None

    def on_caller_audio(self, arrived_at: float, audio: bytes, audio_format: AudioFormat) -> None:
        self._keep(("caller", (arrived_at - self._began_at, audio, audio_format)))

    def on_agent_audio(self, starts_at: float, audio: bytes, audio_format: AudioFormat) -> None:
        self._keep(("agent", (starts_at - self._began_at, audio, audio_format)))

    def on_agent_cut(self, at: float) -> None:
        self._keep(("cut", (at - self._began_at, b"", MULAW)))

    def _keep(self, step: Step) -> None:
        if self._waiting_bytes < _MAX_WAITING_BYTES:
            self._waiting_bytes += len(step[1][1]) + 100
            self._steps.append(step)

    def take_steps(self) -> list[Step]:
        steps, self._steps, self._waiting_bytes = self._steps, [], 0
        return steps

    def give_up(self) -> None:
        self._steps, self._waiting_bytes = [], _MAX_WAITING_BYTES

    def write(self, steps: list[Step], until: float, *, last: bool) -> None:
        """The header is mended after each write, so the file plays even after a crash."""
        try:
            pcm = self._mixdown.mix(steps, until - self._began_at, last=last)
            (self._wav or self._open()).writeframes(pcm)
        except OSError:
            with contextlib.suppress(OSError):
                self._open_files.close()
            raise
        if last:
            self._open_files.close()

    def _open(self) -> wave.Wave_write:
        for folder in (self._path.parent.parent, self._path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        self._path.touch(0o600)
        file = self._open_files.enter_context(self._path.open("wb", buffering=0))
        self._wav = wav = self._open_files.enter_context(wave.Wave_write(file))
        wav.setparams((2, 2, RATE_HZ, 0, "NONE", ""))
        return wav


class Recordings:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._worker = Worker("recordings")
        self._open: dict[Call, Recording] = {}
        self._writing = asyncio.Lock()
        self.problem = ""

    def begin(self, call: Call, *, hides_tones: bool) -> str | None:
        """Start on a call, and return its file's path inside the folder."""
        if self.problem and sum(each.ended for each in self._open) >= _MAX_UNFINISHED:
            return None
        call.tap = self._open[call] = recording = Recording(
            call, self._folder, hides_tones=hides_tones
        )
        return recording.name

    def end(self, call: Call) -> None:
        if recording := self._open.get(call):
            recording.ended_at = call.schedule.now()

    async def write(self) -> None:
        async with self._writing:
            try:
                if self.problem:  # audio must not pile up behind a write that is stuck
                    await self._worker.run(lambda: None, _DISK_DEADLINE_S)
                for call, recording in list(self._open.items()):
                    await self._write(call, recording)
            except TimeoutError:
                self.problem = "the recordings' disk does not answer"

    def stop(self) -> None:
        self._worker.stop()

    async def _write(self, call: Call, recording: Recording) -> None:
        last, until = recording.ended_at is not None, recording.ended_at or call.schedule.now()
        if last:
            del self._open[call]
        try:
            job = partial(recording.write, recording.take_steps(), until, last=last)
            await self._worker.run(job, _DISK_DEADLINE_S)
            self.problem = ""
        except TimeoutError:
            raise
        except OSError as error:
            self.problem = f"a recording cannot be written: {error.strerror}"
            log.error("recording failed", call=call.facts.id, detail=str(error))
            self._open.pop(call, None)
            recording.give_up()
