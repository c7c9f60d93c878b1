"""Every frame from the caller passes here: to notice speech, and to hide what is private."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

from bridge.audio.formats import AudioFormat
from bridge.audio.played import PlayedAudio
from bridge.audio.speech import HANGOVER_MS, SpeechDetector
from bridge.audio.tones import has_keypad_tone
from bridge.call.facts import EndReason

if TYPE_CHECKING:
    from bridge.call.call import Call

MAX_AHEAD_S = 60  # how far a line may get ahead of real time
HANGOVER_S = HANGOVER_MS / 1000
_BATCH_AFTER_QUIET_MS = 800
_BATCH_AFTER_TURN_MS = 300  # once the model has ended the turn and is answering it
_STRONG_LEVEL = 250  # -42 dBFS: no model ends a turn while a voice is this loud


class Hearing:
    __slots__ = (
        "_after_tone", "_allowance", "_allowed_at", "_batch_after_ms", "_call", "_detector",
        "_format", "_hides_keys", "_now", "_screens", "_speech_began_at", "_turn_open", "_uplink",
        "speaking",
    )  # fmt: skip

    def __init__(self, call: Call, line_format: AudioFormat, played: PlayedAudio) -> None:
        self._call, self._format, self._uplink = call, line_format, call.uplink
        self._now = now = call.schedule.now
        self._detector = SpeechDetector(line_format, lambda ms: played.window(now(), ms))
        self._allowance = MAX_AHEAD_S * line_format.bytes_per_s
        self._allowed_at = self._now()
        self._hides_keys = call.keypad.takes_private_entries
        self._screens = True
        self._after_tone = self._turn_open = False
        self._speech_began_at = -inf
        self._batch_after_ms = inf
        self.speaking = False

    @property
    def quiet_s(self) -> float:
        return self._detector.quiet_ms / 1000

    @property
    def since_first_sound_ms(self) -> int | None:
        """How long ago the caller's speech began, if it did so lately."""
        elapsed_s = self._now() - self._speech_began_at
        return round(elapsed_s * 1000) if elapsed_s < 2 else None

    def review(self) -> None:
        """Frames may share a message, unless a model could be waiting for one of them."""
        call, watch = self._call, self._call.watch
        self._turn_open = watch.turn_open
        self._detector.vouch(watch.turn_open)
        self._screens = self._hides_keys or call.floor.shielded or call.tap is not None
        if watch.turn_open or call.manual_turns or call.link.traits.full_duplex:
            self._batch_after_ms = inf
        elif watch.responding and not watch.unanswered_speech:
            self._batch_after_ms = _BATCH_AFTER_TURN_MS
        elif watch.expecting:
            self._batch_after_ms = inf
        else:
            self._batch_after_ms = _BATCH_AFTER_QUIET_MS

    def on_audio(self, audio: bytes) -> None:
        detector = self._detector
        self._allowance -= len(audio)
        if self._allowance < 0 and not self._renew_allowance():
            return
        detector.hear(audio)
        speaking = detector.speaking
        if self._screens:
            audio, speaking = self._screened(audio, speaking)
        if speaking is not self.speaking:
            self._on_speech(speaking)
        if detector.quiet_ms >= self._batch_after_ms:
            self._uplink.send_quiet(audio)
        elif speaking and self._turn_open and detector.level > _STRONG_LEVEL:
            self._uplink.send_mid_word(audio)
        else:
            self._uplink.send(audio)

    def _screened(self, audio: bytes, speaking: bool) -> tuple[bytes, bool]:
        """Private keys are kept from everybody, and a shielded agent hears nothing."""
        call = self._call
        if self._hides_keys and (call.keypad.entering_privately or self._is_tone(audio)):
            audio, speaking = self._format.silence(len(audio)), False
        if call.tap:
            call.tap.on_caller_audio(self._now(), audio, self._format)
        return (
            (self._format.silence(len(audio)), False) if call.floor.shielded else (audio, speaking)
        )

    def _on_speech(self, speaking: bool) -> None:
        self.speaking = speaking
        if speaking:
            self._speech_began_at = self._now() - self._detector.loud_ms / 1000
        self._call.on_caller_speech(speaking)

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
