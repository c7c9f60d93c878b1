"""One Backboard session: its wire messages to and from the call's events."""

from collections.abc import Mapping
from typing import Any

from bridge.audio.formats import PCM_24K, RATES_HZ, AudioFormat, pcm16
from bridge.legs import model
from bridge.legs.model import (
    Fault,
    ModelEvent,
    ModelListener,
    Notice,
    ResponseEnded,
    SessionSpec,
    Skipped,
    Usage,
)
from bridge.models.backboard import wire
from bridge.models.backboard.responses import Responses
from bridge.models.backboard.wire import OPENAI, Event, Format, UsageMeter, decode_event
from bridge.models.base.error_watch import ErrorWatch
from bridge.models.base.hosted import HostedCalls
from bridge.models.base.session import SocketSession
from bridge.models.base.settings import ModelSettings, value_at
from bridge.models.base.tool_ban import ToolBan
from bridge.models.base.tool_rounds import ToolRounds
from bridge.models.realtime import wire as realtime_wire
from bridge.models.realtime.replies import Replies
from bridge.wire.messages import BAD_JSON, decode_audio

SESSION_LIMIT_S = 1800
_CANCEL_ERROR_S = 2.0
_FATAL_ERRORS = realtime_wire.FATAL_ERRORS | {  # it may pass on its provider's codes
    "insufficient_credits": Fault.NO_QUOTA,
    "unauthorized": Fault.BAD_KEY,
}
_SHUTDOWN_ERRORS = ("history_incomplete", "billing_pending")


