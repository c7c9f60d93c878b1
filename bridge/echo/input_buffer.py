"""The input buffer of a session, and where turns begin and end in it."""

from typing import Literal

from bridge.audio.clips import Clip
from bridge.audio.formats import AudioFormat
from bridge.audio.speech import HANGOVER_MS, SpeechDetector
from bridge.echo.requests import Detection

FRAME_MS = 20
_PRE_ROLL_MS = 500
_POST_ROLL_MS = 200
_MAX_BUFFER_MS = 30_000


class InputBuffer:
    """Holds up to 30 s of the caller's audio. With turn detection, it drops what is not a turn."""

    def __init__(self, audio_format: AudioFormat) -> None:
        self.format = audio_format
        self._detector = SpeechDetector(audio_format)
        self._buffer = bytearray()
        self._silent_ms = 0.0
        self._in_turn = False

    @property
    def buffered_ms(self) -> float:
        return self.format.duration_ms(len(self._buffer))

    def append(
        self, frame: bytes, detection: Detection | None
    ) -> Literal["started", "stopped", "full"] | None:
        """Add a frame, and say what changed. After "stopped" or "full", call `take`."""
        self._buffer += frame
        if detection:
            self._detector.hear(frame)
            if self._detector.heard and (self._in_turn or self._detector.sound.is_likely_words):
                self._silent_ms = HANGOVER_MS
                if not self._in_turn:
                    self._in_turn = True
                    return "started"
            elif self._in_turn:
                self._silent_ms += self.format.duration_ms(len(frame))
                if self._silent_ms >= detection.silence_duration_ms:
                    self._in_turn = False
                    del self._buffer[-self.format.byte_count(self._silent_ms - _POST_ROLL_MS) :]
                    return "stopped"
            else:
                if not self._detector.heard:
                    self._detector.new_sound()
                del self._buffer[: -self.format.byte_count(_PRE_ROLL_MS)]
        return "full" if self.buffered_ms >= _MAX_BUFFER_MS else None

    def take(self) -> Clip:
        speech = Clip(bytes(self._buffer), self.format)
        self._buffer.clear()
        return speech
