"""The caller's keys: actions, digits for the model, and private entries for tools."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from bridge.call.events import DigitsEntered
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from bridge.legs.tools import MAX_DIGITS, PrivateEntry, ToolError

if TYPE_CHECKING:
    from bridge.call.call import Call

KEYS = frozenset("0123456789*#ABCD")
_FIRST_PRIVATE_KEY_S = 20  # counted from when the agent has finished asking
_NEXT_PRIVATE_KEY_S = 6


class Keypad:
    def __init__(self, call: Call, *, takes_private_entries: bool) -> None:
        self._call, self._settings = call, call.settings.keypad
        self.takes_private_entries = takes_private_entries
        self.entering_privately = False
        # A caller may start on a card number before the model has called the tool for it.
        to_model = self._settings.to_model
        self._withholds = takes_private_entries if to_model is None else not to_model
        self._digits = ""
        self._withheld = ""
        self._last_key_at = 0.0
        self._timer = call.schedule.timer(self._on_gathered)
        self._private_key: asyncio.Event | None = None

    @property
    def busy(self) -> bool:
        return self._timer.running

    @property
    def _has_paused(self) -> bool:
        return self._call.schedule.now() - self._last_key_at > _NEXT_PRIVATE_KEY_S

    def on_key(self, key: str) -> None:
        call = self._call
        closes_nothing = key == "#" and not (self._private_key or self._digits or self._withheld)
        if closes_nothing and self.takes_private_entries and "#" not in self._settings.actions:
            return  # the entry before it was complete at its last digit
        call.interruption.barge_in("key")
        begins_afresh, self._last_key_at = self._has_paused, call.schedule.now()
        if self._private_key:
            self._withheld = (self._withheld + key)[:MAX_DIGITS]
            self.entering_privately = True
            self._private_key.set()
            return
        if begins_afresh:
            self._withheld = ""
        self._digits += key
        self.entering_privately = self.takes_private_entries and self._withholds
        if key == "#" or len(self._digits) >= MAX_DIGITS:
            self._on_gathered()
        else:
            self._timer.start(self._settings.gather_s)

    async def private_entry(self, entry: PrivateEntry) -> str:
        """Wait until the caller has keyed it in: up to #, the most digits, or a pause."""
        if self._private_key:
            raise ToolError("The caller is already keying in something else.")
        self._timer.stop()
        self._withheld, self._digits = self._withheld + self._digits, ""
        if self._has_paused:  # what came before is a whole entry, or else it was a stray key
            self._withheld = self._withheld + "#" if len(self._withheld) >= entry.min_digits else ""
        self._private_key = pressed = asyncio.Event()
        try:
            while "#" not in self._withheld and len(self._withheld) < entry.max_digits:
                pressed.clear()
                async with asyncio.timeout(self._patience_s()):
                    await pressed.wait()
        except TimeoutError:
            pass
        finally:
            digits, self._withheld = self._withheld.partition("#")[0], ""
            self._private_key, self.entering_privately = None, False
        if not (digits.isdigit() and entry.min_digits <= len(digits) <= entry.max_digits):
            raise ToolError(
                f"The caller pressed {len(digits)} keys, but {entry.min_digits} to "
                f"{entry.max_digits} digits are needed. Ask again, and call this tool again."
            )
        return digits

    def _patience_s(self) -> float:
        if self._withheld:
            return _NEXT_PRIVATE_KEY_S
        playout = self._call.floor.playout
        return _FIRST_PRIVATE_KEY_S + (playout.unheard_s if playout else 0)

    def _on_gathered(self) -> None:
        call = self._call
        digits, self._digits = self._digits, ""
        self._timer.stop()
        self.entering_privately = False
        # In the middle of a slowly typed private number, a lone 0 is only its next digit.
        if (action := self._settings.actions.get(digits)) and not self._withheld:
            call.emit(DigitsEntered(digits))
            self._act(action)
        elif self._withholds and self.takes_private_entries:
            earlier = "" if "#" in self._withheld else self._withheld
            self._withheld = (earlier + digits)[:MAX_DIGITS]
            call.prompt(prompts.keyed_privately(len(self._withheld.rstrip("#"))))
        else:
            call.emit(DigitsEntered(digits))
            if self._withholds:
                call.watch.on_false_alarm()
            else:
                call.prompt(prompts.keyed(digits), remember=True)
        call.review()

    def _act(self, action: str) -> None:
        if action == "hang_up":
            self._call.closing.hang_up(EndReason.AGENT_HUNG_UP, prompts.GOODBYE, cancellable=False)
        else:
            self._call.closing.transfer(action.removeprefix("transfer:"))
