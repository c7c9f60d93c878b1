"""Finds card numbers among numerals: 13 to 19 digits that pass the Luhn check.

One run of digits in ten passes by chance. So digits that are only part of a longer run, or that
have other words or turns between them, must also have an issuer's prefix and length.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

from bridge.records.numerals import Gap

SHORTEST, LONGEST = 13, 19
_ISSUED = re.compile(r"(?:2[2-7]|35|[456]\d)\d{14}|3[47]\d{13}|3[0689]\d{12}")
_RARELY_ISSUED = re.compile(r"4\d{12}|[456]\d{16,18}")
_ISSUER_PREFIX = re.compile(r"2[2-7]|[3-6]")
_HARMLESS_DIGITS = 7  # hardly more than names the issuer
_PHONE_DIGITS = 10
_SHORTEST_PART = 4  # that people say before they add a word
_DOUBLED = str.maketrans("0123456789", "0246813579")


def passes_luhn(digits: str) -> bool:
    summands = digits[::-2] + digits[-2::-2].translate(_DOUBLED)
    return sum(map(int, summands)) % 10 == 0


def is_issued(digits: str) -> bool:
    """Whether it is a card number of one of the common kinds."""
    return bool(_ISSUED.fullmatch(digits)) and passes_luhn(digits)


def leading_card(digits: str) -> str:
    """The card that begins a run too long to be one, as when its expiry follows; or ""."""
    issued = len(digits) > LONGEST and _ISSUED.match(digits)
    return issued[0] if issued and passes_luhn(issued[0]) else ""


def find_cards(groups: Sequence[str], gaps: Sequence[Gap]) -> Iterator[range]:
    """The groups of digits that make up each card. `gaps[n]` lies before `groups[n]`."""
    gaps, digits = [*gaps, Gap.BREAK], "".join(groups)
    offsets = [0, *accumulate(map(len, groups))]
    group_at = {offset: index for index, offset in enumerate(offsets)}
    for first, start in enumerate(offsets[:-1]):
        for end in _ends_of_runs(gaps, first):
            run = digits[start : offsets[end]]
            if SHORTEST <= len(run) <= LONGEST and passes_luhn(run):
                spans_turns = Gap.TURN in gaps[first + 1 : end]
                if not spans_turns or _RARELY_ISSUED.fullmatch(run):
                    yield range(first, end)
        if (issued := _ISSUED.match(digits, start)) and (end := group_at.get(issued.end(), 0)):
            inner, edge = gaps[first + 1 : end], min(gaps[first], gaps[end])
            if passes_luhn(issued[0]) and _belong_together(groups[first:end], inner, edge):
                yield range(first, end)


def _ends_of_runs(gaps: Sequence[Gap], first: int) -> Iterator[int]:
    """Where runs from `first` stand by themselves: both edges are wider than any gap inside."""
    widest, limit = 0, min(gaps[first], Gap.DECIMAL)
    for end in range(first + 1, min(first + LONGEST + 1, len(gaps))):
        if gaps[end] > widest:
            yield end
            widest = gaps[end]
        if widest >= limit:
            return


def unfinished_card(groups: Sequence[str], gaps: Sequence[Gap]) -> range:
    """The last groups, if they could be most of a card whose rest is still to come."""
    found, digits = range(0), ""
    for first in reversed(range(len(groups))):
        digits = groups[first] + digits
        if len(digits) >= LONGEST:
            break
        if (
            len(digits) > _HARMLESS_DIGITS
            and len(digits) != _PHONE_DIGITS
            and gaps[first] > Gap.SPACE
            and _ISSUER_PREFIX.match(digits)
            and _belong_together(groups[first:], gaps[first + 1 :], Gap.SPACE)
        ):
            found = range(first, len(groups))
        if gaps[first] is Gap.BREAK:
            break
    return found


def _belong_together(groups: Sequence[str], inner: Sequence[Gap], edge: Gap) -> bool:
    """Whether they read like one number, and not like a list of prices, times or amounts."""
    if Gap.BREAK in inner:
        return False
    if Gap.DECIMAL in inner:
        return Gap.WORDS not in inner and edge >= Gap.TURN and edge is not Gap.DECIMAL
    digits_since_words = 0
    for group, gap_after in zip(groups, inner, strict=False):
        digits_since_words += len(group)
        if gap_after is Gap.WORDS:
            if digits_since_words < _SHORTEST_PART:
                return False
            digits_since_words = 0
    return edge is not Gap.DECIMAL
