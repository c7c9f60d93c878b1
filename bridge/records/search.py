"""Finds ended calls by their words and numbers, with each database's own full-text index."""

import re
import unicodedata
from collections.abc import Iterable

import sqlalchemy as sa

from bridge.records.schema import call_words, calls, party_of

_MAX_WORDS = 20_000
_MAX_WORD_CHARS = 40
_MAX_TERMS = 12
_SHORTEST_NUMBER_PART = 3
_ACCENT = re.compile("[\u0300-\u036f]")
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana, Han: each sign counts
_WORD = re.compile(rf"[^\W_{_UNSPACED}]{{1,{_MAX_WORD_CHARS}}}|[{_UNSPACED}]")


def _words(text: str) -> list[str]:
    return _WORD.findall(_ACCENT.sub("", unicodedata.normalize("NFKD", text)).casefold())


def index_text(numbers: Iterable[str], texts: Iterable[str]) -> str:
    """A term finds the words that it begins, so every tail of a number is a word too."""
    words: dict[str, None] = {}
    for number in map(party_of, numbers):
        tails = range(len(number) - _SHORTEST_NUMBER_PART + 1) if number.isdigit() else ()
        words |= dict.fromkeys([*_words(number), *(number[at:][:_MAX_WORD_CHARS] for at in tails)])
    for text in texts:
        words |= dict.fromkeys(_words(text))
    return " ".join(list(words)[:_MAX_WORDS])


def matches(db: sa.Connection, query: str) -> sa.ColumnElement[bool]:
    """The calls that have every term. Terms hold only letters and digits, so none is syntax."""
    terms = _words(party_of(query))[:_MAX_TERMS]
    if not terms:
        return sa.false()
    if db.dialect.name == "sqlite":
        test, wanted = "call_words MATCH :wanted", " ".join(f'"{term}"*' for term in terms)
    else:
        test = "lexemes @@ CAST(:wanted AS tsquery)"
        wanted = " & ".join(f"'{term}':*" for term in terms)
    found = sa.text(test).bindparams(wanted=wanted)
    # The sum keeps the planner walking the calls in order, and not sorting every match.
    return (calls.c.serial + 0).in_(sa.select(call_words.c.rowid).where(found))
