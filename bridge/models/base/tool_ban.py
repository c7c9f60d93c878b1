"""`Model.demand_speech` for a wire that has `tool_choice` only as a setting of the session."""

from collections.abc import Callable
from typing import Any


class ToolBan:
    """Sets `tool_choice` to "none", and puts the configured value back when the ban is lifted.

    The session lifts it once the next response has begun, or the caller speaks.
    """

    def __init__(self, set_tool_choice: Callable[[Any], None], configured: Any) -> None:
        self._set_tool_choice, self._usual = set_tool_choice, configured or "auto"
        self._in_force = False

    def impose(self) -> None:
        if not self._in_force:
            self._in_force = True
            self._set_tool_choice("none")

    def lift(self) -> None:
        if self._in_force:
            self._in_force = False
            self._set_tool_choice(self._usual)