class BackboardSession(SocketSession):
    """A session with the relay. What Backboard has no message for goes to its provider directly.

    It is ready at `session.begin`, whose formats it obeys. Its resume handle is the thread's id.
    After `close` it reads on for a few seconds, for late transcripts and usage.
    """

    close_wait_s = 3

    def __init__(
        self,
        settings: ModelSettings,
        spec: SessionSpec,
        listener: ModelListener,
        setup: Mapping[str, Any],
        upstream: str,
        *,
        can_resume: bool,
    ) -> None:
        super().__init__(settings, listener, settings.url, {"X-API-Key": settings.key})
        self._spec, self._setup = spec, setup
        self._upstream, self._can_resume = upstream, can_resume
        self._input = self._output = PCM_24K
        self._replies = Replies(self._send_native)
        self._responses = Responses(
            self.schedule,
            self._on_response_event,
            listener.on_reply_audio,
            self._request,
            self._replies,
            ToolRounds(self.on_too_many_tool_calls),
        )
        self._requests, self._transcripts = self._responses.requests, self._responses.transcripts
        self._error_watch = ErrorWatch(
            self.schedule, self._responses.progress, self._responses.give_up
        )
        configured = value_at(setup, "provider_options.tool_choice")
        self._tool_ban = ToolBan(self._set_tool_choice, configured)
        self._meter = UsageMeter()
        self._hosted = HostedCalls(self.schedule, self.emit)
        self._expects_cancel_error_until = 0.0
        self.handlers = {
            "audio.delta": self._on_audio,
            "session.begin": self._on_begin,
            "session.ended": self._on_ended,
            "error": self._on_error,
            "interrupted": self._on_interrupted,
            "provider.event": self._on_native_event,
            "response.done": self._on_done,
            "transcript.delta": self._on_transcript,
            "transcript.final": self._on_transcript,
            "transcript.failed": lambda _: self.emit(Notice("transcript_failed")),
            "media.generated": self._on_media,
            "tool.call": self._on_tool_call,
            "tool.completed": self._on_tool_completed,
            "tool.cancelled": self._on_tools_cancelled,
        }

    # From the call.

    def send_audio(self, audio: bytes) -> None:
        if not self.is_over:  # the socket stays open after `stop`, and takes nothing more
            self.socket.send_binary(audio)

    def prompt(self, text: str) -> None:
        self._requests.prompt(text)

    def commit_turn(self) -> None:
        self._tool_ban.lift()
        self._requests.commit()

    def clear_turn(self) -> None:
        if not self._requests.holds_commit:  # a clear would also discard the turn that is held
            self._send_native({"type": "input_audio_buffer.clear"})

    def demand_speech(self) -> None:
        if self._upstream == OPENAI:
            self._tool_ban.impose()

    def _set_tool_choice(self, choice: Any) -> None:
        session = {"type": "realtime", "tool_choice": choice}
        self._send_native({"type": "session.update", "session": session})

    def stop_response(self) -> None:
        if self._responses.cut():
            self._expects_cancel_error_until = self._loop.time() + _CANCEL_ERROR_S
            self._request({"type": "cancel"})

    def truncate(self, reply_id: str, heard_ms: int) -> None:
        if self._upstream == OPENAI:
            self._replies.truncate(reply_id, heard_ms)

    def send_tool_result(self, call_id: str, name: str, output: Any, *, reply: bool) -> None:
        self._responses.answer(call_id, name, output, reply=reply)

    def send_close_request(self) -> None:
        self.send({"type": "stop"})

    def before_end(self) -> None:
        self._transcripts.on_response_ended()

    def _request(self, message: Mapping[str, Any]) -> None:
        if self.is_over:
            return
        if message["type"] == "text":
            self._transcripts.on_prompt(message["text"])
        self.send(message)

    def _send_native(self, event: Mapping[str, Any]) -> None:
        self._request({"type": "provider.event", "event": event})

    # From the server.

    def on_open(self) -> None:
        self.send(self._setup)

    def on_text(self, message: bytes) -> None:
        """Any event may carry usage, and some still count after `stop`."""
        try:
            event = decode_event(message)
        except BAD_JSON:
            self.skip_undecodable(message)
            return
        if (event.usage or event.billing) and (usage := self._meter.read(event)) != Usage():
            self.emit(usage)
        handler = self.handlers.get(event.type)
        if handler is None:
            self.emit(Skipped("unknown"))
        elif self.is_over:
            if event.type.startswith(("transcript.", "media.", "error", "session.ended")):
                handler(event)
        elif self.is_ready or event.type.startswith(("session.", "error")):
            handler(event)
        elif event.type != "provider.event":  # the provider's own setup events come first
            self.emit(Skipped("out_of_order"))

    def _on_begin(self, event: Event) -> None:
        heard = self._playable(event.input_format)
        if not (heard and (spoken := self._playable(event.output_format))):
            return
        self._input, self._output = heard, spoken
        if self.is_ready:
            self.emit(model.FormatsChanged(heard, spoken))
            return
        if turns := wire.turns_to_load(self._spec):
            for past in wire.history_events(self._upstream, turns):
                self._send_native(past)
        self.ready(heard, spoken)
        self.emit(model.Expiring(SESSION_LIMIT_S))
        if event.thread_id:
            ids = {"thread_id": event.thread_id, "assistant_id": event.assistant_id}
            self.emit(Notice("thread", data=ids, routine=True))
            # Only once: as a new handle, it would claim to hold the notes that were just loaded.
            if self._can_resume and event.thread_id != self._spec.resume_handle:
                self.emit(model.Resumable(event.thread_id))

    def _playable(self, stated: Format | None) -> AudioFormat | None:
        match stated:
            case Format("pcm16", rate_hz, 1) if rate_hz in RATES_HZ:
                return pcm16(rate_hz)
        self.fail(Fault.REJECTED, f"the audio must be mono pcm16, and it stated {stated}")
        return None

    def _on_ended(self, event: Event) -> None:
        self.fail(Fault.DROPPED if self.is_ready else Fault.UNREACHABLE, "it ended the session")
        self.socket.close()

    def _on_error(self, event: Event) -> None:
        code, spec = str(event.code or ""), self._spec
        error = realtime_wire.Error(code=code, message=str(event.message or ""))
        if (fault := _FATAL_ERRORS.get(code)) and not self.is_over:
            self.fail(fault, code)
        elif not self.is_ready:
            # A thread takes one session at a time, and the one that we lost may still hold it.
            rejoining = spec.resume_handle or (spec.thread_id and spec.history)
            detail = f"{code}: {event.message}".removeprefix(": ")
            fault = error.setup_fault
            if rejoining and fault is Fault.REJECTED:
                fault = Fault.UNREACHABLE
            self.fail(fault, detail, error.retry_after_s)
        elif code not in _SHUTDOWN_ERRORS and self._loop.time() < self._expects_cancel_error_until:
            # The response ended while our cancel was on its way.
            self._expects_cancel_error_until = 0
        else:  # its message may quote what was said, so it is not for the log
            if self._responses.is_running_or_due:
                self._error_watch.start(error.as_ending())
            self.emit(Notice("model_error", self.loggable(code), event.message))

    def _on_done(self, event: Event) -> None:
        stated = wire.ending_of({"status": event.status})
        self._responses.on_done(stated or self._error_watch.failure or ResponseEnded("completed"))

    def _on_response_event(self, event: ModelEvent) -> None:
        if isinstance(event, model.ResponseStarted):
            self._tool_ban.lift()
        if isinstance(event, model.ResponseStarted | ResponseEnded):
            self._error_watch.stop()
        self.emit(event)

    def _on_audio(self, event: Event) -> None:
        if not event.data:
            return
        rate_hz = self._output.rate_hz
        stated = (event.encoding or "pcm16", event.sample_rate or rate_hz, event.channels or 1)
        if stated != ("pcm16", rate_hz, 1):
            if not (spoken := self._playable(Format(*stated))):
                return
            self._output = spoken
            self.emit(model.FormatsChanged(self._input, spoken))
        try:
            audio = decode_audio(event.data)
        except BAD_JSON:
            self.emit(Skipped("malformed"))
            return
        length_ms = self._output.duration_ms(len(audio))
        self._responses.on_audio(audio, length_ms, event.response_id, event.item_id)

    def _on_transcript(self, event: Event) -> None:
        by_caller, final = event.role == "user", event.type == "transcript.final"
        self._responses.on_text(
            event.item_id or "", event.text or "", by_caller=by_caller, final=final
        )

    def _on_native_event(self, event: Event) -> None:
        if failure := wire.provider_failure(event.event):
            self._responses.on_provider_broke_off(failure)
        match event.event:
            case {"type": "input_audio_buffer.speech_started"}:
                self._on_interrupted(event)
            case {"serverContent": {"interrupted": True}}:
                self._on_interrupted(event)
        match event.event:
            case {"type": "input_audio_buffer.speech_stopped" | "response.created"}:
                self._responses.on_caller_turn_ended()
            case {"serverContent": {"turnComplete": True}}:
                self._responses.on_caller_turn_ended()

    def _on_interrupted(self, event: Event) -> None:
        self._tool_ban.lift()
        self._error_watch.stop()
        self._responses.on_interrupted()
        self.emit(model.SpeechStarted())

    def _on_tool_call(self, event: Event) -> None:
        if not (event.tool_call_id and event.name):
            self.emit(Skipped("malformed"))
        elif event.hosted:
            self._responses.on_hosted_call()
            self._hosted.begin(event.tool_call_id)
        else:
            called = model.ToolCalled(event.tool_call_id, event.name, event.arguments or {})
            self._responses.on_tool_called(called)

    def _on_tool_completed(self, event: Event) -> None:
        self._hosted.end(event.tool_call_id or "")

    def _on_tools_cancelled(self, event: Event) -> None:
        call_ids = event.tool_call_ids or []
        for call_id in call_ids:
            if self._hosted.end(call_id):
                self._requests.due = False
        self._requests.on_tools_cancelled(call_ids)
        self.emit(model.ToolsCancelled(call_ids))

    def _on_media(self, event: Event) -> None:
        data = {"tool_call_id": event.tool_call_id, "generated_media": event.generated_media}
        self.emit(Notice("media_generated", data=data, routine=True))
