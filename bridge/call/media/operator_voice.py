"""The voice of a person who has taken over from the agent, on its way to the caller."""

from collections.abc import Callable

from bridge.audio.convert import Converter
from bridge.audio.formats import MULAW
from bridge.call.events import AudioTap
from bridge.legs.line import Line

_CUSHION_MS = 60  # against a jittery network, each time that the line has run dry
_MAX_DELAY_S = 0.6  # after a stall, what has piled up is dropped rather than played late


class OperatorVoice:
    """Plays µ-law on one line as it comes. It has no pauses or cuts, so it needs no playout."""

    def __init__(self, line: Line, tap: AudioTap, now: Callable[[], float]) -> None:
        self.line, self._tap, self._now = line, tap, now
        self._format = line.traits.outbound
        self._converter = Converter(MULAW, self._format)
        self._unsent = b""
        self._plays_until = 0.0

    def play(self, audio: bytes) -> None:
        now, audio_format, traits = self._now(), self._format, self.line.traits
        if self._plays_until < now and not self._unsent:
            self._unsent = audio_format.silence(audio_format.byte_count(_CUSHION_MS))
        self._plays_until = max(self._plays_until, now)
        room = MULAW.byte_count(1000 * (now + _MAX_DELAY_S - self._plays_until))
        self._unsent += self._converter.feed(audio[: max(0, room)])
        size = max(traits.frame_bytes, audio_format.byte_count(20))
        while len(self._unsent) >= size:
            frame, self._unsent = self._unsent[:size], self._unsent[size:]
            self.line.play(frame)
            self._tap.on_agent_audio(self._plays_until, frame, audio_format)
            self._plays_until += size / audio_format.bytes_per_s
