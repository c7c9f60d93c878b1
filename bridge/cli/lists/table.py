"""Finds the table among a sheet's cells: its header, and its column of phone numbers."""

import re
import unicodedata
from dataclasses import dataclass

from bridge.cli import CommandError
from bridge.cli.lists.numbers import BadNumber, dialable, resembles_number

_SAMPLE_ROWS = 200
_PHONE_HEADING = re.compile(
    r"(?!.*fax)(.*(phone|tel[eé]f|mobil|móvil|celular|телефон|电话|電話|전화).*"
    r"|(.*_)?(tel|tél|cell|handy|msisdn)(_.*)?|to|number|contact_number)"
)


@dataclass
class Table:
    headings: list[str]
    rows: dict[int, list[str]]  # by the number that a spreadsheet shows; none is empty
    phone_column: int


def name_of(heading: str) -> str:
    """As a parameter: `First Name` gives `first_name`."""
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", heading).lower()))


def find_table(cells: list[list[str]], phone_heading: str | None, region: str | None) -> Table:
    rows = {number: row for number, row in enumerate(cells, 1) if "".join(row).strip()}
    if not rows:
        raise CommandError("it is empty.")
    sample = {number: rows[number] for number in list(rows)[:_SAMPLE_ROWS]}
    header = _header_row(sample)
    headings = [cell.strip() for cell in rows[header]]
    names = [name_of(heading) for heading in headings]
    for column, name in enumerate(names):
        if name and name in names[:column]:
            raise CommandError(f'row {header} has two columns called "{name}"; rename one.')
    rows = {n: row + [""] * (len(names) - len(row)) for n, row in rows.items() if n > header}
    if not rows:
        raise CommandError(f"there are no rows below the headings in row {header}.")
    if phone_heading:
        columns = [column for column, name in enumerate(names) if name == name_of(phone_heading)]
    else:
        columns = _phone_columns(names, list(rows.values())[:_SAMPLE_ROWS], region)
    if len(columns) != 1:
        choices = ", ".join(f'"{headings[column]}"' for column in columns or range(len(names)))
        problem = "several columns may hold" if columns else "no column was found for"
        raise CommandError(
            f"{problem} the phone numbers. Give --phone-column, with one of these from "
            f"row {header}: {choices}."
        )
    return Table(headings, rows, columns[0])


def _header_row(rows: dict[int, list[str]]) -> int:
    """The first wide row that names a phone column, or else the widest above the data.

    A title, and details of the export, have fewer cells than the table.
    """
    filled = {number: sum(bool(cell.strip()) for cell in row) for number, row in rows.items()}
    width, above_data = max(filled.values()), []
    for number, row in rows.items():
        is_wide = filled[number] > width / 2
        if not any(map(resembles_number, row)):
            if is_wide and any(_PHONE_HEADING.fullmatch(name_of(cell)) for cell in row):
                return number
            above_data.append(number)
        elif is_wide:
            break
    if not above_data:
        raise CommandError(
            f'row {min(rows)} holds a number. Put a row of headings above it, such as "phone".'
        )
    return max(above_data, key=filled.__getitem__)


def _phone_columns(names: list[str], rows: list[list[str]], region: str | None) -> list[int]:
    """A heading counts for more than the cells, since an id can look like a phone number."""
    columns = [[row[n] for row in rows if row[n].strip()] for n in range(len(names))]
    if named := [n for n, name in enumerate(names) if _PHONE_HEADING.fullmatch(name)]:
        return [n for n in named if any(map(resembles_number, columns[n]))] or named
    return [
        n
        for n, cells in enumerate(columns)
        if "fax" not in names[n]
        and sum(_is_dialable(cell, region) for cell in cells) > len(cells) / 2
    ]


def _is_dialable(cell: str, region: str | None) -> bool:
    try:
        return resembles_number(cell) and bool(dialable(cell, region))
    except BadNumber:
        return False
