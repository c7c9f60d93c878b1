"""Prompts for a provider at which any text interrupts the reply or the tool call under way."""

from collections import deque
from collections.abc import Callable

from bridge.legs.model import ModelEvent, Working
from bridge.legs.schedule import Schedule
from bridge.models.base import hosted
from bridge.models.base.session import MAX_HELD_PROMPTS


class HeldPrompts:
    """Keeps prompts until the session has nothing that they would cut short.

    While they wait for a tool's result it emits `Working`: the call expects an answer to them, and
    would otherwise take the model for mute.
    """

    def __init__(
        self,
        schedule: Schedule,
        emit: Callable[[ModelEvent], None],
        awaits_tool: Callable[[], bool],
    ) -> None:
        self._emit, self._awaits_tool = emit, awaits_tool
        self._texts: deque[str] = deque(maxlen=MAX_HELD_PROMPTS)
        self._working = schedule.timer(self._report_working)

    def add(self, text: str) -> None:
        self._texts.append(text)

    def take(self) -> str | None:
        """All of them as one text. None if there are none, or they must wait for a tool."""
        if not self._texts:
            return None
        if self._awaits_tool():
            if not self._working.running:
                self._report_working()
            return None
        text = "\n".join(self._texts)
        self._texts.clear()
        return text

    def _report_working(self) -> None:
        if self._texts and self._awaits_tool():
            self._working.start(hosted.WORKING_EVERY_S)
            self._emit(Working())
