"""Holds back what a model does while it is unclear whether the caller has taken the turn.

A provider answers whatever it took for a turn, a bark or an "mm-hm" too, and a reply that is paused
may go on to call a tool. Neither may reach the call before the verdict.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from bridge.legs.model import (
    FormatsChanged,
    Model,
    ModelEvent,
    ModelListener,
    ReplyEnded,
    ResponseEnded,
    ResponseStarted,
    ToolCalled,
    ToolsCancelled,
    Transcribed,
    Working,
)

_MAX_HELD_BYTES = 8 << 20
_EVENT_BYTES = 1000  # what an event counts for
_ANSWER_COMES_WITHIN_S = 5
_NOT_RUN = {"error": "Not run, since the caller did not hear this response out."}
_IN_ORDER = (ReplyEnded, ResponseEnded, ToolCalled, ToolsCancelled, Transcribed, FormatsChanged)


@dataclass(frozen=True, slots=True)
class _Start:
    is_asked_for: bool  # by the bridge, so it is more than an answer to the sound in question


@dataclass(frozen=True, slots=True)
class _Audio:
    reply_id: str
    audio: bytes


_Step = _Start | _Audio | ModelEvent


class ResponseGate:
    """Stands between one session and the call. Open, it passes everything straight on."""

    def __init__(self, listener: ModelListener, now: Callable[[], float]) -> None:
        self._listener, self._now = listener, now
        self.model: Model | None = None
        self.holds_answers = False  # responses that the bridge did not ask for
        self.holds_all = False  # tool calls too, and any new response
        self.has_dropped = False  # an answer, since `drop_answer`
        self._held: deque[_Step] = deque()
        self._held_bytes = 0
        self._is_asked = self._is_responding = self._is_dropping = False
        self._drops_until = -inf
        self._dropped_ids: deque[str] = deque(maxlen=16)

    @property
    def has_response(self) -> bool:
        """Whether a whole new response is waiting, so that the earlier one is over."""
        return any(isinstance(step, _Start) for step in self._held)

    @property
    def is_full(self) -> bool:
        return self._held_bytes > _MAX_HELD_BYTES

    def on_asked(self) -> None:
        """The model has been given a prompt or a tool's result."""
        self._is_asked = True

    def on_reply_audio(self, reply_id: str, audio: bytes) -> None:
        if self._held:
            self._hold(_Audio(reply_id, audio), len(audio))
        elif self._is_dropping:
            self._drop(_Audio(reply_id, audio))
        elif reply_id not in self._dropped_ids:
            self._listener.on_reply_audio(reply_id, audio)

    def on_model_event(self, event: ModelEvent) -> None:
        if isinstance(event, ResponseStarted):
            self._on_started()
        elif isinstance(event, _IN_ORDER) and getattr(event, "speaker", "") != "caller":
            self._is_responding &= not isinstance(event, ResponseEnded)
            if self._held or (
                self.holds_all and isinstance(event, ToolCalled) and not self._is_dropping
            ):
                self._hold(event)
            else:
                self._pass(event)
        else:
            if isinstance(event, Working) and not (self.holds_answers or self._expects_answer):
                self._is_asked = True  # its own tool's result is to follow
            self._listener.on_model_event(event)

    def open(self) -> None:
        """Pass on what was held, and all that follows."""
        self.holds_answers = self.holds_all = False
        self._drops_until = -inf
        self._flush(drops_answers=False)

    def close(self) -> None:
        """The session is over, and nothing more of it is passed on."""
        self.model = None
        self._held.clear()

    def let_reply_go_on(self) -> None:
        """The pause is over, although there is no verdict yet."""
        self.holds_all = False
        while self._held and not isinstance(self._held[0], _Start):
            self._pass(self._held.popleft())

    def refuse_tools(self) -> None:
        """The reply was cut before the calls that it went on to make."""
        while self._held and not isinstance(self._held[0], _Start):
            step = self._held.popleft()
            if isinstance(step, ToolCalled):
                self._refuse(step)
            else:
                self._pass(step)

    def drop_answer(self) -> None:
        """The sound needs no answer, whether that is held or has yet to begin."""
        self.holds_answers = self.holds_all = self.has_dropped = False
        has_begun = self.has_response
        self._flush(drops_answers=True)
        if not has_begun:
            self._drops_until = self._now() + _ANSWER_COMES_WITHIN_S
        if self.model:
            self.model.decline_turn()

    def expect_new_turn(self) -> None:
        """The caller speaks again, so an answer to what went before is out of date."""
        self._drops_until = -inf
        if self.has_response:
            self.refuse_tools()
            self._flush(drops_answers=True)

    @property
    def _expects_answer(self) -> bool:
        return self._now() < self._drops_until

    def _on_started(self) -> None:
        start = _Start(self._is_asked or self._is_responding)
        self._is_asked, self._is_responding = False, True
        is_unwanted, self._drops_until = self._expects_answer and not start.is_asked_for, -inf
        if is_unwanted and not self._held:
            self._is_dropping = self.has_dropped = True
            self._cancel()
        elif self._held or self.holds_all or (self.holds_answers and not start.is_asked_for):
            self._hold(start)
        else:
            self._pass(start)

    def _hold(self, step: _Step, size: int = _EVENT_BYTES) -> None:
        self._held_bytes = self._held_bytes + size if self._held else size
        self._held.append(step)
        if self.is_full:  # only a flood gets here; the playout has a bound of its own
            self.open()

    def _flush(self, *, drops_answers: bool) -> None:
        steps, self._held, self._held_bytes = self._held, deque(), 0
        for step in steps:
            if self.model is None:
                return
            if isinstance(step, _Start) and drops_answers and not step.is_asked_for:
                self._is_dropping = self.has_dropped = True
            else:
                self._pass(step)
        if steps and self._is_dropping:
            self._cancel()

    def _pass(self, step: _Step) -> None:
        if isinstance(step, _Start):
            self._is_dropping = False
            self._listener.on_model_event(ResponseStarted())
        elif self._is_dropping and not isinstance(step, FormatsChanged | ToolsCancelled):
            self._drop(step)
        elif isinstance(step, _Audio):
            self._listener.on_reply_audio(step.reply_id, step.audio)
        elif not (isinstance(step, Transcribed) and step.id in self._dropped_ids):
            self._listener.on_model_event(step)

    def _drop(self, step: _Step) -> None:
        match step:
            case _Audio(reply_id) if reply_id not in self._dropped_ids and self.model:
                self._dropped_ids.append(reply_id)
                self.model.truncate(reply_id, 0)
            case ToolCalled():
                self._refuse(step)
            case ResponseEnded():
                self._is_dropping = False

    def _refuse(self, called: ToolCalled) -> None:
        if self.model:
            self.model.send_tool_result(called.call_id, called.name, _NOT_RUN, reply=False)

    def _cancel(self) -> None:
        if self.model:
            self.model.stop_response()
