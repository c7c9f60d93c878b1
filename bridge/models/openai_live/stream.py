"""GPT-Live's continuous audio: keeps its delay from growing, and divides it into responses."""

from collections.abc import Callable

import audioop

from bridge.audio.convert import Converter
from bridge.audio.formats import AudioFormat
from bridge.legs.model import ResponseEnded, ToolCalled
from bridge.legs.schedule import Schedule
from bridge.models.base.implicit import ImplicitResponses

_MAX_BACKLOG_S = 0.2
_KEPT_PAUSE_MS = 240  # never dropped from a pause, whose start may hold soft speech
_QUIET_LINE_RMS = 250  # -42 dBFS
_LINE_IDLE_AFTER_S = 0.3
_FILLER_MS = 100
_IDLE_PEAK = 100  # -50 dBFS; between words it sends zeros or a faint dither
_REPLY_ENDS_AFTER_MS = 500
_CUT_REPLY_ENDS_AFTER_MS = 100
_PROMPT_DELAY_S = 0.6  # a little less than it needs to begin its answer
_SPEECH_WAIT_S = 3.0  # for the voice to speak what the backend or a prompt gave it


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

    def admit(self, audio: bytes, *, quiet: bool) -> bool:
        """Count that audio in. Returns False if it is part of a pause that should be dropped."""
        now, duration_s = self._now(), len(audio) / self._bytes_per_s
        spare = quiet and self.pause_ms >= _KEPT_PAUSE_MS
        self.pause_ms = self.pause_ms + duration_s * 1000 if quiet else 0
        if spare and self._plays_until - now > _MAX_BACKLOG_S:
            return False
        self._plays_until = max(self._plays_until, now) + duration_s
        return True


class SteadyInput:
    """Sends the caller's audio at the pace of real time.

    The model speaks only while it gets audio, so gaps are filled with silence. It takes audio no
    faster than real time, so after a burst the pauses are shortened.
    """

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
        if self._backlog.admit(audio, quiet=quiet):
            self._send(audio)

    def _fill(self) -> None:
        """A line may not have opened yet, or may send nothing while the caller is silent."""
        if self._line_idle or self._backlog.waiting_s <= -_LINE_IDLE_AFTER_S:
            self.send(self._format.silence(self._format.byte_count(_FILLER_MS)))
            self._line_idle = True
            self._timer.start(self._backlog.waiting_s - _FILLER_MS / 2000)  # when half has played
        else:
            self._timer.start(self._backlog.waiting_s + _LINE_IDLE_AFTER_S)


class LiveResponses:
    """Finds replies and responses in a stream that marks neither.

    A reply is a stretch of sound. Its response also lasts while the backend is at work, and until
    the voice has had time to speak the result. If the backend broke off, so has the response.
    """

    def __init__(
        self, schedule: Schedule, responses: ImplicitResponses, audio_format: AudioFormat
    ) -> None:
        self._now, self._responses, self._format = schedule.now, responses, audio_format
        self._backlog = Backlog(schedule, audio_format)
        self._whole_samples = Converter(audio_format, audio_format).feed
        self._stall = schedule.timer(self._check_stall)
        self._awaiting_speech = schedule.timer(self._end_if_idle)
        self._has_output = False  # the response has speech, a tool call or a result to speak
        self._backend_failure: ResponseEnded | None = None
        self._prompted_at: float | None = None  # when we prompted during this response
        self.stopped = False  # the call drops audio until a new response begins
        self.speaking = self.backend_running = False
        self.spoke_at = 0.0  # when the last reply ended

    def on_audio(self, audio: bytes) -> None:
        audio = self._whole_samples(audio)
        quiet = audioop.max(self._format.decode(audio), 2) <= _IDLE_PEAK
        if self.stopped and self.speaking and self._has_begun_to_answer():
            self._end_reply()
        if not self.speaking:
            if quiet:
                return
            self._begin_reply()
        if self._backlog.admit(audio, quiet=quiet):
            self._responses.on_audio(audio)
        if self._backlog.pause_ms >= _REPLY_ENDS_AFTER_MS:
            self._end_reply()

    def on_prompted(self) -> None:
        if self._responses.active:
            self._prompted_at = self._now()

    def on_stopped(self) -> None:
        self.stopped = self._responses.active

    def on_backend_started(self) -> None:
        self.backend_running = True
        self._backend_failure = None
        self._awaiting_speech.stop()
        self._begin()

    def on_tool_called(self, called: ToolCalled) -> None:
        self.on_backend_started()
        self._has_output = True
        self._responses.on_tool_called(called)

    def on_backend_ended(self, ended: ResponseEnded, *, to_be_spoken: bool) -> None:
        if ended.outcome != "completed":
            self._begin()
            self._backend_failure = ended
        if (to_be_spoken or self._backend_failure) and not self.speaking:
            self._has_output = True
            self._awaiting_speech.start(_SPEECH_WAIT_S)
        self._end_if_idle()

    def _has_begun_to_answer(self) -> bool:
        """It may go from the words that were cut to its answer with hardly a pause."""
        return self._prompted_at is not None and (
            self._backlog.pause_ms >= _CUT_REPLY_ENDS_AFTER_MS
            or self._now() - self._prompted_at >= _PROMPT_DELAY_S
        )

    def _begin(self) -> None:
        if not self._responses.active:
            self._has_output = self.stopped = False
            self._prompted_at = self._backend_failure = None
            self._responses.begin()

    def _begin_reply(self) -> None:
        self.speaking = True
        self._awaiting_speech.stop()
        self._stall.start(_REPLY_ENDS_AFTER_MS / 1000)
        if self.stopped or self._prompted_at is not None:
            self._responses.end(self._backend_failure or ResponseEnded("cancelled"))
        self._begin()
        self._has_output = True

    def _end_reply(self) -> None:
        self.speaking, self.spoke_at = False, self._now()
        self._stall.stop()
        self._responses.end_reply()
        self._end_if_idle()

    def _check_stall(self) -> None:
        """A stream that stops is as silent as one that carries silence."""
        if (left_s := self._backlog.waiting_s + _REPLY_ENDS_AFTER_MS / 1000) > 0:
            self._stall.start(left_s)
        else:
            self._end_reply()

    def _end_if_idle(self) -> None:
        if self.speaking or self.backend_running or self._awaiting_speech.running:
            return
        was_prompted = self._prompted_at is not None
        self._prompted_at = None
        self.stopped = False
        ended = ResponseEnded("completed" if self._has_output else "cancelled")
        self._responses.end(self._backend_failure or ended)
        if was_prompted:  # the answer may be yet to come, or may have been in the words just heard
            self._awaiting_speech.start(_SPEECH_WAIT_S)
            self._begin()
