"""Lists as spreadsheets and people write them."""

import csv
from datetime import date, datetime, time

import pytest
import xlsxwriter
from python_calamine import CalamineWorkbook

from bridge.cli import CommandError
from bridge.cli.lists.cells import read_cells
from bridge.cli.lists.numbers import BadNumber, dialable
from bridge.cli.lists.results import write_results
from bridge.cli.lists.rows import assign_keys, param_columns, read_rows
from bridge.cli.lists.table import find_table

PEOPLE = 'Name,Phone\nZoë Müller,+1 202 555 0123\n"Né, Ann",(202) 555-0124\n'
DIALS = [
    {"to": "+12025550123", "params": {"name": "Zoë Müller"}},
    {"to": "+12025550124", "params": {"name": "Né, Ann"}},
]


def rows_of(path, placeholders=(), column=None, **options):
    table = find_table(read_cells(path, **options).rows, column, "US")
    return read_rows(table, param_columns(table, placeholders), "US", {"params": {}})


@pytest.fixture
def read(tmp_path):
    def read(text, saved_as="utf-8", **options):
        (tmp_path / "people.csv").write_bytes(text.encode(saved_as))
        return rows_of(tmp_path / "people.csv", **options)

    return read


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number + 2, 1, row)
    return path


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_each_encoding_that_excel_writes(read, saved_as):
    assert [row.dial for row in read(PEOPLE, saved_as)] == DIALS


@pytest.mark.parametrize(
    "text",
    [
        PEOPLE.replace("\n", "\r"),
        PEOPLE.replace("\n", ",,\r\n") + ",,,\r\n",
        PEOPLE.replace("Müller", "Mu\u0308ller\0"),
        "Phone list\n\nAccount,12345678\n" + PEOPLE.replace("\n", ",,\n").replace("e,,", "e,A,B"),
        "sep=;\nNAME ;PHONE \nZoë Müller;+12025550123\nNé, Ann;2025550124",
        'Name\tMobile no.\nZoë Müller\t\'+12025550123\n\nNé, Ann\t="2025550124"',
        'Reach at, Name\n12025550123, Zoë Müller\n202.555.0124, "Né, Ann"\n',
    ],
)
def test_each_layout(read, text):
    assert [row.dial for row in read(text)] == DIALS


def test_a_single_column(read):
    assert [row.dial["to"] for row in read("phone\n202-555-0123\n")] == ["+12025550123"]


def test_an_id_or_a_fax_is_never_rung_in_place_of_a_missing_number(read):
    rows = read("Patient number,Fax,Phone\n2025550111,2025550112,\n")
    assert [row.problem for row in rows] == ["there is no phone number"]


def test_a_first_row_with_no_number_is_not_taken_for_the_headings(read):
    rows = read("Name,Phone,\nAnn,no phone,new\nBo,2025550123,\n")
    assert [(row.number, bool(row.problem)) for row in rows] == [(2, True), (3, False)]


def test_columns_are_named_as_the_agent_names_them_and_some_belong_to_the_dial(read):
    text = "First Name,Last Name,Phone,Timezone,Not before\nA,B,2025550123,Asia/Tokyo,\n"
    (row,) = read(text, placeholders={"firstName"})
    params = {"firstName": "A", "last_name": "B"}
    assert row.dial == {"to": "+12025550123", "time_zone": "Asia/Tokyo", "params": params}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("Name,Phone\n", "no rows below the headings in row 1"),
        ("Ann,2025550123\n", "row 1 holds a number"),
        ("Name,name,Phone\nA,B,2025550123\n", 'row 1 has two columns called "name"'),
        ("Home phone,Mobile\n2025550123,2025550124\n", 'row 1: "Home phone", "Mobile"'),
        ("Name,Id\nAnn,1234567\n", "no column was found"),
        ('Name,Phone\nA,2025550123\n"B,2025550124\nC,2025550125\n', "row 3: a quotation mark"),
    ],
)
def test_a_file_that_is_unclear_is_refused(read, text, cause):
    with pytest.raises(CommandError, match=cause):
        read(text)


def test_the_column_and_the_encoding_can_be_given(read):
    text = "Name,Home phone,Mobile\nNúñez,2025550123,2025550124\n"
    (row,) = read(text, "mac_roman", column="mobile", encoding="mac_roman")
    assert row.dial["to"] == "+12025550124" and row.dial["params"]["name"] == "Núñez"


def test_a_damaged_row_is_named(read):
    rows = read("Phone,Name\n2025550123,Né, Ann\n2025550124,#N/A\n2025550125,#1 fan\n")
    assert "more cells" in rows[0].problem and "error #N/A" in rows[1].problem
    assert not rows[2].problem


