"""How Gemini's Live models differ on the wire. One that is not known counts as the newest."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Habits:
    needs_thinking_level: bool
    can_block_on_tools: bool  # one that cannot also refuses a result's `scheduling`
    can_talk_during_tools: bool
    blocks_by_default: bool
    ends_turn_at_tool_call: bool  # even a blocking one, so that the answer is a turn of its own
    takes_history_config: bool

    @classmethod
    def of(cls, name: str, thinking_level: str) -> Self:
        name = name.rpartition("/")[2]
        is_extended = "extended-thinking" in name
        is_2_5, is_3_1 = "-2.5-" in name, name.startswith("gemini-3.1-")
        is_half_cascade = name.startswith("gemini-live-2.5-") and "native-audio" not in name
        is_thinking = thinking_level.upper() in ("LOW", "MEDIUM", "HIGH")
        return cls(
            needs_thinking_level=is_extended,
            can_block_on_tools=not is_extended and (is_2_5 or is_3_1 or not is_thinking),
            can_talk_during_tools=not (is_3_1 or is_half_cascade),
            blocks_by_default=is_2_5 or is_3_1,
            ends_turn_at_tool_call=is_half_cascade,
            takes_history_config=not is_2_5,
        )
