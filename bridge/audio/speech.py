"""Notices when a caller starts and stops speaking."""

import audioop
from collections.abc import Callable

from bridge.audio.formats import AudioFormat

_ONSET_MS = 60
_HANGOVER_MS = 240


class SpeechDetector:
    """Follows one line. Feed it every frame, then read `quiet_ms` and `speaking`.

    `played(duration_ms)` gives the agent's latest audio, as `PlayedAudio.window` does.
    """

    def __init__(self, audio_format: AudioFormat, played: Callable[[int], bytes]) -> None:
        self._format, self._played = audio_format, played
        self.quiet_ms = 0.0  # since anything rose above the line's noise, speech or not
        self.speaking = False
        self._noise_level = 30.0
        self._loud_ms = self._soft_ms = 0.0

    def hear(self, audio: bytes) -> None:
        duration_ms = self._format.duration_ms(len(audio))
        level = audioop.rms(self._format.decode(audio), 2)
        self._noise_level += (level - self._noise_level) * (
            0.2 if level < self._noise_level else 0.001
        )
        self.quiet_ms = 0 if level > 1.6 * self._noise_level + 8 else self.quiet_ms + duration_ms
        if level > 3 * self._noise_level + 100:
            self._loud_ms, self._soft_ms = self._loud_ms + duration_ms, 0
            self.speaking = self.speaking or self._loud_ms >= _ONSET_MS
        else:
            self._loud_ms, self._soft_ms = 0, self._soft_ms + duration_ms
            self.speaking = self.speaking and self._soft_ms < _HANGOVER_MS
