"""Every frame from the caller passes here: to notice speech, and to hide echo and private keys."""

from collections.abc import Callable
from math import inf

from bridge.audio.beep import BeepDetector
from bridge.audio.echo_path import EchoPath
from bridge.audio.played import PlayedAudio
from bridge.audio.speech import MIN_VOICE_OVER_ECHO_MS, USUAL_LEVEL, Heard, SpeechDetector
from bridge.audio.tones import has_keypad_tone
from bridge.call.actions import Calibrate, End
from bridge.call.events import AudioTap
from bridge.call.inputs import CallerHeard, Input
from bridge.call.media.uplink import Uplink
from bridge.legs.facts import EndReason
from bridge.legs.line import LineTraits

MAX_AHEAD_S = 60  # how far a line may get ahead of real time
_STRONG_LEVEL = 250  # -42 dBFS: no model ends a turn while a voice is this loud
_PRE_ROLL_MS = 400  # a voice is noticed this late at worst under an echo


class CallerAudio:
    """Listens to one line, passes its audio to the uplink, and posts what it hears."""

    __slots__ = (
        "_after_tone", "_allowance", "_allowed_at", "_batch_after_ms", "_batches_speech", "_beeps",
        "_echo",
        "_format", "_gap_bytes", "_gap_bytes_left", "_hides_tones", "_is_muted", "_is_private",
        "_needs_filtering", "_now", "_onset_at", "_post", "_tap", "_uplink", "_withheld",
        "_words_ended_at", "detector", "heard", "line",
    )  # fmt: skip

    def __init__(
        self,
        line: LineTraits,
        uplink: Uplink,
        played: PlayedAudio,
        now: Callable[[], float],
        post: Callable[..., None],
        *,
        has_manual_turns: bool,
    ) -> None:
        self.line, self._format = line, line.inbound
        self._uplink, self._now, self._post = uplink, now, post
        self._echo = EchoPath(played, now)
        self._withheld = bytearray()  # the latest audio that was taken for echo
        # With manual turns no model can tell us that a faint voice is the caller.
        caller_level = 0 if has_manual_turns else USUAL_LEVEL
        self.detector = SpeechDetector(self._format, self._echo, caller_level)
        self.heard = Heard.NOTHING
        self._onset_at = self._words_ended_at = -inf
        self._allowance, self._allowed_at = MAX_AHEAD_S * self._format.bytes_per_s, now()
        self._after_tone = False
        self._gap_bytes_left = 0
        self._beeps: BeepDetector | None = None
        self.set_filters(None, is_muted=False, hides_tones=False, is_private=False)
        self.set_batching(inf, None)

    @property
    def rest_s(self) -> float:
        """Since the line carried any sound at all."""
        return self.detector.rest_ms / 1000

    @property
    def kept_ms(self) -> float:
        return self._uplink.kept_ms

    @property
    def since_words_s(self) -> float:
        return 0 if self.heard is Heard.WORDS else self._now() - self._words_ended_at

    @property
    def is_certain_of_words(self) -> bool:
        return self.detector.sound.is_certainly_words

    @property
    def awaits_echo(self) -> bool:
        return self._echo.is_due

    @property
    def since_onset_ms(self) -> int | None:
        """How long ago the caller's speech began, if it did so lately."""
        elapsed_s = self._now() - self._onset_at
        return round(elapsed_s * 1000) if elapsed_s < 2 else None

    def calibrate(self, step: Calibrate) -> None:
        match step:
            case Calibrate("strain"):
                self.detector.strain()
            case Calibrate("trust"):
                self.detector.trust()
            case Calibrate("confirm", sound) if sound:
                self.detector.confirm(sound)
            case Calibrate("dismiss", noise):
                self.detector.dismiss(noise)
                if noise:
                    self._echo.suspect()
            case Calibrate("forget_caller"):
                self.detector.forget_caller()

    def set_filters(
        self, tap: AudioTap | None, *, is_muted: bool, hides_tones: bool, is_private: bool
    ) -> None:
        """Muted audio reaches only the tap, and private audio nobody."""
        self._tap, self._is_muted, self._is_private = tap, is_muted, is_private
        self._hides_tones = hides_tones
        self._needs_filtering = hides_tones or is_muted or bool(tap or self._beeps)

    def listen_for_beep(self, *, is_wanted: bool) -> None:
        """Call it before `set_filters`."""
        self._beeps = (self._beeps or BeepDetector(self._format)) if is_wanted else None

    def set_batching(self, after_quiet_ms: float, gap_in_speech_s: float | None) -> None:
        """Frames share a message after that much quiet.

        Unless the gap is None, so do a strong voice and a gap of that length after it.
        """
        self._batch_after_ms, self._batches_speech = after_quiet_ms, gap_in_speech_s is not None
        self._gap_bytes = self._format.byte_count((gap_in_speech_s or 0) * 1000)

    def on_audio(self, audio: bytes) -> None:
        detector = self.detector
        self._allowance -= len(audio)
        if self._allowance < 0 and not self._renew_allowance():
            return
        detector.hear(audio)
        heard = detector.heard
        if self._needs_filtering:
            audio, heard = self._filtered(audio, heard)
        if heard is not self.heard:
            self._on_heard(heard)
        if detector.may_echo or self._withheld:
            audio = self._without_echo(audio)
        if detector.quiet_ms >= self._batch_after_ms:
            self._uplink.send_quiet(audio, detector.rest_ms)
        elif heard and detector.level > _STRONG_LEVEL and self._batches_speech:
            self._gap_bytes_left = self._gap_bytes
            self._uplink.send_mid_word(audio)
        elif self._gap_bytes_left >= len(audio):
            self._gap_bytes_left -= len(audio)
            self._uplink.send_mid_word(audio)
        else:
            self._uplink.send(audio)

    def _filtered(self, audio: bytes, heard: Heard) -> tuple[bytes, Heard]:
        if self._beeps and self._beeps.hear(audio):
            self._post(Input.BEEP_ENDED)
        if self._hides_tones and (self._is_private or self._is_tone(audio)):
            audio, heard = self._format.silence(len(audio)), Heard.NOTHING
        if self._tap:
            self._tap.on_caller_audio(self._now(), audio, self._format)
        if self._is_muted:
            return self._format.silence(len(audio)), Heard.NOTHING
        return audio, heard

    def _without_echo(self, audio: bytes) -> bytes:
        """While the agent's voice comes back, the model hears silence until the caller breaks in.

        Then it also gets what was withheld last, which holds the start of their first word.
        """
        detector, withheld = self.detector, self._withheld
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
            self._onset_at = self._now() - self.detector.loud_ms / 1000
        elif before is Heard.WORDS:
            self._words_ended_at = self._now()
        self._post(CallerHeard(before, heard))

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
            detail = f"audio came {MAX_AHEAD_S} s ahead of real time"
            self._post(End(EndReason.LINE_FLOODED, detail))
        return self._allowance >= 0
