"""Works out where Backboard's responses begin and end.

The wire has no start event and promises no order. `response.done` may wait for a tool's result,
come before the tool call, or not come at all for a response that was cut. So wherever it is in
doubt, a short quiet decides.
"""

from collections.abc import Callable
from typing import Any

from bridge.legs.model import ModelEvent, ToolCalled
from bridge.legs.schedule import Schedule
from bridge.models.backboard.requests import Requests
from bridge.models.backboard.transcripts import Transcripts
from bridge.models.base.implicit import ImplicitResponses
from bridge.models.base.session import TAIL_S
from bridge.models.realtime.replies import Replies, Reply

SETTLE_S = 0.8  # for a tool call, or for more of them
_AFTER_ERROR_S = 3.0  # the error may be about something else, and the response on its way


class Responses:
    def __init__(
        self,
        schedule: Schedule,
        emit: Callable[[ModelEvent], None],
        play: Callable[[str, bytes], None],
        send: Callable[[dict[str, Any]], None],
        replies: Replies,
    ) -> None:
        implicit = ImplicitResponses(emit, play)
        self._implicit, self._replies = implicit, replies
        self.requests = Requests(send, lambda: implicit.active)
        self.transcripts = Transcripts(emit)
        self._reply: Reply | None = None  # the one that is arriving
        self._response_id: str | None = None
        self._is_cut = self._has_called = self._has_failed = False  # of the running response
        self._done_owed = False  # for a response that we have ended, or never saw begin
        self._ending = schedule.timer(self._end_without_done)
        self._quiet_s = 0.0  # if set, audio puts that end off by this long
        self._empty = schedule.timer(self._end_as_empty)

    def on_audio(
        self, audio: bytes, length_ms: float, response_id: str | None, item_id: str | None
    ) -> None:
        if response_id and response_id != self._response_id:
            if self._response_id and (self._reply or self._is_cut):
                self._end()
            self._response_id = response_id
        reply = self._reply
        if reply is None or (item_id and item_id != reply.item_id):
            if self._is_cut and reply and reply.item_id and not response_id:
                self._end()
            self._begin()
            self._reply = reply = self._replies.add(self._implicit.begin_reply(), item_id)
            self.transcripts.on_reply_begun(reply.id, item_id or "")
        reply.length_ms += length_ms
        self.requests.due = False
        self._implicit.on_audio(audio)
        if self._quiet_s:
            self._ending.start(self._quiet_s)

    def on_text(self, item_id: str, text: str, *, by_caller: bool, final: bool) -> None:
        moved_on = final if by_caller else self.transcripts.is_of_another_reply(item_id)
        if moved_on:
            self.on_moved_on()
        if by_caller:
            self.transcripts.on_caller_text(item_id, text, final=final)
        else:
            self.transcripts.on_agent_text(item_id, text, final=final, reply_due=self.requests.due)

    def on_tool_called(self, called: ToolCalled) -> None:
        self._begin()
        self._has_called = True
        self.requests.on_tool_called(called.call_id)
        if not self._is_cut:
            self._end_after_quiet(SETTLE_S)
        self._implicit.on_tool_called(called)

    def on_hosted_call(self) -> None:
        """The answer is in a response to come, so this one is not empty."""
        if not self._implicit.active:
            self._stop_waiting()
            self._done_owed = True
        self.requests.due = True

    def on_interrupted(self) -> None:
        """Audio that is on its way still belongs to the response that was cut, but not for long."""
        self._is_cut = self._implicit.active
        self._done_owed |= self.requests.due
        self.requests.due = False
        self._stop_waiting()
        self._ending.start(TAIL_S if self._is_cut else SETTLE_S)

    def on_moved_on(self) -> None:
        """A sign that the caller's turn is over: what follows a cut response is their answer."""
        if self._is_cut:
            self._done_owed = True
            self._end()
            self._ending.start(SETTLE_S)  # a held request would cross that answer

    def on_done(self, status: object) -> None:
        was_owed, self._done_owed = self._done_owed, False
        if self._implicit.active:
            self._is_cut |= status == "cancelled"
            self._has_failed = status == "failed"
            self._end()
            self.requests.send_if_free()
        elif self.requests.due and not was_owed:
            self._has_failed = status == "failed"
            self._stop_waiting()
            self._empty.start(SETTLE_S)

    def on_error(self) -> None:
        """It may have refused what we asked for, and then no response will come."""
        if self.requests.due and not self._implicit.active:
            self._has_failed = True
            self._stop_waiting()
            self._empty.start(_AFTER_ERROR_S)

    def cut(self) -> bool:
        """Returns whether there is a response that the provider has yet to stop."""
        if self._is_cut or not self._implicit.active:
            return False
        self._is_cut = True
        self._end_after_quiet(TAIL_S)  # it may ignore the cancel, and talk on
        return True

    def answer(self, call_id: str, name: str, output: Any, *, reply: bool) -> None:
        if self._has_called and not self._is_cut:
            self._done_owed = True
            self._end()
        self.requests.answer(call_id, name, output, reply=reply)

    def _begin(self) -> None:
        if not self._implicit.active:
            self._stop_waiting()
            self.requests.due = self._done_owed = self._has_failed = False

    def _end(self) -> None:
        was_cut, has_failed = self._is_cut, self._has_failed
        self._stop_waiting()
        self._reply = None
        self._is_cut = self._has_called = self._has_failed = False
        self.transcripts.on_response_ended()
        self._replies.settle()
        self._implicit.end("cancelled" if was_cut else "failed" if has_failed else "completed")

    def _end_as_empty(self) -> None:
        self.requests.due = False
        self._implicit.begin()
        self.on_done("failed" if self._has_failed else "completed")

    def _end_without_done(self) -> None:
        self._done_owed |= self._implicit.active
        self._end()
        self.requests.send_if_free()

    def _end_after_quiet(self, quiet_s: float) -> None:
        self._quiet_s = quiet_s
        self._ending.start(quiet_s)

    def _stop_waiting(self) -> None:
        self._quiet_s = 0
        self._ending.stop()
        self._empty.stop()
