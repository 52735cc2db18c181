"""A sheet is read as it looks, or refused with the cell that is in the way."""

import csv
import datetime as dt
import json
import pickle
import re
import zipfile

import openpyxl
import pyarrow.parquet as pq
import pytest
import xlsxwriter
import xlwt

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import Output, Prompt, Source, limits
from tests.records.workbooks import save


@pytest.fixture
def path(tmp_path):
    return tmp_path / "in.xlsx"


def read(path, **options):
    return [pickle.loads(pickle.dumps(row)) for _, row in Source(path, **options)]


def prompts(path, template, **options):
    prompt = Prompt(template)
    return [prompt.render(row) for row in read(path, fields=prompt.fields, **options)]


def rewrite(path, change, part="sheet1.xml"):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            archive.writestr(name, change(text) if name.endswith(part) else text)


SHOWN = [
    (501, "00000", "00501"),
    (0.25, "0%", "25%"),
    (0.1 + 0.2, "0.00", "0.30"),
    (4200.5, '"£"#,##0.00', "£4,200.50"),
    (-42, "#,##0_);[Red](#,##0)", "(42)"),
    (-42, "0;[Red]0", "-42"),
    (2125550123, "[<=9999999]###-####;(###) ###-####", "(212) 555-0123"),
    (7, '"";"";""', "7"),
    (0.123456789012345, "General", "0.123456789012345"),
    (1234567890123, "General", "1234567890123"),
    (12, "@", "12"),
    ("007", "0.00", "007"),
    (dt.date(2025, 3, 4), "dd/mm/yy", "2025-03-04"),
]


def test_a_number_is_what_the_sheet_shows(path):
    save(path, [[], [None, "N"], *[[None, (value, code)] for value, code, _ in SHOWN]])
    assert prompts(path, "{N}") == [text for *_, text in SHOWN]


def test_an_xls_file_has_formats_and_merged_cells_too(tmp_path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Data")
    sheet.write(0, 0, "Town")
    sheet.write(0, 1, "Zip")
    sheet.write_merge(1, 2, 0, 0, "Agawam")
    for row in (1, 2):
        sheet.write(row, 1, 1000 + row, xlwt.easyxf(num_format_str="00000"))
    for name in ("in.xls", "misnamed.xlsx"):
        book.save(tmp_path / name)
        assert prompts(tmp_path / name, "{Town} {Zip}") == ["Agawam 01001", "Agawam 01002"]


@pytest.mark.parametrize(
    "change",
    [
        lambda xml: re.sub(r'(<c|<row) r="\w+"', r"\1", xml),
        lambda xml: re.sub(r'<c (r="\w+") (s="\d+")', r"<c \2 \1", xml),
        lambda xml: re.sub(r"<(/?)(?=\w)", r"<\1x:", xml).replace("xmlns=", "xmlns:x="),
        lambda xml: xml.replace("><", ">\n  <").replace('"', "'"),
    ],
    ids=["no references", "another order", "prefixes", "indented"],
)
def test_other_programs_ways_of_writing_a_sheet_are_read(path, change):
    rewrite(save(path, [["A", "Zip", "Sum"], ["x", (501, "00000"), "=1+1"]]), change)
    assert prompts(path, "{Zip}") == ["00501"]
    with pytest.raises(InputError, match="cell C2"):
        prompts(path, "{Sum}")


def test_a_formatted_number_is_still_a_number_to_a_function_and_in_outputs(path, tmp_path):
    save(path, [["Zip", "Rate", "Count"], [(501, "00000"), (0.256, "0%"), (1200, "#,##0")]])
    [row] = read(path)
    assert (
        Prompt(lambda row: f"{row['Zip']} {row['Rate'] > 0.2} {row['Count'] + 1}").render(row)
        == "00501 True 1201"
    )
    for suffix in ("csv", "jsonl", "parquet", "xlsx"):
        Output(tmp_path / f"out.{suffix}", source=[]).write(row, [row])
    whole = {"Zip": "00501", "Rate": 0.256, "Count": 1200}
    assert json.loads((tmp_path / "out.jsonl").read_text()) == whole
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == [whole]
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))[1] == ["00501", "0.256", "1200"]
    assert prompts(tmp_path / "out.xlsx", "{Zip} {Rate} {Count}") == ["00501 26% 1,200"]


