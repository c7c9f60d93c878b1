"""Lays a call's two directions on one time axis, as they were spoken and heard."""

from dataclasses import dataclass, field

import numpy as np

from bridge.audio.convert import Converter
from bridge.audio.formats import PCM_8K, AudioFormat
from bridge.audio.tones import keypad_tones

RATE_HZ = PCM_8K.rate_hz
REORDER_WINDOW_S = 1.0  # frames that were held up for less than this are put back in their place
_MAX_WAITING_BYTES = 1 << 20  # of one call, while the disk stalls; what follows is silence
_OVERHEAD_BYTES = 100  # of each piece of audio
_CALLER_JITTER_S = 0.1  # a frame that is later than this follows a real pause
_AGENT_JITTER_BYTES = PCM_8K.byte_count(30)
_TONE_WINDOW_BYTES = PCM_8K.byte_count(10)
_TONE_MARGIN_BYTES = 3 * _TONE_WINDOW_BYTES  # a tone's first and last windows are not recognised


@dataclass(slots=True)
class Frames:
    """From the caller, in one format. Two flat lists leave the garbage collector nothing to do."""

    format: AudioFormat
    arrivals: list[float] = field(default_factory=list)
    audio: list[bytes] = field(default_factory=list)


@dataclass(slots=True)
class Sounds:
    """What a call's tap has heard, by the loop's clock. No format means a cut in the agent's."""

    caller: list[Frames] = field(default_factory=list)
    agent: list[tuple[float, bytes, AudioFormat | None]] = field(default_factory=list)


class Collector:
    """An `AudioTap` that only keeps what it hears, within a bound, until that is taken."""

    def __init__(self) -> None:
        self._sounds, self._room_bytes = Sounds(), _MAX_WAITING_BYTES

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

    def take(self) -> Sounds:
        sounds, self._sounds, self._room_bytes = self._sounds, Sounds(), _MAX_WAITING_BYTES
        return sounds

    def give_up(self) -> None:
        self._sounds, self._room_bytes = Sounds(), 0


class _Track:
    """PCM from the point that has been taken so far."""

    def __init__(self, began_at: float) -> None:
        self._began_at = began_at
        self._pcm = bytearray()
        self._taken = 0  # samples
        self._converter = Converter(PCM_8K, PCM_8K)

    def take(self, until: float) -> np.ndarray:
        size = self._offset(until)
        pcm = self._pcm[:size].ljust(size, b"\0")
        del self._pcm[:size]
        self._taken += size // 2
        return np.frombuffer(pcm, "<i2")

    def _offset(self, at: float) -> int:
        return 2 * max(0, round((at - self._began_at) * RATE_HZ) - self._taken)

    def _gap_bytes(self, until: float) -> int:
        return max(0, self._offset(until) - len(self._pcm))

    def _convert(self, audio: bytes, audio_format: AudioFormat) -> bytes:
        if audio_format != self._converter.source:
            self._converter = Converter(audio_format, PCM_8K)
        return self._converter.feed(audio)


class _AgentTrack(_Track):
    def add(self, starts_at: float, audio: bytes, audio_format: AudioFormat | None) -> None:
        if audio_format:
            if (gap_bytes := self._gap_bytes(starts_at)) > _AGENT_JITTER_BYTES:
                self._pcm += bytes(gap_bytes)
            self._pcm += self._convert(audio, audio_format)
        else:
            del self._pcm[self._offset(starts_at) :]
            self._converter.flush()


class _CallerTrack(_Track):
    """Places frames by their arrival. A burst after a delay is moved back to close the gap."""

    def __init__(self, began_at: float, hides_tones: bool) -> None:
        super().__init__(began_at)
        self._unplaced = bytearray()
        self._stretches: list[tuple[float, float]] = []  # its unbroken parts: start and length
        self._hides_tones, self._latest = hides_tones, b""

    def add(self, frames: Frames) -> None:
        pcm = self._convert(b"".join(frames.audio), frames.format)
        self._unplaced += pcm
        if self._hides_tones:
            self._hide_tones(self._latest + pcm)
        stretches, bytes_per_s = self._stretches, frames.format.bytes_per_s
        for arrived_at, audio in zip(frames.arrivals, frames.audio, strict=True):
            length_s = len(audio) / bytes_per_s
            starts_at = arrived_at - length_s
            while stretches and starts_at < sum(stretches[-1]) + _CALLER_JITTER_S:
                earlier_at, earlier_s = stretches.pop()
                starts_at, length_s = min(earlier_at, starts_at - earlier_s), earlier_s + length_s
            stretches.append((starts_at, length_s))

    def take(self, until: float) -> np.ndarray:
        stretches = self._stretches
        while stretches and stretches[0][0] < until:
            starts_at, length_s = stretches.pop(0)
            self._pcm += bytes(self._gap_bytes(starts_at))
            whole = PCM_8K.byte_count(1000 * length_s)
            size = min(whole, self._gap_bytes(until))
            self._pcm += self._unplaced[:size]
            del self._unplaced[:size]
            if size < whole:
                stretches.insert(0, (until, (whole - size) / PCM_8K.bytes_per_s))
        return super().take(until)

    def _hide_tones(self, pcm: bytes) -> None:
        """`pcm` ends where the unplaced audio does."""
        self._latest, unplaced = pcm[-2 * _TONE_MARGIN_BYTES :], self._unplaced
        for window in keypad_tones(pcm, RATE_HZ).nonzero()[0].tolist():
            at = len(unplaced) - len(pcm) + window * _TONE_WINDOW_BYTES
            end = at + _TONE_WINDOW_BYTES + _TONE_MARGIN_BYTES
            hidden = slice(max(0, at - _TONE_MARGIN_BYTES), max(0, end))
            unplaced[hidden] = bytes(len(unplaced[hidden]))


class Mixdown:
    """Turns timed audio from both directions into continuous stereo PCM. It does no I/O."""

    def __init__(self, began_at: float, *, hides_tones: bool) -> None:
        self._caller, self._agent = _CallerTrack(began_at, hides_tones), _AgentTrack(began_at)

    def mix(self, sounds: Sounds, now: float, *, last: bool) -> bytes:
        """The stereo PCM that can no longer change: the caller on the left."""
        for frames in sounds.caller:
            self._caller.add(frames)
        for sound in sounds.agent:
            self._agent.add(*sound)
        until = now if last else now - REORDER_WINDOW_S
        return np.column_stack((self._caller.take(until), self._agent.take(until))).tobytes()
