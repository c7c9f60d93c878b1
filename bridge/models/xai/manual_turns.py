"""Manual turns on xAI, where a commit starts the reply and more speech would kill it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bridge.legs import prompts
from bridge.legs.model import ModelListener, SessionSpec
from bridge.models.realtime.session import RealtimeSession
from bridge.models.realtime.wire import Event
from bridge.models.xai.session import XaiSession

if TYPE_CHECKING:
    from bridge.models.xai.settings import XaiSettings

REPLY_WAIT_S = 3.0  # after a commit; one in which the server finds no speech gets no answer at all
CANCEL_WAIT_S = 1.0
MAX_HELD_S = 30


class ManualSession(XaiSession):
    """The caller's audio is held back while a response runs, so a cough cannot cut it short."""

    server_interrupts = False

    def __init__(self, settings: XaiSettings, spec: SessionSpec, listener: ModelListener) -> None:
        super().__init__(settings, spec, listener)
        self._held = bytearray()
        self._held_commit_at: int | None = None  # where in it a finished turn ends
        self._turn_open = False
        self._uncommitted = False  # the server has audio in its buffer
        self._awaits_reply = self._replied_to_audio = False
        self._reply_wait = self.schedule.timer(self._on_no_reply)
        self._cancel_wait = self.schedule.timer(lambda: self.end_response("cancelled"))
        for edge in ("started", "stopped"):  # the turns are the bridge's, whatever it hears
            self.handlers[f"input_audio_buffer.speech_{edge}"] = None

    def start_turn(self) -> None:
        self._turn_open = self.responses.caller_speaking = True

    def send_audio(self, audio: bytes) -> None:
        if not self.responses.busy:
            self._forward(audio)
            return
        self._held += audio
        if len(self._held) > MAX_HELD_S * self.formats[0].bytes_per_s:
            self.stop_response()
            self.responses.on_refused(try_again=False)
            self.end_response("cancelled")
            self._release()

    def commit_turn(self) -> None:
        self._turn_open, self._held_commit_at = False, len(self._held)
        self._release()

    def clear_turn(self) -> None:
        self._turn_open = False
        del self._held[self._held_commit_at or 0 :]
        if self._uncommitted:  # with nothing to discard, a clear would only cancel the last reply
            self.flush_audio()
            super().clear_turn()
            self._uncommitted = self._replied_to_audio = False
        if self._held_commit_at is None:
            self.responses.on_turn_abandoned()

    def stop_response(self) -> None:
        if self.responses.active is not None and not self._stopping:
            RealtimeSession.stop_response(self)
            self._cancel_wait.start(CANCEL_WAIT_S)

    def create_response(self) -> None:
        if self._replied_to_audio:  # or the request would be dropped without a word
            self._replied_to_audio = False
            super().clear_turn()
        super().create_response()

    def begin_response(self, response_id: str) -> None:
        self._reply_wait.stop()
        self._cancel_wait.stop()
        self._replied_to_audio, self._awaits_reply = self._awaits_reply, False
        super().begin_response(response_id)

    def update_formats(self) -> None:
        """Comes after every response. What is held is in the old format, so it goes first."""
        self._release()
        super().update_formats()

    def on_error(self, event: Event) -> None:
        super().on_error(event)
        self._release()

    def _forward(self, audio: bytes) -> None:
        self._uncommitted = True
        super().send_audio(audio)

    def _release(self) -> None:
        """Send what was held, up to the first commit, if the server is free to take it."""
        if self.responses.busy or self.is_over:
            return
        commit_at, self._held_commit_at = self._held_commit_at, None
        audio = bytes(self._held[:commit_at])
        del self._held[:commit_at]
        step = self.formats[0].bytes_per_s
        for at in range(0, len(audio), step):
            self._forward(audio[at : at + step])
        if commit_at is not None:
            self.flush_audio()
            self.send({"type": "input_audio_buffer.commit"})
            self._uncommitted, self._awaits_reply = False, True
            self.responses.on_implied()
            self.responses.caller_speaking = self._turn_open
            self._reply_wait.start(REPLY_WAIT_S)

    def _on_no_reply(self) -> None:
        self._awaits_reply = self._replied_to_audio = False
        self.responses.on_refused(try_again=False)
        if self.responses.caller_speaking:  # the next turn will be answered
            self._release()
        else:
            self.prompt(prompts.UNANSWERED)
