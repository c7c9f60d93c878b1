"""Every frame from the caller passes here: to notice speech, and to hide echo and private keys."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

from bridge.audio.echo_path import EchoPath
from bridge.audio.formats import AudioFormat
from bridge.audio.played import PlayedAudio
from bridge.audio.speech import (
    HANGOVER_MS,
    MIN_VOICE_OVER_ECHO_MS,
    USUAL_LEVEL,
    Heard,
    Sound,
    SpeechDetector,
)
from bridge.audio.tones import has_keypad_tone
from bridge.legs.facts import EndReason

if TYPE_CHECKING:
    from bridge.call.call import Call

MAX_AHEAD_S = 60  # how far a line may get ahead of real time
HANGOVER_S = HANGOVER_MS / 1000
_BATCH_AFTER_QUIET_MS = 800
_BATCH_AFTER_TURN_MS = 300  # once the model has ended the turn and is answering it
_STRONG_LEVEL = 250  # -42 dBFS: no model ends a turn while a voice is this loud
_TURN_END_MARGIN_S = 0.3  # a model may take a word to have ended this much sooner than we do
_PRE_ROLL_MS = 400  # a voice is noticed this late at worst under an echo


class Hearing:
    __slots__ = (
        "_after_tone", "_allowance", "_allowed_at", "_batch_after_ms", "_batches_speech", "_call",
        "_detector", "_echo", "_format", "_gap_bytes", "_gap_bytes_left", "_hides_keys", "_now",
        "_pauses_itself", "_screens", "_speech_began_at", "_uplink", "_withheld", "_words_ended_at",
        "heard",
    )  # fmt: skip

    def __init__(self, call: Call, line_format: AudioFormat, played: PlayedAudio) -> None:
        self._call, self._format, self._uplink = call, line_format, call.uplink
        self._now = now = call.schedule.now
        self._echo = EchoPath(played, now)
        self._withheld = bytearray()  # the latest audio that was taken for echo
        # With manual turns no model can tell us that a faint voice is the caller.
        caller_level = 0 if call.manual_turns else USUAL_LEVEL
        self._detector = SpeechDetector(line_format, self._echo, caller_level)
        self._allowance = MAX_AHEAD_S * line_format.bytes_per_s
        self._allowed_at = self._now()
        self._hides_keys = call.keypad.takes_private_entries
        self._screens = True
        self._after_tone = self._batches_speech = False
        self._gap_bytes = self._gap_bytes_left = 0  # after a strong voice, too short to end a turn
        flushes = call.line is not None and call.line.traits.flushes_promptly
        self._pauses_itself = flushes and call.settings.barge_in.mode == "instant"
        self._speech_began_at = self._words_ended_at = -inf
        self._batch_after_ms = inf
        self.heard = Heard.NOTHING

    @property
    def rest_s(self) -> float:
        """Since the line carried any sound at all."""
        return self._detector.rest_ms / 1000

    @property
    def since_words_s(self) -> float:
        return 0 if self.heard is Heard.WORDS else self._now() - self._words_ended_at

    @property
    def is_certain_of_words(self) -> bool:
        return self._detector.sound.is_certainly_words

    @property
    def awaits_echo(self) -> bool:
        return self._echo.is_due

    @property
    def since_first_sound_ms(self) -> int | None:
        """How long ago the caller's speech began, if it did so lately."""
        elapsed_s = self._now() - self._speech_began_at
        return round(elapsed_s * 1000) if elapsed_s < 2 else None

    def new_sound(self) -> Sound:
        return self._detector.new_sound()

    def forget_caller(self) -> None:
        self._detector.forget_caller()

    def strain(self) -> None:
        self._detector.strain()

    def trust(self) -> None:
        self._detector.trust()

    def confirm(self, sound: Sound) -> None:
        self._detector.confirm(sound)

    def dismiss(self, noise: Sound | None) -> None:
        self._detector.dismiss(noise)
        if noise:
            self._echo.suspect()

    def review(self) -> None:
        """Frames may share a message, unless a model could be waiting for one of them."""
        call, watch = self._call, self._call.watch
        traits = call.link.traits
        # Where the bridge pauses by itself, nothing waits for the model to notice speech.
        self._batches_speech = watch.turn_open or (self._pauses_itself and not traits.full_duplex)
        gap_s = max(0, traits.least_silence_s - _TURN_END_MARGIN_S)
        self._gap_bytes = self._format.byte_count(gap_s * 1000)
        self._screens = self._hides_keys or call.floor.shielded or call.tap is not None
        if watch.turn_open or call.manual_turns or traits.full_duplex:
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
        heard = detector.heard
        if self._screens:
            audio, heard = self._screened(audio, heard)
        if heard is not self.heard:
            self._on_heard(heard)
        if detector.may_echo or self._withheld:
            audio = self._without_echo(audio)
        if detector.quiet_ms >= self._batch_after_ms:
            self._uplink.send_quiet(audio, is_at_rest=detector.rest_ms > 0)
        elif heard and detector.level > _STRONG_LEVEL and self._batches_speech:
            self._gap_bytes_left = self._gap_bytes
            self._uplink.send_mid_word(audio)
        elif self._gap_bytes_left >= len(audio):
            self._gap_bytes_left -= len(audio)
            self._uplink.send_mid_word(audio)
        else:
            self._uplink.send(audio)

    def _screened(self, audio: bytes, heard: Heard) -> tuple[bytes, Heard]:
        """Private keys are kept from everybody, and a shielded agent hears nothing."""
        call = self._call
        if self._hides_keys and (call.keypad.entering_privately or self._is_tone(audio)):
            audio, heard = self._format.silence(len(audio)), Heard.NOTHING
        if call.tap:
            call.tap.on_caller_audio(self._now(), audio, self._format)
        if call.floor.shielded:
            return self._format.silence(len(audio)), Heard.NOTHING
        return audio, heard

    def _without_echo(self, audio: bytes) -> bytes:
        """While the agent's voice comes back, the model hears silence until the caller breaks in.

        Then it also gets what was withheld last, which holds the start of their first word.
        """
        detector, withheld = self._detector, self._withheld
        breaks_in = self.heard and detector.sound.voice_ms >= MIN_VOICE_OVER_ECHO_MS
        is_echo = self._echo.is_due if self._echo.is_known else detector.hears_echo
        if is_echo and not breaks_in:
            withheld += audio
            del withheld[: -self._format.byte_count(_PRE_ROLL_MS)]
            return self._format.silence(len(audio))
        if self.heard:
            audio = bytes(withheld) + audio
        withheld.clear()
        return audio

    def _on_heard(self, heard: Heard) -> None:
        before, self.heard = self.heard, heard
        if not before:
            self._speech_began_at = self._now() - self._detector.loud_ms / 1000
        elif before is Heard.WORDS:
            self._words_ended_at = self._now()
        self._call.on_caller_sound(before, heard)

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
