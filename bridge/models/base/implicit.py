"""Responses, replies and turns for a wire that neither announces them nor gives them ids."""

from collections.abc import Callable

from bridge.legs.model import (
    ModelEvent,
    ReplyEnded,
    ResponseEnded,
    ResponseStarted,
    ToolCalled,
    Transcribed,
)
from bridge.legs.words import asks
from bridge.models.base.session import MAX_TEXT_CHARS, new_id


class ImplicitResponses:
    """Opens a response at the model's first audio, text or tool call.

    The caller's text is reported as it grows, because it shows that the model hears them. The
    agent's is reported when its reply ends or asks something.
    """

    def __init__(
        self, emit: Callable[[ModelEvent], None], play: Callable[[str, bytes], None]
    ) -> None:
        self._emit, self._play = emit, play
        self._replying = False
        self._agent_text = self._last_agent_text = self._caller_text = ""
        self.active = False  # a response is running
        self.reply_id = ""  # of the running reply, or else of the last one
        self.turn_id = new_id()  # of the caller's turn that is open, or else of the next

    def begin(self) -> None:
        if not self.active:
            self.active = True
            self._emit(ResponseStarted())

    def begin_reply(self) -> str:
        """End the running reply, if there is one, and return the id of a new one."""
        self.end_reply()
        self._replying, self.reply_id = True, new_id()
        self.begin()
        return self.reply_id

    def on_audio(self, audio: bytes) -> None:
        if audio:
            if not self._replying:
                self.begin_reply()
            self._play(self.reply_id, audio)

    def on_agent_text(self, fragment: str) -> None:
        if fragment:
            if not self._replying:
                self.begin_reply()
            self._add_agent_text(fragment)

    def on_unordered_agent_text(self, fragment: str, *, late: bool) -> None:
        """Begins no reply. Text between replies joins the last if `late`, and else the next."""
        if self._replying or not (late and self.reply_id):
            self._add_agent_text(fragment)
        elif fragment:
            self._last_agent_text = (self._last_agent_text + fragment)[:MAX_TEXT_CHARS]
            self._emit(Transcribed("agent", self.reply_id, self._last_agent_text))

    def pop_unspoken_text(self) -> str:
        """Remove the text that waits for a reply, since none will come."""
        if self._replying:
            return ""
        text, self._agent_text = self._agent_text, ""
        return text

    def on_tool_called(self, called: ToolCalled) -> None:
        self.begin()
        self._emit(called)

    def on_caller_text(self, fragment: str) -> None:
        if fragment and len(self._caller_text) < MAX_TEXT_CHARS:
            self._caller_text = (self._caller_text + fragment)[:MAX_TEXT_CHARS]
            self._emit(Transcribed("caller", self.turn_id, self._caller_text, is_whole=False))

    def end_caller_turn(self, whole_text: str = "") -> None:
        """Later text is a new turn. `whole_text` replaces the fragments."""
        if whole_text:
            self._emit(Transcribed("caller", self.turn_id, whole_text[:MAX_TEXT_CHARS]))
        self.turn_id, self._caller_text = new_id(), ""

    def end_reply(self) -> None:
        """The response goes on, and later audio or text is a new reply."""
        if self._close_reply():
            self._emit(ReplyEnded(self.reply_id))

    def end(self, ended: ResponseEnded) -> None:
        """Does nothing unless a response is running. To report an empty one, `begin` it first."""
        if self.active:
            self._close_reply()
            self.active = False
            self._emit(ended)

    def flush(self) -> None:
        """Report the running reply's text so far, as when the session is closing."""
        if self._replying and self._agent_text:
            self._emit(Transcribed("agent", self.reply_id, self._agent_text))

    def _add_agent_text(self, fragment: str) -> None:
        self._agent_text = (self._agent_text + fragment)[:MAX_TEXT_CHARS]
        if asks(fragment):
            self.flush()

    def _close_reply(self) -> bool:
        if not self._replying:
            return False
        self.flush()
        self._replying, self._last_agent_text, self._agent_text = False, self._agent_text, ""
        return True
