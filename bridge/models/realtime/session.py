"""The conversation of the Realtime protocol, for every provider that speaks a form of it."""

from abc import abstractmethod
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pybase64 import b64encode

from bridge.audio.formats import AudioFormat
from bridge.legs import model
from bridge.legs.model import Fault, ModelListener, Notice, ResponseEnded, SessionSpec
from bridge.models.base.error_watch import ErrorWatch
from bridge.models.base.session import RunningTotal, SocketSession, new_id
from bridge.models.base.settings import ModelSettings
from bridge.models.realtime import wire
from bridge.models.realtime.replies import Replies
from bridge.models.realtime.requests import ResponseQueue
from bridge.models.realtime.responses import ResponseReader
from bridge.models.realtime.wire import Event, Formats, StatedFormats

_APPEND = b'{"type":"input_audio_buffer.append","audio":"%b"}'
_IGNORED = """
    session.created conversation.created ping
    input_audio_buffer.cleared input_audio_buffer.timeout_triggered
    conversation.item.added conversation.item.created conversation.item.done
    conversation.item.truncated conversation.item.deleted
    conversation.item.input_audio_transcription.delta response.content_part.added
    response.content_part.done response.function_call_arguments.delta response.text.delta
    response.text.done response.output_text.delta response.output_text.done
    response.mcp_call_arguments.delta mcp_list_tools.in_progress mcp_list_tools.completed
    response.audio_timestamp.delta response.audio_timestamp.done
""".split()  # noqa: SIM905
_MCP_PROGRESS = [
    f"response.mcp_call{step}"
    for step in ("_arguments.done", ".in_progress", ".completed", ".failed")
]
_NO_MCP_TOOLS = "it could not list the tools of an MCP server; check hosted_tools"


