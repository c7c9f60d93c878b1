"""Works out where Backboard's responses begin and end."""

from collections.abc import Callable
from typing import Any

from bridge.legs.model import ModelEvent, ResponseEnded, ToolCalled
from bridge.legs.schedule import Schedule
from bridge.models.backboard.requests import Requests
from bridge.models.backboard.transcripts import Transcripts
from bridge.models.base.implicit import ImplicitResponses
from bridge.models.base.session import TAIL_S
from bridge.models.base.tool_rounds import ToolRounds
from bridge.models.realtime.replies import Replies, Reply

SETTLE_S = 0.8  # for a tool call, or for more of them


class Responses:
    """Reports one start and one end for each response, and tells `requests` when it may send.

    The wire has no start event and promises no order. `response.done` may wait for a tool's
    result, come before the tool call, or not come at all for a response that was cut. So wherever
    it is in doubt, a short quiet decides.
    """

    def __init__(
        self,
        schedule: Schedule,
        emit: Callable[[ModelEvent], None],
        play: Callable[[str, bytes], None],
        send: Callable[[dict[str, Any]], None],
        replies: Replies,
        rounds: ToolRounds,
    ) -> None:
        implicit = ImplicitResponses(emit, play)
        self._implicit, self._replies = implicit, replies
        self.requests = Requests(send, lambda: implicit.active, rounds)
        self.transcripts = Transcripts(emit)
        self._reply: Reply | None = None  # the one that is arriving
        self._response_id: str | None = None
        self._is_cut = self._has_called = False  # of the running response
        self._failure: ResponseEnded | None = None  # how it will end, if it has broken off
        self._failure_reported = False  # for the last response, and the provider may repeat it
        self._expects_late_done = False  # for a response that we have ended, or never saw begin
        self._ending = schedule.timer(self._end_without_done)
        self._quiet_s = 0.0  # if set, each piece of audio restarts `_ending` with this delay
        self._empty = schedule.timer(self._end_as_empty)

    @property
    def is_running_or_due(self) -> bool:
        return self._implicit.active or self.requests.due

    def progress(self) -> object:
        """Changes with each piece of the running response."""
        return self._reply and (self._reply.id, self._reply.length_ms), self._has_called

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
        turn_ended = final if by_caller else self.transcripts.is_of_another_reply(item_id)
        if turn_ended:
            self.on_caller_turn_ended()
        if by_caller:
            self.transcripts.on_caller_text(item_id, text, final=final)
        else:
            self.transcripts.on_agent_text(item_id, text, final=final, reply_due=self.requests.due)

    def on_tool_called(self, called: ToolCalled) -> None:
        if not self.requests.on_tool_called(called.call_id):
            return
        self._begin()
        self._has_called = True
        if not self._is_cut:
            self._end_after_quiet(SETTLE_S)
        self._implicit.on_tool_called(called)

    def on_hosted_call(self) -> None:
        """The answer is in a response to come, so this one is not empty."""
        if not self._implicit.active:
            self._stop_waiting()
            self._expects_late_done = True
        self.requests.due = True

    def on_interrupted(self) -> None:
        """Audio that is on its way still belongs to the response that was cut, but not for long."""
        self._is_cut = self._implicit.active
        self._expects_late_done |= self.requests.due
        self.requests.due = False
        self._stop_waiting()
        self._ending.start(TAIL_S if self._is_cut else SETTLE_S)

    def on_caller_turn_ended(self) -> None:
        """A sign that the caller's turn is over: what follows a cut response is their answer."""
        if self._is_cut:
            self._expects_late_done = True
            self._end()
            self._ending.start(SETTLE_S)  # send nothing yet: it would collide with that answer

    def on_done(self, ended: ResponseEnded) -> None:
        is_late, self._expects_late_done = self._expects_late_done, False
        broke_off = ended.outcome in ("incomplete", "failed")
        if self._implicit.active:
            self._is_cut |= ended.outcome == "cancelled"
            if broke_off and not self._failure:
                self._failure = ended
                self._failure_reported = True
            self._end()
            self.requests.send_if_free()
        elif broke_off and not is_late:
            self._failure = self._failure or ended
            self._end_as_empty_soon()
        elif self.requests.due and not is_late:
            self._end_as_empty_soon()

    def on_provider_broke_off(self, ended: ResponseEnded) -> None:
        """The provider's own event says so. It may come before or after `response.done`."""
        if self._failure_reported:
            self._failure_reported = False
        elif self._implicit.active:
            self._failure = ended
            self._end_after_quiet(TAIL_S)
        else:
            self._failure = ended
            self._end_as_empty_soon()

    def give_up(self, failure: ResponseEnded) -> None:
        """An error has stopped the running response, or came in place of the one that was due."""
        if self._implicit.active:
            self._failure = failure
            self._end_without_done()
        elif self.requests.due:
            self._failure = failure
            self._end_as_empty()

    def cut(self) -> bool:
        """Returns whether there is a response that the provider has yet to stop."""
        if self._is_cut or not self._implicit.active:
            return False
        self._is_cut = True
        self._end_after_quiet(TAIL_S)  # it may ignore the cancel, and talk on
        return True

    def answer(self, call_id: str, name: str, output: Any, *, reply: bool) -> None:
        if self._has_called and not self._is_cut:
            self._expects_late_done = True
            self._end()
        self.requests.answer(call_id, name, output, reply=reply)

    def _begin(self) -> None:
        if not self._implicit.active:
            self._stop_waiting()
            self.requests.due = self._expects_late_done = self._failure_reported = False
            self._failure = None

    def _end(self) -> None:
        ended = ResponseEnded("cancelled") if self._is_cut else self._failure or ResponseEnded()
        self._stop_waiting()
        self._reply = self._failure = None
        self._is_cut = self._has_called = False
        self.transcripts.on_response_ended()
        self._replies.on_response_ended()
        self._implicit.end(ended)

    def _end_as_empty_soon(self) -> None:
        """Not at once, since audio or a tool call may come after the response's end."""
        self._stop_waiting()
        self._empty.start(SETTLE_S)

    def _end_as_empty(self) -> None:
        self.requests.due = self._expects_late_done = False
        self._implicit.begin()
        self._end()
        self.requests.send_if_free()

    def _end_without_done(self) -> None:
        self._expects_late_done |= self._implicit.active
        self._end()
        self.requests.send_if_free()

    def _end_after_quiet(self, quiet_s: float) -> None:
        self._quiet_s = quiet_s
        self._ending.start(quiet_s)

    def _stop_waiting(self) -> None:
        self._quiet_s = 0
        self._ending.stop()
        self._empty.stop()
