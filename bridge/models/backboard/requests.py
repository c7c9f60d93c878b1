"""When to send Backboard something that brings a response: the model takes one at a time."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from bridge.models.base.session import MAX_HELD_PROMPTS
from bridge.models.base.tool_rounds import ToolRounds


class Requests:
    """Holds tool outputs, a commit and text, each of which starts a response.

    They go in that order, each when no response is running or due.
    """

    def __init__(
        self, send: Callable[[dict[str, Any]], None], busy: Callable[[], bool], rounds: ToolRounds
    ) -> None:
        self._send, self._busy, self._rounds = send, busy, rounds
        self._prompts: deque[str] = deque(maxlen=MAX_HELD_PROMPTS)
        self._outputs: dict[str, dict[str, Any]] = {}
        self.holds_commit = False
        self.due = False  # a response is expected, and has not begun

    def prompt(self, text: str) -> None:
        self._prompts.append(text)
        self.send_if_free()

    def commit(self) -> None:
        self.holds_commit = True
        self.send_if_free()

    def on_tool_called(self, call_id: str) -> bool:
        """Returns whether it is a new call that there is room for."""
        return self._rounds.add(call_id)

    def on_tools_cancelled(self, call_ids: Sequence[str]) -> None:
        """Their held outputs go too: one cancelled id would have the whole message refused."""
        self._rounds.cancel(call_ids)
        for call_id in call_ids:
            self._outputs.pop(call_id, None)
        if not self._outputs:  # nothing is left to send that would bring the round's reply
            self._rounds.close_answered()

    def answer(self, call_id: str, name: str, output: Any, *, reply: bool) -> None:
        if self._rounds.answer(call_id, reply=reply):
            self._outputs[call_id] = {"tool_call_id": call_id, "name": name, "output": output}
            self.send_if_free()

    def send_if_free(self) -> None:
        if self.due or self._busy():
            return
        if self._outputs:
            self._send({"type": "tool.outputs", "outputs": list(self._outputs.values())})
            self._outputs.clear()
            self.due = self._rounds.close_answered()
        if self.due:
            return
        if self.holds_commit:
            self.holds_commit = False
            self.due = True
            self._send({"type": "commit"})
        elif self._prompts:
            self.due = True
            self._send({"type": "text", "text": "\n".join(self._prompts)})
            self._prompts.clear()
