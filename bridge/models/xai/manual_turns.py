"""Manual turns on xAI, where a commit starts the reply and more speech would kill it."""

from collections.abc import Callable

from bridge.legs import prompts
from bridge.legs.model import ResponseEnded
from bridge.models.realtime.session import RealtimeSession

REPLY_WAIT_S = 3.0  # after a commit; one in which the server finds no speech gets no answer at all
MAX_HELD_S = 30
_CLEAR = {"type": "input_audio_buffer.clear"}


class ManualTurns:
    """Holds the caller's audio and commit while a response runs, so a cough cannot cut it short.

    Every commit gets a response, by a prompt if need be.
    """

    def __init__(
        self,
        session: RealtimeSession,
        send_audio: Callable[[bytes], None],
        flush_audio: Callable[[], None],
    ) -> None:
        self._session, self._queue = session, session.queue
        self._send_audio, self._flush_audio = send_audio, flush_audio
        self._held = bytearray()
        self._held_commit_at: int | None = None  # the offset in `_held` at which a turn ends
        self._turn_open = False
        self._uncommitted = False  # the server has audio in its buffer
        self._awaits_reply = False  # to a commit
        self._replied_to_audio = False  # the latest response answered a commit
        self._reply_wait = session.schedule.timer(self._on_no_reply)

    def start(self) -> None:
        self._turn_open = self._queue.caller_speaking = True

    def add_audio(self, audio: bytes) -> None:
        if not self._queue.busy:
            self._uncommitted = True
            self._send_audio(audio)
            return
        self._held += audio
        if len(self._held) > MAX_HELD_S * self._session.formats[0].bytes_per_s:
            self._session.stop_response()
            self._queue.on_refused(try_again=False)
            self._session.end_response(ResponseEnded("cancelled"))
            self.send_held()

    def commit(self) -> None:
        self._turn_open = False
        self._held_commit_at = len(self._held)
        self.send_held()

    def clear(self) -> None:
        self._turn_open = False
        del self._held[self._held_commit_at or 0 :]
        if self._uncommitted:  # with nothing to discard, a clear would only cancel the last reply
            self._flush_audio()
            self._session.send(_CLEAR)
            self._uncommitted = self._replied_to_audio = False
        if self._held_commit_at is None:
            self._queue.on_turn_abandoned()

    def before_request(self) -> None:
        """After a reply to audio, xAI ignores `response.create` until the buffer is cleared."""
        if self._replied_to_audio:
            self._replied_to_audio = False
            self._session.send(_CLEAR)

    def on_response_begins(self) -> None:
        self._reply_wait.stop()
        self._replied_to_audio = self._awaits_reply
        self._awaits_reply = False

    def send_held(self) -> None:
        """Send what was held, up to the first commit, if the server is free to take it."""
        if self._queue.busy or self._session.is_over:
            return
        commit_at, self._held_commit_at = self._held_commit_at, None
        audio = bytes(self._held[:commit_at])
        del self._held[:commit_at]
        step = self._session.formats[0].bytes_per_s
        for at in range(0, len(audio), step):
            self.add_audio(audio[at : at + step])
        if commit_at is not None:
            self._flush_audio()
            self._session.send({"type": "input_audio_buffer.commit"})
            self._uncommitted = False
            self._awaits_reply = True
            self._queue.on_implied()
            self._queue.caller_speaking = self._turn_open
            self._reply_wait.start(REPLY_WAIT_S)

    def _on_no_reply(self) -> None:
        self._awaits_reply = self._replied_to_audio = False
        self._queue.on_refused(try_again=False)
        if self._queue.caller_speaking:  # the next turn will be answered
            self.send_held()
        else:
            self._session.prompt(prompts.UNANSWERED)
