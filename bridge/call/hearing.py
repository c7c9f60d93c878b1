"""Every frame from the caller passes here: to notice speech, and to hide what is private."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bridge.audio.formats import AudioFormat
from bridge.audio.played import PlayedAudio
from bridge.audio.speech import SpeechDetector
from bridge.audio.tones import has_keypad_tone
from bridge.call.facts import EndReason

if TYPE_CHECKING:
    from bridge.call.call import Call

MAX_AHEAD_S = 60  # how far a line may get ahead of real time
HANGOVER_S = 0.24  # for this long after speech ends, the detector still reports it
_BATCH_AFTER_QUIET_MS = 800


class Hearing:
    def __init__(self, call: Call, line_format: AudioFormat, played: PlayedAudio) -> None:
        self._call, self._format, self._now = call, line_format, call.schedule.now
        self._detector = SpeechDetector(line_format, lambda ms: played.window(self._now(), ms))
        self._allowance = MAX_AHEAD_S * line_format.bytes_per_s
        self._allowed_at = self._now()
        self._hides_tones = call.keypad.takes_private_entries
        self._after_tone = False
        self._sound_began_at = self._now()
        self.speaking = False

    @property
    def quiet_s(self) -> float:
        return self._detector.quiet_ms / 1000

    @property
    def since_first_sound_ms(self) -> int | None:
        """How long ago the present sound began, if it did so lately."""
        elapsed_s = self._now() - self._sound_began_at
        return round(elapsed_s * 1000) if elapsed_s < 2 else None

    def on_audio(self, audio: bytes) -> None:
        call, detector = self._call, self._detector
        self._allowance -= len(audio)
        if self._allowance < 0 and not self._renew_allowance():
            return
        was_quiet = detector.quiet_ms > 100
        detector.hear(audio)
        if was_quiet and not detector.quiet_ms:
            self._sound_began_at = self._now()
        if call.keypad.entering_privately or (self._hides_tones and self._is_tone(audio)):
            audio, speaking = self._format.silence(len(audio)), False
        else:
            speaking = detector.speaking
        if call.tap:
            call.tap.on_caller_audio(self._now(), audio, self._format)
        if call.floor.shielded:
            audio, speaking = self._format.silence(len(audio)), False
        if speaking != self.speaking:
            self.speaking = speaking
            call.on_caller_speech(speaking)
        may_wait = detector.quiet_ms >= _BATCH_AFTER_QUIET_MS and call.may_batch
        call.uplink.send(audio, may_wait)

    def _is_tone(self, audio: bytes) -> bool:
        """A key's tone comes before the carrier reports the key, and ends inside a later frame."""
        is_tone = has_keypad_tone(self._format.decode(audio), self._format.rate_hz)
        hide, self._after_tone = is_tone or self._after_tone, is_tone
        return hide

    def _renew_allowance(self) -> bool:
        elapsed_s = min(self._now() - self._allowed_at, MAX_AHEAD_S)
        self._allowance += int(1.1 * elapsed_s * self._format.bytes_per_s)  # clocks drift
        self._allowed_at = self._now()
        if self._allowance < 0:
            self._call.end(EndReason.LINE_FLOODED, f"audio came {MAX_AHEAD_S} s ahead of real time")
        return self._allowance >= 0
