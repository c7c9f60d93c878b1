"""The conversation of ElevenLabs Agents."""

from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from pybase64 import b64encode

from bridge.legs import model
from bridge.legs.model import Failed, Fault, ModelListener, PastTurn, Skipped
from bridge.models.base.cascade import CascadeSession
from bridge.models.base.session import fault_named_in
from bridge.models.base.settings import ModelSettings
from bridge.models.elevenlabs import wire
from bridge.wire.websocket import Closure

_AUDIO = b'{"user_audio_chunk":"%b"}'
_QUEUE_TIMED_OUT = 4300
_REFUSAL_CODES = (1008, 3000)
_FAULTS_BY_WORDS = {
    r"override for field|dynamic variable": Fault.REJECTED,
    r"exceeds your quota|quota.exceeded|out of credits": Fault.NO_QUOTA,
    r"concurren|capacity|call limit|daily limit": Fault.BUSY,
}
_IGNORED = (
    "agent_chat_response_part",
    "agent_reasoning_response_part",
    "agent_response_complete",  # comes only once the audio has had time to play
    "agent_response_correction",  # the playout knows better what was heard
    "agent_response_metadata",
    "agent_speaker",
    "agent_tool_response_full_payload",
    "asr_initiation_metadata",
    "internal_tentative_agent_response",
    "internal_turn_probability",
    "mcp_connection_status",
    "tentative_user_transcript",
    "vad_score",
)


@dataclass(frozen=True)
class Opening:
    """What the HTTP API had to be asked before the socket can open."""

    url: str
    initiation: Mapping[str, Any]
    max_duration_s: float | None = None
    warning: str = ""