def test_a_merged_cell_fills_its_rows_and_adds_none(path):
    rows = [
        ["Accounts"],
        [],
        ["Firm", "Role"],
        ["Ash", "CEO"],
        [None, "CFO"],
        ["Elm", "CEO"],
        [],
        [None, "CTO"],
    ]
    save(path, rows, merged=["A1:B2", "A4:A5", "A6:A7", "B6:B7"])
    assert prompts(path, "{Firm}/{Role}") == ["Ash/CEO", "Ash/CFO", "Elm/CEO", "/CTO"]


@pytest.mark.parametrize("fields", [(), ("Firm",), ("Email",), ("Firm", "Buyer Name")])
def test_a_header_of_two_rows_is_one_header(path, fields):
    header = [["Firm", "Buyer", None, "Owner", None], [None, "Name", "Email", "Name", "Desk"]]
    save(path, [*header, ["Ash", "Bo", "b@ash.example", "Cy", 4]], merged=["A1:A2", "B1:C1", "D1:E1"])
    assert read(path, fields=fields) == [
        {"Firm": "Ash", "Buyer Name": "Bo", "Email": "b@ash.example", "Owner Name": "Cy", "Desk": 4}
    ]


def test_a_label_down_the_side_takes_no_records(path):
    save(path, [["Q1", "Firm", "Town"], [None, "Ash", "Ely"], [None, "Elm", "Rye"]], merged=["A1:A3"])
    assert prompts(path, "{Firm}") == ["Ash", "Elm"]


def test_a_formula_with_no_saved_result_is_refused_only_where_it_is_needed(path):
    save(path, [["Host", "Site"], ["ash.example", '="https://"&A2']])
    assert prompts(path, "{Host}") == ["ash.example"]
    with pytest.raises(InputError, match="formula in cell B2 has no saved result"):
        prompts(path, "Visit {Site}")


def test_rows_that_are_all_formulas_with_no_result_are_not_taken_for_blank(path):
    save(path, [["Site"], ["ash.example"], ["=A2"]])
    with pytest.raises(InputError, match="cell A3"):
        prompts(path, "Visit {Site}")


@pytest.mark.parametrize(("results", "expected"), [((0, 0), None), ((0, 5), ["<0>", "<5>"])])
def test_a_zero_that_stands_in_for_a_result_is_no_result(path, results, expected):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write(0, 0, "Sum")
        for row, result in enumerate(results, 1):
            sheet.write_formula(row, 0, "=2+3", None, result)
    if expected:
        assert prompts(path, "<{Sum}>") == expected
    else:
        with pytest.raises(InputError, match="cell A2"):
            prompts(path, "<{Sum}>")


def test_a_formula_may_have_given_empty_text(path):
    save(path, [["A", "B"], ["x", '=""']])
    rewrite(path, lambda xml: xml.replace('<c r="B2">', '<c r="B2" t="str">'))
    assert prompts(path, "{A}{B}") == ["x"]


def test_one_of_several_sheets_must_be_picked(path):
    book = openpyxl.load_workbook(save(path, [["Firm"]]))
    for name, cells in {
        "Notes": ["Read me", "Soon"],
        "North": ["Firm", "Ash"],
        "South": ["Firm", "Elm"],
    }.items():
        sheet = book.create_sheet(name)
        for cell in cells:
            sheet.append([cell])
    book.save(path)
    with pytest.raises(InputError, match=r"sheets 'North', 'South' could.*`sheet`"):
        prompts(path, "{Firm}")
    assert prompts(path, "{Firm}", sheet="south") == ["Elm"]
    with pytest.raises(InputError, match=r"no sheet 'Suoth'.*'South'"):
        prompts(path, "{Firm}", sheet="Suoth")
    book["South"].sheet_state = "hidden"
    book.save(path)
    assert (prompts(path, "{Firm}"), prompts(path, "{Firm}", sheet="South")) == (["Ash"], ["Elm"])


