"""The conversation of the Realtime protocol, for every provider that speaks a form of it."""

import time
from abc import abstractmethod
from binascii import b2a_base64
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec

from bridge.audio.formats import AudioFormat
from bridge.call import model as call
from bridge.call.model import Fault, ModelListener, Notice, SessionSpec, Skipped
from bridge.models import realtime_wire as wire
from bridge.models.realtime_requests import ResponseQueue
from bridge.models.realtime_wire import Event
from bridge.models.session import BAD_JSON, SocketSession, new_reply_id
from bridge.models.settings import ModelSettings

Formats = tuple[AudioFormat, AudioFormat]  # input, output

_MAX_REPLIES = 64  # how far back a truncate can reach
_MAX_TEXT_PIECES = 20_000
_FATAL_ERRORS = {
    "invalid_api_key": Fault.BAD_KEY,
    "account_deactivated": Fault.BAD_KEY,
    "insufficient_quota": Fault.NO_QUOTA,
    "credit_balance_exhausted": Fault.NO_QUOTA,
    "billing_hard_limit_reached": Fault.NO_QUOTA,
    "session_expired": Fault.DROPPED,
}
_SETUP_ERRORS = {"server_error": Fault.UNREACHABLE, "rate_limit_exceeded": Fault.BUSY}
_IGNORED = """
    session.created conversation.created rate_limits.updated ping input_audio_buffer.committed
    input_audio_buffer.cleared conversation.item.added conversation.item.created
    conversation.item.done conversation.item.truncated conversation.item.deleted
    conversation.item.input_audio_transcription.delta response.content_part.added
    response.content_part.done response.function_call_arguments.delta
""".split()  # noqa: SIM905


class UnknownFormat(Exception):
    pass


@dataclass
class _Reply:
    length_ms: float = 0
    text_pieces: list[str] = field(default_factory=list)  # not yet reported


