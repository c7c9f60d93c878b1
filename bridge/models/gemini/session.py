"""The conversation of Gemini Live.

A turn of Gemini's outlasts our response: `turnComplete` is held back until the server reckons that
the audio has been played, and a blocking tool call leaves the turn open until it is answered.
"""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pybase64 import b64encode

from bridge.audio.formats import PCM_16K, PCM_24K
from bridge.legs import model as call
from bridge.legs.model import Fault, ModelListener, SessionSpec, Skipped
from bridge.models.base import hosted
from bridge.models.base.implicit import ImplicitResponses, Outcome
from bridge.models.base.session import (
    LIMITS,
    MAX_HELD_PROMPTS,
    MAX_OPEN_CALLS,
    TAIL_S,
    SocketSession,
    made_up_id,
    pcm_format,
)
from bridge.models.base.settings import ModelSettings
from bridge.models.gemini import wire
from bridge.wire.messages import BAD_JSON
from bridge.wire.websocket import Closure

_AUDIO = b'{"realtimeInput":{"audio":{"mimeType":"audio/pcm;rate=16000","data":"%b"}}}'
_MAX_TURN_BYTES = 150 * PCM_16K.bytes_per_s  # more than the call's longest manual turn
_ORDINARY_ENDS = ("", "TURN_COMPLETE_REASON_UNSPECIFIED", "NEED_MORE_INPUT")
_REFUSAL_CODES = (1007, 1008)
# "Quota" is also its word for a limit per minute, which is over long before a person could act.
_FAULTS_BY_REASON = {
    r"api[ _]key|authentication|permission.denied": Fault.BAD_KEY,
    r"credits|spending cap": Fault.NO_QUOTA,
    r"quota|resource.*exhausted": Fault.BUSY,
}


