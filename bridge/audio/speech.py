"""Notices when a caller starts and stops speaking.

Every frame costs one level measurement. Only sound that stays above the line's noise goes on to
`voice.is_voice`, and once that finds a voice it is asked again only now and then.
"""

import audioop
from collections import deque
from collections.abc import Callable
from functools import partial

from bridge.audio.clips import shipped_clip
from bridge.audio.echo_path import FORECAST_FRAMES, EchoPath
from bridge.audio.formats import PCM_8K, AudioFormat, Encoding
from bridge.audio.spectra import FRAME_MS
from bridge.audio.voice import JUDGED_FRAMES, is_voice

_HANGOVER_FRAMES = 12
HANGOVER_MS = _HANGOVER_FRAMES * FRAME_MS  # for this long after speech ends, it is still reported
_TRUSTED_FRAMES = 30  # after a voice is found, this much sound is taken for more of it
_VOUCHED_FRAMES = 200
_DOUBTED_FRAMES = 20  # and this much more may pass without one, as consonants do
_MIN_SPEECH_LEVEL = 32  # levels are RMS on the 16-bit scale: this is -60 dBFS
_MAX_ECHO_DELAY_MS = 500
_MAX_BACKLOG_MS = 300
_LONG_QUIET_MS = 2 * _MAX_ECHO_DELAY_MS  # enough to show how little the line echoes
_FRESH_FRAMES = 10  # for how much of the next sound that counts
_BLOCK_FRAMES = 8  # the noise is reviewed once a block
_NEW_NOISE_BLOCKS = 3
_EXPANDERS = {Encoding.MULAW: audioop.ulaw2lin, Encoding.ALAW: audioop.alaw2lin}


def prepare() -> None:
    """Load and run the costly code once, so that no call waits for it."""
    voice = shipped_clip("goodbye").in_format(PCM_8K)
    for played in (b"", voice[:16_000]):  # the second takes the way that an echo does
        detector = SpeechDetector(PCM_8K, partial(lambda audio, _: audio, played))
        detector.hear(bytes(16_000) + audioop.mul(voice, 2, 0.1))


