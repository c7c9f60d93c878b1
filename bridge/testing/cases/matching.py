"""Compares what a case expects with what a model said or sent."""

import re
import unicodedata
from typing import Any

_UNSPACED_SCRIPTS = ("THAI", "LAO", "KHMER", "MYANMAR")  # beside the wide ones of East Asia


def plain_words(text: str) -> str:
    """In lower case, with no punctuation, and with one space between words."""
    return " ".join("".join(map(_spaced, _folded(text))).split())


def has_phrase(text: str, phrase: str) -> bool:
    """As whole words. The phrase may list alternatives, with | between them."""
    words = f" {plain_words(text)} "
    return any(f" {plain_words(each)} " in words for each in phrase.split("|"))


def fits(actual: Any, expected: Any) -> bool:
    """A table may have further keys. Text is compared without case, and * stands for any."""
    match expected:
        case dict():
            return isinstance(actual, dict) and all(
                key in actual and fits(actual[key], each) for key, each in expected.items()
            )
        case list():
            is_as_long = isinstance(actual, list) and len(actual) == len(expected)
            return is_as_long and all(map(fits, actual, expected, strict=True))
        case str():
            pattern = ".*".join(map(re.escape, _folded(expected).split("*")))
            return isinstance(actual, str) and bool(re.fullmatch(pattern, _folded(actual), re.S))
    return isinstance(actual, bool) == isinstance(expected, bool) and bool(actual == expected)


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").split())


def _spaced(sign: str) -> str:
    """In a script that has no spaces, each sign counts as a word."""
    category = unicodedata.category(sign)
    if category == "Sc" or sign == "%":
        return f" {sign} "
    if category[0] not in "LMN":
        return " "
    is_wide = unicodedata.east_asian_width(sign) == "W"
    is_unspaced = is_wide or unicodedata.name(sign, "").startswith(_UNSPACED_SCRIPTS)
    return f" {sign} " if is_unspaced else sign
