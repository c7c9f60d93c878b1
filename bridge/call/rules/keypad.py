"""The caller's keys: actions, digits for the model, and private entries for tools."""

from bridge.call.actions import Say
from bridge.call.dispatch import Messages, on
from bridge.call.events import DigitsEntered
from bridge.call.inputs import (
    EntryKeyed,
    EntryWanted,
    HangUpWanted,
    Input,
    KeyPressed,
    TransferWanted,
    TurnWanted,
)
from bridge.call.rules.rule import Rule
from bridge.call.state import Keying
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from bridge.legs.tools import MAX_DIGITS, PrivateEntry

_FIRST_PRIVATE_KEY_S = 20  # counted from when the agent has finished asking
_NEXT_PRIVATE_KEY_S = 6


class Keypad(Rule):
    def _set_up(self) -> None:
        self._settings = self._state.settings.keypad
        # A caller may start on a card number before the model has called the tool for it.
        self._keeps_private = bool(self._state.private_tools) and not self._settings.to_model
        self._digits = ""  # since the last pause
        self._withheld = ""  # for a private entry
        self._last_key_at = 0.0
        self._entry: PrivateEntry | None = None  # that a tool waits for
        self._gathering = self._timer(self._on_gathered)
        self._entry_patience = self._timer(self._finish_entry)

    @property
    def _has_paused(self) -> bool:
        return self._now() - self._last_key_at > _NEXT_PRIVATE_KEY_S

    @property
    def _is_private(self) -> bool:
        """An entry that has begun stays private, even if its tool is cancelled."""
        return self._keeps_private or bool(self._withheld)

    @on(KeyPressed)
    def _on_key(self, pressed: KeyPressed) -> Messages:
        key = pressed.key
        closes_nothing = key == "#" and not (self._entry or self._digits or self._withheld)
        if closes_nothing and self._state.private_tools and "#" not in self._settings.actions:
            return  # the entry before it was complete at its last digit
        yield TurnWanted("key")
        has_paused, self._last_key_at = self._has_paused, self._now()
        if self._entry:
            self._withheld = (self._withheld + key)[:MAX_DIGITS]
            yield Keying.PRIVATELY
            yield from self._check_entry(self._entry)
            return
        if has_paused:
            self._withheld = ""
        self._digits += key
        if key == "#" or len(self._digits) >= MAX_DIGITS:
            yield from self._on_gathered()
        else:
            self._gathering.start(self._settings.gather_s)
            yield Keying.PRIVATELY if self._is_private else Keying.OPENLY

    def _on_gathered(self) -> Messages:
        digits, self._digits = self._digits, ""
        self._gathering.stop()
        yield Keying.NONE
        # In the middle of a slowly typed private number, a lone 0 is only its next digit.
        if (action := self._settings.actions.get(digits)) and not self._withheld:
            yield DigitsEntered(digits)
            if action == "hang_up":
                yield HangUpWanted(EndReason.AGENT_HUNG_UP, prompts.GOODBYE)
            else:
                yield TransferWanted(action.removeprefix("transfer:"))
        elif self._is_private:
            earlier = "" if "#" in self._withheld else self._withheld
            self._withheld = (earlier + digits)[:MAX_DIGITS]
            yield Say(prompts.keyed_privately(len(self._withheld.rstrip("#"))), is_news=True)
        elif self._settings.to_model is False:
            yield from (DigitsEntered(digits), Input.FALSE_ALARM)
        else:
            yield from (DigitsEntered(digits), Say(prompts.keyed(digits), is_news=True))

    # A private entry ends at #, at its most digits, or at a pause.

    @on(EntryWanted)
    def _on_entry_wanted(self, wanted: EntryWanted) -> Messages:
        self._entry = entry = wanted.entry
        self._gathering.stop()
        self._entry_patience.stop()
        self._withheld, self._digits = self._withheld + self._digits, ""
        if entry is None:
            yield Keying.NONE
            return
        if self._has_paused:  # what came before is a whole entry, or else it was a stray key
            self._withheld = self._withheld + "#" if len(self._withheld) >= entry.min_digits else ""
        yield Keying.PRIVATELY if self._withheld else Keying.NONE
        yield from self._check_entry(entry)

    def _check_entry(self, entry: PrivateEntry) -> Messages:
        if "#" in self._withheld or len(self._withheld) >= entry.max_digits:
            yield from self._finish_entry()
        elif self._withheld:
            self._entry_patience.start(_NEXT_PRIVATE_KEY_S)
        else:
            self._entry_patience.start(_FIRST_PRIVATE_KEY_S + self._state.agent.unheard_s)

    def _finish_entry(self) -> Messages:
        digits, self._withheld = self._withheld.partition("#")[0], ""
        return EntryWanted(None), EntryKeyed(digits)
