"""Works out where Backboard's responses begin and end.

The wire has no start event and promises no order. `response.done` may wait for a tool's result,
come before the tool call, or not come at all for a response that was cut. So wherever it is in
doubt, a short quiet decides.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bridge.call.model import ModelEvent, ToolCalled
from bridge.models.backboard_requests import Requests
from bridge.models.backboard_text import Transcripts
from bridge.models.implicit import ImplicitResponses

SETTLE_S = 0.8  # sooner than a caller can interrupt, finish and be answered
_AFTER_ERROR_S = 3.0  # the error may be about something else, and the response on its way


@dataclass
class _Reply:
    id: str
    item_id: str  # the provider's own, where Backboard passes it on
    length_ms: float = 0
    heard_ms: int | None = None  # for a truncate that has yet to be sent


class Responses:
    def __init__(
        self,
        emit: Callable[[ModelEvent], None],
        play: Callable[[str, bytes], None],
        send: Callable[[dict[str, Any]], None],
        send_truncate: Callable[[str, int], None],
    ) -> None:
        self._implicit = ImplicitResponses(emit, play)
        self._send_truncate = send_truncate
        self.requests = Requests(send, lambda: self._implicit.active)
        self.transcripts = Transcripts(emit)
        self._replies: deque[_Reply] = deque(maxlen=64)
        self._reply: _Reply | None = None  # the one that is arriving
        self._response_id = ""
        self._is_cut = self._has_called = self._has_failed = False  # of the running response
        self._done_owed = False  # for a response that we have ended, or never saw begin
        self._settling: asyncio.TimerHandle | None = None
        self._closed = False

    def on_audio(self, audio: bytes, length_ms: float, response_id: str, item_id: str) -> None:
        if response_id and response_id != self._response_id:
            if self._reply and self._response_id:
                self._end()
            self._response_id = response_id
        reply = self._reply
        if reply is None or (item_id and item_id != reply.item_id):
            reply = self._begin_reply(item_id)
        reply.length_ms += length_ms
        self.requests.due = False
        self._implicit.on_audio(audio)
        if self._settling:
            self._settle_soon()

    def on_tool_called(self, called: ToolCalled) -> None:
        self._begin()
        self._has_called = True
        self.requests.on_tool_called(called.call_id)
        self._settle_soon()
        self._implicit.on_tool_called(called)

    def on_hosted_call(self) -> None:
        """The answer is in a response to come, so this one is not empty."""
        if not self._implicit.active:
            self._stop_settling()
            self._done_owed = True
        self.requests.due = True

    def on_interrupted(self) -> None:
        """Audio that is on its way still belongs to the response that was cut."""
        self._is_cut = self._implicit.active
        self._done_owed |= self.requests.due
        self.requests.due = False
        self._settle_soon()

    def on_done(self, status: object) -> None:
        was_owed, self._done_owed = self._done_owed, False
        if self._implicit.active:
            self._is_cut |= status == "cancelled"
            self._has_failed = status == "failed"
            self._end()
            self.requests.send_if_free()
        elif self.requests.due and not was_owed:
            self._has_failed = status == "failed"
            self._wait(SETTLE_S, self._end_as_empty)

    def on_error(self) -> None:
        """It may have refused what we asked for, and then no response will come."""
        if self.requests.due and not self._implicit.active:
            self._has_failed = True
            self._wait(_AFTER_ERROR_S, self._end_as_empty)

    def cut(self) -> bool:
        """Returns whether there is a response that the provider has yet to stop."""
        if self._is_cut or not self._implicit.active:
            return False
        self._is_cut = True
        self._settle_soon()
        return True

    def truncate(self, reply_id: str, heard_ms: int) -> None:
        for reply in self._replies:
            if reply.id == reply_id and reply.item_id:
                reply.heard_ms = heard_ms
        if not self._implicit.active:
            self._send_truncates()

    def answer(self, call_id: str, name: str, output: Any, *, reply: bool) -> None:
        if self._has_called and not self._is_cut:
            self._done_owed = True
            self._end()
        self.requests.answer(call_id, name, output, reply=reply)

    def close(self) -> None:
        self._closed = True
        self._stop_settling()
        self.transcripts.on_response_ended()

    def _begin(self) -> None:
        if not self._implicit.active:
            self._stop_settling()
            self.requests.due = self._done_owed = self._has_failed = False

    def _begin_reply(self, item_id: str) -> _Reply:
        self._begin()
        self._reply = reply = _Reply(self._implicit.begin_reply(), item_id)
        self._replies.append(reply)
        self.transcripts.on_reply_begun(reply.id, item_id)
        return reply

    def _end(self) -> None:
        was_cut, has_failed = self._is_cut, self._has_failed
        self._stop_settling()
        self._reply = None
        self._is_cut = self._has_called = self._has_failed = False
        self.transcripts.on_response_ended()
        self._send_truncates()
        self._implicit.end("cancelled" if was_cut else "failed" if has_failed else "completed")

    def _end_as_empty(self) -> None:
        self.requests.due = False
        self._implicit.begin()
        self.on_done("failed" if self._has_failed else "completed")

    def _end_without_done(self) -> None:
        self._done_owed |= self._implicit.active
        self._end()
        self.requests.send_if_free()

    def _settle_soon(self) -> None:
        self._wait(SETTLE_S, self._end_without_done)

    def _wait(self, quiet_s: float, then: Callable[[], None]) -> None:
        self._stop_settling()
        if not self._closed:
            self._settling = asyncio.get_running_loop().call_later(quiet_s, then)

    def _stop_settling(self) -> None:
        if self._settling:
            self._settling.cancel()
        self._settling = None

    def _send_truncates(self) -> None:
        for reply in self._replies:
            heard_ms, reply.heard_ms = reply.heard_ms, None
            if heard_ms is not None and heard_ms < int(reply.length_ms):
                self._send_truncate(reply.item_id, heard_ms)
