"""The conversation of the Realtime protocol, for every provider that speaks a form of it."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pybase64 import b64encode

from bridge.audio.formats import AudioFormat
from bridge.legs import model as call
from bridge.legs.model import Fault, ModelListener, Notice, SessionSpec
from bridge.models.base.session import made_up_id
from bridge.models.base.settings import ModelSettings
from bridge.models.realtime import wire
from bridge.models.realtime.responses import ResponseReader
from bridge.models.realtime.wire import Event

Formats = tuple[AudioFormat, AudioFormat]  # input, output
StatedFormats = tuple[AudioFormat | None, AudioFormat | None]

_APPEND = b'{"type":"input_audio_buffer.append","audio":"%b"}'
_IGNORED = """
    session.created conversation.created rate_limits.updated ping
    input_audio_buffer.cleared input_audio_buffer.timeout_triggered
    conversation.item.added conversation.item.created conversation.item.done
    conversation.item.truncated conversation.item.deleted
    conversation.item.input_audio_transcription.delta response.content_part.added
    response.content_part.done response.function_call_arguments.delta response.text.delta
    response.output_text.delta response.mcp_call_arguments.delta mcp_list_tools.in_progress
    mcp_list_tools.completed
""".split()  # noqa: SIM905
_NO_MCP_TOOLS = "it could not list the tools of an MCP server; check hosted_tools"


class RealtimeSession(ResponseReader):
    """A subclass supplies the shape of the session object, which is where dialects differ."""

    setup_events = ("session.updated", "error")
    session_limit_s: ClassVar[float] = 3600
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
        self.formats = self._asked = self._wanted = self.formats_for(
            spec.line_inbound, spec.line_outbound
        )
        self._updating = True
        self._turn_id = made_up_id()  # for a transcript that names no item
        self.handlers |= dict.fromkeys(_IGNORED) | {
            "session.updated": self.on_session_updated,
            "error": self.on_error,
            "input_audio_buffer.speech_started": self.on_speech_started,
            "input_audio_buffer.speech_stopped": self.on_speech_stopped,
            "input_audio_buffer.committed": self._on_committed,
            "conversation.item.input_audio_transcription.updated": self._on_caller_text,
            "conversation.item.input_audio_transcription.completed": self._on_caller_text,
            "conversation.item.input_audio_transcription.failed": self._on_caller_text_failed,
            "mcp_list_tools.failed": lambda _: self.emit(Notice("model_error", _NO_MCP_TOOLS)),
        }

    # The dialect.

    @abstractmethod
    def formats_for(self, inbound: AudioFormat, outbound: AudioFormat) -> Formats: ...

    @abstractmethod
    def session_object(self, formats: Formats) -> dict[str, Any]: ...

    @abstractmethod
    def stated_formats(self, session: Mapping[str, Any]) -> StatedFormats:
        """None for a direction that it leaves out. Raises `UnknownFormat`."""

    def persona(self, hosted_tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """The part of the session object that every dialect shares."""
        tools = [{"type": "function"} | wire.function_object(tool) for tool in self.spec.tools]
        persona = {"instructions": self.spec.instructions, "tools": [*tools, *hosted_tools]}
        return {key: value for key, value in persona.items() if value}

    def create_response(self) -> None:
        self.send({"type": "response.create"})

    # From the call.

    def send_audio(self, audio: bytes) -> None:
        self.socket.send_text(_APPEND % b64encode(audio))

    def match_line(self, inbound: AudioFormat, outbound: AudioFormat) -> None:
        self._wanted = self.formats_for(inbound, outbound)
        self.update_formats()

    def prompt(self, text: str) -> None:
        self.send(wire.item_event(wire.message_item("user", text)))
        self.responses.want()

    def commit_turn(self) -> None:
        self.send({"type": "input_audio_buffer.commit"})
        self.responses.want_for_turn()

    def clear_turn(self) -> None:
        self.send({"type": "input_audio_buffer.clear"})

    def decline_turn(self) -> None:
        self.responses.on_turn_declined()

    def stop_response(self) -> None:
        stops_itself = self.responses.caller_speaking and self.server_interrupts
        if self.responses.active is not None and not (self._stopping or stops_itself):
            self._stopping = True
            self.send({"type": "response.cancel"})

    def truncate(self, reply_id: str, heard_ms: int) -> None:
        self._replies.truncate(reply_id, heard_ms)

    def send_tool_result(self, call_id: str, name: str, output: Any, *, reply: bool) -> None:
        self.send(wire.item_event(wire.output_item(call_id, output)))
        self.responses.on_tool_answered(call_id, reply=reply)

    # From the server.

    def on_open(self) -> None:
        self.send({"type": "session.update", "session": self.session_object(self._asked)})

    def on_session_updated(self, event: Event) -> None:
        try:
            heard, spoken = self.stated_formats(event.session or {})
        except wire.UnknownFormat as error:
            self.fail(Fault.REJECTED, f"it did not accept the audio format: {error}")
            return
        self.formats, self._updating = (heard or self._asked[0], spoken or self._asked[1]), False
        refused = self.formats != self._asked  # now, as `ready` may ask for another
        if self.is_ready:
            self.emit(call.FormatsChanged(*self.formats))
        else:
            for past in wire.history_events(self.spec.history, self.assistant_text_type):
                self.send(past)
            self.ready(*self.formats)
            self.emit(call.Expiring(wire.seconds_left(event.session) or self.session_limit_s))
        if not (heard or spoken):
            self.emit(Notice("format_unconfirmed", "the server did not state its audio formats"))
        elif refused:
            self.emit(
                Notice("format_refused", "converting to {} and from {}".format(*self.formats))
            )
        self.update_formats()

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
        if error.fatal_fault:
            self.fail(error.fatal_fault, error.kind)
        elif "already has an active response" in message or "already_has_active" in error.kind:
            self.responses.on_refused(try_again=True)
        elif "no active response" in message or "response_cancel" in error.kind:
            pass  # it ended while our cancel was on its way
        elif self._updating:
            self.fail(error.setup_fault, f"{error.kind}: {error.message}")
        else:
            self.responses.on_refused(try_again=False)
            self.emit(Notice("model_error", self.loggable(error.summary), error.message))

    # The caller's turns.

    def on_speech_started(self, event: Event) -> None:
        self.responses.caller_speaking = True
        self._stopping |= self.server_interrupts
        self._turn_id = event.item_id or made_up_id()
        self.emit(call.SpeechStarted(event.item_id or ""))

    def on_speech_stopped(self, event: Event) -> None:
        if not self._announces:  # nothing else would mark off the answer
            self.end_response("cancelled")
        # A response that the server has not interrupted is in the way of its answer.
        is_free = self.server_interrupts or self.responses.active is None
        self.responses.on_speech_stopped(server_responds=self.server_responds and is_free)
        self.emit(call.SpeechStopped())

    def _on_committed(self, event: Event) -> None:
        if self.spec.manual_turns:
            self._turn_id = event.item_id or made_up_id()
        elif self.responses.caller_speaking and event.item_id in (None, self._turn_id):
            self.on_speech_stopped(event)

    def _on_caller_text(self, event: Event) -> None:
        if event.transcript is not None:
            is_whole = event.type.endswith("completed") and event.status != "in_progress"
            turn_id = event.item_id or self._turn_id
            self.emit(call.Transcribed("caller", turn_id, event.transcript, is_whole))
        if event.usage:
            self.emit(event.usage.of_transcription())

    def _on_caller_text_failed(self, event: Event) -> None:
        self.emit(Notice("transcript_failed", event.error.kind if event.error else ""))
