"""Lays a call's two directions on one time axis, as they were spoken and heard."""

import audioop
from typing import Literal

from bridge.audio.convert import Converter
from bridge.audio.formats import PCM_8K, AudioFormat
from bridge.audio.tones import has_keypad_tone

RATE_HZ = PCM_8K.rate_hz
HINDSIGHT_S = 1.0  # frames that were held up for less than this are put back in their place
_CALLER_GAP_S = 0.1  # less is jitter
_AGENT_GAP_S = 0.03
_QUIETEST_TONE_RMS = 50  # spares most frames the search for one

Sound = tuple[float, bytes, AudioFormat]  # with its time since the call began
Step = tuple[Literal["caller", "agent", "cut"], Sound]


class _Track:
    """PCM from the point that has been taken so far."""

    def __init__(self) -> None:
        self._pcm = bytearray()
        self._taken = 0  # samples
        self._converter = Converter(PCM_8K, PCM_8K)

    def add(self, sound: Sound, least_gap_s: float) -> None:
        starts_s, audio, audio_format = sound
        if audio_format != self._converter.source:
            self._converter = Converter(audio_format, PCM_8K)
        gap = round(starts_s * RATE_HZ) - self._taken - len(self._pcm) // 2
        if gap > least_gap_s * RATE_HZ:
            self._pcm += bytes(2 * gap)
        self._pcm += self._converter.feed(audio)

    def cut(self, at_s: float) -> None:
        del self._pcm[2 * max(0, round(at_s * RATE_HZ) - self._taken) :]
        self._converter.flush()

    def take(self, until_s: float) -> bytes:
        size = 2 * max(0, round(until_s * RATE_HZ) - self._taken)
        pcm = bytes(self._pcm[:size]).ljust(size, b"\0")
        del self._pcm[:size]
        self._taken += size // 2
        return pcm


class Mixdown:
    def __init__(self, *, hides_tones: bool) -> None:
        self._caller, self._agent = _Track(), _Track()
        self._arrived: list[Sound] = []
        self._hides_tones, self._after_tone = hides_tones, False

    def mix(self, steps: list[Step], now_s: float, *, last: bool) -> bytes:
        """The stereo PCM that can no longer change: the caller on the left."""
        for kind, sound in steps:
            if kind == "agent":
                self._agent.add(sound, _AGENT_GAP_S)
            elif kind == "cut":
                self._agent.cut(sound[0])
            else:
                self._arrive(sound)
        until_s = now_s if last else now_s - HINDSIGHT_S
        self._place_caller(until_s)
        left = audioop.tostereo(self._caller.take(until_s), 2, 1, 0)
        stereo: bytes = audioop.add(left, audioop.tostereo(self._agent.take(until_s), 2, 0, 1), 2)
        return stereo

    def _arrive(self, sound: Sound) -> None:
        """A key's tone begins and ends inside a frame, so its neighbours are hidden too."""
        is_tone = self._hides_tones and _is_tone(sound)
        if is_tone and self._arrived:
            self._arrived[-1] = _silenced(self._arrived[-1])
        self._arrived.append(_silenced(sound) if is_tone or self._after_tone else sound)
        self._after_tone = is_tone

    def _place_caller(self, until_s: float) -> None:
        """A frame was spoken before it arrived, and before the next one was spoken."""
        starts_s, latest_s = [], float("inf")
        for arrived_s, audio, audio_format in reversed(self._arrived):
            latest_s = min(latest_s, arrived_s) - len(audio) / audio_format.bytes_per_s
            starts_s.append(latest_s)
        due = [start_s for start_s in reversed(starts_s) if start_s < until_s]
        for start_s, (_, audio, audio_format) in zip(due, self._arrived, strict=False):
            self._caller.add((start_s, audio, audio_format), _CALLER_GAP_S)
        del self._arrived[: len(due)]


def _is_tone(sound: Sound) -> bool:
    _, audio, audio_format = sound
    pcm = audio_format.decode(audio)
    return audioop.rms(pcm, 2) > _QUIETEST_TONE_RMS and has_keypad_tone(pcm, audio_format.rate_hz)


def _silenced(sound: Sound) -> Sound:
    at_s, audio, audio_format = sound
    return at_s, audio_format.silence(len(audio)), audio_format
