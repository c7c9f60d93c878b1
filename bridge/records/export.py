"""Whole calls as CSV or JSON Lines, a few at a time."""

import csv
import io
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import msgspec
import sqlalchemy as sa

from bridge.records import reading
from bridge.records.database import Database
from bridge.records.finding import Finder, Matches
from bridge.records.schema import Row
from bridge.records.selection import Selection
from bridge.records.worker import throttled

MEDIA_TYPES = {"csv": "text/csv", "jsonl": "application/x-ndjson"}
_CALLS_AT_ONCE = 200
_ENTRIES_AT_ONCE = 400
_CALL_WEIGHT = 10  # a call costs as much as that many entries
_MAX_CELL_CHARS = 32_000  # Excel breaks the row at 32,767
_COLUMNS = (
    *("id", "started_at", "direction", "from", "to", "agent", "carrier", "node", "model", "state"),
    *("end_reason", "duration_s", "turns", "mean_delay_ms", "barge_ins", "recoveries", "cost_usd"),
)
_LAST_COLUMNS = ("transcript", "summary", "outcome", "answered_by", "params")
# A spreadsheet would run a formula, and would round a number or drop its leading zeros.
_FORMULA_OR_NUMBER = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]|[\d.eE]+$")


async def export(database: Database, wanted: Selection, form: str) -> AsyncIterator[bytes]:
    """Every call that is wanted, or as many as `limit` says if it was set. At least one chunk."""
    head = "\ufeff".encode() + as_csv([(*_COLUMNS, *_LAST_COLUMNS)]) if form == "csv" else b""
    async for rows in _pages(database, wanted):
        for group in _groups(rows):
            yield head + await database.read(_chunk, group, form)
            head = b""


async def _pages(database: Database, wanted: Selection) -> AsyncIterator[list[Row]]:
    """The calls are found once, so a page costs the same however many there are."""
    matches = await database.search(_find, wanted)
    for at in range(0, matches.size or 1, _CALLS_AT_ONCE):
        rows = await database.read(reading.rows_of, matches.at(slice(at, at + _CALLS_AT_ONCE)))
        playable = await reading.playable_recordings(database, rows)
        yield [row if row["recording"] in playable else row | {"recording": None} for row in rows]


def _find(db: sa.Connection, wanted: Selection) -> Matches:
    _, older = Matches.of(Finder(db, wanted)).split(wanted.before)
    return older.newest(wanted.limit if wanted.is_set("limit") else older.size)


def _groups(rows: list[Row]) -> Iterator[list[Row]]:
    """Split a page into groups that take little memory and keep no other reader waiting."""
    group: list[Row] = []
    weight = 0
    for row in rows:
        if weight >= _ENTRIES_AT_ONCE:
            yield group
            group, weight = [], 0
        group.append(row)
        weight += row["entry_count"] + _CALL_WEIGHT
    yield group


def _chunk(db: sa.Connection, rows: list[Row], form: str) -> bytes:
    calls = throttled(reading.whole(db, rows))
    if form == "jsonl":
        return msgspec.json.Encoder().encode_lines(calls)
    return as_csv(map(_cells, calls))


def _cells(call: Row) -> list[Any]:
    outcome, params = (
        msgspec.json.encode(call[key]).decode() if call[key] else None
        for key in ("outcome", "params")
    )
    last = _spoken(call), call["summary"], outcome, call.get("answered_by"), params
    return [*(call[key] for key in _COLUMNS), *last]


def line_text(line: Row) -> str:
    """What was heard of a line, and a mark if that was not all of it."""
    marks = {"cut": " [cut off]", "unplayed": "[not played]", "open": " [playing]"}
    return f"{line['text'] or ''}{marks.get(line['status'], '')}".strip()


def _spoken(call: Row) -> str:
    lines = (line for line in call["transcript"] if line["text"])
    text = "\n".join(f"{line['speaker']}: {line_text(line)}" for line in lines)
    return text if len(text) <= _MAX_CELL_CHARS else f"{text[:_MAX_CELL_CHARS]} [shortened]"


def as_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    # Quoted throughout, for the spreadsheets that also split at a semicolon or a tab.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA_OR_NUMBER.match(value) else value
