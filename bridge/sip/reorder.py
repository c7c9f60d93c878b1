"""Turns RTP packets into unbroken audio, with no delay while none is missing."""

from collections.abc import Callable
from math import inf
from time import monotonic

from bridge.audio.formats import AudioFormat
from bridge.legs.line import LineQuality
from bridge.sip.codecs import CLOCK_HZ, FRAME_BYTES, Decode

_WAIT_TICKS = 3  # for a missing packet: 40 to 60 ms
_MAX_LATE_BYTES = 4 * FRAME_BYTES  # how late the stream may be before silence stands in for it
_MAX_CREDIT_BYTES = 15 * FRAME_BYTES
_MAX_JUMP = 50  # packets; beyond this the sender has started afresh
_MAX_DELAY_CHANGE = CLOCK_HZ  # a greater one is a jump of the timestamp, and no jitter


class Reorderer:
    """`add` takes packets as they arrive, and `tick` comes every 20 ms. Sizes are of payload."""

    __slots__ = (
        "_deficit_bytes", "_delay", "_filled_bytes", "_held", "_jitter", "_lost_packets",
        "_packet_bytes", "_peak_jitter", "_scale", "_sequence", "_silence", "_timestamp",
        "_total_lost", "_total_packets", "_waited_ticks", "on_audio", "skip", "ssrc",
    )  # fmt: skip

    def __init__(
        self,
        audio_format: AudioFormat,
        on_audio: Callable[[bytes], None],
        skip: Callable[[str], None],
    ) -> None:
        self._silence, self.on_audio, self.skip = audio_format.silence, on_audio, skip
        self._scale = audio_format.bytes_per_s // CLOCK_HZ
        self.ssrc: int | None = None
        self._sequence = self._timestamp = 0  # those of the packet that is due next
        self._held: dict[int, tuple[int, bytes, Decode | None]] = {}
        self._waited_ticks = self._lost_packets = 0
        # How far the stream is behind our clock. A burst makes it negative, which covers a stall.
        self._deficit_bytes = 0
        self._filled_bytes = 0  # since the last audio
        self._packet_bytes = FRAME_BYTES
        self._total_packets = self._total_lost = 0
        self._delay = -inf  # in steps of the timestamp, as is jitter
        self._jitter = self._peak_jitter = 0.0

    @property
    def quality(self) -> LineQuality:
        """A packet that came too late to be heard counts as lost."""
        jitter_ms = round(self._peak_jitter * 1000 / CLOCK_HZ, 1)
        return LineQuality(self._total_packets, self._total_lost, jitter_ms)

    @property
    def is_starving(self) -> bool:
        """Whether silence is about to stand in for audio."""
        return self._deficit_bytes >= _MAX_LATE_BYTES - FRAME_BYTES or self._waited_ticks > 0

    def add(
        self, ssrc: int, sequence: int, timestamp: int, audio: bytes, decode: Decode | None = None
    ) -> None:
        """A key or comfort noise comes with no audio, as it takes a sequence number too."""
        if audio:  # RFC 3550, 6.4.1
            delay = monotonic() * CLOCK_HZ - timestamp
            change, self._delay = abs(delay - self._delay), delay
            if change < _MAX_DELAY_CHANGE and ssrc == self.ssrc:
                self._jitter = jitter = self._jitter + (change - self._jitter) / 16
                if jitter > self._peak_jitter:
                    self._peak_jitter = jitter
        if sequence != self._sequence or ssrc != self.ssrc:
            ahead = (sequence - self._sequence + 0x8000) % 0x10000 - 0x8000
            if ssrc != self.ssrc or abs(ahead) > _MAX_JUMP:
                self._skip_all_gaps()
                missing = (sequence - self._sequence) & 0xFFFF
                missing_bytes = (timestamp - self._timestamp) & 0xFFFFFFFF
                if ssrc == self.ssrc and missing_bytes == missing * self._packet_bytes:
                    self._total_lost += missing  # an outage, and no fresh start
                self.ssrc, self._sequence, self._timestamp = ssrc, sequence, timestamp
            elif ahead < 0 or sequence in self._held:
                self.skip("out_of_order")
                return
            else:
                self._held[sequence] = (timestamp, audio, decode)
                return
        self._deliver(timestamp, audio, decode)
        if self._held:
            self._release()

    def tick(self) -> None:
        self._deficit_bytes = max(self._deficit_bytes, -_MAX_CREDIT_BYTES) + FRAME_BYTES
        if self._held:
            self._waited_ticks += 1
            if self._waited_ticks >= _WAIT_TICKS:
                self._skip_gap()
        elif self._filled_bytes or self._deficit_bytes > _MAX_LATE_BYTES + self._packet_bytes:
            self._fill(self._deficit_bytes)

    def _deliver(self, timestamp: int, audio: bytes, decode: Decode | None) -> None:
        self._total_packets += 1
        self._sequence = (self._sequence + 1) & 0xFFFF
        if not audio:
            return
        size = self._packet_bytes = len(audio)
        if timestamp != self._timestamp:
            # The timestamp gives the gap. Cap it by our clock and the lost packets, as it may jump.
            gap = (timestamp - self._timestamp + (1 << 31)) % (1 << 32) - (1 << 31)
            likely = max(self._deficit_bytes, self._lost_packets * size - self._filled_bytes)
            self._fill(min(gap - self._filled_bytes, likely))
        self._timestamp = (timestamp + size) & 0xFFFFFFFF
        self._filled_bytes = self._lost_packets = 0
        self._deficit_bytes -= size
        if self._deficit_bytes > 0:  # a late start or a slow clock must not add up to a gap
            self._deficit_bytes -= 1
        self.on_audio(decode(audio) if decode else audio)

    def _release(self) -> None:
        while packet := self._held.pop(self._sequence, None):
            self._deliver(*packet)
            self._waited_ticks = 0

    def _skip_gap(self) -> None:
        while self._sequence not in self._held:
            self._sequence = (self._sequence + 1) & 0xFFFF
            self._lost_packets += 1
            self._total_lost += 1
        self._release()

    def _skip_all_gaps(self) -> None:
        while self._held:
            self._skip_gap()

    def _fill(self, byte_count: int) -> None:
        for at in range(0, byte_count, FRAME_BYTES):
            size = min(FRAME_BYTES, byte_count - at)
            self._deficit_bytes -= size
            self._filled_bytes += size
            self.on_audio(self._silence(size * self._scale))