def test_an_output_with_an_overflow_sheet_is_read_without_a_choice(path):
    Output(path, source=[]).write(["a"], [{"a": "x" * 40_000}])
    assert len(read(path)) == 1


@pytest.mark.parametrize("by_formula", [False, True])
def test_a_link_can_be_used_and_is_never_dropped(path, by_formula):
    addresses = ["https://ash.example/?a=1&b=2#team", "https://elm.example"]
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["Firm", "Page", "Mail"])
        for row, address in enumerate(addresses, 1):
            sheet.write_url(row, 0, "internal:Sheet1!A1", string=f"Firm {row}")
            sheet.write_url(row, 2, "mailto:a@ash.example", string="a@ash.example")
            if by_formula:
                sheet.write_formula(row, 1, f'=HYPERLINK("{address}","View")', None, "View")
            else:
                sheet.write_url(row, 1, address, string="View")
    assert list(read(path)[0]) == ["Firm", "Page", "Mail", "Page link"]
    assert prompts(path, "{Page link}") == prompts(path, "{Page}", links="address") == addresses
    assert prompts(path, "{Firm}") == ["Firm 1", "Firm 2"]
    assert prompts(path, "{Page}", links="text") == ["View", "View"]
    with pytest.raises(InputError, match=r"Cell B3 .*\{Page link\}"):
        prompts(path, "{Page}")


def test_a_link_that_a_formula_works_out_is_refused_where_it_is_needed(path):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["Id", "Page"])
        sheet.write(1, 0, 7)
        sheet.write_formula(1, 1, '=HYPERLINK("https://ash.example/"&A2,"View")', None, "View")
    assert prompts(path, "{Id}") == ["7"]
    with pytest.raises(InputError, match="link in cell B2"):
        prompts(path, "{Page link}")


@pytest.mark.parametrize("cell", ["Z1048576", "XFD1048576", "XFD300"])
def test_a_stray_far_cell_is_refused_but_a_far_format_is_not(path, cell):
    book = openpyxl.load_workbook(save(path, [["A"], ["x"]]))
    book.active[cell].number_format = "0.00"
    book.save(path)
    assert read(path) == [{"A": "x"}]
    book.active[cell] = "stray"
    book.save(path)
    with pytest.raises(InputError, match="spans too many cells"):
        read(path)


@pytest.mark.parametrize(("length", "rows"), [(2_000_000, 1), (30_000, 100)], ids=["huge", "shared"])
def test_a_small_workbook_that_unpacks_to_a_huge_one_is_refused(path, monkeypatch, length, rows):
    monkeypatch.setattr(limits, "HELD_BYTES", 1_000_000)
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet().write_column(0, 0, ["A", *["seed"] * rows])
    rewrite(path, lambda xml: xml.replace("seed", "x" * length), "sharedStrings.xml")
    with pytest.raises(InputError, match="unpacks to over 1 MB"):
        read(path)


def test_blank_cells_leave_a_parquet_column_its_type(path, tmp_path):
    save(path, [["Firm", "Staff", "Since", "Note"], ["Ash", 3, dt.date(2020, 5, 6), "x"], ["Elm"]])
    rows = read(path)
    Output(tmp_path / "out.parquet", source=[]).write(rows[0], rows)
    table = pq.read_table(tmp_path / "out.parquet")
    assert list(map(str, table.schema.types)) == ["string", "int64", "date32[day]", "string"]
    assert table.to_pylist()[1] == {"Firm": "Elm", "Staff": None, "Since": None, "Note": ""}
