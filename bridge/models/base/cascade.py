"""What providers share that chain a recogniser, a text model and a voice behind one socket."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from bridge.legs import model
from bridge.legs.model import ModelListener, ResponseEnded, ToolCalled
from bridge.models.base.held_prompts import HeldPrompts
from bridge.models.base.hosted import HostedCalls
from bridge.models.base.implicit import ImplicitResponses
from bridge.models.base.session import MAX_TEXT_CHARS, SocketSession
from bridge.models.base.settings import ModelSettings
from bridge.models.base.tool_rounds import ToolRounds

SIBLING_CALL_S = 0.05  # parallel calls may come as messages of their own
LAST_AUDIO_GAP_S = 1.0  # a voice sends its pieces 0.4 s apart at most
STALLED_AUDIO_GAP_S = 4.0
_OWN_INTERRUPTION_S = 1.0


class CascadeSession(SocketSession):
    """Finds the responses in a conversation that the provider runs by itself.

    Such a provider answers every turn, text and tool result unasked, has no cancel, and bills by
    time. A response begins at its first audio or tool call. It ends when the subclass says so,
    when its audio has stopped, or when the answer to its tool calls is due. Text interrupts
    whatever is running, so prompts are held until they would cut nothing short.
    """

    keep_alive: ClassVar[Mapping[str, str]]  # sent after a whole beat without the caller's audio
    beat_s: ClassVar[float]  # how often that is checked, and the time is billed

    def __init__(
        self, settings: ModelSettings, listener: ModelListener, url: str, headers: Mapping[str, str]
    ) -> None:
        super().__init__(settings, listener, url, headers)
        self.responses = ImplicitResponses(self.emit, listener.on_reply_audio)
        self.rounds = ToolRounds(self.on_too_many_tool_calls)
        self.has_sent_audio = False  # since the last beat
        self.is_replying = False
        self.reply_text = ""  # of the running reply, or else of the next
        self._hosted = HostedCalls(self.schedule, self.emit)
        self._now = self.schedule.now
        self._held_prompts = HeldPrompts(
            self.schedule, self.emit, lambda: self.rounds.has_open_calls
        )
        self._is_stopped = False  # the call has cut the running response
        self._gap_s = STALLED_AUDIO_GAP_S  # without audio, after which the reply is over
        self._audio_at = self._billed_until = 0.0
        self._quiet = self.schedule.timer(self._on_quiet)
        self._beat = self.schedule.timer(self._on_beat)
        self._text_in_flight = self.schedule.timer(lambda: None)

    @abstractmethod
    def send_text(self, text: str) -> None: ...

    @abstractmethod
    def send_result(self, call_id: str, name: str, output_json: str) -> None: ...

    # From the call.

    def prompt(self, text: str) -> None:
        self._held_prompts.add(text)
        self._send_prompts()

    def stop_response(self) -> None:
        self._is_stopped = self.responses.active

    def send_tool_result(self, call_id: str, name: str, output: Any, *, reply: bool) -> None:
        if self.rounds.answer(call_id, reply=reply):
            self.send_result(call_id, name, msgspec.json.encode(output).decode())
            if self.rounds.close_answered():
                self.end_response()  # the wire may not mark where the answer to them begins
            self._send_prompts()

    def _send_prompts(self) -> None:
        is_speaking = self.responses.active and not self._is_stopped
        if not is_speaking and (text := self._held_prompts.take()) is not None:
            self.send_text(text)
            self._text_in_flight.start(_OWN_INTERRUPTION_S)

    # For the subclass, as it reads the wire.

    @property
    def is_interrupted_by_us(self) -> bool:
        """Whether a report of speech is only our text, which the provider takes for the caller."""
        return self._text_in_flight.running

    def on_text_taken(self) -> None:
        self._text_in_flight.stop()

    def start_billing(self) -> None:
        self._billed_until = self._now()
        self._beat.start(self.beat_s)

    def play(self, audio: bytes) -> None:
        self._audio_at = self._now()
        if not self.is_replying:
            self.is_replying = True
            self.on_text_taken()
            self._quiet.start(self._gap_s)
            self.responses.begin_reply()
            self.set_reply_text(self.reply_text)
        self.responses.on_audio(audio)

    def set_reply_text(self, text: str) -> None:
        self.reply_text = text[:MAX_TEXT_CHARS]
        if self.is_replying and text:
            self.report_reply_text(self.reply_text)

    def report_reply_text(self, text: str) -> None:
        """Report the text of the latest reply, running or not."""
        self.emit(model.Transcribed("agent", self.responses.reply_id, text[:MAX_TEXT_CHARS]))

    def expect_last_audio(self) -> None:
        """The text model is done, so a short gap in the audio is the end of the reply."""
        self._gap_s = LAST_AUDIO_GAP_S
        if self.is_replying:
            self._audio_at = self._now()
            self._quiet.start(self._gap_s)

    def call_tools(self, calls: Sequence[ToolCalled]) -> None:
        new_calls = [called for called in calls if self.rounds.add(called.call_id)]
        if not new_calls or self.is_over:
            return
        if self.is_replying:
            self.expect_last_audio()
        else:
            self._quiet.start(SIBLING_CALL_S)
        self.responses.begin()
        for called in new_calls:
            self.emit(called)

    def cancel_tools(self, call_ids: Sequence[str]) -> None:
        self.rounds.cancel(call_ids)
        self.rounds.close_answered()
        self.emit(model.ToolsCancelled(call_ids))
        self._send_prompts()

    def begin_hosted_call(self, call_id: str) -> None:
        """Its response stays open, so that no prompt of ours interrupts the call."""
        self.responses.begin()
        if not self.is_replying:
            self._quiet.stop()
        self._hosted.begin(call_id)

    def end_hosted_call(self, call_id: str) -> None:
        if self._hosted.end(call_id) and not (self._hosted.is_any_running or self.is_replying):
            self._quiet.start(STALLED_AUDIO_GAP_S)  # it may have nothing to say about the result

    def cut_response(self) -> None:
        """Cancel the response, and forget its hosted calls and any text that has no audio yet."""
        self.end_response(ResponseEnded("cancelled"))
        self.reply_text, self._gap_s = "", STALLED_AUDIO_GAP_S
        self._hosted.end_all()

    def end_response(self, ended: ResponseEnded | None = None) -> None:
        if not self.responses.active:
            return
        if self.is_replying:
            self.reply_text, self._gap_s = "", STALLED_AUDIO_GAP_S
        self.is_replying = self._is_stopped = False
        self._quiet.stop()
        self._bill()
        self.responses.end(ended or ResponseEnded())
        self._send_prompts()

    def before_end(self) -> None:
        self._bill()

    # Timers.

    def _on_quiet(self) -> None:
        left_s = self._audio_at + self._gap_s - self._now()
        if self.is_replying and left_s > 0:
            self._quiet.start(left_s)
        else:
            self.end_response()

    def _on_beat(self) -> None:
        self._beat.start(self.beat_s)
        if not self.has_sent_audio:
            self.send(self.keep_alive)
        self.has_sent_audio = False
        self._bill()

    def _bill(self) -> None:
        since, self._billed_until = self._billed_until, self._now()
        self.emit(model.Usage(billed_seconds=self._billed_until - since))
