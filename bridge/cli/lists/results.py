"""The list's rows again, each with what became of its call."""

import json
from collections.abc import Iterator, Mapping
from itertools import batched
from pathlib import Path
from typing import Any

import xlsxwriter

from bridge.cli.lists.rows import Row
from bridge.cli.lists.table import name_of
from bridge.records.export import as_csv

_LINES_AT_ONCE = 1000
_COLUMNS = {  # each heading, and the dial's field under it
    "dialled": "to",
    "dial_state": "state",
    **{name: name for name in ("end_reason", "end_detail", "answered_by", "attempts")},
    **{name: name for name in ("duration_s", "summary", "outcome")},
    "call_ids": "calls",
}


def write_results(
    path: Path, headings: list[str], rows: list[Row], dials: Mapping[str, dict[str, Any]]
) -> None:
    """As CSV, or as a workbook if the name says so. No cell can be taken for a formula."""
    lines = _lines(headings, rows, dials)
    with path.open("wb") as file:
        if path.suffix.lower() != ".xlsx":
            file.write("\ufeff".encode())
            file.writelines(map(as_csv, batched(lines, _LINES_AT_ONCE, strict=False)))
            return
        with xlsxwriter.Workbook(file, {"constant_memory": True}) as book:
            sheet, as_text = book.add_worksheet(), book.add_format({"num_format": "@"})
            for number, line in enumerate(lines):
                for column, cell in enumerate(line):
                    if isinstance(cell, str):
                        sheet.write_string(number, column, cell, as_text)
                    elif cell is not None:
                        sheet.write_number(number, column, cell)


def _lines(
    headings: list[str], rows: list[Row], dials: Mapping[str, dict[str, Any]]
) -> Iterator[list[Any]]:
    taken = set(map(name_of, headings))
    yield [*headings, *(f"call_{name}" if name in taken else name for name in _COLUMNS)]
    for row in rows:
        source = row.same_as or row
        if source.problem:
            dial: dict[str, Any] = {"state": "skipped", "end_detail": source.problem}
        else:
            dial = dials.get(source.receipt["id"], {"state": "deleted"}) | {"to": row.dial["to"]}
        yield [*row.cells[: len(headings)], *(_cell(dial.get(key)) for key in _COLUMNS.values())]


def _cell(value: object) -> object:
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    return " ".join(value) if isinstance(value, list) else value
