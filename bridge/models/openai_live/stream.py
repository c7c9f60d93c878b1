"""GPT-Live's endless real-time audio, kept from running late and cut into responses."""

import audioop
from collections.abc import Callable

from bridge.audio.convert import Converter
from bridge.audio.formats import AudioFormat
from bridge.legs.model import ToolCalled
from bridge.legs.schedule import Schedule
from bridge.models.base.implicit import ImplicitResponses, Outcome

_MAX_BACKLOG_S = 0.2
_KEPT_PAUSE_MS = 240  # of each pause, however late the stream is: soft sounds border on speech
_QUIET_LINE_RMS = 250  # -42 dBFS
_LINE_IDLE_AFTER_S = 0.3
_FILLER_MS = 100
_IDLE_PEAK = 100  # -50 dBFS; between words it sends zeros or a faint dither
_REPLY_ENDS_AFTER_MS = 500
_CUT_REPLY_ENDS_AFTER_MS = 100
_TAKES_A_PROMPT_S = 0.6  # a little less than it needs to begin its answer
_SPEAKS_A_RESULT_S = 3.0


class Backlog:
    """How much of a real-time stream is waiting to be played.

    After a burst, such a stream stays late for good unless something is left out: its pauses.
    """

    def __init__(self, schedule: Schedule, audio_format: AudioFormat) -> None:
        self._now, self._bytes_per_s = schedule.now, audio_format.bytes_per_s
        self._plays_until = self._now()
        self.pause_ms = 0.0

    @property
    def waiting_s(self) -> float:
        """Negative once it has run dry."""
        return self._plays_until - self._now()

    def admits(self, audio: bytes, *, quiet: bool) -> bool:
        now, duration_s = self._now(), len(audio) / self._bytes_per_s
        spare = quiet and self.pause_ms >= _KEPT_PAUSE_MS
        self.pause_ms = self.pause_ms + duration_s * 1000 if quiet else 0
        if spare and self._plays_until - now > _MAX_BACKLOG_S:
            return False
        self._plays_until = max(self._plays_until, now) + duration_s
        return True


class SteadyInput:
    """The caller's audio is the model's clock: it is mute without, and late after a burst."""

    def __init__(
        self, schedule: Schedule, send: Callable[[bytes], None], audio_format: AudioFormat
    ) -> None:
        self._send, self._format = send, audio_format
        self._backlog = Backlog(schedule, audio_format)
        self._timer = schedule.timer(self._fill)
        self._line_idle = False

    def start(self) -> None:
        self._timer.start(_LINE_IDLE_AFTER_S)

    def send(self, audio: bytes) -> None:
        self._line_idle = False
        quiet = audioop.rms(self._format.decode(audio), 2) < _QUIET_LINE_RMS
        if self._backlog.admits(audio, quiet=quiet):
            self._send(audio)

    def _fill(self) -> None:
        """A line may not have opened yet, or may send nothing while the caller is silent."""
        if self._line_idle or self._backlog.waiting_s <= -_LINE_IDLE_AFTER_S:
            self.send(self._format.silence(self._format.byte_count(_FILLER_MS)))
            self._line_idle = True
        patience_s = -_FILLER_MS / 2000 if self._line_idle else _LINE_IDLE_AFTER_S
        self._timer.start(self._backlog.waiting_s + patience_s)


class LiveResponses:
    """A reply is a stretch of sound. Its response also lasts while the backend is at work."""

    def __init__(
        self, schedule: Schedule, responses: ImplicitResponses, audio_format: AudioFormat
    ) -> None:
        self._now, self._responses, self._format = schedule.now, responses, audio_format
        self._backlog = Backlog(schedule, audio_format)
        self._whole_samples = Converter(audio_format, audio_format).feed
        self._stall = schedule.timer(self._check_stall)
        self._awaiting_speech = schedule.timer(self._settle)
        self._outcome: Outcome = "cancelled"
        self._asked_at: float | None = None  # if during this response: then another is owed
        self.stopped = False  # the call drops audio until a new response begins
        self.speaking = self.backend_running = False
        self.spoke_at = 0.0  # when the last reply ended

    def on_audio(self, audio: bytes) -> None:
        audio = self._whole_samples(audio)
        quiet = audioop.max(self._format.decode(audio), 2) <= _IDLE_PEAK
        if self.stopped and self.speaking and self._moved_on():
            self._end_reply()
        if not self.speaking:
            if quiet:
                return
            self._begin_reply()
        if self._backlog.admits(audio, quiet=quiet):
            self._responses.on_audio(audio)
        if self._backlog.pause_ms >= _REPLY_ENDS_AFTER_MS:
            self._end_reply()

    def on_asked(self) -> None:
        if self._responses.active:
            self._asked_at = self._now()

    def on_stopped(self) -> None:
        self.stopped = self._responses.active

    def on_backend_started(self) -> None:
        self.backend_running = True
        self._awaiting_speech.stop()
        self._begin()

    def on_tool_called(self, called: ToolCalled) -> None:
        self.on_backend_started()
        self._outcome = "completed"
        self._responses.on_tool_called(called)

    def on_backend_ended(self, *, to_be_spoken: bool, failed: bool) -> None:
        if (to_be_spoken or failed) and not self.speaking:
            self._outcome = "failed" if failed else "completed"
            self._awaiting_speech.start(_SPEAKS_A_RESULT_S)
        self._settle()

    def _moved_on(self) -> bool:
        """It may go from the words that were cut to its answer with hardly a pause."""
        return self._asked_at is not None and (
            self._backlog.pause_ms >= _CUT_REPLY_ENDS_AFTER_MS
            or self._now() - self._asked_at >= _TAKES_A_PROMPT_S
        )

    def _begin(self) -> None:
        if not self._responses.active:
            self._outcome, self._asked_at, self.stopped = "cancelled", None, False
            self._responses.begin()

    def _begin_reply(self) -> None:
        self.speaking = True
        self._awaiting_speech.stop()
        self._stall.start(_REPLY_ENDS_AFTER_MS / 1000)
        if self.stopped or self._asked_at is not None:
            self._responses.end("cancelled")
        self._begin()
        self._outcome = "completed"

    def _end_reply(self) -> None:
        self.speaking, self.spoke_at = False, self._now()
        self._stall.stop()
        self._responses.end_reply()
        self._settle()

    def _check_stall(self) -> None:
        """A stream that stops is as silent as one that carries silence."""
        if (left_s := self._backlog.waiting_s + _REPLY_ENDS_AFTER_MS / 1000) > 0:
            self._stall.start(left_s)
        else:
            self._end_reply()

    def _settle(self) -> None:
        if self.speaking or self.backend_running or self._awaiting_speech.running:
            return
        owes_another, self._asked_at, self.stopped = self._asked_at is not None, None, False
        self._responses.end(self._outcome)
        if owes_another:  # its answer may be to come, or may have been in the words just heard
            self._awaiting_speech.start(_SPEAKS_A_RESULT_S)
            self._begin()
