"""Notices when a caller starts and stops speaking.

Every frame costs one level measurement. Only sound that rises above the line's noise, and is not
far fainter than this caller, goes on to the classifier in `voice`, and then only now and then.
Levels are RMS on the 16-bit scale.
"""

import math
from collections import deque
from dataclasses import dataclass
from enum import IntEnum

import audioop

from bridge.audio import voice
from bridge.audio.echo_path import EchoPath
from bridge.audio.formats import EXPANDERS, PCM_8K, AudioFormat
from bridge.audio.noise import BLOCK_FRAMES, NoiseFloor
from bridge.audio.spectra import FRAME_MS, spectra_of

_HANGOVER_FRAMES = 12
HANGOVER_MS = _HANGOVER_FRAMES * FRAME_MS  # for this long after speech ends, it is still reported
HANGOVER_S = HANGOVER_MS / 1000
_ONSET_FRAMES = 3
_RECENT_MS = 800  # a model reports a sound within this
MIN_VOICE_OVER_ECHO_MS = 140  # a shorter one was a piece of echo that we misjudged

# How many frames pass before the next look.
_DURING_OTHER_SOUND = 4  # after the first looks at it, which come frame by frame
_DURING_ECHO = 3
_DURING_VOICE = 10
_DURING_WORDS = 20
_DURING_TURN = 60
_EAGER_LOOKS = 12

# Log odds from the classifier.
# For a voice, by frames since the onset: a click is over early, and a word may start with "s".
_VOICE_ODDS = (0.5, 0.5, 0.0, -0.5, -1.0, -1.5, -1.5, -1.5, 0.5)
_CERTAIN_ODDS = 5.0  # a laugh or a cry all but never gets here
_SURE_ODDS = 3.5
_LIKELY_ODDS = 0.0
_NO_WORDS_ODDS = -2.5

_MIN_LEVEL = 32  # -60 dBFS
USUAL_LEVEL = 1460  # -27 dBFS: what a caller is taken to be until they have been heard
_LOUDEST_LEVEL = 4000  # so that after a shout, ordinary speech is not taken for faint
# Shares of the caller's level.
_ONSET_SHARE = 0.18  # -15 dB: speech begins only above this
_FAINT_SHARE = 0.1  # -20 dB: below this, sound is as good as silence
_NUISANCE_SHARE = 0.5  # -6 dB: no false alarm raises the onset level beyond this
_FAINT_SHARE_OF_PEAK = 0.04  # of the speech that is going on


def prepare() -> None:
    """Load and run the costly code once, so that no call waits for it."""
    voice.judge(spectra_of(bytes(PCM_8K.byte_count((voice.ROWS + 1) * FRAME_MS)), 8000))


class Heard(IntEnum):
    NOTHING = 0
    VOICE = 1  # known within a few frames, but a bark or a cry can pass for one
    WORDS = 2  # takes about a quarter of a second, and is seldom wrong


@dataclass(slots=True)
class Sound:
    """What a stretch of the line has held, echo aside."""

    voice_ms: int = 0
    words_ms: int = 0  # the part of that which was surely words
    best_odds: float = -math.inf  # that it held words
    peak: int = 0
    power: int = 0  # summed over its loud frames
    loud_frames: int = 0

    @property
    def is_certainly_words(self) -> bool:
        return self.best_odds > _CERTAIN_ODDS

    @property
    def is_likely_words(self) -> bool:
        return self.best_odds > _LIKELY_ODDS

    @property
    def is_noise(self) -> bool:
        """Something was heard, and it was not like words."""
        return -math.inf < self.best_odds <= _LIKELY_ODDS

    @property
    def is_plainly_noise(self) -> bool:
        return -math.inf < self.best_odds <= _NO_WORDS_ODDS


