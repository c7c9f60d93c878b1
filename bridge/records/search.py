"""The words by which a call can be found, and those that a search looks for.

A search word finds the words that it begins. So whatever should be found from its middle, such as
a number or text without spaces, is indexed by each of its tails.
"""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache

import phonenumbers

from bridge.records.schema import party_of
from bridge.settings import plain_number

Term = list[list[str]]  # the ways to match it, each by all of some words

# Thai, Lao, Burmese, Khmer, kana and Han, without their punctuation.
UNSPACED = (
    "\u0e01-\u0e3a\u0e40-\u0e4e\u0e81-\u0ece\u1000-\u103f\u1780-\u17d3\u3005-\u3007"
    "\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\U00020000-\U000323af"
)
SPACED_NUMBER = r"\d(?:[ ().\-\u2010-\u2015]{0,2}\d){2,39}"

_MAX_INDEXED_CHARS = 150_000  # of different words; PostgreSQL takes 1 MB
_MAX_WORD_CHARS = 40
_SHORTEST_NUMBER_PART = 3
_SHORTEST_PHONE_NUMBER = 7
_UNSPACED_TAIL_CHARS = 6
_POINT = "\u00b7"  # keeps 12.50 apart from 1250. Both indexes take it for a letter
_ID_MARK = "\u00a7"  # begins no search word, so nothing finds an id by its start

# Accents, the optional vowels of Hebrew and Arabic, and signs that only shape other signs.
_IGNORED = re.compile(
    "[\u00ad\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u065f\u200c\u200d\ufe00-\ufe0f]"
)
_PLAIN = str.maketrans("\u2018\u2019\u02bc\u2010\u2011øłđ\u0131", "'''--oldi") | str.maketrans(
    {"æ": "ae", "œ": "oe", _POINT: "-"}
)
_FOREIGN_DIGIT = re.compile(r"[^\D0-9]")
# `\w` lacks these, and in many scripts they are the vowels.
_MARKS = "".join(x for x in map(chr, range(0x300, 0x12000)) if unicodedata.category(x)[0] == "M")
_JOINER = re.compile(r"[-'.,&]")
_COMPOUND = re.compile(rf"\w[\w{_MARKS}]*(?:[-'.,&{_POINT}]\w[\w{_MARKS}]*)*")
_CONTRACTIONS = ("'ll", "'re", "'d")  # "we'll" is not "well"
_UNSPACED_RUN = re.compile(f"[{UNSPACED}]+")
_HANGUL = re.compile("[\uac00-\ud7a3]")
_AMOUNT = re.compile(r"(?<![\d.,])(\d{1,3}(?:[,.' ]\d{2,3}){1,9}|\d{1,30})[.,](\d\d?)(?![.,]?\d)")
_NUMBER = re.compile(rf"(\+?)({SPACED_NUMBER})({_POINT}\d\d)?")
_INTERNATIONAL = re.compile(r"(?:\+|00|011)(\d{7,})")


def index_text(ids: Iterable[str], numbers: Iterable[str], texts: Iterable[str]) -> str:
    parties = list(map(party_of, numbers))
    words = [_id_word(each) for each in ids if each]
    words += [_national(party) for party in parties if party.isdecimal()]
    words += _words("\n".join([*parties, *texts]))
    return " ".join(dict.fromkeys(words))[:_MAX_INDEXED_CHARS].rstrip()


class Query:
    """What was typed. A call matches by every one of `terms`, or by its id."""

    def __init__(self, typed: str) -> None:
        self.id_word = _id_word(typed)
        self.terms = _terms(" ".join(_folded(typed).split()))

    def count_in(self, words: str) -> int:
        """How many of the terms these words of `index_text` match."""
        spaced = f" {words} "
        return sum(
            any(all(f" {x}{'' if is_prefix(x) else ' '}" in spaced for x in way) for way in term)
            for term in self.terms
        )

    def matches(self, words: str) -> bool:
        return self.id_word in words or 0 < len(self.terms) == self.count_in(words)


def is_prefix(word: str) -> bool:
    """A single letter or digit must stand alone."""
    return bool(word[1:] or _UNSPACED_RUN.match(word) or _HANGUL.match(word))


