"""The conversation of Deepgram's Voice Agent."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import msgspec

from bridge.audio.formats import AudioFormat
from bridge.legs import model
from bridge.legs.model import Fault, ModelListener
from bridge.models.base.cascade import CascadeSession
from bridge.models.base.session import MAX_HELD_PROMPTS, TAIL_S
from bridge.models.base.settings import ModelSettings

_SESSION_LIMIT_S = 2 * 3600
_FAULTS_BY_CODE = {
    "INVALID_SETTINGS": Fault.REJECTED,
    "UNPARSABLE_CLIENT_MESSAGE": Fault.REJECTED,
    "USER_AUDIO_FORMAT": Fault.REJECTED,
    "FAILED_TO_THINK": Fault.BAD_RESPONSE,
    "FAILED_TO_SPEAK": Fault.BAD_RESPONSE,
    "NON_EXISTENT_FUNCTION_CALLED": Fault.BAD_RESPONSE,
}
_IGNORED = (
    "AgentStartedSpeaking",
    "AgentThinking",
    "FrustrationDetected",
    "History",
    "LatencyReport",
)


class _Function(msgspec.Struct, gc=False):
    id: str
    name: str = ""
    arguments: Any = None
    client_side: bool = True
    thought_signature: str | None = None


class _Event(msgspec.Struct, gc=False):
    type: str
    role: str = ""
    content: str = ""
    functions: tuple[_Function, ...] = ()
    name: str = ""
    code: str = ""
    description: str = ""

    @property
    def problem(self) -> str:
        """Without any message of ours that it quotes, which may hold another provider's key."""
        return f"{self.code}: {self.description.partition('{')[0]}".strip(": ")


class DeepgramSession(CascadeSession):
    """Audio is binary both ways. `UserStartedSpeaking` cuts a reply, and `AgentAudioDone` ends one.

    Deepgram treats our text as the caller's speech: it reports that they began to speak, and then
    the text as their words. Neither is passed on.
    """

    keep_alive = {"type": "KeepAlive"}
    beat_s = 4  # it asks for a message every 8 s
    setup_events = ("Welcome", "SettingsApplied", "Error", "Warning")
    decode = staticmethod(msgspec.json.Decoder(_Event).decode)

    def __init__(
        self,
        settings: ModelSettings,
        listener: ModelListener,
        setup: Mapping[str, Any],
        formats: tuple[AudioFormat, AudioFormat],
    ) -> None:
        super().__init__(
            settings, listener, settings.url, {"Authorization": f"Token {settings.key}"}
        )
        self._setup, self._formats = setup, formats
        self._signatures: dict[str, str] = {}  # by call id; Gemini wants each back with the result
        self._unechoed: deque[str] = deque(maxlen=MAX_HELD_PROMPTS)
        self._early_warnings: deque[model.Notice] = deque(maxlen=8)
        self._is_turn_open = False
        self._is_turn_reported = False  # its text is yet to come
        self._tail = self.schedule.timer(lambda: None)  # while it runs, audio is of a cut reply
        self.handlers = dict.fromkeys(_IGNORED) | {
            "Welcome": self._on_welcome,
            "SettingsApplied": self._on_settings_applied,
            "UserStartedSpeaking": self._on_speech,
            "EndOfTurn": lambda _: self._end_turn(),  # only Flux sends it
            "ConversationText": self._on_conversation_text,
            "AgentAudioDone": self._on_audio_done,
            "FunctionCallRequest": self._on_functions,
            "FunctionCallResponse": self._on_hosted_result,
            "FunctionCallCancelled": self._on_functions_cancelled,
            "Warning": self._on_warning,
            "Error": self._on_error,
        }

    # From the call.

    def send_audio(self, audio: bytes) -> None:
        if audio:  # an empty message would end the stream
            self.has_sent_audio = True
            self.socket.send_binary(audio)

    def send_text(self, text: str) -> None:
        self._unechoed.append(text.strip())
        self.send({"type": "InjectUserMessage", "content": text})

    def send_result(self, call_id: str, name: str, output_json: str) -> None:
        result = {"type": "FunctionCallResponse", "id": call_id, "name": name}
        if signature := self._signatures.pop(call_id, None):
            result["thought_signature"] = signature
        self.send(result | {"content": output_json})

    # From the server.

    def on_open(self) -> None:
        self.start_billing()

    def _on_welcome(self, event: _Event) -> None:
        if not self.is_ready:
            self.send(self._setup)

    def _on_settings_applied(self, event: _Event) -> None:
        if not self.is_ready:
            self.ready(*self._formats)
            self.emit(model.Expiring(_SESSION_LIMIT_S))
            while self._early_warnings:
                self.emit(self._early_warnings.popleft())

    def on_binary(self, message: bytes) -> None:
        if not self.is_ready:
            self.emit(model.Skipped("out_of_order"))
        elif message and not self._tail.running:
            if self._is_turn_open:  # it speaks only once a turn is over
                self._end_turn()
            self.play(message)

    def _on_audio_done(self, event: _Event) -> None:
        if self.is_replying:
            self.end_response()

    def _on_speech(self, event: _Event) -> None:
        if self.is_replying:
            self._tail.start(TAIL_S)
        if not self.is_interrupted_by_us:
            self._begin_turn()
        self.cut_response()

    def _begin_turn(self) -> None:
        self._is_turn_open = self._is_turn_reported = True
        self.emit(model.SpeechStarted(self.responses.turn_id))

    def _end_turn(self) -> None:
        self._tail.stop()
        if self._is_turn_open and self.traits.reports_turns:
            self.emit(model.SpeechStopped())
        self._is_turn_open = False

    def _on_conversation_text(self, event: _Event) -> None:
        text = event.content.strip()
        if event.role != "user":
            if not self._tail.running:
                self.set_reply_text(f"{self.reply_text} {text}".strip())
        elif text in self._unechoed:
            self._unechoed.remove(text)
            if not self._unechoed:
                self.on_text_taken()
            self._tail.stop()
            self.cut_response()
        else:
            if not self._is_turn_reported:
                self._begin_turn()
                self.cut_response()
            self._is_turn_reported = False
            self._end_turn()
            self.responses.end_caller_turn(text)

    def _on_functions(self, event: _Event) -> None:
        self._tail.stop()
        calls = []
        for each in event.functions:
            if not each.client_side:
                self.begin_hosted_call(each.name)  # its result need not have the id
                continue
            calls.append(model.ToolCalled(each.id, each.name, each.arguments))
            if each.thought_signature:
                self._signatures[each.id] = each.thought_signature
        self.call_tools(calls)

    def _on_hosted_result(self, event: _Event) -> None:
        self.end_hosted_call(event.name)

    def _on_functions_cancelled(self, event: _Event) -> None:
        for each in event.functions:
            self._signatures.pop(each.id, None)
        self.cancel_tools([each.id for each in event.functions])

    def _on_warning(self, event: _Event) -> None:
        notice = model.Notice("model_warning", self.loggable(event.code), event.description)
        (self.emit if self.is_ready else self._early_warnings.append)(notice)

    def _on_error(self, event: _Event) -> None:
        """Every error ends the session."""
        usual = Fault.DROPPED if self.is_ready else Fault.UNREACHABLE
        self.fail(_FAULTS_BY_CODE.get(event.code, usual), event.problem)
