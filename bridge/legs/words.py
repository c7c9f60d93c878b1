"""Reads a caller's transcript: did they say anything, and was it more than "mm-hm"?"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

_SOUND_NOTE = re.compile(r"\[[^\[\]]*\]|<[^<>]*>|\([^()]*\)|\*[^*]*\*")  # such as [music]
_DRAWN_OUT = re.compile(r"(.)\1+")
_JOINERS = "-'\u2019\u2010\u2011"
_QUESTION_MARK = re.compile("[?\uff1f\u061f]")
_MOST_WORDS = 12


def words_of(text: str) -> list[str]:
    """In one spelling, so that "Mm-hmm." equals "mhm", although "mm-mm" differs from "mm"."""
    text = _SOUND_NOTE.sub(" ", unicodedata.normalize("NFKC", text).casefold())
    spaced = "".join(
        c if c in _JOINERS or unicodedata.category(c)[0] in "LMN" else " " for c in text
    )
    return _DRAWN_OUT.sub(r"\1", spaced).translate(dict.fromkeys(map(ord, _JOINERS))).split()


def has_words(text: str) -> bool:
    return any(map(str.isalnum, _SOUND_NOTE.sub("", text)))


def asks(text: str) -> bool:
    """Whether a question ends in it."""
    return _QUESTION_MARK.search(text) is not None


@lru_cache(64)
def _spellings(backchannels: Iterable[str]) -> list[list[str]]:
    return sorted(filter(None, map(words_of, backchannels)), key=len, reverse=True)


def is_backchannel(words: Sequence[str], backchannels: tuple[str, ...], *, is_whole: bool) -> bool:
    """Whether the words are nothing but backchannels, or could still turn out to be."""
    if len(words) > _MOST_WORDS:
        return False
    phrases, rest = _spellings(backchannels), list(words)
    while phrase := next((each for each in phrases if rest[: len(each)] == each), None):
        del rest[: len(phrase)]
    begins_one = any(" ".join(each).startswith(" ".join(rest)) for each in phrases)
    return not rest or (begins_one and not is_whole)
