"""A session with xAI: the Realtime protocol's events, with habits of its own."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from bridge.audio.formats import AudioFormat
from bridge.legs.model import Fault, ModelListener, ResponseEnded, SessionSpec, Skipped
from bridge.models.base.session import with_query
from bridge.models.base.settings import ModelSettings, merged, value_at
from bridge.models.realtime.responses import AUDIO_EVENTS
from bridge.models.realtime.session import RealtimeSession
from bridge.models.realtime.wire import (
    Error,
    Event,
    Formats,
    Item,
    StatedFormats,
    read_format,
)
from bridge.models.xai.audio import OPUS, call_format, wire_format
from bridge.models.xai.manual_turns import ManualTurns
from bridge.wire.messages import decode_audio

if TYPE_CHECKING:  # Opus is an optional extra
    from bridge.audio.opus import OpusDecoder, OpusEncoder

CANCEL_WAIT_S = 1.0  # for its `response.done`, which may never come
SPEECH_FOLLOWS_S = 0.3  # how soon xAI reports speech that has stopped a response


class XaiSession(RealtimeSession):
    """Adds binary audio, Opus and xAI's order of events. `ManualTurns` handles manual turns.

    A new session is given the history as text. xAI's own resumption is reported to lose typed
    turns and tool calls, and it would bring back words that the caller never heard.
    """

    session_limit_s = 120 * 60
    takes_tool_choice = False
    assistant_text_type = "text"

    def __init__(
        self,
        settings: ModelSettings,
        spec: SessionSpec,
        listener: ModelListener,
        session: Mapping[str, Any],
        *,
        has_hosted_tools: bool,
    ) -> None:
        self._audio_choices, self._session = settings.audio, session
        self._has_hosted_tools = has_hosted_tools
        url = with_query(settings.url, model=settings.name)
        super().__init__(settings, spec, listener, url, settings.bearer_header)
        self._send_packet: Callable[[bytes], None] = super().send_audio
        self._encoder: OpusEncoder | None = None
        self._decoder: OpusDecoder | None = None
        self._stopped_turn_id: str | None = None
        self._speech_wait = self.schedule.timer(self._end_as_completed)
        self._cancel_wait = self.schedule.timer(self._end_as_cancelled)
        self.handlers["response.function_call_arguments.done"] = self._on_arguments_done
        self._manual: ManualTurns | None = None
        if spec.manual_turns:
            self._manual = ManualTurns(self, self.send_audio, self._flush_encoder)
            self.send_audio = self._manual.add_audio  # type: ignore[method-assign]
            self.server_interrupts = False
            for edge in ("started", "stopped"):  # the bridge decides the turns
                self.handlers[f"input_audio_buffer.speech_{edge}"] = None

    # The session object.

    def formats_for(self, inbound: AudioFormat, outbound: AudioFormat) -> Formats:
        return (
            call_format(self._audio_choices.input, inbound, is_input=True),
            call_format(self._audio_choices.output, outbound, is_input=False),
        )

    def session_object(self, formats: Formats) -> dict[str, Any]:
        audio = {
            "input": {"format": wire_format(self._audio_choices.input, formats[0])},
            "output": {"format": wire_format(self._audio_choices.output, formats[1])},
        }
        return merged(self._session, {"audio": audio})

    def stated_formats(self, session: Mapping[str, Any]) -> StatedFormats:
        def read(side: str, requested: AudioFormat) -> AudioFormat | None:
            stated = value_at(session, f"audio.{side}.format")
            return requested if stated and self._is_opus(session, side) else read_format(stated)

        return read("input", self.requested_formats[0]), read("output", self.requested_formats[1])

    def _is_opus(self, session: Any, side: str) -> bool:
        """Whether we asked for Opus on that side, and the server has named no other format."""
        stated = value_at(session, f"audio.{side}.format.type")
        return getattr(self._audio_choices, side) == "opus" and stated in (None, OPUS["type"])

    def on_session_updated(self, event: Event) -> None:
        ours_and_theirs = (self._session, event.session)
        if all(value_at(s, "audio.input.transport") != "json" for s in ours_and_theirs):
            self._send_packet = self.socket.send_binary
        if not self._is_opus(event.session, "input"):
            self._encoder = None
        elif not self._encoder:
            from bridge.audio import opus

            self._encoder = opus.OpusEncoder()
        if self._is_opus(event.session, "output") and not self._decoder:
            from bridge.audio import opus

            self._decoder = opus.OpusDecoder()
            for audio in AUDIO_EVENTS:
                self.handlers[f"{audio}.delta"] = self._on_opus_delta
        super().on_session_updated(event)

    # Audio.

    def send_audio(self, audio: bytes) -> None:
        if self._encoder is None:
            self._send_packet(audio)
            return
        for packet in self._encoder.feed(audio):
            self._send_packet(packet)

    def _flush_encoder(self) -> None:
        for packet in self._encoder.flush() if self._encoder else ():
            self._send_packet(packet)

    def on_binary(self, message: bytes) -> None:
        """Binary audio is always accepted: a change of transport takes effect a response late."""
        if self._decoder is None:
            self.reader.on_reply_audio(message)
        else:
            self._on_opus_packet(message, None, None)

    def _on_opus_delta(self, event: Event) -> None:
        self._on_opus_packet(decode_audio(event.delta or ""), event.response_id, event.item_id)

    def _on_opus_packet(self, packet: bytes, response_id: str | None, item_id: str | None) -> None:
        assert self._decoder is not None
        try:
            audio = self._decoder.decode(packet)
        except ValueError:
            self.emit(Skipped("malformed"))
        else:
            self.reader.on_reply_audio(audio, response_id, item_id)

    # Turns that the server detects.

    def on_speech_started(self, event: Event) -> None:
        super().on_speech_started(event)
        # When the caller resumes a turn, xAI drops the response to its first half without an end.
        if self.turn_id == self._stopped_turn_id or self._speech_wait.running:
            self._end_as_cancelled()
        self._stopped_turn_id = None

    def on_speech_stopped(self, event: Event) -> None:
        self._stopped_turn_id = event.item_id or self.turn_id
        super().on_speech_stopped(event)

    def end_response(self, ended: ResponseEnded) -> None:
        """A reply that xAI has stopped ends as "completed" too, but with no end to its audio.

        If speech stopped it, that is reported just afterwards, and the call must learn of it first.
        """
        if ended.outcome == "completed" and self.reader.is_mid_reply and not self._manual:
            if not self.reader.is_cancelling:
                self._speech_wait.start(SPEECH_FOLLOWS_S)
                return
            ended = ResponseEnded("cancelled")
        self._speech_wait.stop()
        super().end_response(ended)

    def _end_as_cancelled(self) -> None:
        self.end_response(ResponseEnded("cancelled"))

    def _end_as_completed(self) -> None:
        self._speech_wait.stop()
        super().end_response(ResponseEnded("completed"))

    # Manual turns.

    def start_turn(self) -> None:
        if self._manual:
            self._manual.start()

    def commit_turn(self) -> None:
        if self._manual:
            self._manual.commit()

    def clear_turn(self) -> None:
        if self._manual:
            self._manual.clear()

    def send_cancel(self) -> None:
        """It names the response, since a late cancel could hit the next one."""
        self._cancel_wait.start(CANCEL_WAIT_S)
        named = {"response_id": self.queue.active} if self.queue.active else {}
        self.send({"type": "response.cancel", **named})

    def create_response(self) -> None:
        if self._manual:
            self._manual.before_request()
        super().create_response()

    def on_response_begins(self) -> None:
        self._cancel_wait.stop()
        if self._speech_wait.running:
            self._end_as_completed()
        if self._manual:
            self._manual.on_response_begins()
        super().on_response_begins()

    def on_response_ended(self) -> None:
        if self._manual:  # first, because the held audio is in the format that may now change
            self._manual.send_held()
        super().on_response_ended()

    # Tools and errors.

    def is_hosted(self, tool_name: str) -> bool:
        """Hosted search shows up under names such as x_keyword_search."""
        declared = any(tool.name == tool_name for tool in self.spec.tools)
        return self._has_hosted_tools and not declared

    def _on_arguments_done(self, event: Event) -> None:
        """Report the call now: no later event is sure to come, least of all after a barge-in."""
        self.reader.on_arguments_done(event)
        self.reader.on_function_call(Item(call_id=event.call_id))

    def on_error(self, event: Event) -> None:
        error = event.error or Error()
        is_about_truncate = self.is_ready and "truncat" in str(error.message).lower()
        if {error.type, error.code} & {"timeout", "max_duration"}:
            self.fail(Fault.DROPPED, error.kind)
        elif not is_about_truncate:  # xAI often refuses one, which does no harm
            super().on_error(event)
        if self._manual:
            self._manual.send_held()
