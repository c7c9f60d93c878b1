"""The words by which a call can be found, and those that a search looks for."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from bridge.records.schema import party_of

_MAX_INDEXED_CHARS = 150_000  # of different words; PostgreSQL takes 1 MB
_MAX_WORD_CHARS = 40
_SHORTEST_NUMBER_PART = 3
_ACCENT = re.compile("[\u0300-\u036f]")
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana, Han: each sign counts
_WORD = re.compile(rf"[^\W_{_UNSPACED}]{{1,{_MAX_WORD_CHARS}}}|[{_UNSPACED}]")
_SPACED_NUMBER = re.compile(r"[0-9](?:[ ().\-\u2010-\u2015]{0,2}[0-9]){2,39}")


def _words(text: str) -> list[str]:
    once_each = " ".join(dict.fromkeys(text.split()))  # only to save time
    return _WORD.findall(_ACCENT.sub("", unicodedata.normalize("NFKD", once_each)).casefold())


def index_text(numbers: Iterable[str], names: Iterable[str], lines: Iterable[str]) -> str:
    """A term finds the words that it begins, so every tail of a number is a word too."""
    said, parties = "\n".join(lines), list(map(party_of, numbers))
    words = _words(" ".join([*parties, *names]))
    words += [tail for number in parties for tail in _tails(number)]
    words += _words(said)
    for spoken in dict.fromkeys(_SPACED_NUMBER.findall(said)):
        words += _tails(party_of(spoken))
    return " ".join(dict.fromkeys(words))[:_MAX_INDEXED_CHARS].rstrip()


def texts_in(value: object) -> Iterator[str]:
    """The texts and numbers in a JSON value, and each key whose value is true."""
    if isinstance(value, dict):
        value = [key if each is True else each for key, each in value.items()]
    if isinstance(value, list):
        for each in value:
            yield from texts_in(each)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _tails(number: str) -> list[str]:
    starts = range(len(number) - _SHORTEST_NUMBER_PART + 1) if number.isdigit() else ()
    return [number[at:][:_MAX_WORD_CHARS] for at in starts]


def terms(query: str) -> list[str]:
    """Only letters and digits. A number is one term, however it is spaced."""
    return list(dict.fromkeys(_words(party_of(" ".join(query.split())))))