class RealtimeSession(SocketSession):
    """A subclass supplies the shape of the session object, which is where dialects differ."""

    session_limit_s: ClassVar[float] = 3600
    fatal_errors: ClassVar[Mapping[str, Fault]] = _FATAL_ERRORS  # by code or type
    setup_errors: ClassVar[Mapping[str, Fault]] = _SETUP_ERRORS
    assistant_text_type = "output_text"
    server_responds = True  # at the end of a turn that it has detected
    server_interrupts = True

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
        self.responses = ResponseQueue(self.create_response)
        self.formats = self._asked = self._wanted = self.formats_for(
            spec.line_inbound, spec.line_outbound
        )
        self._updating = True
        self._cancelled = False
        self.reply_id = ""  # of the latest item, for audio that names none
        self._replies: dict[str, _Reply] = {}
        self._running_replies: set[str] = set()
        self._held_truncates: dict[str, int] = {}
        self._called: deque[str] = deque(maxlen=256)
        self._unconfirmed_calls: deque[wire.Item] = deque(maxlen=256)
        self.handlers: dict[str, Callable[[Event], None] | None] = dict.fromkeys(_IGNORED) | {
            "session.updated": self.on_session_updated,
            "error": self.on_error,
            "input_audio_buffer.speech_started": self.on_speech_started,
            "input_audio_buffer.speech_stopped": self.on_speech_stopped,
            "input_audio_buffer.timeout_triggered": None,
            "conversation.item.input_audio_transcription.completed": self.on_caller_text,
            "conversation.item.input_audio_transcription.failed": self._on_caller_text_failed,
            "response.created": self.on_response_created,
            "response.output_item.added": self._on_item_added,
            "response.output_item.done": self._on_item_done,
            "response.function_call_arguments.done": self.on_arguments_done,
            "response.mcp_call.in_progress": lambda _: self.emit(call.Working()),
            "response.mcp_call.completed": lambda _: self.emit(call.Working()),
            "response.done": self.on_response_done,
        }
        for audio in ("response.output_audio", "response.audio"):  # GA's name, and the preview's
            self.handlers[f"{audio}.delta"] = self.on_audio_delta
            self.handlers[f"{audio}.done"] = self._on_audio_done
            self.handlers[f"{audio}_transcript.delta"] = self._on_text_delta
            self.handlers[f"{audio}_transcript.done"] = self._on_text_done

    # The dialect.

    @abstractmethod
    def formats_for(self, inbound: AudioFormat, outbound: AudioFormat) -> Formats: ...

    @abstractmethod
    def session_object(self, formats: Formats) -> dict[str, Any]: ...

    @abstractmethod
    def stated_formats(self, session: Mapping[str, Any]) -> Formats | None:
        """None if it states none. Raises `UnknownFormat`."""

    def persona(self, hosted_tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """The part of the session object that every dialect shares."""
        tools = [
            {
                "type": "function",
                "name": t.name,
                "description": t.description,
                "parameters": t.parameters,
            }
            for t in self.spec.tools
        ]
        persona = {"instructions": self.spec.instructions, "tools": [*tools, *hosted_tools]}
        return {key: value for key, value in persona.items() if value}

    def create_response(self) -> None:
        """Only for `responses` to call."""
        self.send({"type": "response.create"})

    # From the call.

    def send_audio(self, audio: bytes) -> None:
        encoded = b2a_base64(audio, newline=False)
        self.socket.send_text(b'{"type":"input_audio_buffer.append","audio":"%b"}' % encoded)

    def match_line(self, inbound: AudioFormat, outbound: AudioFormat) -> None:
        self._wanted = self.formats_for(inbound, outbound)
        self.update_formats()

    def prompt(self, text: str) -> None:
        self.add_message("caller", text)
        self.responses.want()

    def add_message(self, speaker: call.Speaker, text: str) -> None:
        role, kind = (
            ("user", "input_text")
            if speaker == "caller"
            else ("assistant", self.assistant_text_type)
        )
        self._add_item({"type": "message", "role": role, "content": [{"type": kind, "text": text}]})

    def start_turn(self) -> None:
        pass

    def commit_turn(self) -> None:
        self.send({"type": "input_audio_buffer.commit"})
        self.responses.want()

    def clear_turn(self) -> None:
        self.send({"type": "input_audio_buffer.clear"})

    def stop_response(self) -> None:
        stops_itself = self.responses.caller_speaking and self.server_interrupts
        if self.responses.active is not None and not (self._cancelled or stops_itself):
            self._cancelled = True
            self.send({"type": "response.cancel"})

    def truncate(self, reply_id: str, heard_ms: int) -> None:
        if reply_id in self._running_replies:  # sooner, and the text would stay in its memory
            self._held_truncates[reply_id] = heard_ms
        elif (reply := self._replies.get(reply_id)) and heard_ms < int(reply.length_ms):
            where = {"item_id": reply_id, "content_index": 0, "audio_end_ms": heard_ms}
            self.send({"type": "conversation.item.truncate", **where})

    def send_tool_result(self, call_id: str, name: str, output: Any, *, reply: bool) -> None:
        text = output if isinstance(output, str) else msgspec.json.encode(output).decode()
        self._add_item({"type": "function_call_output", "call_id": call_id, "output": text})
        self.responses.on_tool_answered(call_id, reply=reply)

    def _add_item(self, item: Mapping[str, Any]) -> None:
        self.send({"type": "conversation.item.create", "item": item})

    # From the server.

    def on_open(self) -> None:
        self.send({"type": "session.update", "session": self.session_object(self._asked)})

    def on_text(self, message: bytes) -> None:
        try:
            event = wire.decode_event(message)
            if event.type not in self.handlers:
                self.emit(Skipped("unknown"))
            elif handler := self.handlers[event.type]:
                if self.is_ready or event.type in ("session.updated", "error"):
                    handler(event)
                else:
                    self.emit(Skipped("out_of_order"))
        except BAD_JSON:
            self._skip_undecodable(message)

    def _skip_undecodable(self, message: bytes) -> None:
        """An event that we do not read may use our field names for other types."""
        try:
            ours = self.handlers.get(wire.decode_type(message).type) is not None
        except BAD_JSON:
            ours = True
        self.emit(Skipped("malformed" if ours else "unknown"))

    def on_session_updated(self, event: Event) -> None:
        session = event.session or {}
        try:
            stated = self.stated_formats(session)
        except UnknownFormat as error:
            self.fail(Fault.REJECTED, f"it did not accept the audio format: {error}")
            return
        refused = stated not in (None, self._asked)  # now, as `ready` may ask for another
        self.formats, self._updating = stated or self._asked, False
        if self.is_ready:
            self.emit(call.FormatsChanged(*self.formats))
        else:
            self.load_history()
            self.ready(*self.formats)
            expires_at = session.get("expires_at")
            left_s = expires_at - time.time() if isinstance(expires_at, int | float) else 0
            self.emit(call.Expiring(left_s if left_s > 0 else self.session_limit_s))
        if stated is None:
            self.emit(Notice("format_unconfirmed", "the server did not state its audio formats"))
        elif refused:
            self.emit(Notice("format_refused", f"converting to {stated[0]} and from {stated[1]}"))
        self.update_formats()

    def load_history(self) -> None:
        for turn in self.spec.history:
            self.add_message(turn.speaker, turn.text)

    def update_formats(self) -> None:
        idle = not (self.responses.busy or self._updating)
        if idle and self._wanted != self._asked and self.formats == self._asked:
            self._asked, self._updating = self._wanted, True
            self.send({"type": "session.update", "session": self.session_object(self._asked)})
            # Our audio follows the update down the socket; theirs changes when they confirm it.
            self.emit(call.FormatsChanged(self._asked[0], self.formats[1]))

    def on_error(self, event: Event) -> None:
        error = event.error or wire.Error()
        message = (error.message or "").lower()
        if self._is_fatal(error):
            return
        if "already has an active response" in message or "already_has_active" in str(error.code):
            self.responses.on_refused(try_again=True)
        elif "no active response" in message or "response_cancel" in str(error.code):
            pass  # it ended while our cancel was on its way
        elif self._updating:
            fault = self.setup_errors.get(str(error.code)) or self.setup_errors.get(str(error.type))
            self.fail(fault or Fault.REJECTED, f"{error.code or error.type}: {error.message}")
        else:  # its message may quote what was said, so it is not for the log
            self.responses.on_refused(try_again=False)
            detail = f"{error.code or error.type} {error.param or ''}".strip()
            self.emit(Notice("model_error", self.loggable(detail), error.message))

    def _is_fatal(self, error: wire.Error) -> bool:
        fault = self.fatal_errors.get(str(error.code)) or self.fatal_errors.get(str(error.type))
        if fault:
            self.fail(fault, str(error.code or error.type))
        return fault is not None

    def on_speech_started(self, event: Event) -> None:
        self.responses.caller_speaking = True
        self.emit(call.SpeechStarted(event.item_id or ""))

    def on_speech_stopped(self, event: Event) -> None:
        self.emit(call.SpeechStopped())
        self.responses.on_speech_stopped(server_responds=self.server_responds)

    def on_caller_text(self, event: Event) -> None:
        self.emit(call.Transcribed("caller", event.item_id or "", event.transcript or ""))
        if event.usage:
            self.emit(event.usage.of_transcription())

    def _on_caller_text_failed(self, event: Event) -> None:
        self.emit(Notice("transcript_failed", str(event.error.code) if event.error else ""))

    def on_response_created(self, event: Event) -> None:
        self.settle_replies()
        self._cancelled, self.reply_id = False, new_reply_id()
        self.responses.on_created((event.response and event.response.id) or "")
        self.emit(call.ResponseStarted())

    def _on_item_added(self, event: Event) -> None:
        if event.item and event.item.id and event.item.type == "message":
            self.reply_id = event.item.id

    def on_audio_delta(self, event: Event) -> None:
        self.on_reply_audio(event.item_id or self.reply_id, wire.decode_audio(event.delta))

    def on_reply_audio(self, reply_id: str, audio: bytes) -> None:
        reply = self._replies.get(reply_id) or self._new_reply(reply_id)
        reply.length_ms += len(audio) * 1000 / self.formats[1].bytes_per_s
        self.listener.on_reply_audio(reply_id, audio)

    def _new_reply(self, reply_id: str) -> _Reply:
        if len(self._replies) >= _MAX_REPLIES:
            self._running_replies.discard(oldest := next(iter(self._replies)))
            del self._replies[oldest]
        if self.responses.active is not None:
            self._running_replies.add(reply_id)
        return self._replies.setdefault(reply_id, _Reply())

    def _on_audio_done(self, event: Event) -> None:
        self.emit(call.ReplyEnded(event.item_id or self.reply_id))

    def _on_text_delta(self, event: Event) -> None:
        reply_id = event.item_id or self.reply_id
        pieces = (self._replies.get(reply_id) or self._new_reply(reply_id)).text_pieces
        if len(pieces) < _MAX_TEXT_PIECES:
            pieces.append(wire.decode_text(event.delta))

    def _on_text_done(self, event: Event) -> None:
        reply_id = event.item_id or self.reply_id
        if event.transcript is not None:
            if reply := self._replies.get(reply_id):
                reply.text_pieces.clear()
            self.emit(call.Transcribed("agent", reply_id, event.transcript))

    def on_arguments_done(self, event: Event) -> None:
        """This comes for an interrupted call too, so it waits for the item's status."""
        item = wire.Item(call_id=event.call_id, name=event.name, arguments=event.arguments)
        self._unconfirmed_calls.append(item)

    def _on_item_done(self, event: Event) -> None:
        if event.item and event.item.type == "function_call":
            self.on_function_call(event.item)

    def on_function_call(self, item: wire.Item) -> None:
        if not item.call_id or not item.name or item.call_id in self._called:
            return
        self._called.append(item.call_id)
        if item.status in (None, "completed"):
            self.responses.on_tool_called(item.call_id)
            self.emit(call.ToolCalled(item.call_id, item.name, item.arguments or "{}"))

    def on_response_done(self, event: Event) -> None:
        response = event.response or wire.Response()
        if usage := response.usage or event.usage:
            self.report_usage(usage)
        active = self.responses.active
        if active and response.id and response.id != active:
            return  # of a response that a newer one has replaced
        calls = [item for item in response.output or () if item.type == "function_call"]
        for item in calls + [*self._unconfirmed_calls] * (response.status == "completed"):
            self.on_function_call(item)
        self.settle_replies()
        details = response.status_details
        details = details if isinstance(details, wire.StatusDetails) else wire.StatusDetails()
        error = details.error or wire.Error()
        if self._is_fatal(error):
            return
        detail = self.loggable(str(error.code or error.type or details.reason or ""))
        self.responses.on_done()
        if response.status in ("cancelled", "failed"):
            self.emit(
                call.ResponseEnded("failed" if response.status == "failed" else "cancelled", detail)
            )
        else:
            self.emit(call.ResponseEnded("completed", detail))
        self.update_formats()

    def report_usage(self, usage: wire.TokenUsage) -> None:
        self.emit(usage.of_response())

    def settle_replies(self) -> None:
        """The response is over: report text that never got its final form, and truncate."""
        running, self._running_replies = self._running_replies, set()
        self._unconfirmed_calls.clear()
        for reply_id in running:
            reply = self._replies[reply_id]
            if reply.text_pieces and reply.length_ms:  # with no audio, it was never said
                self.emit(call.Transcribed("agent", reply_id, "".join(reply.text_pieces)))
            reply.text_pieces.clear()
        held, self._held_truncates = self._held_truncates, {}
        for reply_id, heard_ms in held.items():
            self.truncate(reply_id, heard_ms)

    def before_end(self) -> None:
        self._held_truncates.clear()
        self.settle_replies()
