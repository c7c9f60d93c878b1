"""A session with an Omnia agent."""

from typing import Any

import msgspec
from msgspec import Struct

from bridge.audio.formats import RATES_HZ, AudioFormat, pcm16
from bridge.legs import model
from bridge.legs.model import Fault, ModelListener, ResponseEnded, Skipped
from bridge.models.base.error_watch import ErrorWatch
from bridge.models.base.implicit import ImplicitResponses
from bridge.models.base.session import PCM_NAMES, SocketSession, pcm_format, with_query
from bridge.models.base.settings import ModelSettings
from bridge.models.omnia import frames
from bridge.wire.messages import BAD_JSON

_CONFIG_WAIT_S = 1.0  # older runtimes send no `session_config`
REPLY_GAP_S = 0.6  # an answer to a barge-in takes longer than this to begin
_MAX_NOTICES = 16
_RUNTIME_ERRORS = ("INTERNAL_ERROR", "AGENT_UNAVAILABLE", "SESSION_EXPIRED", "SESSION_NOT_FOUND")
_FATAL_ERRORS = (  # a code, and how the message begins
    ("INVALID_MESSAGE", "audio session start failed", Fault.UNREACHABLE),
    ("INVALID_MESSAGE", "audio forward failed", Fault.DROPPED),
    ("RATE_LIMITED", "audio session limit reached", Fault.BUSY),
    ("MEDIA_NOT_ENABLED", "", Fault.REJECTED),
    ("UNSATISFIABLE_FORMAT", "", Fault.REJECTED),
)


class _Config(Struct):
    codec: str = ""
    sample_rate: int = 0
    channels: int = 1


class _MediaChunk(Struct):
    data: bytes = b""
    mime_type: str = ""


class _Error(Struct):
    code: str = ""
    message: str = ""


class _Message(Struct):
    type: str
    role: str = ""
    content: str = ""
    session_config: _Config | None = None
    media_chunk: _MediaChunk | None = None
    error: _Error | None = None


_decode_message = msgspec.json.Decoder(_Message).decode


