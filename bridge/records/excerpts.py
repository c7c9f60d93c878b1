"""The words around what a search found in a call."""

import re

from bridge.records.schema import Row
from bridge.records.search import SPACED_NUMBER, UNSPACED, Query, index_text, is_prefix
from bridge.records.stored_calls import StoredCall, Text

_CONTEXT_CHARS = 40
_MAX_MATCH_CHARS = 80
_PUNCTUATION = "\"'.,;:!?()[]“”。、"
_PIECE = re.compile(rf"\+?{SPACED_NUMBER}(?![.,]?\w)|[{UNSPACED}]+|[^\s{UNSPACED}]+")
_UNSPACED = re.compile(f"[{UNSPACED}]")


def excerpt(call: StoredCall, query: Query) -> Row | None:
    """From the first text that matches the most terms."""
    best, best_count = None, 0
    for text in (*call.texts(), *(Text("number", None, each) for each in call.numbers)):
        if (count := query.count_in(_words(text.place, text.text))) > best_count:
            best, best_count = text, count
            if count == len(query.terms):
                break
    if best:
        return _around(best, *_span(best, query))
    for each in (call.id, call.summary.carrier_call_id):
        if query.matches(index_text([each], (), ())):
            return _around(Text("id", None, each), 0, len(each))
    return None


def _words(place: str, text: str) -> str:
    return index_text((), [text], ()) if place == "number" else index_text((), (), [text])


def _span(found: Text, query: Query) -> tuple[int, int]:
    """The first piece that matches a term, or else that begins as a word of one does."""
    wanted = [word for term in query.terms for way in term for word in way]
    pieces = [(x, _words(found.place, x[0])) for x in _PIECE.finditer(found.text)]
    hits = [piece for piece, words in pieces if query.count_in(words)] or [
        piece
        for piece, words in pieces
        if any(f" {x}" in f" {words}" for x in wanted if is_prefix(x))
    ]
    if not hits:
        return 0, len(found.text)
    piece = hits[0]
    inside = [x for x in wanted if _UNSPACED.match(x) and x in piece[0]]
    first, last = (inside[0], inside[-1]) if inside else [piece[0].strip(_PUNCTUATION)] * 2
    start = piece[0].find(first)
    end = max(start + len(first), piece[0].find(last, start) + len(last))
    return piece.start() + start, piece.start() + end


def _around(found: Text, start: int, end: int) -> Row:
    end = min(end, start + _MAX_MATCH_CHARS)
    before, after = found.text[:start], found.text[end:]
    if len(before) > _CONTEXT_CHARS:
        before = "…" + re.sub(r"^\S{0,15} ", "", before[-_CONTEXT_CHARS:])
    if len(after) > _CONTEXT_CHARS:
        after = re.sub(r" \S{0,15}$", "", after[:_CONTEXT_CHARS]) + "…"
    text = found.text[start:end]
    return {"in": found.place, "at_s": found.at_s, "before": before, "text": text, "after": after}