@pytest.mark.parametrize(
    ("cell", "region", "number"),
    [
        ("\u202a+1 (202) 555\u20110123\u202c", None, "+12025550123"),
        ("+44 (0)20 7946 0000", "US", "+442079460000"),
        ("020 7946 0000", "GB", "+442079460000"),
        ("2079460000", "GB", "+442079460000"),
        ("442079460000", "GB", "+442079460000"),
        ("0044 20 7946 0000", "DE", "+442079460000"),
        ("13125550123", "CN", "+8613125550123"),
        ("sip:100@pbx.example", None, "sip:100@pbx.example"),
    ],
)
def test_a_number_as_people_write_it(cell, region, number):
    assert dialable(cell, region) == number


@pytest.mark.parametrize(
    ("cell", "region", "cause"),
    [
        *((cell, "US", "rounded") for cell in ("1.2E+10", "1,20256E+10", "12025600000")),
        ("-879", "US", "a sum"),
        ("2025550123", None, "--region"),
        ("555-0123", "US", "not a number in US"),
        ("442079460000", "US", "not a number in US"),
        ("33612345678", "DE", "both in DE and abroad"),
        ("+1 202 555 012", "US", "too few"),
        ("+999 123456", "US", "not a phone number"),
        ("202 555 0123 x45", "US", "extension"),
        ("never ring 202 555 0123", "US", "no words"),
        ("202 555 0123 / 202 555 0124", "US", "not a"),
    ],
)
def test_a_number_in_doubt_is_refused(cell, region, cause):
    with pytest.raises(BadNumber, match=cause):
        dialable(cell, region)


def test_a_workbooks_typed_cells_become_text(tmp_path):
    people = [["Phone", "Day", "At", "When", "Due", "Paid"]]
    people += [
        [12025550123, date(2027, 2, 1), time(14, 10), datetime(2027, 2, 1, 9, 20), 0.3, True]
    ]
    (row,) = rows_of(workbook(tmp_path / "a.XLSX", Notes=[["Read me"]], People=people))
    params = {"day": "2027-02-01", "at": "14:10", "when": "2027-02-01 09:20", "due": "0.3"}
    assert row.dial == {"to": "+12025550123", "params": params | {"paid": "TRUE"}}
    assert row.number == 4


def test_two_sheets_of_people_need_a_choice(tmp_path):
    sheets = {"May": [["Phone"], [2025550123]], "June": [["Phone"], [2025550124]]}
    path = workbook(tmp_path / "a.xlsx", **sheets)
    for sheet in (None, "July"):
        with pytest.raises(CommandError, match='"May", "June"; choose one'):
            rows_of(path, sheet=sheet)
    assert rows_of(path, sheet="June")[0].dial["to"] == "+12025550124"
    with pytest.raises(CommandError, match="is not text"):
        rows_of(path.rename(tmp_path / "a.csv"))


def test_a_number_keeps_its_key_and_is_in_the_list_once(read):
    rows = read("Name,Phone\nA,2025550123\nB,2025550124\nA,+12025550123\nC,2025550123\n")
    assign_keys(rows, "may", rings_duplicates=False)
    assert rows[2].same_as is rows[0] and "row 2 has the same number" in rows[3].problem
    edited = read("Phone,Name\n+12025550124,Bo\n2025550124,Cy\n")
    assign_keys(edited, "may", rings_duplicates=True)
    assert rows[1].dial["key"] == edited[0].dial["key"] != edited[1].dial["key"]


def test_results_stay_text(read, tmp_path):
    rows = read("Summary,Phone,Zip\n=1+1,+12025550123,02134\n")
    rows[0].receipt = {"id": "a"}
    dials = {"a": {"summary": "@SUM(A1)", "attempts": 2, "outcome": {"ok": "sí"}}}
    for name in ("out.csv", "out.xlsx"):
        write_results(tmp_path / name, ["Summary", "Phone", "Zip"], rows, dials)
    (text,) = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    book = CalamineWorkbook.from_path(tmp_path / "out.xlsx")
    typed = dict(zip(*book.get_sheet_by_index(0, load_merged_cells=False).to_python(), strict=True))
    cells = {"Summary": "=1+1", "Phone": "+12025550123", "Zip": "02134", "call_summary": "@SUM(A1)"}
    for heading, cell in cells.items():
        assert (text[heading], typed[heading]) == (f"'{cell}", cell)
    assert (typed["attempts"], typed["outcome"]) == (2, '{"ok": "sí"}')
