"""Turns each row of a table into a dial, or says what is wrong with it."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from bridge.cli.lists.numbers import BadNumber, dialable
from bridge.cli.lists.table import Table, name_of

# Columns that are keys of the dial, and no parameters, by their folded heading.
_DIAL_KEYS = {"timezone": "time_zone", "notbefore": "not_before", "expiresat": "expires_at"}
_SPREADSHEET_ERROR = re.compile(r"#(N/A|(REF|VALUE|NUM|NULL|DIV/0|SPILL|CALC)!|NAME\?)")


@dataclass(slots=True)
class Row:
    number: int
    cells: list[str]
    dial: dict[str, Any] = field(default_factory=dict)  # as the API takes it
    problem: str = ""
    same_as: Row | None = None  # an earlier row, whose call serves for both
    receipt: dict[str, Any] = field(default_factory=dict)  # the bridge's answer to `dial`


def _folded(heading: str) -> str:
    return name_of(heading).replace("_", "")


def param_columns(table: Table, placeholders: Iterable[str]) -> dict[int, str]:
    """Each column's parameter. One that a placeholder names is spelt as it is there."""
    spellings = {_folded(name): name for name in sorted(placeholders)}
    return {
        column: spellings.get(_folded(heading), name_of(heading))
        for column, heading in enumerate(table.headings)
        if name_of(heading) and column != table.phone_column and _folded(heading) not in _DIAL_KEYS
    }


def read_rows(
    table: Table, params: dict[int, str], region: str | None, defaults: dict[str, Any]
) -> list[Row]:
    """`defaults` is the dial that the command line describes; a filled cell overrides it."""
    folded = enumerate(map(_folded, table.headings))
    keys = {column: _DIAL_KEYS[name] for column, name in folded if name in _DIAL_KEYS}
    rows = [Row(number, cells) for number, cells in table.rows.items()]
    for row in rows:
        cells = [unicodedata.normalize("NFC", cell).strip() for cell in row.cells]
        row.problem = _damage(cells, table.headings)
        try:
            row.dial = defaults | {"to": dialable(cells[table.phone_column], region)}
        except BadNumber as error:
            row.problem = row.problem or str(error)
        row.dial |= {key: cells[column] for column, key in keys.items() if cells[column]}
        own = {name: cells[column] for column, name in params.items() if cells[column]}
        row.dial["params"] = defaults["params"] | own
    return rows


def _damage(cells: list[str], headings: list[str]) -> str:
    if any(cells[len(headings) :]):
        return "it has more cells than there are headings; quote a cell that holds the separator"
    for heading, cell in zip(headings, cells, strict=False):
        if cell.startswith("#") and _SPREADSHEET_ERROR.fullmatch(cell):
            return f'"{heading}" holds the spreadsheet error {cell}'
    return ""


def assign_keys(rows: list[Row], list_name: str, rings_duplicates: bool) -> None:
    """A key is made of the list and the number, so a sorted or edited file rings nobody again."""
    earlier: defaultdict[str, list[Row]] = defaultdict(list)
    distinct: dict[str, Row] = {}
    for row in rows:
        if row.problem:
            continue
        to = row.dial["to"]
        if (first := distinct.setdefault(repr(row.dial), row)) is not row:
            row.same_as = first
        elif earlier[to] and not rings_duplicates:
            row.problem = (
                f"row {earlier[to][0].number} has the same number with other details; "
                "remove one, or give --ring-duplicates"
            )
        else:
            identity = f"{list_name}\n{to}\n{len(earlier[to])}"
            row.dial["key"] = f"list-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
            earlier[to].append(row)
