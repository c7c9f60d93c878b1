"""Finds ended calls by their words and numbers, with each database's own full-text index."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from bridge.records.schema import call_words, calls, party_of

_MAX_INDEXED_CHARS = 150_000  # of different words; PostgreSQL takes 1 MB
_MAX_WORD_CHARS = 40
_MAX_TERMS = 12
_FEW_MATCHES = 3000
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
    return " ".join(words)[:_MAX_INDEXED_CHARS].rstrip()


def matches(db: sa.Connection, query: str) -> sa.ColumnElement[bool]:
    """The calls that have every term. Terms hold only letters and digits, so none is syntax."""
    terms = _words(party_of(query))[:_MAX_TERMS]
    if not terms:
        return sa.false()
    return _in_sqlite(terms) if db.dialect.name == "sqlite" else _in_postgres(db, terms)


def _in_sqlite(terms: list[str]) -> sa.ColumnElement[bool]:
    wanted = " ".join(f'"{term}"*' if term[1:] else f'"{term}"' for term in terms)
    return _among(_serials("call_words MATCH :wanted", wanted))


def _in_postgres(db: sa.Connection, terms: list[str]) -> sa.ColumnElement[bool]:
    """Its planner takes every prefix for a common one, and would try call after call for it."""
    wanted = " & ".join(f"'{term}':*" if term[1:] else f"'{term}'" for term in terms)
    serials = _serials("lexemes @@ CAST(:wanted AS tsquery)", wanted)
    by_index = serials.cte().prefix_with("MATERIALIZED")
    some = sa.select(by_index.c.rowid).limit(_FEW_MATCHES).scalar_subquery()
    found = db.scalar(sa.select(sa.func.array(some)))
    if len(found) == _FEW_MATCHES:
        return _among(serials)
    return calls.c.serial == sa.any_(sa.literal(found, sa.ARRAY(sa.BigInteger)))


def _serials(test: str, wanted: str) -> sa.Select[Any]:
    return sa.select(call_words.c.rowid).where(sa.text(test).bindparams(wanted=wanted))


def _among(serials: sa.Select[Any]) -> sa.ColumnElement[bool]:
    # The sum keeps the planner walking the calls in order, and not sorting every match.
    return (calls.c.serial + 0).in_(serials)
