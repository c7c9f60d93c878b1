"""A session with xAI: the Realtime protocol's events, with habits of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from bridge.audio.formats import AudioFormat
from bridge.legs.model import Fault, ModelListener, SessionSpec, Skipped
from bridge.models.base.session import with_query
from bridge.models.realtime.session import Formats, RealtimeSession, StatedFormats
from bridge.models.realtime.wire import Error, Event, Item, field_at, read_format
from bridge.models.xai.audio import OPUS, call_format, wire_format

if TYPE_CHECKING:
    from bridge.audio.opus import OpusDecoder, OpusEncoder
    from bridge.models.xai.settings import XaiSettings


class XaiSession(RealtimeSession):
    """The server ends the caller's turns.

    A new session is given the history as text. xAI's own resumption is reported to lose typed
    turns and tool calls, and it would bring back words that the caller never heard.
    """

    session_limit_s: ClassVar[float] = 120 * 60
    assistant_text_type = "text"

    def __init__(self, settings: XaiSettings, spec: SessionSpec, listener: ModelListener) -> None:
        self._settings = settings
        url = with_query(settings.url, model=settings.name)
        super().__init__(settings, spec, listener, url, settings.bearer_header)
        self._send_packet: Callable[[bytes], None] = super().send_audio
        self._sends_opus = False
        self._encoder: OpusEncoder | None = None
        self._decoder: OpusDecoder | None = None
        self._stopped_turn_id: str | None = None

    # The session object.

    def formats_for(self, inbound: AudioFormat, outbound: AudioFormat) -> Formats:
        audio = self._settings.audio
        return (
            call_format(audio.input, inbound, is_input=True),
            call_format(audio.output, outbound, is_input=False),
        )

    def session_object(self, formats: Formats) -> dict[str, Any]:
        settings = self._settings
        audio, transport = settings.audio, settings.transport
        heard = {"format": wire_format(audio.input, formats[0]), "transport": transport.input}
        spoken = {"format": wire_format(audio.output, formats[1]), "transport": transport.output}
        if settings.transcriber:
            heard["transcription"] = {"model": settings.transcriber}
        session = self.persona(settings.hosted_tools)
        if settings.voice:
            session["voice"] = settings.voice
        turns = settings.turn_detection.model_dump(exclude_none=True)
        session["turn_detection"] = None if self.spec.manual_turns else turns
        return settings.with_options(session | {"audio": {"input": heard, "output": spoken}})

    def stated_formats(self, session: Mapping[str, Any]) -> StatedFormats:
        def read(side: str, asked: AudioFormat) -> AudioFormat | None:
            stated = field_at(session, "audio", side, "format")
            return asked if stated and self._is_opus(session, side) else read_format(stated)

        return read("input", self._asked[0]), read("output", self._asked[1])

    def _is_opus(self, session: Any, side: str) -> bool:
        """We asked for it, and the server has named nothing else."""
        stated = field_at(session, "audio", side, "format", "type")
        return getattr(self._settings.audio, side) == "opus" and stated in (None, OPUS["type"])

    def on_session_updated(self, event: Event) -> None:
        stated_transport = field_at(event.session, "audio", "input", "transport")
        if "json" not in (self._settings.transport.input, stated_transport):
            self._send_packet = self.socket.send_binary
        self._sends_opus = self._is_opus(event.session, "input")
        if self._is_opus(event.session, "output"):
            from bridge.audio import opus

            self._decoder = self._decoder or opus.OpusDecoder()
        super().on_session_updated(event)

    # Audio.

    def send_audio(self, audio: bytes) -> None:
        if not self._sends_opus:
            self._send_packet(audio)
            return
        if self._encoder is None or self._encoder.source != self._asked[0]:
            from bridge.audio import opus

            self.flush_audio()
            self._encoder = opus.OpusEncoder(self._asked[0].rate_hz)
        for packet in self._encoder.feed(audio):
            self._send_packet(packet)

    def flush_audio(self) -> None:
        for packet in self._encoder.flush() if self._encoder else ():
            self._send_packet(packet)

    def on_binary(self, message: bytes) -> None:
        """Either transport is taken at any time: a change of it waits for the next response."""
        self.on_reply_audio(message)

    def on_reply_audio(
        self, audio: bytes, response_id: str | None = None, item_id: str | None = None
    ) -> None:
        if self._decoder:
            try:
                audio = self._decoder.decode(audio)
            except ValueError:
                self.emit(Skipped("malformed"))
                return
        super().on_reply_audio(audio, response_id, item_id)

    # Turns and responses.

    def stop_response(self) -> None:
        """The server interrupts by itself, and a cancel that came late could hit the next reply."""

    def on_speech_started(self, event: Event) -> None:
        super().on_speech_started(event)
        if self._turn_id == self._stopped_turn_id:  # the first half's response gets no end
            self.end_response("cancelled")
        self._stopped_turn_id = None

    def on_speech_stopped(self, event: Event) -> None:
        self._stopped_turn_id = event.item_id or self._turn_id
        super().on_speech_stopped(event)

    # Tools and errors.

    def is_hosted(self, tool_name: str) -> bool:
        """Hosted search shows up under names such as x_keyword_search."""
        declared = any(tool.name == tool_name for tool in self.spec.tools)
        return bool(self._settings.hosted_tools) and not declared

    def on_arguments_done(self, event: Event) -> None:
        """Nothing is sure to follow this, and a barge-in must not leave the call unanswered."""
        super().on_arguments_done(event)
        self.on_function_call(Item(call_id=event.call_id))

    def on_error(self, event: Event) -> None:
        error = event.error or Error()
        if {error.type, error.code} & {"timeout", "max_duration"}:
            self.fail(Fault.DROPPED, error.kind)
        elif not (self.is_ready and "truncat" in str(error.message).lower()):  # best effort
            super().on_error(event)