class ElevenLabsSession(CascadeSession):
    """Nothing marks where a reply begins, and only `context_usage`, if it is sent, where one ends.

    A reply's text comes when the text model is done, with seconds of audio still to follow, so a
    gap in the audio counts as the end only after that. The caller's speech is reported only if it
    interrupts; their words come just before the answer to them.
    """

    keep_alive = {"type": "user_activity"}
    beat_s = 20  # seldom, because this holds the agent's next words back
    setup_events = (
        "conversation_initiation_metadata",
        "ping",
        "queue_status",
        "client_error",
        "error",
    )
    decode = staticmethod(wire.decode_event)

    def __init__(
        self,
        settings: ModelSettings,
        listener: ModelListener,
        history: Sequence[PastTurn],
        prepare: Callable[[], Awaitable[Opening | Failed]],
    ) -> None:
        super().__init__(settings, listener, settings.url, {"xi-api-key": settings.key})
        self._history, self._prepare = history, prepare
        self._opening = Opening(settings.url, {})
        self._audio_id = 0  # the `event_id` of the latest audio, which is that of its turn
        self._first_live_id = 0  # audio with a lower one was interrupted
        self._has_whole_text = False  # the text of the running or the next reply has all come
        self._lacks_text = False  # the last reply ended before any of its text had come
        self.handlers = dict.fromkeys(_IGNORED) | {
            "conversation_initiation_metadata": self._on_metadata,
            "ping": self._on_ping,
            "audio": self._on_audio,
            "agent_response": self._on_agent_text,
            "context_usage": self._on_context_usage,
            "interruption": self._on_interruption,
            "user_transcript": self._on_caller_text,
            "client_tool_call": self._on_tool_call,
            "agent_tool_request": self._on_tool_request,
            "agent_tool_response": self._on_tool_response,
            "mcp_tool_call": self._on_mcp_call,
            "queue_status": self._on_queue_status,
            "guardrail_triggered": self._on_guardrail,
            "client_error": self._on_error,
            "error": self._on_error,
        }

    async def _connect(self, url: str, headers: Mapping[str, str], use_proxy: bool) -> None:
        opening = await self._prepare()
        if isinstance(opening, Failed):
            self.fail(opening.fault, opening.detail, opening.retry_after_s)
        else:
            self._opening = opening
            await super()._connect(opening.url, headers, use_proxy)

    # From the call.

    def send_audio(self, audio: bytes) -> None:
        self.has_sent_audio = True
        self.socket.send_text(_AUDIO % b64encode(audio))

    def send_text(self, text: str) -> None:
        self.send({"type": "user_message", "text": text})

    def send_result(self, call_id: str, name: str, output_json: str) -> None:
        # Never `is_error`, with which ElevenLabs keeps the reason from the model.
        result = {"tool_call_id": call_id, "result": output_json, "is_error": False}
        self.send({"type": "client_tool_result", **result})

    # From the server.

    def on_open(self) -> None:
        self.start_billing()
        self.send(self._opening.initiation)

    def _on_metadata(self, event: wire.Event) -> None:
        metadata = event.conversation_initiation_metadata_event
        names = (metadata.user_input_audio_format, metadata.agent_output_audio_format)
        if self.is_ready:
            self.emit(Skipped("out_of_order"))
        elif unknown := [name for name in names if name not in wire.FORMATS]:
            self.fail(Fault.REJECTED, f"the agent's audio is {unknown[0]}; set it to ulaw_8000")
        else:
            if self._history:
                self.send(wire.history_message(self._history))
            self.ready(wire.FORMATS[names[0]], wire.FORMATS[names[1]])
            if limit_s := self._opening.max_duration_s:
                self.emit(model.Expiring(limit_s))
            if warning := self._opening.warning:
                self.emit(model.Notice("model_warning", warning))

    def _on_ping(self, event: wire.Event) -> None:
        self.send({"type": "pong", "event_id": event.ping_event.event_id})

    def _on_audio(self, event: wire.Event) -> None:
        if (piece := event.audio_event) is None:
            self.emit(Skipped("malformed"))
        elif piece.audio and piece.event_id >= self._first_live_id:
            if piece.event_id != self._audio_id and self.is_replying:
                self.end_response()
            self._audio_id, self._lacks_text = piece.event_id, False
            self.play(piece.audio)
            if piece.alignment and not self._has_whole_text:
                self.set_reply_text(self.reply_text + "".join(piece.alignment.chars))

    def _on_agent_text(self, event: wire.Event) -> None:
        """An interrupted reply's text comes after the interruption, cut to what was played."""
        said = event.agent_response_event
        if self._lacks_text and said.event_id in (0, self._audio_id):
            self._lacks_text = False
            self.report_reply_text(said.agent_response)
        elif not 0 < said.event_id < self._first_live_id:
            self._has_whole_text = True
            self.set_reply_text(said.agent_response)
            self.expect_last_audio()

    def report_reply_text(self, text: str) -> None:
        super().report_reply_text(wire.without_audio_tags(text))

    def end_response(self, ended: model.ResponseEnded | None = None) -> None:
        if self.is_replying:
            self._lacks_text, self._has_whole_text = not self.reply_text, False
        super().end_response(ended)

    def cut_response(self) -> None:
        super().cut_response()
        self._has_whole_text = False

    def _on_context_usage(self, event: wire.Event) -> None:
        if tokens := event.context_usage_event.context_tokens:
            self.emit(model.Usage(input_text_tokens=tokens))
        if self.is_replying:
            self.end_response()

    def _on_interruption(self, event: wire.Event) -> None:
        # The answer to a text has the same id as the interruption that the text caused.
        self._first_live_id = max(event.interruption_event.event_id, self._audio_id + 1)
        if not self.is_interrupted_by_us:
            self.emit(model.SpeechStarted())
        self.cut_response()

    def _on_caller_text(self, event: wire.Event) -> None:
        self.cut_response()
        self._first_live_id, self._lacks_text = 0, False
        self._abandon(self.rounds.open_call_ids)
        self.responses.end_caller_turn(event.user_transcription_event.user_transcript)

    # Tools.

    def _on_tool_call(self, event: wire.Event) -> None:
        tool = event.client_tool_call
        if not tool.tool_call_id:
            self.emit(Skipped("malformed"))
            return
        self.call_tools([model.ToolCalled(tool.tool_call_id, tool.tool_name, tool.parameters)])

    def _abandon(self, call_ids: Set[str]) -> None:
        """The agent has gone on without their results."""
        if abandoned := sorted(call_ids & self.rounds.open_call_ids):
            self.cancel_tools(abandoned)

    def _on_tool_request(self, event: wire.Event) -> None:
        if event.agent_tool_request.tool_type not in ("client", "system"):
            self.begin_hosted_call(event.agent_tool_request.tool_call_id)

    def _on_tool_response(self, event: wire.Event) -> None:
        call_id = event.agent_tool_response.tool_call_id
        self.end_hosted_call(call_id)
        self._abandon({call_id})

    def _on_mcp_call(self, event: wire.Event) -> None:
        tool = event.mcp_tool_call
        if tool.state == "loading":
            self.begin_hosted_call(tool.tool_call_id)
        elif tool.state == "awaiting_approval":
            denial = {"tool_call_id": tool.tool_call_id, "is_approved": False}
            self.send({"type": "mcp_tool_approval_result", **denial})
            detail = f"{tool.tool_name} needs an approval, which nobody is there to give"
            self.emit(model.Notice("model_warning", self.loggable(detail)))
        else:
            self.end_hosted_call(tool.tool_call_id)

    # Trouble.

    def _on_queue_status(self, event: wire.Event) -> None:
        """The queue plays music for minutes. The call has its own holding sound, and fallbacks."""
        if event.queue_status_event.status != "admitted":
            self.fail(Fault.BUSY, "the workspace is at its limit of concurrent conversations")

    def _on_guardrail(self, event: wire.Event) -> None:
        self.emit(model.Notice("model_warning", "one of the agent's guardrails was triggered"))

    def _on_error(self, event: wire.Event) -> None:
        """One that ends the session is followed by a close, though maybe by an ordinary one."""
        error = event.error_event
        words = event.message or error.message or error.reason or error.error_name or "an error"
        fault = fault_named_in(words, _FAULTS_BY_WORDS)
        if fault or not self.is_ready:
            self.fail(fault or Fault.UNREACHABLE, words)
        else:
            self.emit(model.Notice("model_error", self.loggable(error.error_name or ""), words))

    def fault_for(self, closure: Closure) -> Fault:
        if closure.code == _QUEUE_TIMED_OUT:
            return Fault.BUSY
        if fault := fault_named_in(closure.reason, _FAULTS_BY_WORDS):
            return fault
        if closure.code in _REFUSAL_CODES and not self.is_ready:
            return Fault.REJECTED
        return super().fault_for(closure)
