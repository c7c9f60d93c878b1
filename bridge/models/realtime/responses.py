"""Reads the Realtime protocol's responses: their replies, tool calls and usage.

Any id, status or announcement may be missing, so a response can begin with whatever comes first.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

from bridge.audio.formats import AudioFormat
from bridge.legs import model as call
from bridge.legs.model import ModelListener, Skipped
from bridge.legs.words import asks
from bridge.models.base.implicit import Outcome
from bridge.models.base.session import (
    MAX_OPEN_CALLS,
    MAX_TEXT_CHARS,
    EventSession,
    RunningTotal,
    made_up_id,
)
from bridge.models.base.settings import ModelSettings
from bridge.models.realtime import wire
from bridge.models.realtime.replies import Replies, Reply
from bridge.models.realtime.requests import ResponseQueue
from bridge.models.realtime.wire import Event
from bridge.wire.messages import decode_audio

_HOSTED_PROGRESS = ("_arguments.done", ".in_progress", ".completed", ".failed")


class ResponseReader(EventSession):
    decode = wire.decode_event
    formats: tuple[AudioFormat, AudioFormat]  # input, output

    def __init__(
        self, settings: ModelSettings, listener: ModelListener, url: str, headers: Mapping[str, str]
    ) -> None:
        super().__init__(settings, listener, url, headers)
        self.responses = ResponseQueue(self.create_response)
        self._announces = False  # it has sent a `response.created`; not every server does
        self._past_responses: deque[str] = deque(maxlen=16)
        self._stopping = False  # we have cancelled the running response, or the server is to
        self._completed = False  # the last response ran to its end
        self._replies = Replies(lambda truncate: None if self.is_over else self.send(truncate))
        self._reply: Reply | None = None  # the one that is arriving
        self._called: deque[str] = deque(maxlen=MAX_OPEN_CALLS)
        self._partial_calls: dict[str, wire.Item] = {}
        self._billed_s = RunningTotal()
        self.handlers = {
            "response.created": self._on_response_created,
            "response.output_item.added": self._on_item_added,
            "response.output_item.done": self.on_item_done,
            "response.function_call_arguments.done": self.on_arguments_done,
            "response.done": self._on_response_done,
        }
        for step in _HOSTED_PROGRESS:
            self.handlers[f"response.mcp_call{step}"] = lambda _: self.emit(call.Working())
        for audio in ("response.output_audio", "response.audio"):  # GA's name, and the preview's
            self.handlers[f"{audio}.delta"] = self._on_audio_delta
            self.handlers[f"{audio}.done"] = self._on_audio_done
            self.handlers[f"{audio}_transcript.delta"] = self._on_text_delta
            self.handlers[f"{audio}_transcript.done"] = self._on_text_done

    @abstractmethod
    def create_response(self) -> None:
        """Only for `responses` to call."""

    @abstractmethod
    def update_formats(self) -> None:
        """Comes after every response."""

    def is_hosted(self, tool_name: str) -> bool:
        return False

    def awaits_hosted_calls(self, outcome: Outcome) -> bool:
        """Of the response that is ending. If so, the call sees it and its sequel as one."""
        return False

    def _on_response_created(self, event: Event) -> None:
        self._announces = True
        response_id = (event.response and event.response.id) or ""
        if not response_id or response_id != self.responses.active:
            self.begin_response(response_id)

    def _joins_response(self, response_id: str | None, *, is_new: bool = False) -> bool:
        """False for what is left of an earlier response. Begins one that was not announced."""
        active = self.responses.active
        if active is not None and response_id in (None, "", active):
            return True
        if response_id in self._past_responses:
            return False
        if active == "":
            return True
        if not (response_id or is_new) and (self._announces or self.responses.caller_speaking):
            return False
        self.begin_response(response_id or "")
        return True

    def begin_response(self, response_id: str) -> None:
        if self.responses.active is not None:
            self._settle()
            self.emit(call.ResponseEnded("cancelled"))
        self._stopping = False
        self.responses.on_created(response_id)
        self.emit(call.ResponseStarted())

    def _on_response_done(self, event: Event) -> None:
        response = event.response or wire.Response()
        self._report_usage(response.usage, event.usage)
        is_new = self.responses.busy or bool(response.output) or response.status == "failed"
        running = self.responses.active is not None
        if not (running or response.id or is_new):
            return
        if not self._joins_response(response.id, is_new=is_new):
            return
        calls = [item for item in response.output or () if item.type == "function_call"]
        if response.status == "completed" or not (response.status or self._stopping):
            calls += [item for item in self._partial_calls.values() if item.arguments is not None]
        for item in calls:
            self.on_function_call(item)
        details = response.status_details
        details = details if isinstance(details, wire.StatusDetails) else wire.StatusDetails()
        error = details.error or wire.Error()
        detail = self.loggable(error.kind or details.reason or "")
        if error.fatal_fault:
            self.fail(error.fatal_fault, error.kind)
        elif response.status == "failed":
            self.end_response("failed", detail)
        elif response.status == "cancelled" or (self._stopping and not response.status):
            self.end_response("cancelled", detail)
        else:
            self.end_response("completed", detail)

    def _report_usage(self, *candidates: wire.TokenUsage | None) -> None:
        """xAI may leave the response's empty, and put the figures beside it."""
        if usage := next((u for u in candidates if u and u != wire.TokenUsage()), None):
            added_s = self._billed_s.increase_to(usage.billable_audio_seconds or 0)
            self.emit(replace(usage.of_response(), billed_seconds=added_s))

    def end_response(self, outcome: Outcome, detail: str = "") -> None:
        if self.responses.active is not None:
            self._settle()
            self._completed = outcome == "completed"
            is_over = not self.awaits_hosted_calls(outcome)
            self.responses.on_done()
            if is_over:
                self.emit(call.ResponseEnded(outcome, detail))
            self.update_formats()

    def _settle(self) -> None:
        """The response is over: truncate, and report text that never got its final form."""
        if self.responses.active:
            self._past_responses.append(self.responses.active)
        self._reply = None
        self._partial_calls.clear()
        for reply in self._replies.settle():
            if reply.text_pieces and reply.length_ms:  # with no audio, it was never said
                self.emit(call.Transcribed("agent", reply.id, "".join(reply.text_pieces)))
            reply.text_pieces.clear()

    def before_end(self) -> None:
        self._settle()

    # Replies.

    def _on_audio_delta(self, event: Event) -> None:
        self.on_reply_audio(decode_audio(event.delta or ""), event.response_id, event.item_id)

    def on_reply_audio(
        self, audio: bytes, response_id: str | None = None, item_id: str | None = None
    ) -> None:
        reply = self._reply
        if reply is None or (item_id or response_id) not in (reply.item_id, None):
            reply = self._find_reply(response_id, item_id)
            if reply is None:
                self.emit(Skipped("out_of_order"))
                return
        reply.length_ms += len(audio) * 1000 / self.formats[1].bytes_per_s
        self.listener.on_reply_audio(reply.id, audio)

    def _find_reply(self, response_id: str | None, item_id: str | None) -> Reply | None:
        """None for what is left of a response that was cut or replaced."""
        reply, active = self._replies.named(item_id), self.responses.active
        if reply and not reply.running and not (active and response_id == active):
            return reply if active is None and self._completed else None
        if not self._joins_response(response_id, is_new=bool(item_id)):
            return None
        if reply and reply.running:
            self._reply = reply
        elif self._reply is None or (item_id and self._reply.item_id):
            self._reply = self._replies.add(item_id or made_up_id(), item_id)
        elif item_id:  # binary audio came before any event had named its item
            self._reply.item_id = item_id
        return self._reply

    def _ending_reply(self, event: Event) -> Reply | None:
        """An event that closes a reply may follow its response, and must not begin another."""
        reply = self._replies.named(event.item_id)
        if reply is None and self.responses.active is not None:
            return self._find_reply(event.response_id, event.item_id)
        return reply or self._replies.latest

    def _on_audio_done(self, event: Event) -> None:
        if reply := self._ending_reply(event):
            self.emit(call.ReplyEnded(reply.id))

    def _on_text_delta(self, event: Event) -> None:
        reply = self._find_reply(event.response_id, event.item_id)
        if reply and len(reply.text_pieces) < MAX_TEXT_CHARS:
            reply.text_pieces.append(event.delta or "")
            if reply.length_ms and asks(event.delta or ""):
                self.emit(call.Transcribed("agent", reply.id, "".join(reply.text_pieces)))

    def _on_text_done(self, event: Event) -> None:
        if event.transcript is not None and (reply := self._ending_reply(event)):
            reply.text_pieces.clear()
            self.emit(call.Transcribed("agent", reply.id, event.transcript))

    # Tool calls. Their fields may be spread over several events.

    def _on_item_added(self, event: Event) -> None:
        item = event.item or wire.Item()
        if item.call_id:
            self._note_call(event, wire.Item(call_id=item.call_id, name=item.name))
        elif item.id and item.type in (None, "message"):
            self._find_reply(event.response_id, item.id)

    def on_arguments_done(self, event: Event) -> None:
        """This comes for an interrupted call too, so it waits for the item's status."""
        arguments = event.arguments or "{}"
        self._note_call(
            event, wire.Item(call_id=event.call_id, name=event.name, arguments=arguments)
        )

    def on_item_done(self, event: Event) -> None:
        if event.item and event.item.type == "function_call":
            self._joins_response(event.response_id)
            self.on_function_call(event.item)

    def _note_call(self, event: Event, item: wire.Item) -> None:
        self._joins_response(event.response_id)
        if item.call_id and len(self._partial_calls) < MAX_OPEN_CALLS:
            item.name = item.name or self._partial_calls.get(item.call_id, item).name
            self._partial_calls[item.call_id] = item

    def on_function_call(self, item: wire.Item) -> None:
        noted = self._partial_calls.get(item.call_id or "", item)
        name, arguments = item.name or noted.name, item.arguments or noted.arguments
        if not item.call_id or not name or item.call_id in self._called:
            return
        self._called.append(item.call_id)
        if self.is_hosted(name):
            self.emit(call.Working())
        elif item.status in (None, "completed"):
            self.responses.on_tool_called(item.call_id)
            self.emit(call.ToolCalled(item.call_id, name, arguments or "{}"))