def texts_in(value: object) -> Iterator[str]:
    """The texts and numbers in a JSON value, and each key whose value is true."""
    if isinstance(value, dict):
        value = [key if each is True else each for key, each in value.items()]
    if isinstance(value, list):
        for each in value:
            yield from texts_in(each)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _folded(text: str) -> str:
    if not text.isascii():
        text = _IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold())
        text = unicodedata.normalize("NFC", text).translate(_PLAIN)
        text = _FOREIGN_DIGIT.sub(lambda digit: str(int(digit[0])), text)
    return text.lower().replace("_", "-")


def _with_plain_amounts(text: str) -> str:
    def plain(amount: re.Match[str]) -> str:
        if amount[1].count(amount[0][len(amount[1])]):  # 01.23.45 has no decimal point
            return amount[0]
        return f"{_digits(amount[1])}{_POINT}{amount[2]:0<2}"

    return _AMOUNT.sub(plain, text)


def _words(text: str) -> Iterator[str]:
    text = _with_plain_amounts(_folded(text))
    for plus, number, cents in dict.fromkeys(_NUMBER.findall(text)):
        digits = _digits(number.replace("(0)", "") if plus else number)
        for at in range(len(digits) - _SHORTEST_NUMBER_PART + 1):
            yield (digits[at:] + cents)[:_MAX_WORD_CHARS]
        if plus:
            yield _national(digits)
    for run in _UNSPACED_RUN.findall(text):
        yield from (run[at : at + _UNSPACED_TAIL_CHARS] for at in range(len(run)))
    for compound in _compounds(text):
        if compound.isalnum():  # only to save time
            yield compound[:_MAX_WORD_CHARS]
            continue
        yield from _parts(compound.replace(_POINT, "."))
        if not compound.endswith(_CONTRACTIONS):
            yield _joined(compound)


def _terms(text: str) -> list[Term]:
    if re.fullmatch(r"\+?\d{3,}", number := plain_number(text)):
        spellings = [number.removeprefix("+")]
        if abroad := _INTERNATIONAL.fullmatch(number):
            spellings += [abroad[1], _national(abroad[1])]
        if (amount := _with_plain_amounts(text)).replace(_POINT, "", 1).isdecimal():
            spellings = [amount, *(spellings if len(number) >= _SHORTEST_PHONE_NUMBER else ())]
        return [[[each[:_MAX_WORD_CHARS]] for each in dict.fromkeys(spellings)]]
    terms = [[_windows(run)] for run in _UNSPACED_RUN.findall(text)]
    for compound in _compounds(_with_plain_amounts(text)):
        joined, parts = _joined(compound), _parts(compound)
        is_one_word = len(parts) == 1 or joined.replace(_POINT, "").isdecimal()
        terms.append([[joined]] if is_one_word else [[joined], parts])
    return terms


def _compounds(text: str) -> Iterable[str]:
    """Words, with those that punctuation joins kept together, such as "e-mail"."""
    once_each = " ".join(dict.fromkeys(text.split()))  # only to save time
    return dict.fromkeys(_COMPOUND.findall(_UNSPACED_RUN.sub(" ", once_each)))


def _parts(compound: str) -> list[str]:
    return [part[:_MAX_WORD_CHARS] for part in _JOINER.split(compound)]


def _joined(compound: str) -> str:
    return _JOINER.sub("", compound)[:_MAX_WORD_CHARS]


def _windows(run: str) -> list[str]:
    """Overlapping pieces that cover it, none longer than the tails in the index."""
    last = max(len(run) - _UNSPACED_TAIL_CHARS, 0)
    return [run[at : at + _UNSPACED_TAIL_CHARS] for at in (*range(0, last, 2), last)]


def _digits(text: str) -> str:
    return text if text.isdecimal() else "".join(filter(str.isdecimal, text))


@lru_cache(256)
def _national(digits: str) -> str:
    """An international number as its own country writes it; anything else as it is."""
    try:
        number = phonenumbers.parse(f"+{digits}")
    except phonenumbers.NumberParseException:
        return digits[:_MAX_WORD_CHARS]
    return _digits(phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.NATIONAL))


def _id_word(text: str) -> str:
    plain = text.strip().lower().encode(errors="replace")
    return _ID_MARK + hashlib.blake2s(plain, digest_size=8).hexdigest()
