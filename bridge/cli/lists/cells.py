"""A CSV file or a workbook's sheet, as rows of text."""

import csv
import io
import re
from dataclasses import dataclass
from datetime import datetime, time
from pathlib import Path

import chardet
import clevercsv
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetVisibleEnum,
)

from bridge.cli import CommandError
from bridge.cli.lists.numbers import resembles_number

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_MAX_FILE_MB = 200
_SAMPLE_LINES = 100


@dataclass
class Cells:
    rows: list[list[str]]  # empty ones too, so that each has the number that a spreadsheet shows
    guessed_encoding: str | None = None  # of a file that is not Unicode


def read_cells(path: Path, sheet: str | None = None, encoding: str | None = None) -> Cells:
    if path.stat().st_size > _MAX_FILE_MB * 1e6:
        raise CommandError(f"{path} is over {_MAX_FILE_MB} MB; split it.")
    if path.suffix.lower() in _WORKBOOKS:
        return Cells(_sheet_rows(path, sheet))
    data, guess = path.read_bytes(), None
    if encoding is None:
        era = chardet.EncodingEra.MODERN_WEB
        found = chardet.detect(
            data, encoding_era=era, max_bytes=len(data) + 1, prefer_superset=True
        )
        encoding = guess = found["encoding"]
        if encoding is None:
            raise CommandError(f"{path} is not text. If it is a workbook, end its name in .xlsx.")
    try:
        text = data.decode(encoding).removeprefix("\ufeff").replace("\0", "")  # some exports pad
    except (UnicodeError, LookupError) as error:
        raise CommandError(f"{path}: {error}. Save it as UTF-8, or give --encoding.") from None
    is_certain = text.isascii() or encoding.lower().startswith("utf")
    return Cells(_csv_rows(path, text), None if is_certain else guess)


def _csv_rows(path: Path, text: str) -> list[list[str]]:
    lines = io.StringIO(text, newline="").readlines()
    if lines and (for_excel := re.fullmatch(r"sep=(.)\s*", lines[0])):
        delimiter, lines = for_excel[1], lines[1:]
    else:
        sample = "".join(lines[:_SAMPLE_LINES])
        dialect = clevercsv.Detector().detect(sample, delimiters=[",", ";", "\t", "|"])
        delimiter = (dialect and dialect.delimiter) or ","
    rows: list[list[str]] = []
    try:
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
            rows.append(row)
    except csv.Error as error:
        raise CommandError(
            f"{path}, row {len(rows) + 1}: a quotation mark is not closed ({error})."
        ) from None
    return rows


def _sheet_rows(path: Path, name: str | None) -> list[list[str]]:
    try:
        with CalamineWorkbook.from_path(path) as book:
            shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            wanted = [each for each in book.sheet_names if each == name] if name else shown
            sheets = [book.get_sheet_by_name(each, load_merged_cells=False) for each in wanted]
    except CalamineError as error:
        raise CommandError(f"{path} cannot be read as a workbook: {error}") from None
    filled = list(filter(_holds_numbers, sheets)) or [sheet for sheet in sheets if sheet.height]
    if len(filled) > 1 or not wanted:
        names = ", ".join(f'"{each}"' for each in [sheet.name for sheet in filled] or shown)
        raise CommandError(f"{path} has the sheets {names}; choose one with --sheet.")
    rows = filled[0].to_python(skip_empty_area=False, preserve_errors=True) if filled else []
    return [[_text(cell) for cell in row] for row in rows]


def _holds_numbers(sheet: CalamineSheet) -> bool:
    rows = sheet.to_python(nrows=_SAMPLE_LINES)
    return any(resembles_number(_text(cell)) for row in rows for cell in row)


def _text(cell: object) -> str:
    match cell:
        case str():
            return cell
        case bool():
            return str(cell).upper()
        case float():
            return f"{cell:.15g}"  # a spreadsheet's own precision
        case datetime() | time():
            return re.sub(r":00$", "", str(cell.replace(microsecond=0)))
        case CellError():
            return cell.value
    return str(cell)
