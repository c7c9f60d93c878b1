"""The conversation of Gemini Live."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pybase64 import b64encode

from bridge.audio.formats import PCM_16K, PCM_24K
from bridge.legs import model
from bridge.legs.model import Fault, ModelListener, ResponseEnded, SessionSpec, Skipped
from bridge.models.base.held_prompts import HeldPrompts
from bridge.models.base.implicit import ImplicitResponses
from bridge.models.base.session import (
    LIMITS,
    TAIL_S,
    SocketSession,
    fault_named_in,
    new_id,
    pcm_format,
)
from bridge.models.base.settings import ModelSettings
from bridge.models.base.tool_rounds import ToolRounds
from bridge.models.gemini import wire
from bridge.models.gemini.habits import Habits
from bridge.wire.messages import BAD_JSON
from bridge.wire.websocket import Closure

_AUDIO = b'{"realtimeInput":{"audio":{"mimeType":"audio/pcm;rate=16000","data":"%b"}}}'
_MAX_TURN_BYTES = 150 * PCM_16K.bytes_per_s  # more than the call's longest manual turn
_OUR_ID_PREFIX = "bridge-"  # of a tool call that Gemini gave no id
_REFUSAL_CODES = (1007, 1008)
# Google also says "quota" of a limit per minute, so that counts as busy and not as spent.
_FAULTS_BY_REASON = {
    r"api[ _]key|authentication|permission.denied": Fault.BAD_KEY,
    r"credits|spending cap": Fault.NO_QUOTA,
    r"quota|resource.*exhausted": Fault.BUSY,
}


class GeminiSession(SocketSession):
    """Turns Gemini's turns into responses, and holds text until it would interrupt nothing.

    A turn of Gemini's outlasts our response: `turnComplete` is held back until the server reckons
    that the audio has been played, and a blocking tool call leaves the turn open until it is
    answered. So a response ends at `generationComplete` or at a tool call. If the turn then proves
    to have been broken off, an empty response reports that.
    """

    # A pong can take 30 s, and a manual turn goes out all at once.
    limits = replace(LIMITS, ping_every_s=60, slow_pongs=True, unsent_bytes=2 * _MAX_TURN_BYTES)

    def __init__(
        self,
        settings: ModelSettings,
        spec: SessionSpec,
        listener: ModelListener,
        setup: Mapping[str, Any],
        habits: Habits,
        *,
        tools_block: bool,
    ) -> None:
        headers = {} if settings.login else {"x-goog-api-key": settings.key}
        super().__init__(settings, listener, settings.url, headers)
        self._habits = habits
        self._spec, self._setup, self._tools_block = spec, setup, tools_block
        self._responses = ImplicitResponses(self.emit, listener.on_reply_audio)
        self._mime_type = "audio/pcm;rate=24000"
        self._manual_turn = bytearray() if spec.manual_turns else None
        self._held_prompts = HeldPrompts(
            self.schedule, self.emit, lambda: tools_block and self._rounds.has_open_calls
        )
        self._rounds = ToolRounds(self.on_too_many_tool_calls)
        self._awaits_response = False  # we have asked for one, and it has not begun
        self._sent_text = False  # we asked by text, which Gemini reports as an interruption
        self._turn_open = False  # the next `turnComplete` belongs to a response that we reported
        self._has_spoken = False  # in that turn, so text with no audio is late and not early
        self._reports_speech = False  # it has sent `voiceActivity`
        self._stopped = False  # the call has cut the running response, and Gemini has no cancel
        self._tail = self.schedule.timer(lambda: None)  # while it runs, audio is of a cut reply
        self._caller_answered = False  # the model has answered, so the next words are a new turn

    # From the call.

    def send_audio(self, audio: bytes) -> None:
        if self._manual_turn is None:
            self.socket.send_text(_AUDIO % b64encode(audio))
        elif len(self._manual_turn) < _MAX_TURN_BYTES:
            self._manual_turn += audio

    def prompt(self, text: str) -> None:
        self._held_prompts.add(text)
        self._send_prompts()

    def commit_turn(self) -> None:
        """Sends the whole turn now, because Gemini could not discard an abandoned one."""
        assert self._manual_turn is not None
        self._next_caller_turn()
        self.send({"realtimeInput": {"activityStart": {}}})
        for at in range(0, len(self._manual_turn), PCM_16K.bytes_per_s):
            second = self._manual_turn[at : at + PCM_16K.bytes_per_s]
            self.socket.send_text(_AUDIO % b64encode(second))
        self.send({"realtimeInput": {"activityEnd": {}}})
        self._awaits_response = True
        self.clear_turn()

    def clear_turn(self) -> None:
        self._manual_turn = bytearray()

    def stop_response(self) -> None:
        self._stopped = self._responses.active

    def send_tool_result(self, call_id: str, name: str, output: Any, *, reply: bool) -> None:
        if not self._rounds.answer(call_id, reply=reply):
            return
        failed = isinstance(output, dict) and output.keys() == {"error"}
        result = {"name": name, "response": output if failed else {"output": output}}
        reply_due = self._rounds.close_answered()
        if not self._tools_block and self._habits.can_block_on_tools:
            result["scheduling"] = "WHEN_IDLE" if reply_due else "SILENT"
        if not call_id.startswith(_OUR_ID_PREFIX):
            result["id"] = call_id
        self.send({"toolResponse": {"functionResponses": [result]}})
        if reply_due:
            self._awaits_response = True
            if self._tools_block and not self._habits.ends_turn_at_tool_call:
                self._turn_open = self._has_spoken = False  # it goes on with the response to come
        self._send_prompts()

    def _send_prompts(self) -> None:
        """Text would cut a reply short and cancel a blocking tool call, so it waits for both."""
        is_speaking = self._responses.active and not self._stopped
        if not is_speaking and (text := self._held_prompts.take()) is not None:
            self.send({"realtimeInput": {"text": text}})
            self._awaits_response = self._sent_text = True

    # From the server.

    def on_open(self) -> None:
        self.send({"setup": self._setup})

    def on_text(self, message: bytes) -> None:
        try:
            received = wire.decode_message(message)
        except BAD_JSON:
            self.emit(Skipped("malformed"))
            return
        if received.server_content is None and received == wire.NOTHING_KNOWN:
            if not wire.is_empty(message):
                self.emit(Skipped("unknown"))
            return
        if not self.is_ready:
            if received.setup_complete is None:
                self.emit(Skipped("out_of_order"))
                return
            self._on_setup_complete()
        self._on_message(received)

    on_binary = on_text

    def _on_setup_complete(self) -> None:
        if turns := wire.turns_to_load(self._spec):
            # A complete turn would be answered, were it not for `historyConfig`.
            self.send(wire.history_message(turns, complete=self._habits.takes_history_config))
        self.ready(PCM_16K, PCM_24K)

    def _on_message(self, received: wire.Message) -> None:
        content = received.server_content
        if received.usage_metadata:
            self.emit(received.usage_metadata.of_turn())
        # Before the response's end, at which the call may renew the session with the last handle.
        if (
            (update := received.session_resumption_update)
            and update.resumable
            and update.new_handle
        ):
            self.emit(model.Resumable(update.new_handle))
        if received.voice_activity and received.voice_activity.type == "ACTIVITY_START":
            self._reports_speech = True
            self._on_caller_speech()
        if received.tool_call_cancellation:
            self._on_tools_cancelled(received.tool_call_cancellation.ids)
        if content:
            self._on_content(content)
        if received.tool_call:
            self._on_tool_call(received.tool_call)
        if content and content.generation_complete and not content.broke_off:
            self._end_response(ResponseEnded("completed"))
        if content and content.turn_complete:
            self._on_turn_complete(content)
        if received.go_away:
            left = re.fullmatch(r"(\d{1,6}(\.\d+)?)s", received.go_away.time_left)
            self.emit(model.Expiring(float(left[1]) if left else 0))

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
                    self.emit(model.Working())  # a part without audio is the model's thinking
                elif blob.audio and (
                    blob.mime_type == self._mime_type or self._switch_format(blob)
                ):
                    if not self._responses.active:
                        self._begin_model_turn()
                        self._has_spoken = True
                    self._responses.on_audio(blob.audio)
        if spoken := content.output_transcription:
            self._responses.on_unordered_agent_text(spoken.text, late=self._has_spoken)

    def _switch_format(self, blob: wire.Blob) -> bool:
        """Returns False if that part's format cannot be played."""
        if not (spoken := pcm_format(blob.mime_type, PCM_24K.rate_hz)):
            self.emit(Skipped("malformed"))
            return False
        self._mime_type = blob.mime_type
        self.emit(model.FormatsChanged(PCM_16K, spoken))
        return True

    def _begin_model_turn(self) -> None:
        self._turn_open = self._caller_answered = True
        self._begin_response()

    def _end_response(self, ended: ResponseEnded) -> None:
        self._stopped = False
        self._responses.end(ended)
        self._send_prompts()

    def _on_caller_speech(self) -> None:
        if self._manual_turn is None:  # with manual turns, it only confirms our own commit
            self._next_caller_turn()
            self.emit(model.SpeechStarted())

    def _next_caller_turn(self) -> None:
        if self._caller_answered:
            self._caller_answered = False
            self._responses.end_caller_turn()

    def _on_interrupted(self) -> None:
        by_our_text, self._sent_text = self._sent_text, False
        if self._responses.active:
            self._tail.start(TAIL_S)
        self._turn_open = True
        # Text that crossed the start of a response cuts it too, and only speech is announced.
        if not (by_our_text or self._reports_speech):
            self._on_caller_speech()
        self._end_response(ResponseEnded("cancelled"))

    def _on_turn_complete(self, content: wire.Content) -> None:
        was_open, self._turn_open = self._turn_open, False
        self._has_spoken = False
        self._tail.stop()
        if content.broke_off:
            had_begun = was_open or self._responses.active
            self._begin_response()
            reason = content.turn_complete_reason
            self._end_response(ResponseEnded("incomplete" if had_begun else "failed", reason))
        elif content.interaction_status == "IN_PROGRESS":
            self.emit(model.Working())
            self._end_response(ResponseEnded("completed"))
        else:
            if self._awaits_response and not was_open:
                self._begin_response()
            self._end_response(ResponseEnded("completed"))
        self._responses.pop_unspoken_text()
        self._next_caller_turn()

    def _begin_response(self) -> None:
        self._awaits_response = self._sent_text = False
        self._responses.begin()

    def _on_tool_call(self, tool_call: wire.ToolCall) -> None:
        new_calls = []
        for each in tool_call.function_calls:
            call_id = each.id or _OUR_ID_PREFIX + new_id()
            if self._rounds.add(call_id):
                new_calls.append(model.ToolCalled(call_id, each.name, each.args))
        if new_calls and not self.is_over:
            self._begin_model_turn()
            for called in new_calls:
                self.emit(called)
            self._end_response(ResponseEnded("completed"))

    def _on_tools_cancelled(self, call_ids: tuple[str, ...]) -> None:
        self._rounds.cancel(call_ids)
        self._rounds.close_answered()  # a barge-in cancelled them, and its answer follows
        self.emit(model.ToolsCancelled(call_ids))
        self._send_prompts()

    def fault_for(self, closure: Closure) -> Fault:
        """Gemini has no error message: every error is a close."""
        if fault := fault_named_in(closure.reason, _FAULTS_BY_REASON):
            return fault
        if closure.code not in _REFUSAL_CODES:
            return super().fault_for(closure)
        if self.is_ready:  # the settings were fine, so a fresh session may well work
            return Fault.BAD_RESPONSE
        # After a fault that is worth retrying, a handle is given up for the history.
        return Fault.UNREACHABLE if self._spec.resume_handle else Fault.REJECTED

    def before_end(self) -> None:
        self._responses.flush()