class RealtimeSession(SocketSession):
    """Agrees the audio formats, relays the caller's turns, and asks for and ends responses.

    It is ready at the first `session.updated`. `queue` decides when to ask for a response, and
    `reader` reads it. A subclass supplies the session object, which is where dialects differ.
    """

    decode = wire.decode_event
    setup_events = ("session.updated", "error")
    session_limit_s: ClassVar[float] = 3600
    takes_tool_choice: ClassVar[bool] = True  # on `response.create`
    assistant_text_type = "output_text"
    server_responds = True  # by itself, at the end of a turn that it has detected
    server_interrupts = True  # it cancels its response when it hears the caller

    def __init__(
        self,
        settings: ModelSettings,
        spec: SessionSpec,
        listener: ModelListener,
        url: str,
        headers: Mapping[str, str],
    ) -> None:
        super().__init__(settings, listener, url, headers)
        self.spec = spec
        self.formats = self.formats_for(spec.line_inbound, spec.line_outbound)  # as confirmed
        self.requested_formats = self._wanted_formats = self.formats
        self._updating = True  # a `session.update` awaits its answer
        self.turn_id = new_id()  # for a transcript that names no item
        self._transcribed_item_ids: deque[str] = deque(maxlen=16)
        self.queue = ResponseQueue(self.create_response, self.on_too_many_tool_calls)
        self._replies = Replies(lambda truncate: None if self.is_over else self.send(truncate))
        self.reader = ResponseReader(
            self.queue,
            self._replies,
            self.emit,
            listener.on_reply_audio,
            self.on_response_begins,
            self.is_hosted,
        )
        self._error_watch = ErrorWatch(self.schedule, self.reader.progress, self._give_up_response)
        self._billed_s = RunningTotal()
        self._rate_limit_resets_at = 0.0
        self.handlers = dict.fromkeys(_IGNORED) | self.reader.handlers()
        self.handlers |= dict.fromkeys(_MCP_PROGRESS, lambda _: self.emit(model.Working()))
        self.handlers |= {
            "session.updated": self.on_session_updated,
            "response.done": self._on_response_done,
            "rate_limits.updated": self._on_rate_limits,
            "error": self.on_error,
            "input_audio_buffer.speech_started": self.on_speech_started,
            "input_audio_buffer.speech_stopped": self.on_speech_stopped,
            "input_audio_buffer.committed": self._on_committed,
            "conversation.item.input_audio_transcription.updated": self._on_caller_text,
            "conversation.item.input_audio_transcription.completed": self._on_caller_text,
            "conversation.item.input_audio_transcription.failed": self._on_caller_text_failed,
            "mcp_list_tools.failed": lambda _: self.emit(Notice("model_error", _NO_MCP_TOOLS)),
        }

    # What a dialect supplies.

    @abstractmethod
    def formats_for(self, inbound: AudioFormat, outbound: AudioFormat) -> Formats: ...

    @abstractmethod
    def session_object(self, formats: Formats) -> dict[str, Any]: ...

    @abstractmethod
    def stated_formats(self, session: Mapping[str, Any]) -> StatedFormats:
        """Reads them from the server's session object. Raises `UnknownFormat`."""

    def is_hosted(self, tool_name: str) -> bool:
        """Whether a function call of that name is one that the provider runs itself."""
        return False

    def continues_after_hosted_calls(self, ended: ResponseEnded) -> bool:
        """Whether a response follows this one, so that the call should see the two as one."""
        return False

    # From the call.

    def send_audio(self, audio: bytes) -> None:
        self.socket.send_text(_APPEND % b64encode(audio))

    def match_line(self, inbound: AudioFormat, outbound: AudioFormat) -> None:
        self._wanted_formats = self.formats_for(inbound, outbound)
        self.update_formats()

    def prompt(self, text: str) -> None:
        self.send(wire.item_event(wire.message_item("user", text)))
        self.queue.want()

    def commit_turn(self) -> None:
        self.send({"type": "input_audio_buffer.commit"})
        self.queue.want_for_turn()

    def clear_turn(self) -> None:
        self.send({"type": "input_audio_buffer.clear"})

    def decline_turn(self) -> None:
        self.queue.on_turn_declined()

    def demand_speech(self) -> None:
        self.queue.demand_speech()

    def stop_response(self) -> None:
        stops_itself = self.queue.caller_speaking and self.server_interrupts
        if self.queue.active is not None and not (self.reader.is_cancelling or stops_itself):
            self.reader.is_cancelling = True
            self.send_cancel()

    def send_cancel(self) -> None:
        self.send({"type": "response.cancel"})

    def truncate(self, reply_id: str, heard_ms: int) -> None:
        self._replies.truncate(reply_id, heard_ms)

    def send_tool_result(self, call_id: str, name: str, output: Any, *, reply: bool) -> None:
        self.send(wire.item_event(wire.output_item(call_id, output)))
        self.queue.on_tool_answered(call_id, reply=reply)

    # From the server.

    def on_open(self) -> None:
        self._send_update()

    def _send_update(self) -> None:
        session = self.session_object(self.requested_formats)
        self.send({"type": "session.update", "session": session})

    def on_session_updated(self, event: Event) -> None:
        try:
            heard, spoken = self.stated_formats(event.session or {})
        except wire.UnknownFormat as error:
            self.fail(Fault.REJECTED, f"it did not accept the audio format: {error}")
            return
        self.formats = (heard or self.requested_formats[0], spoken or self.requested_formats[1])
        self._updating = False
        self.reader.output_bytes_per_s = self.formats[1].bytes_per_s
        # Read first, since `ready` may change the request.
        refused = self.formats != self.requested_formats
        if self.is_ready:
            self.emit(model.FormatsChanged(*self.formats))
        else:
            for past in wire.history_events(self.spec.history, self.assistant_text_type):
                self.send(past)
            self.ready(*self.formats)
            self.emit(model.Expiring(wire.seconds_left(event.session) or self.session_limit_s))
        if not (heard or spoken):
            self.emit(Notice("format_unconfirmed", "the server did not state its audio formats"))
        elif refused:
            self.emit(
                Notice("format_refused", "converting to {} and from {}".format(*self.formats))
            )
        self.update_formats()

    def update_formats(self) -> None:
        """Ask for the line's formats, between responses, unless the server refused the last."""
        idle = not (self.queue.busy or self._updating)
        if idle and self.formats == self.requested_formats != self._wanted_formats:
            self.requested_formats = self._wanted_formats
            self._updating = True
            self._send_update()
            # The input changes now, since our audio follows the update. The output waits for it.
            self.emit(model.FormatsChanged(self.requested_formats[0], self.formats[1]))

    def on_error(self, event: Event) -> None:
        error = event.error or wire.Error()
        message = (error.message or "").lower()
        if error.fatal_fault:
            self.fail(error.fatal_fault, error.kind)
        elif "already has an active response" in message or "already_has_active" in error.kind:
            self.queue.on_refused(try_again=True)
        elif "no active response" in message or "response_cancel" in error.kind:
            pass  # it ended while our cancel was on its way
        elif self._updating:
            self.fail(error.setup_fault, f"{error.kind}: {error.message}", self._wait_s(error))
        else:
            if error.may_end_response and self.queue.expects_response:
                ending = replace(error.as_ending(), retry_after_s=self._wait_s(error))
                self._error_watch.start(ending)
            self.queue.on_refused(try_again=False)
            self.emit(Notice("model_error", self.loggable(error.summary), error.message))

    def _on_rate_limits(self, event: Event) -> None:
        reset_s = wire.seconds_to_reset(event.rate_limits or ())
        self._rate_limit_resets_at = self.schedule.now() + reset_s

    def _wait_s(self, error: wire.Error) -> float:
        """What the error says, or else for a rate limit what `rate_limits.updated` said."""
        if error.retry_after_s or not error.is_rate_limit:
            return error.retry_after_s
        return max(0, self._rate_limit_resets_at - self.schedule.now())

    # Responses.

    def create_response(self) -> None:
        """Only `queue` calls this."""
        self._error_watch.stop()
        request: dict[str, Any] = {"type": "response.create"}
        if self.queue.forbids_tools and self.takes_tool_choice:
            request["response"] = {"tool_choice": "none"}
        self.send(request)

    def on_response_begins(self) -> None:
        self._error_watch.stop()

    def _on_response_done(self, event: Event) -> None:
        response = event.response or wire.Response()
        self._report_usage(response.usage, event.usage)
        if not self.reader.read_done(response):
            return
        error, ended = response.error, response.ending()
        if error.fatal_fault:
            self.fail(error.fatal_fault, error.kind)
        elif ended:
            self.end_response(replace(ended, retry_after_s=self._wait_s(error)))
        elif self.reader.is_cancelling:
            self.end_response(ResponseEnded("cancelled"))
        else:
            self.end_response(self._error_watch.failure or ResponseEnded("completed"))

    def _report_usage(self, *candidates: wire.TokenUsage | None) -> None:
        """xAI may leave the response's usage empty, and put the figures on the event."""
        if usage := next((u for u in candidates if u and u != wire.TokenUsage()), None):
            added_s = self._billed_s.increase_to(usage.billable_audio_seconds or 0)
            self.emit(usage.of_response(added_s))

    def _give_up_response(self, failure: ResponseEnded) -> None:
        if self.queue.active is None:  # the error came in place of the response
            self.reader.begin_response("")
        else:
            self.stop_response()  # if the server is only slow, it would refuse the next request
        self.end_response(failure)

    def end_response(self, ended: ResponseEnded) -> None:
        """Does nothing unless a response is running."""
        if self.queue.active is None:
            return
        self._error_watch.stop()
        self.reader.finish(completed=ended.outcome == "completed")
        continues = self.continues_after_hosted_calls(ended)
        self.queue.on_done()
        if not continues:
            self.emit(ended)
        self.on_response_ended()

    def on_response_ended(self) -> None:
        self.update_formats()

    def before_end(self) -> None:
        self.reader.finish(completed=False)

    # The caller's turns.

    def on_speech_started(self, event: Event) -> None:
        self.queue.caller_speaking = True
        if self.queue.active is None:  # this turn replaces the response that never began
            self._error_watch.stop()
        self.reader.is_cancelling |= self.server_interrupts
        self.turn_id = event.item_id or new_id()
        self.emit(model.SpeechStarted(event.item_id or ""))

    def on_speech_stopped(self, event: Event) -> None:
        if not self.reader.server_announces:  # nothing else would separate the answer from it
            self.end_response(ResponseEnded("cancelled"))
        # The server answers no turn that ends while a response is still running.
        is_free = self.server_interrupts or self.queue.active is None
        self.queue.on_speech_stopped(server_responds=self.server_responds and is_free)
        self.emit(model.SpeechStopped())

    def _on_committed(self, event: Event) -> None:
        if self.spec.manual_turns:
            self.turn_id = event.item_id or new_id()
        elif self.queue.caller_speaking and event.item_id in (None, self.turn_id):
            self.on_speech_stopped(event)

    def _on_caller_text(self, event: Event) -> None:
        if event.transcript is not None:
            is_whole = event.type.endswith("completed") and event.status != "in_progress"
            if is_whole and event.item_id:
                self._transcribed_item_ids.append(event.item_id)
            elif event.item_id in self._transcribed_item_ids:
                return  # xAI can send a partial transcript after the final one
            turn_id = event.item_id or self.turn_id
            self.emit(model.Transcribed("caller", turn_id, event.transcript, is_whole))
        if event.usage:
            self.emit(event.usage.of_transcription())

    def _on_caller_text_failed(self, event: Event) -> None:
        self.emit(Notice("transcript_failed", event.error.kind if event.error else ""))