class GeminiSession(SocketSession):
    # A pong can take 30 s, and a manual turn goes out all at once.
    limits = replace(LIMITS, ping_every_s=60, slow_pongs=True, unsent_bytes=2 * _MAX_TURN_BYTES)

    def __init__(
        self,
        settings: ModelSettings,
        spec: SessionSpec,
        listener: ModelListener,
        setup: Mapping[str, Any],
        *,
        blocks: bool,
    ) -> None:
        super().__init__(settings, listener, settings.url, {"x-goog-api-key": settings.key})
        self._spec, self._setup, self._tools_block = spec, setup, blocks
        self._responses = ImplicitResponses(self.emit, listener.on_reply_audio)
        self._mime_type = "audio/pcm;rate=24000"
        self._manual_turn = bytearray() if spec.manual_turns else None
        self._held_prompts: deque[str] = deque(maxlen=MAX_HELD_PROMPTS)
        self._working = self.schedule.timer(self._report_working)
        self._open_calls: dict[str, str] = {}  # our id of a tool call, and Gemini's if it gave one
        self._round_wants_reply = False
        self._asked = False  # for a response that has not begun
        self._sent_text = False  # the same, by text, which Gemini reports as an interruption
        self._turn_open = False  # the next `turnComplete` only closes what we have seen
        self._stopped = False  # the call has cut the running response, and Gemini cannot
        self._tail = self.schedule.timer(lambda: None)  # while it runs, audio is of a cut reply
        self._caller_answered = False

    # From the call.

    def send_audio(self, audio: bytes) -> None:
        if self._manual_turn is None:
            self.socket.send_text(_AUDIO % b64encode(audio))
        elif len(self._manual_turn) < _MAX_TURN_BYTES:
            self._manual_turn += audio

    def prompt(self, text: str) -> None:
        self._held_prompts.append(text)
        self._send_prompts()

    def commit_turn(self) -> None:
        """Gemini cannot discard a turn, so it hears of none until now."""
        assert self._manual_turn is not None
        self._next_caller_turn()
        self.send({"realtimeInput": {"activityStart": {}}})
        for at in range(0, len(self._manual_turn), PCM_16K.bytes_per_s):
            second = self._manual_turn[at : at + PCM_16K.bytes_per_s]
            self.socket.send_text(_AUDIO % b64encode(second))
        self.send({"realtimeInput": {"activityEnd": {}}})
        self._asked = True
        self.clear_turn()

    def clear_turn(self) -> None:
        self._manual_turn = bytearray()

    def stop_response(self) -> None:
        self._stopped = self._responses.active

    def send_tool_result(self, call_id: str, name: str, output: Any, *, reply: bool) -> None:
        if (their_id := self._open_calls.pop(call_id, None)) is None:
            return
        failed = isinstance(output, dict) and output.keys() == {"error"}
        result = {"name": name, "response": output if failed else {"output": output}}
        self._round_wants_reply |= reply
        continues = self._round_wants_reply and not self._open_calls
        if not self._tools_block:
            result["scheduling"] = "WHEN_IDLE" if continues else "SILENT"
        result |= {"id": their_id} if their_id else {}
        self.send({"toolResponse": {"functionResponses": [result]}})
        if continues:
            self._asked, self._round_wants_reply = True, False
            self._turn_open = self._turn_open and not self._tools_block
        self._send_prompts()

    def _send_prompts(self) -> None:
        """Text would cut a reply short and cancel a blocking tool call, so it waits for both."""
        if not self._held_prompts or (self._responses.active and not self._stopped):
            return
        if self._tools_block and self._open_calls:
            if not self._working.running:
                self._report_working()
            return
        self.send({"realtimeInput": {"text": "\n".join(self._held_prompts)}})
        self._held_prompts.clear()
        self._asked = self._sent_text = True

    def _report_working(self) -> None:
        """The call awaits an answer to the held prompt, and must not take the wait for a fault."""
        if self._held_prompts and self._open_calls:
            self._working.start(hosted.WORKING_EVERY_S)
            self.emit(call.Working())

    # From the server.

    def on_open(self) -> None:
        self.send({"setup": self._setup})

    def on_text(self, message: bytes) -> None:
        try:
            said = wire.decode_message(message)
        except BAD_JSON:
            self.emit(Skipped("malformed"))
            return
        if said.server_content is None and said == wire.NOTHING_KNOWN:
            self.emit(Skipped("unknown"))
            return
        if not self.is_ready:
            if said.setup_complete is None:
                self.emit(Skipped("out_of_order"))
                return
            self._on_setup_complete()
        self._on_message(said)

    on_binary = on_text

    def _on_setup_complete(self) -> None:
        if "historyConfig" in self._setup:
            self.send(wire.history_message(self._spec.history, complete=True))
        self.ready(PCM_16K, PCM_24K)

    def _on_message(self, said: wire.Message) -> None:
        content = said.server_content
        if said.usage_metadata:
            self.emit(said.usage_metadata.of_turn())
        # Ahead of all that could leave the call quiet, and so renew the session.
        if (update := said.session_resumption_update) and update.resumable and update.new_handle:
            self.emit(call.Resumable(update.new_handle))
        if said.voice_activity and said.voice_activity.type == "ACTIVITY_START":
            self._on_caller_speech()
        if said.tool_call_cancellation:
            self._on_tools_cancelled(said.tool_call_cancellation.ids)
        if content:
            self._on_content(content)
        if said.tool_call:
            self._on_tool_call(said.tool_call)
        if content and content.generation_complete:
            self._end_response("completed")
        if content and content.turn_complete:
            self._on_turn_complete(content)
        if said.go_away:
            left = re.fullmatch(r"(\d{1,6}(\.\d+)?)s", said.go_away.time_left)
            self.emit(call.Expiring(float(left[1]) if left else 0))

    def _on_content(self, content: wire.Content) -> None:
        if content.interrupted:
            self._on_interrupted()
        if heard := content.input_transcription:
            self._responses.on_caller_text(heard.text)
            if heard.finished:
                self._responses.end_caller_turn()
        if content.model_turn and not self._tail.running:
            for part in content.model_turn.parts:
                if (blob := part.inline_data) is None:
                    self.emit(call.Working())  # a thought
                elif blob.audio and (blob.mime_type == self._mime_type or self._adopt(blob)):
                    if not self._responses.active:
                        self._begin()
                    self._responses.on_audio(blob.audio)
        if spoken := content.output_transcription:
            self._responses.on_unordered_agent_text(spoken.text, late=self._turn_open)

    def _adopt(self, blob: wire.Blob) -> bool:
        """Switch to that part's format, unless it is none that we can play."""
        if not (spoken := pcm_format(blob.mime_type, PCM_24K.rate_hz)):
            self.emit(Skipped("malformed"))
            return False
        self._mime_type = blob.mime_type
        self.emit(call.FormatsChanged(PCM_16K, spoken))
        return True

    def _begin(self) -> None:
        self._asked = self._sent_text = False
        self._turn_open = self._caller_answered = True
        self._responses.begin()

    def _end_response(self, outcome: Outcome, detail: str = "") -> None:
        self._stopped = False
        self._responses.end(outcome, detail)
        self._send_prompts()

    def _on_caller_speech(self) -> None:
        if self._manual_turn is None:  # or it is only the echo of our own commit
            self._next_caller_turn()
            self.emit(call.SpeechStarted())

    def _next_caller_turn(self) -> None:
        if self._caller_answered:
            self._caller_answered = False
            self._responses.end_caller_turn()

    def _on_interrupted(self) -> None:
        by_our_text, self._sent_text = self._sent_text, False
        if self._responses.active:
            self._tail.start(TAIL_S)
        self._turn_open = True
        if not by_our_text:
            self._on_caller_speech()
        self._end_response("cancelled")

    def _on_turn_complete(self, content: wire.Content) -> None:
        was_open, self._turn_open = self._turn_open, False
        self._tail.stop()
        if content.turn_complete_reason not in _ORDINARY_ENDS:
            self._begin_empty()
            self._end_response("failed", self.loggable(content.turn_complete_reason))
        elif content.interaction_status == "IN_PROGRESS":
            self.emit(call.Working())
            self._end_response("completed")
        else:
            if self._asked and not was_open:
                self._begin_empty()
            self._end_response("completed")
        self._next_caller_turn()

    def _begin_empty(self) -> None:
        self._asked = self._sent_text = False
        self._responses.begin()

    def _on_tool_call(self, tool_call: wire.ToolCall) -> None:
        calls = {each.id or made_up_id(): each for each in tool_call.function_calls}
        if len(self._open_calls) + len(calls) > MAX_OPEN_CALLS:
            self.fail(Fault.BAD_RESPONSE, f"over {MAX_OPEN_CALLS} tool calls at once")
        elif calls:
            self._open_calls |= {call_id: each.id for call_id, each in calls.items()}
            self._begin()
            for call_id, each in calls.items():
                self.emit(call.ToolCalled(call_id, each.name, each.args))
            self._end_response("completed")

    def _on_tools_cancelled(self, call_ids: tuple[str, ...]) -> None:
        for call_id in call_ids:
            self._open_calls.pop(call_id, None)
        self._round_wants_reply &= bool(self._open_calls)
        self.emit(call.ToolsCancelled(call_ids))
        self._send_prompts()

    def fault_for(self, closure: Closure) -> Fault:
        """Gemini has no error message: every error is a close."""
        for words, fault in _FAULTS_BY_REASON.items():
            if re.search(words, closure.reason, re.IGNORECASE):
                return fault
        if closure.code not in _REFUSAL_CODES:
            return super().fault_for(closure)
        if self.is_ready:  # the settings were fine, so a fresh session may well work
            return Fault.BAD_RESPONSE
        # After a fault that is worth retrying, a handle is given up for the history.
        return Fault.UNREACHABLE if self._spec.resume_handle else Fault.REJECTED

    def before_end(self) -> None:
        self._responses.flush()