class OmniaSession(SocketSession):
    """Audio both ways, with transcripts and barge-in. The agent takes no text, tools or cancel.

    It is ready once the agent has stated its input format, or has had time to. Some runtimes send
    neither `done` nor `interrupt`, so a gap in the audio ends a response too. The facade's `resume`
    is not used: the stream to the runtime ends with the socket, so a resumed session is deaf.
    """

    def __init__(
        self,
        settings: ModelSettings,
        listener: ModelListener,
        proposed_input: AudioFormat,
        default_output: AudioFormat,
    ) -> None:
        url = with_query(settings.url, agent=settings.name, binary="true")
        super().__init__(settings, listener, url, settings.bearer_header)
        self._settings = settings
        self._input, self._output = proposed_input, default_output
        self._default_output = default_output
        self._responses = ImplicitResponses(self.emit, listener.on_reply_audio)
        self._pieces, self._samples = frames.Reassembly(), frames.WholeSamples()
        self._config_wait = self.schedule.timer(self._become_ready)
        self._is_connected = False
        self._sequence = 0
        self._mime_type = ""
        self._noticed: set[str] = set()
        self._audio_messages = 0
        self._gap = self.schedule.timer(self._end_at_gap)
        self._last_output_at = 0.0
        self._unseen_endings = {"done", "interrupt"}  # once it has sent both, a gap is only a stall
        self._awaits_done = False  # of a response that a gap has ended
        self._error_watch = ErrorWatch(
            self.schedule, lambda: self._audio_messages, self._responses.end
        )

    # From the call. The protocol has audio and nothing else, as the traits say.

    def send_audio(self, audio: bytes) -> None:
        self.socket.send_binary(frames.pack(self._sequence, audio))
        self._sequence += 1

    def prompt(self, text: str) -> None: ...
    def stop_response(self) -> None: ...
    def send_tool_result(self, call_id: str, name: str, output: Any, *, reply: bool) -> None: ...

    # From the server.

    def on_open(self) -> None:
        """The server speaks first."""

    def on_binary(self, message: bytes) -> None:
        try:
            frame = frames.parse(message)
            audio = self._pieces.add(frame) if frame.flags & frames.CHUNKED else frame.payload
        except frames.MalformedFrame:
            self.emit(Skipped("malformed"))
        else:
            self._on_audio(audio, frame.metadata.mime_type)

    def on_text(self, message: bytes) -> None:
        try:
            received = _decode_message(message)
        except BAD_JSON:
            self.emit(Skipped("malformed"))
            return
        match received.type:
            case "media_chunk" if received.media_chunk:
                self._on_audio(received.media_chunk.data, received.media_chunk.mime_type)
            case "error" if received.error:
                self._on_error(received.error)
            case "connected" if not self._is_connected:
                self._on_connected()
            case _ if not self._is_connected:
                self.emit(Skipped("out_of_order"))
            case "session_config" if received.session_config:
                self._on_config(received.session_config)
            case "interrupt" | "chunk" | "done":
                self._become_ready()
                self._on_conversation(received)
            case "tool_call" | "tool_result" | "upload_ready" | "upload_complete":
                pass
            case _:
                self.emit(Skipped("unknown"))

    def _on_connected(self) -> None:
        self._is_connected = True
        # An empty frame opens the audio session, so that no audio is read at the wrong rate.
        proposal = {"codec": "pcm", "sample_rate": self._input.rate_hz, "channels": 1}
        self.socket.send_binary(frames.pack(0, b"", msgspec.json.encode(proposal)))
        self._sequence = 1
        self._config_wait.start(min(_CONFIG_WAIT_S, self._settings.connect_timeout_s / 2))

    def _become_ready(self) -> None:
        self.ready(self._input, self._output)

    def _on_config(self, config: _Config) -> None:
        rate_hz = config.sample_rate or self._input.rate_hz
        if config.codec.lower() not in PCM_NAMES or rate_hz not in RATES_HZ or config.channels > 1:
            asked = f"{config.codec} at {rate_hz} Hz in {config.channels} channels"
            self.fail(Fault.REJECTED, f"the agent asks for {asked}; it must take mono PCM16")
            return
        self._input = pcm16(rate_hz)
        self.emit(model.FormatsChanged(self._input, self._output))
        self._become_ready()

    def _on_audio(self, audio: bytes, mime_type: str) -> None:
        if not self._is_connected:
            self.emit(Skipped("out_of_order"))
        elif mime_type == self._mime_type or self._switch_to(mime_type):
            self._become_ready()
            self._audio_messages += 1
            self._responses.on_audio(self._samples.feed(audio))
            self._last_output_at = self.schedule.now()
            if self._unseen_endings and not self._gap.running:
                self._gap.start(REPLY_GAP_S)

    def _end_at_gap(self) -> None:
        if (left_s := self._last_output_at + REPLY_GAP_S - self.schedule.now()) > 0:
            self._gap.start(left_s)
        elif self._responses.active and not self._error_watch.failure:  # else the watch ends it
            self._end_response(ResponseEnded("completed"))
            self._awaits_done = True

    def _end_response(self, ended: ResponseEnded) -> None:
        self._samples, self._awaits_done = frames.WholeSamples(), False
        self._gap.stop()
        self._error_watch.stop()
        self._responses.end(ended)

    def _switch_to(self, mime_type: str) -> bool:
        """Returns whether that kind of media can be played."""
        if mime_type and not mime_type.lower().lstrip().startswith("audio"):
            self.emit(Skipped("unknown"))
            return False
        if not (spoken := pcm_format(mime_type, self._default_output.rate_hz)):
            self.fail(Fault.REJECTED, f"the agent speaks {mime_type}; it must speak PCM16")
            return False
        self._mime_type = mime_type
        if spoken != self._output:
            self._output = spoken
            self.emit(model.FormatsChanged(self._input, self._output))
        return True

    def _on_conversation(self, received: _Message) -> None:
        responses = self._responses
        if received.type == "chunk" and received.role == "user":
            responses.end_caller_turn(received.content)
        elif received.type == "chunk":
            self._last_output_at = self.schedule.now()
            responses.on_unordered_agent_text(received.content, late=False)
        else:
            self._pieces = frames.Reassembly()
            self._unseen_endings.discard(received.type)
            if self._awaits_done:
                responses.on_unordered_agent_text(responses.pop_unspoken_text(), late=True)
            else:  # a reply of text alone
                responses.on_agent_text(responses.pop_unspoken_text())
            if received.type == "interrupt":
                self.emit(model.SpeechStarted())
                ended = ResponseEnded("cancelled")
            else:
                ended = self._error_watch.failure or ResponseEnded("completed")
            self._end_response(ended)
            if received.content and responses.reply_id:
                self.emit(model.Transcribed("agent", responses.reply_id, received.content))

    def _on_error(self, error: _Error) -> None:
        for code, opening, fault in _FATAL_ERRORS:
            if error.code == code and error.message.startswith(opening):
                self.fail(fault, f"{code}: {error.message}")
                return
        if error.code in _RUNTIME_ERRORS and self._responses.active:
            self._error_watch.start(ResponseEnded("failed", error.code))
        # One cause repeats for every frame, and its message may quote what was said.
        code = self.loggable(error.code)
        if self.is_ready and code not in self._noticed and len(self._noticed) < _MAX_NOTICES:
            self._noticed.add(code)
            self.emit(model.Notice("model_error", code, error.message))

    def before_end(self) -> None:
        """Hang up even after a failure, or the session keeps one of the few audio slots."""
        self._responses.flush()
        if self._is_connected:
            self.socket.send_binary(frames.pack(self._sequence, b"", flags=frames.LAST))
            self.send({"type": "hangup"})
