"""What was said on a call, in spoken order, and how much of it was heard."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Literal

from bridge.legs.model import PastTurn, Speaker

NUMBERS_PER_EPOCH = 100_000  # so that no two processes give a line the same number
_MAX_ENTRIES = 2000
_MAX_ENTRY_CHARS = 20_000
_MAX_HISTORY_TURNS = 60
_MAX_HISTORY_CHARS = 16_000
_LEAST_NOTE_CHARS = 300
_KEPT_NOTE_CHARS = 4000  # for another process
_SAME_TURN_S = 1.0
_IN_FLIGHT_S = 1.0
_TRANSCRIPT_LAG_S = 5.0
_BRISK_CHARS_PER_MS = 0.02


@dataclass(eq=False)
class Entry:
    """Entries sort in spoken order."""

    number: int
    speaker: Speaker
    starts_s: float  # from the start of the call
    ends_s: float | None = None
    text: str = field(default="", repr=False)  # all that the model made, heard or not
    status: Literal["open", "heard", "cut", "unplayed"] = "open"
    heard_ms: int = 0
    length_ms: int = 0
    from_bridge: bool = False  # a note for the model's memory; nobody spoke it

    def __lt__(self, other: Entry) -> bool:
        return (self.starts_s, self.number) < (other.starts_s, other.number)

    @property
    def heard_text(self) -> str:
        """For a reply that was cut, an estimate: no provider says when each word falls."""
        if self.status not in ("cut", "unplayed"):
            return self.text
        # A cancelled reply's text can run far ahead of its audio, hence the second bound.
        share = self.heard_ms / max(1, self.length_ms)
        chars = int(min(len(self.text) * share, self.heard_ms * _BRISK_CHARS_PER_MS))
        heard = self.text[:chars]
        splits_a_word = " " in self.text and self.text[chars : chars + 1].strip()
        return heard.rpartition(" ")[0] if splits_a_word else heard


class Transcript:
    def __init__(self, on_change: Callable[[Entry], None], began_at: float = 0) -> None:
        self._on_change, self.began_at = on_change, began_at  # by the loop's clock
        self._last_number = 0
        self.notes: deque[tuple[float, str]] = deque(maxlen=_MAX_HISTORY_TURNS)  # with their times
        self._entries: deque[Entry] = deque(maxlen=_MAX_ENTRIES)
        self._by_id: dict[tuple[Speaker, str], Entry] = {}
        self._unclaimed_speech_s: float | None = None  # when speech began that has no entry yet
        self._speech_ended_s: float | None = None  # None while it goes on
        self._speech_entry: Entry | None = None
        self._untold: list[Entry] = []  # notes that no session has been given
        self._resent: list[Entry] = []  # turns that a new session will transcribe again

    def __iter__(self) -> Iterator[Entry]:
        return iter(sorted(self._entries))

    def restore(
        self, epoch: int, lines: Iterable[Entry], notes: Iterable[tuple[float, str]]
    ) -> None:
        """Go on from what earlier processes kept."""
        self._entries.extend(lines)
        self._last_number = epoch * NUMBERS_PER_EPOCH
        for at_s, text in notes:
            self.note(text, at_s, is_told=True)

    def entry(self, speaker: Speaker, model_id: str, at_s: float) -> Entry:
        """The entry that the model knows by that id, begun at `at_s` if it is new."""
        key = (speaker, model_id)
        if key not in self._by_id:
            self._by_id[key] = (
                self._add_speech(at_s) if speaker == "caller" else self.add(speaker, at_s)
            )
            if len(self._by_id) > _MAX_ENTRIES:
                del self._by_id[next(iter(self._by_id))]
        return self._by_id[key]

    def text_of(self, speaker: Speaker, model_id: str) -> str:
        entry = self._by_id.get((speaker, model_id))
        return entry.text if entry else ""

    def on_caller_speech(self, speaking: bool, at_s: float) -> None:
        """Times the caller's turns: a model reports them late, some only after its own reply."""
        if speaking:
            if at_s - (self._speech_ended_s or at_s) > _SAME_TURN_S:
                self._unclaimed_speech_s = self._speech_entry = None
            self._unclaimed_speech_s = self._unclaimed_speech_s or at_s
        elif self._speech_entry:
            self._speech_entry.ends_s = max(at_s, self._speech_entry.starts_s)
        self._speech_ended_s = None if speaking else at_s

    def _add_speech(self, at_s: float) -> Entry:
        if self._resent:
            return self._resent.pop(0)
        starts_s, self._unclaimed_speech_s = self._unclaimed_speech_s, None
        self._speech_entry = entry = self.add("caller", at_s)
        if starts_s is not None and at_s - (self._speech_ended_s or at_s) < _TRANSCRIPT_LAG_S:
            entry.starts_s, entry.ends_s = starts_s, self._speech_ended_s
        return entry

    def add(self, speaker: Speaker, at_s: float) -> Entry:
        self._last_number += 1
        status: Literal["open", "heard"] = "open" if speaker == "agent" else "heard"
        self._entries.append(Entry(self._last_number, speaker, at_s, status=status))
        return self._entries[-1]

    def note(self, text: str, at_s: float, *, is_told: bool) -> None:
        """Keep something that a later session must know, such as a tool's result."""
        entry = self.add("caller", at_s)
        entry.text, entry.from_bridge = text[:_MAX_ENTRY_CHARS], True
        self.notes.append((at_s, _shortened(entry, _KEPT_NOTE_CHARS)))
        if not is_told:
            self._untold = [*self._untold, entry][-_MAX_HISTORY_TURNS:]

    def take_untold_notes(self) -> list[str]:
        """They are for a prompt, and count as history from now on."""
        notes, self._untold = self._untold, []
        return [note.text for note in notes]

    def set_text(self, entry: Entry, text: str) -> None:
        text = text.strip()[:_MAX_ENTRY_CHARS]
        if text != entry.text:
            entry.text = text
            self._on_change(entry)

    def on_sounded(self, entry: Entry) -> None:
        """A greeting is reported before its text comes, so that no other process greets again."""
        if entry.number == 1:
            self._on_change(entry)

    def settle(self, entry: Entry, heard_ms: int, length_ms: int, *, whole: bool) -> None:
        """Say how much of the agent's entry the caller heard."""
        entry.heard_ms, entry.length_ms = heard_ms, length_ms
        if self._resent and entry.number > self._resent[-1].number:
            self._resent = []  # answered, so no transcript of them is coming any more
        entry.status = "heard" if whole else "cut" if heard_ms else "unplayed"
        entry.ends_s = entry.starts_s + heard_ms / 1000
        self._on_change(entry)

    def on_session_lost(self, resent_from_s: float) -> None:
        """The next one may use the same ids, and gets the caller's latest speech as audio."""
        self._by_id.clear()
        spoken = (entry for entry in self if entry.speaker == "caller" and not entry.from_bridge)
        self._resent = [entry for entry in spoken if entry.starts_s >= resent_from_s]

    def history(self, since_s: float = -inf) -> list[PastTurn]:
        """The latest turns as they were heard, without those that are resent or untold.

        To make them fit, notes are shortened before any turn is left out.
        """
        left_out = {*self._resent, *self._untold}
        entries = [entry for entry in self if entry.heard_text and entry not in left_out]
        entries = [each for each in entries[-_MAX_HISTORY_TURNS:] if _known_s(each) >= since_s]
        note_chars = _MAX_ENTRY_CHARS
        while True:
            turns = [PastTurn(each.speaker, _shortened(each, note_chars)) for each in entries]
            surplus = sum(len(turn.text) for turn in turns) - _MAX_HISTORY_CHARS
            if surplus <= 0 or note_chars == _LEAST_NOTE_CHARS:
                break
            note_chars = max(note_chars * 4 // 5, _LEAST_NOTE_CHARS)
        while surplus > 0 and len(turns) > 1:
            surplus -= len(turns.pop(0).text)
        return [PastTurn(turn.speaker, turn.text[:_MAX_HISTORY_CHARS]) for turn in turns]


def _known_s(entry: Entry) -> float:
    """By when the provider had all of it."""
    if entry.speaker == "agent":
        return entry.starts_s
    return (entry.ends_s or entry.starts_s) + _IN_FLIGHT_S


def _shortened(entry: Entry, note_chars: int) -> str:
    text = entry.heard_text
    return f"{text[:note_chars]}…]" if entry.from_bridge and len(text) > note_chars else text