class SpeechDetector:
    """Follows one line. Feed it all the line's audio, then read `heard`, `quiet_ms` and `sound`.

    It learns how loud the caller is from `confirm` and `dismiss`. With no `caller_level` to begin
    with, the faintest voice counts until the first is confirmed.
    """

    __slots__ = (
        "_backlog_bytes", "_caller_level", "_echo", "_expand", "_faint_level", "_format",
        "_frame_bytes", "_frames", "_gate", "_has_confirmed", "_is_trusted", "_levels",
        "_loud_frames", "_noise", "_nuisance_level", "_onset_level", "_onset_looks", "_peak",
        "_pending", "_soft_frames", "_strains", "_unjudged_ms", "_wait_frames", "_words_odds",
        "heard", "hears_echo", "level", "may_echo", "quiet_ms", "rest_ms", "sound",
    )  # fmt: skip

    def __init__(
        self, audio_format: AudioFormat, echo: EchoPath | None = None, caller_level: float = 0
    ) -> None:
        self.heard = Heard.NOTHING
        self.hears_echo = False  # the latest look found nothing else
        self.quiet_ms = 0.0  # since anything was loud, speech or not
        self.rest_ms = 0  # since anything rose above the line's noise, however faint
        self.level = 0  # of the latest frame
        self.sound = Sound()
        self.may_echo = False  # that, or the line is known to echo
        self._is_trusted = False
        self._format, self._echo = audio_format, echo
        self._expand = EXPANDERS.get(audio_format.encoding)  # saves a call per frame
        self._frame_bytes = audio_format.byte_count(FRAME_MS)
        self._pending = b""
        self._backlog_bytes = 0  # what has arrived after the frame being heard
        silence = [audio_format.silence(self._frame_bytes)] * (voice.ROWS + 1)
        self._frames = deque(silence, len(silence))
        self._levels: list[int] = []
        self._noise = NoiseFloor()
        self._caller_level = caller_level
        self._has_confirmed = self._strains = False
        self._nuisance_level = self._peak = 0
        self._loud_frames = self._soft_frames = self._wait_frames = self._onset_looks = 0
        self._unjudged_ms, self._words_odds = 0, -math.inf
        self._set_gates()

    @property
    def loud_ms(self) -> int:
        """For how long the line has been loud without a break."""
        return self._loud_frames * FRAME_MS

    def new_sound(self) -> Sound:
        """Start a new tally, with the onset that has just been heard."""
        self.sound = Sound(self._unjudged_ms, best_odds=self._words_odds) if self.heard else Sound()
        self._is_trusted, self._wait_frames = False, min(self._wait_frames, _DURING_VOICE)
        return self.sound

    def trust(self) -> None:
        """The caller has the turn, so their speech need seldom be looked at again."""
        self._is_trusted = True
        if self.heard is Heard.WORDS and not self.may_echo:
            self._wait_frames = _DURING_TURN

    def confirm(self, sound: Sound) -> None:
        """That was the caller."""
        self._strains = False
        if sound.loud_frames >= _ONSET_FRAMES:
            level = min(math.sqrt(sound.power / sound.loud_frames), _LOUDEST_LEVEL)
            earlier = self._caller_level if self._has_confirmed else level
            self._caller_level, self._has_confirmed = math.sqrt(earlier * level), True
        self._set_gates()

    def dismiss(self, sound: Sound | None) -> None:
        """That was not the caller. If it was fainter than they are, its like is ignored."""
        self._strains = False
        if sound and sound.peak < _NUISANCE_SHARE * self._caller_level:
            self._nuisance_level = max(self._nuisance_level, round(1.25 * sound.peak))
        self._set_gates()

    def forget_caller(self) -> None:
        """The phone may have passed to somebody far softer."""
        self._caller_level, self._has_confirmed = 0, False
        self._set_gates()

    def strain(self) -> None:
        """Somebody may be speaking unheard: listen to faint sound too, until the next verdict."""
        if self.sound.peak > _NUISANCE_SHARE * self._caller_level:
            return
        level = audioop.rms(self._format.decode(b"".join(self._frames)), 2)
        self._strains = level < _NUISANCE_SHARE * self._caller_level / 2
        self._set_gates()
        if not self.heard and level > _MIN_LEVEL and self.rest_ms < _RECENT_MS:
            self._look(in_full=True)

    def hear(self, audio: bytes) -> None:
        if len(audio) != self._frame_bytes or self._pending:
            self._hear_in_frames(audio)
            return
        expand = self._expand
        self.level = level = audioop.rms(expand(audio, 2) if expand else audio, 2)
        self._frames.append(audio)
        if level > self._gate:
            self.quiet_ms = 0.0
            self._loud_frames += 1
            if self.heard:
                self._follow_voice(level)
            elif level > self._onset_level and (
                self._loud_frames >= _ONSET_FRAMES or self._onset_looks
            ):
                self._wait_frames -= 1
                if self._wait_frames <= 0:
                    self._look()
        else:
            self.quiet_ms += FRAME_MS
            self._loud_frames = 0
            if self.heard:
                self._follow_voice(0)
        levels = self._levels
        levels.append(level)
        if len(levels) == BLOCK_FRAMES:
            self._review_block()

    def _hear_in_frames(self, audio: bytes) -> None:
        audio, self._pending, size = self._pending + audio, b"", self._frame_bytes
        whole = len(audio) - len(audio) % size
        for end in range(size, whole + 1, size):
            self._backlog_bytes = len(audio) - end
            self.hear(audio[end - size : end])
        self._pending, self._backlog_bytes = audio[whole:], 0

    def _follow_voice(self, level: int) -> None:
        self._soft_frames += 1
        # Neither a click nor the agent's echo prolongs speech.
        if self._loud_frames >= _ONSET_FRAMES and level > _MIN_LEVEL and not self.hears_echo:
            sound, voice_ms = self.sound, self._soft_frames * FRAME_MS
            self._soft_frames = 0
            self._unjudged_ms += voice_ms
            sound.voice_ms += voice_ms
            sound.power += level * level
            sound.loud_frames += 1
            if level > sound.peak:
                sound.peak = level
            if level > self._peak:
                self._peak = level
        self._wait_frames -= 1
        if self._soft_frames >= _HANGOVER_FRAMES:
            if self.heard is Heard.WORDS:
                self.sound.words_ms += self._unjudged_ms
            self._end_voice()
        elif self._wait_frames <= 0:
            self._look()

    def _end_voice(self) -> None:
        self.heard = Heard.NOTHING
        self._peak = self._wait_frames = self._onset_looks = 0

    def _look(self, *, in_full: bool = False) -> None:
        spectra = spectra_of(self._format.decode(b"".join(self._frames)), self._format.rate_hz)
        echo = self._echo
        if echo is not None:
            in_full |= self.heard is Heard.VOICE  # an echo may have begun in the middle of the call
            backlog_ms = self._format.duration_ms(self._backlog_bytes)
            was_known = echo.is_known
            self.hears_echo = echo.explains(spectra, self._noise.gate, backlog_ms, in_full=in_full)
            self.may_echo = self.hears_echo or echo.is_known
            if echo.is_known and not was_known and self.heard is not Heard.WORDS:
                self.sound.voice_ms = self.sound.loud_frames = 0  # what seemed a voice was this
                self._end_voice()
            if self.hears_echo:
                self._wait_frames = _DURING_ECHO if echo.is_known else 1
                return
        voice_odds, words_odds = voice.judge(spectra)
        self.sound.best_odds = max(self.sound.best_odds, words_odds)
        self._words_odds = words_odds
        if self.heard:
            self._weigh_voice(voice_odds, words_odds)
        elif voice_odds > _VOICE_ODDS[min(self._onset_looks, len(_VOICE_ODDS) - 1)]:
            self.heard, self._soft_frames = Heard.VOICE, 0
            self._unjudged_ms = min(self._loud_frames, _DURING_VOICE) * FRAME_MS
            self.sound.voice_ms += self._unjudged_ms
            self._wait_frames = _DURING_VOICE
        else:
            self._onset_looks += 1
            self._wait_frames = 1 if self._onset_looks < _EAGER_LOOKS else _DURING_OTHER_SOUND
        if self.heard and echo is not None and echo.is_due:
            self._wait_frames = _DURING_ECHO

    def _weigh_voice(self, voice_odds: float, words_odds: float) -> None:
        self._wait_frames = _DURING_VOICE
        is_near = self._strains or self._peak > _NUISANCE_SHARE * self._caller_level
        if words_odds > _SURE_ODDS and is_near:
            self.heard = Heard.WORDS
            self.sound.words_ms += self._unjudged_ms
            self._wait_frames = _DURING_TURN if self._is_trusted else _DURING_WORDS
        elif max(voice_odds, words_odds) < _NO_WORDS_ODDS:
            self._end_voice()
        self._unjudged_ms = 0

    def _review_block(self) -> None:
        noise, levels = self._noise, self._levels
        gate = noise.gate
        noise.learn(levels, is_explained=self.hears_echo or self.heard is not Heard.NOTHING)
        is_at_rest = levels[-1] <= gate  # `learn` has sorted them
        self.rest_ms = self.rest_ms + BLOCK_FRAMES * FRAME_MS if is_at_rest else 0
        levels.clear()
        gate = noise.gate if noise.gate > self._faint_level else self._faint_level
        if self.heard:
            gate = max(gate, int(_FAINT_SHARE_OF_PEAK * self._peak))
            if noise.is_steady:
                self._wait_frames = min(self._wait_frames, _DURING_VOICE)
        elif self.quiet_ms >= HANGOVER_MS:
            self.hears_echo, self._wait_frames, self._onset_looks = False, 0, 0
        self._gate = gate

    def _set_gates(self) -> None:
        caller_level = 0 if self._strains else self._caller_level
        nuisance_level = min(self._nuisance_level, _NUISANCE_SHARE * caller_level)
        self._faint_level = int(_FAINT_SHARE * caller_level) if self._has_confirmed else 0
        self._gate = max(self._noise.gate, self._faint_level)
        self._onset_level = int(max(_MIN_LEVEL, _ONSET_SHARE * caller_level, nuisance_level))
