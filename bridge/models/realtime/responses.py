"""Reads the Realtime protocol's responses: their replies and tool calls."""

from collections import deque
from collections.abc import Callable

from bridge.legs import model
from bridge.legs.model import ModelEvent, Skipped
from bridge.legs.words import asks
from bridge.models.base.session import MAX_TEXT_CHARS, Handlers, new_id
from bridge.models.base.tool_rounds import MAX_OPEN_CALLS
from bridge.models.realtime import wire
from bridge.models.realtime.replies import Replies, Reply
from bridge.models.realtime.requests import ResponseQueue
from bridge.models.realtime.wire import Event
from bridge.wire.messages import decode_audio

AUDIO_EVENTS = ("response.output_audio", "response.audio")  # GA's prefix, and the preview's


class ResponseReader:
    """Finds the response and the reply that each event belongs to, and reports what they hold.

    A compatible server may leave out any id, status or announcement, so a response can begin with
    whatever comes first. What is left of a cancelled or replaced one is dropped. Each tool call is
    reported once. The session ends a response, and calls `finish` when it does.
    """

    def __init__(
        self,
        queue: ResponseQueue,
        replies: Replies,
        emit: Callable[[ModelEvent], None],
        play: Callable[[str, bytes], None],
        on_begin: Callable[[], None],
        is_hosted: Callable[[str], bool],
    ) -> None:
        self._queue, self._replies = queue, replies
        self._emit, self._play = emit, play
        self._on_begin, self._is_hosted = on_begin, is_hosted
        self.output_bytes_per_s = 0  # the session keeps this up to date
        self.server_announces = False  # it has sent a `response.created`; not every server does
        self.is_cancelling = False  # we have cancelled the running response, or the server will
        self._past_responses: deque[str] = deque(maxlen=16)
        self._last_completed = False
        self._reply: Reply | None = None  # the one that is arriving
        self._reported_calls: deque[str] = deque(maxlen=MAX_OPEN_CALLS)
        self._partial_calls: dict[str, wire.Item] = {}

    def handlers(self) -> Handlers:
        handlers: Handlers = {
            "response.created": self._on_response_created,
            "response.output_item.added": self._on_item_added,
            "response.output_item.done": self.on_item_done,
            "response.function_call_arguments.done": self.on_arguments_done,
        }
        for audio in AUDIO_EVENTS:
            handlers[f"{audio}.delta"] = self._on_audio_delta
            handlers[f"{audio}.done"] = self._on_audio_done
            handlers[f"{audio}_transcript.delta"] = self._on_text_delta
            handlers[f"{audio}_transcript.done"] = self._on_text_done
        return handlers

    def progress(self) -> object:
        """Changes with each piece of the running response."""
        reply = self._reply
        return reply and (reply.id, reply.length_ms), len(self._partial_calls)

    @property
    def is_mid_reply(self) -> bool:
        """Whether audio has come whose end the server has not announced."""
        reply = self._reply
        return reply is not None and reply.length_ms > 0 and not reply.has_all_audio

    # Responses.

    def _on_response_created(self, event: Event) -> None:
        self.server_announces = True
        response_id = (event.response and event.response.id) or ""
        if not response_id or response_id != self._queue.active:
            self.begin_response(response_id)

    def _joins_response(self, response_id: str | None, *, is_new: bool = False) -> bool:
        """Whether an event is part of the running response, which it begins if need be."""
        active = self._queue.active
        if active is not None and response_id in (None, "", active):
            return True
        if response_id in self._past_responses:
            return False
        if active == "":
            return True
        if not (response_id or is_new) and (self.server_announces or self._queue.caller_speaking):
            return False
        self.begin_response(response_id or "")
        return True

    def begin_response(self, response_id: str) -> None:
        self._on_begin()
        if self._queue.active is not None:
            self.finish(completed=False)
            self._emit(model.ResponseEnded("cancelled"))
        self.is_cancelling = False
        self._queue.on_created(response_id)
        self._emit(model.ResponseStarted())

    def read_done(self, response: wire.Response) -> bool:
        """Report the tool calls of a `response.done`. Returns False if it has ended before."""
        ending = response.ending()
        broke_off = ending is not None and ending.outcome in ("failed", "incomplete")
        is_new = self._queue.busy or bool(response.output) or broke_off
        if not ((response.id or is_new) and self._joins_response(response.id, is_new=is_new)):
            return False
        calls = [item for item in response.output or () if item.type == "function_call"]
        completed = ending.outcome == "completed" if ending else not self.is_cancelling
        if completed:
            calls += [item for item in self._partial_calls.values() if item.arguments is not None]
        for item in calls:
            self.on_function_call(item)
        return True

    def finish(self, *, completed: bool) -> None:
        """The response is over: truncate, and report text that never got its final form."""
        if self._queue.active:
            self._past_responses.append(self._queue.active)
        self._reply, self._last_completed = None, completed
        self._partial_calls.clear()
        for reply in self._replies.on_response_ended():
            if reply.text_pieces and reply.length_ms:  # with no audio, it was never said
                self._emit(model.Transcribed("agent", reply.id, "".join(reply.text_pieces)))
            reply.text_pieces.clear()

    # Replies.

    def _on_audio_delta(self, event: Event) -> None:
        self.on_reply_audio(decode_audio(event.delta or ""), event.response_id, event.item_id)

    def on_reply_audio(
        self, audio: bytes, response_id: str | None = None, item_id: str | None = None
    ) -> None:
        if reply := self._reply_of_piece(response_id, item_id):
            reply.length_ms += len(audio) * 1000 / self.output_bytes_per_s
            self._play(reply.id, audio)
        else:
            self._emit(Skipped("out_of_order"))

    def _reply_of_piece(self, response_id: str | None, item_id: str | None) -> Reply | None:
        """Nearly every piece belongs to the reply that is arriving."""
        reply = self._reply
        if reply and (item_id or response_id) in (reply.item_id, None):
            return reply
        return self._find_reply(response_id, item_id)

    def _find_reply(self, response_id: str | None, item_id: str | None) -> Reply | None:
        """None for what is left of a response that was cut or replaced."""
        reply, active = self._replies.named(item_id), self._queue.active
        if reply and not reply.running and not (active and response_id == active):
            return reply if active is None and self._last_completed else None
        if not self._joins_response(response_id, is_new=bool(item_id)):
            return None
        if reply and reply.running:
            self._reply = reply
        elif self._reply is None or (item_id and self._reply.item_id):
            self._reply = self._replies.add(item_id or new_id(), item_id)
        elif item_id:  # binary audio came before any event had named its item
            self._reply.item_id = item_id
        return self._reply

    def _ending_reply(self, event: Event) -> Reply | None:
        """An event that closes a reply may follow its response, and must not begin another."""
        reply = self._replies.named(event.item_id)
        if reply is None and self._queue.active is not None:
            return self._find_reply(event.response_id, event.item_id)
        return reply or self._replies.latest

    def _on_audio_done(self, event: Event) -> None:
        if reply := self._ending_reply(event):
            reply.has_all_audio = True
            self._emit(model.ReplyEnded(reply.id))

    def _on_text_delta(self, event: Event) -> None:
        reply = self._reply_of_piece(event.response_id, event.item_id)
        if reply and len(reply.text_pieces) < MAX_TEXT_CHARS:
            reply.text_pieces.append(event.delta or "")
            if reply.length_ms and asks(event.delta or ""):
                self._emit(model.Transcribed("agent", reply.id, "".join(reply.text_pieces)))

    def _on_text_done(self, event: Event) -> None:
        if event.transcript is not None and (reply := self._ending_reply(event)):
            reply.text_pieces.clear()
            self._emit(model.Transcribed("agent", reply.id, event.transcript))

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
        if not item.call_id or not name or item.call_id in self._reported_calls:
            return
        self._reported_calls.append(item.call_id)
        if self._is_hosted(name):
            self._emit(model.Working())
        elif item.status in (None, "completed") and self._queue.on_tool_called(item.call_id):
            self._emit(model.ToolCalled(item.call_id, name, arguments or "{}"))
