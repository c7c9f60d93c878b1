"""What a line has lately played, and when: the reference against which echo is recognised."""

import math
from collections import deque

import audioop

from bridge.audio.formats import PCM_8K, AudioFormat

KEPT_S = 1.5  # the furthest back that the speech detector looks


class PlayedAudio:
    def __init__(self) -> None:
        self._chunks: deque[tuple[float, bytes, AudioFormat]] = deque()
        self.until = -math.inf  # when the last of it has played, or will have
        self.total_s = 0.0  # of all that has played and been forgotten

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def add(self, starts_at: float, audio: bytes, audio_format: AudioFormat) -> None:
        self._chunks.append((starts_at, audio, audio_format))
        self.until = starts_at + len(audio) / audio_format.bytes_per_s

    def forget_old(self, now: float) -> None:
        while self._chunks:
            starts_at, audio, audio_format = self._chunks[0]
            duration_s = len(audio) / audio_format.bytes_per_s
            if starts_at + duration_s > now - KEPT_S:
                return
            self.total_s += duration_s
            self._chunks.popleft()

    def cut(self, at: float) -> None:
        """The line was flushed: what was due after `at` never played."""
        self.until = min(self.until, at)
        while self._chunks and self._chunks[-1][0] >= at:
            self._chunks.pop()
        if self._chunks:
            starts_at, audio, audio_format = self._chunks.pop()
            played_bytes = audio_format.byte_count((at - starts_at) * 1000)
            self._chunks.append((starts_at, audio[:played_bytes], audio_format))

    def window(self, ends_at: float, duration_ms: int) -> bytes:
        """That stretch as 8 kHz PCM16, silent in the gaps; empty if nothing played in it."""
        window = bytearray()
        size = PCM_8K.byte_count(duration_ms)
        for starts_at, audio, audio_format in self._chunks:
            offset_ms = (starts_at - ends_at) * 1000 + duration_ms
            first = audio_format.byte_count(max(0, -offset_ms))
            last = audio_format.byte_count(max(0, duration_ms - offset_ms))
            if pcm := audio_format.decode(audio[first:last]):
                if audio_format.rate_hz != 8000:  # roughly is enough for a reference
                    pcm = audioop.ratecv(pcm, 2, 1, audio_format.rate_hz, 8000, None)[0]
                at = PCM_8K.byte_count(max(0, offset_ms))
                window = window[:at].ljust(at, b"\0") + pcm
        return bytes(window[:size].ljust(size, b"\0")) if window else b""
