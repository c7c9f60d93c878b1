"""Finds the numbers in a text, whether a transcriber wrote them as digits or as words."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise

_MAX_GAP_CHARS = 60


def _numbered(*lists: str, first: int = 0) -> dict[str, str]:
    return {word: str(at) for words in lists for at, word in enumerate(words.split(), first)}


_UNITS = _numbered("zero one two three four five six seven eight nine") | {"nought": "0"}
_TEENS = _numbered(
    "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen", first=10
)
_TENS = _numbered("twenty thirty forty fifty sixty seventy eighty ninety", first=2)
_WORDS = _UNITS | _TEENS | {word: f"{digit}0" for word, digit in _TENS.items()}
_ZEROS = {"hundred": "00", "thousand": "000"}
_REPEATS = {"double": 2, "triple": 3, "treble": 3, "quadruple": 4}
_HOMOPHONES = {"won": "1", "to": "2", "too": "2", "for": "4", "ate": "8"}
# These are also ordinary words, so they count only beside another digit that stands alone.
_AMBIGUOUS = (
    _HOMOPHONES
    | {"oh": "0", "o": "0"}
    | {"zwo": "2", "dois": "2", "três": "3", "quatro": "4", "sete": "7", "oito": "8"}
    | _numbered(
        "cero uno dos tres cuatro cinco seis siete ocho nueve",
        "zéro un deux trois quatre cinq six sept huit neuf",
        "null eins zwei drei vier fünf sechs sieben acht neun",
        "zero uno due tre quattro cinque sei sette otto nove",
        "nul een twee drie vier vijf zes zeven acht negen",
    )
)
_HAN = _numbered("零 一 二 三 四 五 六 七 八 九") | {"\u3007": "0", "幺": "1"}
_VOCABULARY = {*_WORDS, *_ZEROS, *_REPEATS, *_AMBIGUOUS, *_HAN}
_FILLERS = {
    "uh",
    "um",
    "er",
    "erm",
    "ah",
    "eh",
    "oh",
    "hmm",
    "and",
    "then",
    "dash",
    "hyphen",
    "space",
}

_HAN_SIGNS = "".join(_HAN)
_TOKEN = re.compile(
    r"""(?P<other>
        (?<![\d-])(?:19|20)\d\d-[01]\d-[0-3]\d(?![\d-])    # a date
        | (?<!\w)\+(?:\d[ ()-]{0,2}){6,14}\d(?![ ()-]{0,2}\d)  # an international phone number
        | (?:first|next|last|final)\ (?:three|four)\b(?=\ (?:are|is|digits|numbers)|[,:])
    )"""
    rf"| \d+ | [{_HAN_SIGNS}] | [^\W\d_{_HAN_SIGNS}]+",
    re.VERBOSE | re.IGNORECASE,
)
_DIGIT = re.compile(rf"[\d{_HAN_SIGNS}]")
_LETTERS = re.compile(r"[^\W\d_]+")
_DECIMAL = re.compile(r"\d+[.:]\d\d|\d{1,3}\.\d{5,}")
_SPACING = re.compile(r"[\s\-\u2010-\u2015]*")


class Gap(IntEnum):
    """What lies between two numerals, from the closest tie to none."""

    SPACE = 1  # or a hyphen
    PUNCTUATION = 2
    FILLER = 3  # "um", "and then"
    TURN = 4
    DECIMAL = 5  # inside a price, a time of day or a coordinate
    WORDS = 6
    BREAK = 7


@dataclass(slots=True)
class Numeral:
    """`text[start:end]` stands for these ASCII digits."""

    start: int
    end: int
    digits: str
    is_ambiguous: bool = False


def gaps_before(text: str, numerals: Sequence[Numeral]) -> list[Gap]:
    gaps = [Gap.BREAK] if numerals else []
    for before, this in pairwise(numerals):
        is_decimal = _DECIMAL.fullmatch(text, before.start, this.end)
        gaps.append(Gap.DECIMAL if is_decimal else gap_of(text[before.end : this.start]))
    return gaps


def gap_of(between: str) -> Gap:
    if len(between) > _MAX_GAP_CHARS:
        return Gap.BREAK
    if _SPACING.fullmatch(between):
        return Gap.SPACE
    if not (words := _LETTERS.findall(between.lower())):
        return Gap.PUNCTUATION
    if _FILLERS.issuperset(words):
        return Gap.FILLER
    is_inside_an_id = between.isascii() and " " not in between and "\\" not in between
    return Gap.BREAK if is_inside_an_id else Gap.WORDS


def has_numerals(text: str) -> bool:
    """A quick test, which may say yes where `find_numerals` finds none."""
    return bool(_DIGIT.search(text)) or not _VOCABULARY.isdisjoint(_LETTERS.findall(text.lower()))


def find_numerals(text: str) -> list[Numeral]:
    """In order. Dates and international phone numbers are left out."""
    numerals: list[Numeral] = []
    previous_word, previous_start, previous_end = "", 0, 0
    for token in _TOKEN.finditer(text):
        word = token[0].lower()
        if not (word in _VOCABULARY or word.isdecimal()):
            continue
        start, end = token.span()
        between = text[previous_end:start]
        follows_hundred = previous_word in _ZEROS and between == " and "
        before = previous_word if follows_hundred or between in (" ", "-") else ""
        digits = _digits_of(word)
        if before in _REPEATS and len(digits) == 1:
            numerals.append(Numeral(previous_start, end, digits * _REPEATS[before]))
        elif numerals and numerals[-1].end == previous_end and _completes(before, word):
            last = numerals[-1]
            kept = last.digits if word in _ZEROS else last.digits[: -len(digits)]
            numerals[-1] = Numeral(last.start, end, kept + (digits or _ZEROS[word]))
        elif digits:
            is_ambiguous = word in _AMBIGUOUS and word not in _WORDS
            numerals.append(Numeral(start, end, digits, is_ambiguous))
        previous_word, previous_start, previous_end = word, start, end
    return [x for at, x in enumerate(numerals) if not x.is_ambiguous or _counts(text, numerals, at)]


def _digits_of(word: str) -> str:
    if not word.isdecimal():
        return _WORDS.get(word) or _AMBIGUOUS.get(word) or _HAN.get(word, "")
    return word if word.isascii() else "".join(str(unicodedata.decimal(sign)) for sign in word)


def _completes(before: str, word: str) -> bool:
    """Whether two words are parts of one number: "forty two", "two hundred", "hundred five"."""
    if word in _ZEROS:
        return bool(before)
    if before in _ZEROS:
        return word in _WORDS and _WORDS[word] != "0"
    return before in _TENS and word in _UNITS and _UNITS[word] != "0"


def _counts(text: str, numerals: list[Numeral], at: int) -> bool:
    """Whether an ambiguous word is a digit here."""
    this = numerals[at]
    follows_one = at > 0 and gap_of(text[numerals[at - 1].end : this.start]) <= Gap.PUNCTUATION
    if text[this.start : this.end].lower() in _HOMOPHONES and not follows_one:  # "for two"
        return False
    for other in (*numerals[max(at - 1, 0) : at], *numerals[at + 1 : at + 2]):
        is_group = len(other.digits) > 1 and text[other.start].isdecimal()
        between = text[min(this.end, other.end) : max(this.start, other.start)]
        if not is_group and gap_of(between) <= Gap.PUNCTUATION:
            return True
    return False
