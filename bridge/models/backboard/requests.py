"""When to send Backboard something that brings a response: the model takes one at a time."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from bridge.models.base.session import MAX_HELD_PROMPTS, MAX_OPEN_CALLS


class Requests:
    """Tool outputs, a commit and text each start a response, so they wait for their turn."""

    def __init__(self, send: Callable[[dict[str, Any]], None], busy: Callable[[], bool]) -> None:
        self._send, self._busy = send, busy
        self._prompts: deque[str] = deque(maxlen=MAX_HELD_PROMPTS)
        self._outputs: dict[str, dict[str, Any]] = {}
        self._open_calls: deque[str] = deque(maxlen=MAX_OPEN_CALLS)
        self._outputs_want_reply = False
        self.holds_commit = False
        self.due = False  # a response must come, and has not begun

    def prompt(self, text: str) -> None:
        self._prompts.append(text)
        self.send_if_free()

    def commit(self) -> None:
        self.holds_commit = True
        self.send_if_free()

    def on_tool_called(self, call_id: str) -> None:
        if call_id not in self._open_calls:
            self._open_calls.append(call_id)

    def on_tools_cancelled(self, call_ids: Sequence[str]) -> None:
        """One cancelled id would have a whole message of outputs refused."""
        for call_id in call_ids:
            self._outputs.pop(call_id, None)
            if call_id in self._open_calls:
                self._open_calls.remove(call_id)

    def answer(self, call_id: str, name: str, output: Any, *, reply: bool) -> None:
        if call_id in self._open_calls:
            self._open_calls.remove(call_id)
            self._outputs[call_id] = {"tool_call_id": call_id, "name": name, "output": output}
            self._outputs_want_reply |= reply
            self.send_if_free()

    def send_if_free(self) -> None:
        if self.due or self._busy():
            return
        if self._outputs:
            self._send({"type": "tool.outputs", "outputs": list(self._outputs.values())})
            self._outputs.clear()
            if not self._open_calls:
                self.due, self._outputs_want_reply = self._outputs_want_reply, False
        if self.due:
            return
        if self.holds_commit:
            self.holds_commit, self.due = False, True
            self._send({"type": "commit"})
        elif self._prompts:
            self.due = True
            self._send({"type": "text", "text": "\n".join(self._prompts)})
            self._prompts.clear()
