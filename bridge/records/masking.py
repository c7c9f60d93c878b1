"""Masks card numbers and keyed digits in what one call stores."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from bridge.call.transcript import Entry
from bridge.records import cards
from bridge.records.keyed_digits import MASK, KeyedDigits
from bridge.records.numerals import Gap, Numeral, find_numerals, gap_of, gaps_before, has_numerals

_SAME_NUMBER_S = 60  # between two turns that may hold parts of one number
_REMEMBERED_CARDS = 20
_SHORTEST_PART = 4  # of a known card, that is masked where it is repeated


Secrets = tuple[str, tuple[str, ...]]  # the digits that were keyed, and the cards that were found


@dataclass(eq=False)
class _Text:
    """A text, its numerals with the gap before each, and the indexes of those in a card."""

    text: str
    numerals: list[Numeral]
    gaps: list[Gap]
    in_card: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, text: str) -> _Text:
        numerals = find_numerals(text) if has_numerals(text) else []
        return cls(text, numerals, gaps_before(text, numerals))

    def gap_to(self, following: _Text) -> Gap:
        ending = self.text[self.numerals[-1].end :]
        opening = following.text[: following.numerals[0].start]
        return max(gap_of(f"{ending} {opening}"), Gap.TURN)


class Masker:
    """Replaces each digit of a card or of keyed input with a dot, also where it is repeated.

    A card can be spread over one speaker's turns, so a new line can change how earlier ones are
    masked: `read_lines` says which. What may be the start of a card is masked until more is known.
    """

    def __init__(self, secrets: Secrets | None = None) -> None:
        """`secrets` are those of an earlier process that had the call."""
        self.keyed = KeyedDigits()
        self._cards: deque[str] = deque(maxlen=_REMEMBERED_CARDS)
        if secrets:
            self.keyed.add(secrets[0])
            self._cards += secrets[1]
        self._has_new_card = False
        self._lines: dict[Entry, _Text] = {}  # only those with numerals
        self._order: dict[str, list[Entry]] = {"caller": [], "agent": []}
        self._withheld: dict[Entry, set[int]] = {}

    @property
    def secrets(self) -> Secrets:
        return self.keyed.digits, tuple(self._cards)

    def value(self, value: Any) -> Any:
        """Any JSON value, of bounded depth. A number that is masked becomes text."""
        if isinstance(value, dict):
            return {self.value(key): self.value(each) for key, each in value.items()}
        if isinstance(value, list):
            if cards.is_issued("".join(str(x) if type(x) in (int, str) else "?" for x in value)):
                return [MASK * len(str(each)) for each in value]
            return [self.value(each) for each in value]
        is_fraction = isinstance(value, float) and not value.is_integer()
        text = str(value)
        masked = self.keyed.hide(text)
        shortest = _SHORTEST_PART if self._cards else cards.SHORTEST
        if len(text) >= shortest and not is_fraction and (found := _Text.of(text)).numerals:
            self._mark_cards([found], found.gaps)
            masked = _masked(masked, self._hidden(found), 0, len(text))
        return value if masked == text else masked

    def read_lines(self, changed: Iterable[Entry], now_s: float | None) -> list[Entry]:
        """Take in new and changed lines, and return the others that must be stored again.

        `now_s` is None once the call is over.
        """
        stale: list[Entry] = []
        may_withhold = bool(self._withheld)  # time alone only ever releases digits
        for entry in changed:
            had_numerals = entry in self._lines
            stale += self._read_line(entry)
            may_withhold |= had_numerals or entry in self._lines
        withheld = self._unfinished_cards(now_s) if may_withhold and now_s is not None else {}
        if withheld != self._withheld:
            stale += [*withheld, *self._withheld]
            self._withheld = withheld
        if self._has_new_card:
            self._has_new_card = False
            stale += [x for x, line in self._lines.items() if any(self._repeated_parts(line))]
        return stale

    def line(self, entry: Entry, split_at: int) -> tuple[str, str]:
        """The masked text of a line that `read_lines` has seen, before and after that index."""
        text, line = self.keyed.hide(entry.text), self._lines.get(entry)
        hidden = self._hidden(line, self._withheld.get(entry, ())) if line else []
        return _masked(text, hidden, 0, split_at), _masked(text, hidden, split_at, len(text))

    def _read_line(self, entry: Entry) -> list[Entry]:
        order, known = self._order[entry.speaker], self._lines.get(entry)
        if known and known.text == entry.text:
            return []
        if known:
            order.remove(entry)
            del self._lines[entry]
        if not (line := _Text.of(entry.text)).numerals:
            return []
        self._lines[entry] = line
        order.insert(at := bisect_left(order, entry), entry)
        nearby = [
            *reversed(self._within_reach(reversed(order[:at]))),
            entry,
            *self._within_reach(order[at + 1 :]),
        ]
        lines = [self._lines[each] for each in nearby]
        counts = [len(each.in_card) for each in lines]
        self._mark_cards(lines, self._gaps(nearby))
        return [x for x, n in zip(nearby, counts, strict=True) if len(self._lines[x].in_card) > n]

    def _within_reach(self, entries: Iterable[Entry]) -> list[Entry]:
        """The first of these lines, until they hold as many digits as the longest card."""
        taken, digit_count = [], 0
        for entry in entries:
            taken.append(entry)
            digit_count += sum(len(each.digits) for each in self._lines[entry].numerals)
            if digit_count >= cards.LONGEST:
                break
        return taken

    def _gaps(self, entries: Sequence[Entry]) -> list[Gap]:
        """The gap before each numeral of one speaker's successive lines."""
        gaps: list[Gap] = []
        for before, entry in zip([None, *entries], entries, strict=False):
            line, first = self._lines[entry], Gap.BREAK
            if before and entry.starts_s - (before.ends_s or before.starts_s) < _SAME_NUMBER_S:
                first = self._lines[before].gap_to(line)
            gaps += [first, *line.gaps[1:]]
        return gaps

    def _mark_cards(self, lines: Sequence[_Text], gaps: Sequence[Gap]) -> None:
        places = [(line, at) for line in lines for at in range(len(line.numerals))]
        groups = [line.numerals[at].digits for line, at in places]
        for card in cards.find_cards(groups, gaps):
            for line, at in places[card.start : card.stop]:
                line.in_card.add(at)
            digits = "".join(groups[card.start : card.stop])
            if cards.is_issued(digits) and digits not in self._cards:
                self._cards.append(digits)
                self._has_new_card = True

    def _unfinished_cards(self, now_s: float) -> dict[Entry, set[int]]:
        withheld: dict[Entry, set[int]] = {}
        for order in self._order.values():
            if order and now_s - (order[-1].ends_s or order[-1].starts_s) < _SAME_NUMBER_S:
                latest = self._within_reach(reversed(order))[::-1]
                places = [(x, at) for x in latest for at in range(len(self._lines[x].numerals))]
                groups = [self._lines[entry].numerals[at].digits for entry, at in places]
                card = cards.unfinished_card(groups, self._gaps(latest))
                for entry, at in places[card.start : card.stop]:
                    withheld.setdefault(entry, set()).add(at)
        return withheld

    def _hidden(self, line: _Text, also: Iterable[int] = ()) -> list[Numeral]:
        indexes = line.in_card.union(also, *self._repeated_parts(line))
        hidden = []
        for at, numeral in enumerate(line.numerals):
            if at in indexes:
                hidden.append(numeral)
            elif card := cards.leading_card(numeral.digits):
                hidden.append(Numeral(numeral.start, numeral.start + len(card), card))
        return hidden

    def _repeated_parts(self, line: _Text) -> list[range]:
        """The numerals that repeat four or more digits in a row of a known card."""
        parts, known = [], " ".join(self._cards)
        for first in range(len(line.numerals) if known else 0):
            digits = ""
            for last in range(first, len(line.numerals)):
                digits += line.numerals[last].digits
                if digits not in known or (last > first and line.gaps[last] > Gap.FILLER):
                    break
                if len(digits) >= _SHORTEST_PART:
                    parts.append(range(first, last + 1))
        return parts


def _masked(text: str, hidden: Iterable[Numeral], start: int, end: int) -> str:
    """`text[start:end]`, with a dot for each digit: a word's length would give its digit away."""
    pieces, at = [], start
    for numeral in hidden:
        if start < numeral.end and numeral.start < end:
            pieces += [text[at : numeral.start], MASK * len(numeral.digits)]
            at = numeral.end
    return "".join(pieces) + text[at:end]
