"""A session with xAI: the Realtime protocol's events, with habits of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from bridge.audio.formats import AudioFormat
from bridge.call import model as call
from bridge.call.model import Fault, ModelListener, SessionSpec, Skipped
from bridge.models import realtime_wire as wire
from bridge.models.openai import read_ga_format
from bridge.models.realtime import Formats, RealtimeSession
from bridge.models.realtime_wire import Event
from bridge.models.session import with_query
from bridge.models.xai_audio import OPUS, call_format, wire_format

if TYPE_CHECKING:
    from bridge.audio.opus import OpusDecoder, OpusEncoder
    from bridge.models.xai import XaiSettings

_IGNORED = """
    mcp_list_tools.in_progress mcp_list_tools.completed mcp_list_tools.failed
    response.mcp_call_arguments.delta response.text.delta response.output_text.delta
""".split()  # noqa: SIM905


class XaiSession(RealtimeSession):
    """The server ends the caller's turns.

    A new session is given the history as text. xAI's own resumption is reported to lose typed
    turns and tool calls, and it would bring back words that the caller never heard.
    """

    session_limit_s: ClassVar[float] = 120 * 60
    fatal_errors: ClassVar[Mapping[str, Fault]] = {
        **RealtimeSession.fatal_errors,
        "timeout": Fault.DROPPED,
        "max_duration": Fault.DROPPED,
    }
    setup_errors: ClassVar[Mapping[str, Fault]] = {
        **RealtimeSession.setup_errors,
        "internal_error": Fault.UNREACHABLE,
    }
    assistant_text_type = "text"

    def __init__(self, settings: XaiSettings, spec: SessionSpec, listener: ModelListener) -> None:
        self._settings = settings
        url = with_query(settings.url, model=settings.name)
        super().__init__(settings, spec, listener, url, {"Authorization": f"Bearer {settings.key}"})
        self._send_packet: Callable[[bytes], None] = super().send_audio
        self._sends_opus = False
        self._encoder: OpusEncoder | None = None
        self._decoder: OpusDecoder | None = None
        self._turn_id = ""
        self._stopped_turn_id: str | None = None
        self._billed_s = 0.0
        self.handlers |= dict.fromkeys(_IGNORED)
        self.handlers["conversation.item.input_audio_transcription.updated"] = self.on_caller_text
        for kind in ("response.mcp_call_arguments.done", "response.mcp_call.failed"):
            self.handlers[kind] = lambda _: self.emit(call.Working())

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

    def stated_formats(self, session: Mapping[str, Any]) -> Formats | None:
        """It may state one direction and leave out the other."""
        heard, spoken = _stated(session, "input", "format"), _stated(session, "output", "format")
        if heard is None and spoken is None:
            return None
        audio, asked = self._settings.audio, self._asked
        return _read_format(audio.input, heard, asked[0]), _read_format(
            audio.output, spoken, asked[1]
        )

    def on_session_updated(self, event: Event) -> None:
        settings, session = self._settings, event.session
        if "json" not in (settings.transport.input, _stated(session, "input", "transport")):
            self._send_packet = self.socket.send_binary
        self._sends_opus = _is_opus(settings.audio.input, _stated(session, "input", "format"))
        if _is_opus(settings.audio.output, _stated(session, "output", "format")):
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
        self.on_reply_audio(self.reply_id, message)

    def on_audio_delta(self, event: Event) -> None:
        if self.responses.active and event.response_id not in (None, self.responses.active):
            self.emit(Skipped("out_of_order"))
        else:
            super().on_audio_delta(event)

    def on_reply_audio(self, reply_id: str, audio: bytes) -> None:
        if self.responses.active is None:  # of a response that was dropped
            self.emit(Skipped("out_of_order"))
            return
        if self._decoder:
            try:
                audio = self._decoder.decode(audio)
            except ValueError:
                self.emit(Skipped("malformed"))
                return
        super().on_reply_audio(reply_id, audio)

    # Turns and responses.

    def stop_response(self) -> None:
        """The server interrupts by itself, and a cancel that came late could hit the next reply."""

    def on_speech_started(self, event: Event) -> None:
        self._turn_id = event.item_id or ""
        resumed, self._stopped_turn_id = self._turn_id == self._stopped_turn_id, None
        super().on_speech_started(event)
        if resumed and self._turn_id:  # the response to the first half gets no `response.done`
            self.abandon_response()

    def on_speech_stopped(self, event: Event) -> None:
        self._stopped_turn_id = event.item_id or self._turn_id
        super().on_speech_stopped(event)

    def on_caller_text(self, event: Event) -> None:
        if event.transcript is not None:
            self.emit(call.Transcribed("caller", event.item_id or self._turn_id, event.transcript))

    def on_response_created(self, event: Event) -> None:
        if self.responses.active is not None:
            self.settle_replies()
            self.emit(call.ResponseEnded("cancelled"))
        super().on_response_created(event)

    def on_response_done(self, event: Event) -> None:
        if event.response and event.response.usage == wire.TokenUsage():
            event.response.usage = None  # the figures are at the event's top level
        if self.responses.active is not None:
            super().on_response_done(event)
        elif usage := (event.response and event.response.usage) or event.usage:
            self.report_usage(usage)

    def abandon_response(self) -> None:
        """End the running response in the server's stead."""
        self.on_response_done(Event("response.done", response=wire.Response(status="cancelled")))

    def report_usage(self, usage: wire.TokenUsage) -> None:
        total_s = max(self._billed_s, usage.billable_audio_seconds or 0)
        added_s, self._billed_s = total_s - self._billed_s, total_s
        self.emit(replace(usage.of_response(), billed_seconds=added_s))

    # Tools and errors.

    def on_arguments_done(self, event: Event) -> None:
        """Nothing is sure to follow this, and a barge-in must not leave the call unanswered."""
        self.on_function_call(
            wire.Item(call_id=event.call_id, name=event.name, arguments=event.arguments)
        )

    def on_function_call(self, item: wire.Item) -> None:
        if self._settings.hosted_tools and all(item.name != t.name for t in self.spec.tools):
            self.emit(call.Working())  # hosted search shows up under names such as x_keyword_search
        else:
            super().on_function_call(item)

    def on_error(self, event: Event) -> None:
        message = (event.error and event.error.message) or ""
        if not self.is_ready or "truncat" not in message.lower():  # truncation is best effort
            super().on_error(event)


def _stated(session: Any, direction: str, key: str) -> Any:
    for step in ("audio", direction, key):
        session = session.get(step) if isinstance(session, dict) else None
    return session


def _is_opus(choice: str, stated: Any) -> bool:
    confirmed = isinstance(stated, dict) and stated.get("type") == OPUS["type"]
    return choice == "opus" and (stated is None or confirmed)


def _read_format(choice: str, stated: Any, asked: AudioFormat) -> AudioFormat:
    return asked if stated is None or _is_opus(choice, stated) else read_ga_format(stated)