class SpeechDetector:
    """Follows one line. Feed it all the line's audio, then read `quiet_ms` and `speaking`.

    `played(duration_ms)` gives the agent's latest audio, as `PlayedAudio.window` does.
    """

    __slots__ = (
        "_backlog_bytes", "_echo", "_echo_frames", "_expand", "_format", "_frame_bytes", "_frames",
        "_frames_since_voice", "_fresh_frames", "_gate", "_last_median", "_levels", "_loud_frames",
        "_noise", "_noise_level", "_noise_spread", "_pending", "_played", "_raised_blocks",
        "_soft_frames", "_trusted_frames", "level", "quiet_ms", "speaking",
    )  # fmt: skip

    def __init__(self, audio_format: AudioFormat, played: Callable[[int], bytes]) -> None:
        self.quiet_ms = 0.0  # since anything rose above the line's noise, speech or not
        self.speaking = False
        self.level = 0  # of the latest frame
        self._format, self._played = audio_format, played
        self._expand = _EXPANDERS.get(audio_format.encoding)  # saves a call per frame
        self._frame_bytes = audio_format.byte_count(FRAME_MS)
        self._pending = b""
        self._backlog_bytes = 0  # what has arrived after the frame being heard
        silence = [audio_format.silence(self._frame_bytes)] * _BLOCK_FRAMES
        self._frames = deque(silence, _BLOCK_FRAMES)
        self._levels: list[int] = []
        self._last_median = 0

        self._noise = b"".join(silence)
        self._noise_level = self._noise_spread = 0.0
        self._gate = 10  # above the silence of A-law, which has no zero
        self._raised_blocks = _NEW_NOISE_BLOCKS - 1  # noise from the start is learnt at once

        self._loud_frames = self._soft_frames = self._frames_since_voice = 0
        self._trusted_frames = _TRUSTED_FRAMES
        self._echo = EchoPath()
        self._echo_frames = 0  # for how long its forecast holds
        self._fresh_frames = 0

    @property
    def loud_ms(self) -> int:
        """For how long the line has been loud without a break."""
        return self._loud_frames * FRAME_MS

    def vouch(self, is_speech: bool) -> None:
        """While a model hears speech too, the voice is checked again only seldom."""
        self._trusted_frames = _VOUCHED_FRAMES if is_speech else _TRUSTED_FRAMES

    def hear(self, audio: bytes) -> None:
        if len(audio) != self._frame_bytes or self._pending:
            self._hear_in_frames(audio)
            return
        expand = self._expand
        self.level = level = audioop.rms(expand(audio, 2) if expand else audio, 2)
        self._frames.append(audio)
        if level > self._gate:
            if self.quiet_ms >= _LONG_QUIET_MS:
                self._fresh_frames = _FRESH_FRAMES
            self.quiet_ms = 0.0
        else:
            self.quiet_ms += FRAME_MS
        if level > self._gate and level > _MIN_SPEECH_LEVEL:
            self._loud_frames += 1
            if self.speaking:
                if self._loud_frames >= JUDGED_FRAMES:  # a click does not prolong speech
                    self._soft_frames = 0
                self._frames_since_voice += 1
            if not self.speaking or self._frames_since_voice > self._trusted_frames:
                self._examine(level)
        else:
            self._loud_frames = 0
            if self.speaking:
                self._soft_frames += 1
                self.speaking = self._soft_frames < _HANGOVER_FRAMES
        levels = self._levels
        levels.append(level)
        if len(levels) == _BLOCK_FRAMES:
            self._review_noise(levels)
            levels.clear()

    def _hear_in_frames(self, audio: bytes) -> None:
        audio, self._pending, size = self._pending + audio, b"", self._frame_bytes
        whole = len(audio) - len(audio) % size
        for end in range(size, whole + 1, size):
            self._backlog_bytes = len(audio) - end
            self.hear(audio[end - size : end])
        self._pending, self._backlog_bytes = audio[whole:], 0

    def _examine(self, level: int) -> None:
        """Start or renew `speaking` if this loud frame ends a stretch of voice."""
        if self._frames_since_voice > self._trusted_frames + _DOUBTED_FRAMES:
            self.speaking = False
        self._echo_frames -= 1
        self._fresh_frames -= 1
        is_foreseen_echo = self._echo_frames >= 0 and level < self._echo.coming_level
        if is_foreseen_echo or self._loud_frames < JUDGED_FRAMES:
            return
        line = self._format
        played = self._echo_source(level)
        heard = line.decode(b"".join(self._frames))
        self._echo.coming_level, self._echo_frames = 0, FORECAST_FRAMES
        if is_voice(heard, line.rate_hz, line.decode(self._noise), played, self._echo):
            self.speaking = True
            self._soft_frames = self._frames_since_voice = self._raised_blocks = 0
        elif self._echo.coming_level:
            self._raised_blocks = 0

    def _echo_source(self, level: int) -> bytes:
        """The agent's audio that the latest frames could be an echo of."""
        backlog_ms = min(int(self._format.duration_ms(self._backlog_bytes)), _MAX_BACKLOG_MS)
        duration_ms = _MAX_ECHO_DELAY_MS + _BLOCK_FRAMES * FRAME_MS + backlog_ms
        self._echo.is_unlikely = False
        if self._fresh_frames < 0:
            return self._played(duration_ms)
        played = self._played(duration_ms + _MAX_ECHO_DELAY_MS)
        split = PCM_8K.byte_count(_MAX_ECHO_DELAY_MS)
        unechoed, source = played[:split], played[split:]
        # What played earlier came back below the gate, which bounds the echo of the rest.
        bound = self._gate * audioop.max(source, 2) / (audioop.max(unechoed, 2) + 1)
        self._echo.is_unlikely = level > 1.5 * bound
        return source

    def _review_noise(self, levels: list[int]) -> None:
        """Follow the noise: gently if this block was quiet, at once if a new noise has settled."""
        levels.sort()
        low, median, high = levels[1], levels[_BLOCK_FRAMES // 2], levels[-1]
        last_median, self._last_median = self._last_median, median
        is_steady = high < 1.4 * low and high < 1.4 * last_median < 2 * low
        if self.speaking:
            if is_steady:  # ask again now whether this is a voice
                self._frames_since_voice = max(self._frames_since_voice, self._trusted_frames)
            return
        if median <= self._gate and high <= 1.4 * self._gate:
            is_new = not self._noise_level or high < self._noise_level / 2
            weight = 1 if is_new else 0.2
        else:
            self._raised_blocks = self._raised_blocks + 1 if low > self._noise_level else 0
            has_lasted = self._raised_blocks >= _NEW_NOISE_BLOCKS and high <= 2.5 * low
            if not (is_steady or has_lasted):
                return
            weight = 1
        self._raised_blocks = 0
        self._noise = b"".join(self._frames)
        self._noise_level += (median - self._noise_level) * weight
        self._noise_spread += (min(high - median, median - levels[0]) - self._noise_spread) * weight
        margin = max(self._noise_level / 4, 3.5 * self._noise_spread)
        self._gate = int(self._noise_level + margin) + 2
