"""The caller's audio on its way to the model."""

from bridge.audio.convert import Converter
from bridge.audio.formats import MULAW, AudioFormat
from bridge.legs.model import Model
from bridge.legs.schedule import Schedule

MAX_KEPT_S = 20
_QUIET_BATCH_MS = 200
_SPEECH_BATCH_MS = 120
_BATCH_TIMER_S = 1.0  # fires only if the line stops sending, and then sends what is left


class Uplink:
    """Converts, batches frames, and keeps what no model has answered yet.

    The kept audio is the caller's first words while a session opens, and their last words when
    one fails.
    """

    __slots__ = (
        "_batch", "_batch_timer", "_batched_bytes", "_converter", "_kept", "_max_kept_bytes",
        "_model", "_now", "_quiet_batch_bytes", "_restart_timer_at", "_speech_batch_bytes", "keeps",
        "kept_since",
    )  # fmt: skip

    def __init__(self, schedule: Schedule) -> None:
        self._now = schedule.now
        self._batch_timer = schedule.timer(self._send_batch)
        self._restart_timer_at = 0.0
        self._batch: list[bytes] = []
        self._batched_bytes = 0
        self._kept = bytearray()
        self._model: Model | None = None
        self._converter = Converter(MULAW, MULAW)
        self.keeps = True  # false while what the caller says is not meant for any model
        self.kept_since = self._now()
        self._max_kept_bytes = 0
        self.set_line_format(MULAW)

    @property
    def kept_ms(self) -> float:
        return self._converter.source.duration_ms(len(self._kept))

    def set_line_format(self, line_format: AudioFormat) -> None:
        self._send_batch()
        self._kept.clear()
        self._converter = Converter(line_format, self._converter.target)
        self._quiet_batch_bytes = line_format.byte_count(_QUIET_BATCH_MS)
        self._speech_batch_bytes = line_format.byte_count(_SPEECH_BATCH_MS)
        self._max_kept_bytes = MAX_KEPT_S * line_format.bytes_per_s

    def set_model_format(self, model_format: AudioFormat) -> None:
        if model_format != self._converter.target:
            self._converter = Converter(self._converter.source, model_format)

    def open(self, model: Model) -> None:
        """Give the model what was kept, and from now on all that comes."""
        self._model = model
        size = self._quiet_batch_bytes
        for at in range(0, len(self._kept), size):
            self._forward(bytes(self._kept[at : at + size]))

    def shut(self) -> None:
        self._send_batch()
        if (tail := self._converter.flush()) and self._model:
            self._model.send_audio(tail)
        self._model = None

    def forget(self, keep_ms: int = 0) -> None:
        keep_bytes = self._converter.source.byte_count(keep_ms)
        self._kept = self._kept[max(0, len(self._kept) - keep_bytes) :]
        self.kept_since = self._now() - keep_ms / 1000

    def send(self, audio: bytes) -> None:
        if self._batch:
            audio = self._take_batch() + audio
        if audio:
            self._forward(audio)
        if self.keeps:
            self._kept += audio
        if len(self._kept) > self._max_kept_bytes:
            del self._kept[: -self._max_kept_bytes]
            self.kept_since = self._now() - MAX_KEPT_S

    def send_quiet(self, audio: bytes, rest_ms: int) -> None:
        """For audio that nobody is listening for. It shares a message, and need not be kept.

        Faint sound may be a second speaker, so it waits half as long as a line at rest.
        """
        if self._model is None:  # a long wait must not push their last words out
            if not rest_ms and len(self._kept) < self._max_kept_bytes // 2:
                self.send(audio)
        elif self._add_to_batch(audio) >= (2 if rest_ms else 1) * self._quiet_batch_bytes:
            self._forward(self._take_batch())

    def send_mid_word(self, audio: bytes) -> None:
        """For speech, or a short gap in it, that cannot be the end of the turn."""
        if self._add_to_batch(audio) >= self._speech_batch_bytes:
            self._send_batch()

    def _add_to_batch(self, audio: bytes) -> int:
        if not self._batch and (now := self._now()) > self._restart_timer_at:
            self._restart_timer_at = now + _BATCH_TIMER_S / 2
            self._batch_timer.start(_BATCH_TIMER_S)
        self._batch.append(audio)
        self._batched_bytes += len(audio)
        return self._batched_bytes

    def _take_batch(self) -> bytes:
        audio = b"".join(self._batch)
        self._batch.clear()
        self._batched_bytes = 0
        return audio

    def _send_batch(self) -> None:
        self.send(b"")

    def _forward(self, audio: bytes) -> None:
        if self._model and (audio := self._converter.feed(audio)):
            self._model.send_audio(audio)
