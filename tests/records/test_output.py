import csv
import datetime as dt
import json
import os
import stat
from decimal import Decimal

import fsspec
import numpy as np
import openpyxl
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import Output, Prompt, Source
from cargo_prefect.records.sink import Column

FORMATS = ["csv", "tsv", "jsonl", "parquet", "xlsx"]


def write(path, rows, columns=("a",)):
    Output(path, source=[]).write(list(columns), rows)
    return path


def read(path):
    return [row for _, row in Source(path, quoted=True)]


@pytest.mark.parametrize("suffix", FORMATS)
def test_awkward_values_are_all_written(tmp_path, suffix):
    cases = [
        (dt.date(2024, 1, 2), "2024-01-02"),
        (dt.date(1850, 1, 2), "1850-01-02"),
        (dt.datetime(2024, 1, 2, 3, 4), "2024-01-02T03:04:00"),
        (dt.datetime(2024, 1, 2, tzinfo=dt.UTC), "2024-01-02T00:00:00+00:00"),
        (dt.time(3, 4), "03:04:00"),
        (dt.timedelta(hours=1), "1:00:00"),
        (Decimal("12345678901234567.890"), "12345678901234567.890"),
        (Decimal("Infinity"), "Infinity"),
        (b"\xff\0", "/wA="),
        (np.float32(0.1), "0.1"),
        (np.int64(-5), "-5"),
        (2**70, str(2**70)),
        (float("inf"), "inf"),
        (float("nan"), ""),
        (pd.NaT, ""),
        (pd.NA, ""),
        ({"k": [1, dt.date(2024, 1, 2), float("nan")]}, '{"k": [1, "2024-01-02", null]}'),
        ("a\0b\x1b[0m\r\n\u2028_x0041_", "a\0b\x1b[0m\r\n\u2028_x0041_"),
        ("<r>a & b</r>", "<r>a & b</r>"),
    ]
    prompt = Prompt("<{a}>")
    mixed = write(tmp_path / f"mixed.{suffix}", [{"a": cell, "n": 1} for cell, _ in cases], ["a", "n"])
    assert [prompt.render(row) for row in read(mixed)] == [f"<{text}>" for _, text in cases]
    wide = {f"c{n}": cell for n, (cell, _) in enumerate(cases)}
    [row] = read(write(tmp_path / f"wide.{suffix}", [wide], wide))
    assert [prompt.render({"a": cell}) for cell in row.values()] == [f"<{text}>" for _, text in cases]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_lone_surrogate_is_spelt_out(tmp_path, suffix):
    text = "cut \ud83d"
    expected = text if suffix == "jsonl" else "cut \\ud83d"
    assert read(write(tmp_path / f"out.{suffix}", [{text: text}], [text])) == [{expected: expected}]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet", "xlsx"])
def test_a_table_with_no_rows_has_its_header(tmp_path, suffix):
    source = Source(write(tmp_path / f"out.{suffix}", [], ["a", "b"]))
    assert (list(source), source.columns) == ([], ["a", "b"])


def test_json_lines_nests_and_leaves_missing_keys_out(tmp_path):
    output = Output(tmp_path / "out.ndjson", source=[])
    output.write(["a", "b"], [{"b": {"k": "=\u2028"}}, {"a": None}])
    lines = (tmp_path / "out.ndjson").read_text().splitlines()
    assert list(map(json.loads, lines)) == [{"b": {"k": "=\u2028"}}, {"a": None}]
    assert output.nested
    assert not Output(tmp_path / "out.csv", source=[]).nested


FORMULAS = ["=1+1", "@SUM(A1)", "+cmd|' /C calc'!A0", "-2+3", "- item", "\t=1", " =1", "+A1", "＝1", "{=1}"]
HARMLESS = ["-5", "+1.5e3", "-1,234.50", "-5%", "+1 (555) 010-0199", "+44 20 7946 0958 x12", "@acme_co", "-"]


def test_csv_formulas_stay_text_and_the_rest_is_unchanged(tmp_path):
    path = write(tmp_path / "out.csv", [{"=h": cell} for cell in FORMULAS[:-1] + HARMLESS], ["=h"])
    with open(path, encoding="utf-8", newline="") as file:
        found = [cell for [cell] in csv.reader(file)]
    assert found == ["'=h", *(f"'{cell}" for cell in FORMULAS[:-1]), *HARMLESS]


def test_xlsx_text_is_never_a_formula(tmp_path):
    path = write(tmp_path / "out.xlsx", [{"=h": cell} for cell in FORMULAS + HARMLESS], ["=h"])
    found = [(cell.value, cell.data_type) for [cell] in openpyxl.load_workbook(path).active]
    assert found == [(text, "s") for text in ["=h", *FORMULAS, *HARMLESS]]


@pytest.mark.parametrize("text", ["0123456789" * 9000, "😀" * 20_000], ids=["long", "wide"])
def test_an_over_long_xlsx_cell_goes_on_in_another_sheet(tmp_path, text):
    book = openpyxl.load_workbook(write(tmp_path / "out.xlsx", [{"a": "short"}, {"a": text}]))
    start, note = book["Results"]["A3"].value.split(" [")
    address, *rest = list(book["Overflow"].values)[1]
    assert "Overflow" in note
    assert (address, start + "".join(rest)) == ("A3", text)


def test_xlsx_limits_are_checked_ahead(tmp_path):
    output = Output(tmp_path / "out.xlsx", source=[])
    output.check(1_048_575, ["a"] * 16_384)
    Output(tmp_path / "out.csv", source=[]).check(2_000_000, ["a"])
    with pytest.raises(InputError, match="rows"):
        output.check(1_048_576, ["a"])
    with pytest.raises(InputError, match="columns"):
        output.check(1, ["a"] * 16_385)


def test_parquet_has_lists_and_the_types_of_a_schema_even_with_no_values(tmp_path):
    texts = {"type": "array", "items": {"type": "string"}}
    declared = [
        Column("none", texts),
        Column("score", {"type": ["number", "null"]}),
        Column("ok", {"type": "boolean"}),
    ]
    rows = [
        {"tags": ["a", "", None], "ids": [1], "mixed": [1, "a"], "deep": [{"k": 1}], "score": 1},
        {"tags": []},
        {},
    ]
    table = pq.read_table(write(tmp_path / "out.parquet", rows, ["tags", "ids", "mixed", "deep", *declared]))
    lists = [f"list<element: {kind}>" for kind in ("string", "int64")]
    assert list(map(str, table.schema.types)) == [*lists, "string", "string", lists[0], "double", "bool"]
    assert table["tags"].to_pylist() == [["a", "", None], [], None]


def test_parquet_types_come_from_all_rows(tmp_path):
    first = {"float": 1, "text": 1, "exact": 2**60, "money": Decimal("1.5")}
    last = {"float": 0.5, "text": "x", "exact": 0.5, "money": Decimal("100.25"), "late": 7, "flag": True}
    columns = [*last, "none"]
    table = pq.read_table(write(tmp_path / "out.parquet", [first, *[{}] * 100_000, last], columns))
    types = ["double", "string", "string", "decimal128(38, 2)", "int64", "bool", "string"]
    assert list(map(str, table.schema.types)) == types
    assert table["exact"][0].as_py() == str(2**60)
    assert table.slice(100_001).to_pylist() == [{**last, "exact": "0.5", "none": None}]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("remote", [False, True])
def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path, suffix, remote):
    def failing():
        yield {"a": "new"}
        raise RuntimeError("interrupted")

    fs, folder = fsspec.core.url_to_fs(f"memory://{tmp_path.name}" if remote else str(tmp_path))
    path = write(fs.unstrip_protocol(f"{folder}/out.{suffix}"), [{"a": "old"}])
    output = Output(path, source=[])
    with pytest.raises(RuntimeError):
        output.write(["a"], failing())
    assert read(path) == [{"a": "old"}]
    output.write(["a"], [{"a": "new"}])
    assert read(path) == [{"a": "new"}]
    assert fs.ls(folder, detail=False) == [f"{folder}/out.{suffix}"]


def test_replacing_keeps_permissions_and_links(tmp_path):
    real = write(tmp_path / "real.csv", [])
    (tmp_path / "ordinary").touch()
    assert real.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    real.chmod(0o640)
    (tmp_path / "link.csv").symlink_to(real)
    write(tmp_path / "link.csv", [{"a": "x"}])
    assert read(real) == [{"a": "x"}]
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


@pytest.mark.parametrize(
    ("to", "cause"),
    [
        ("out.pdf", "extension"),
        ("folder.csv", "directory"),
        ("absent/out.csv", "folder does not exist"),
        ("x" * 300 + ".csv", "too long"),
        ("in.csv", "is the input"),
        ("soft.csv", "is the input"),
        ("hard.csv", "is the input"),
        ("file://in.csv", "is the input"),
        ("pipe.csv", "regular file"),
        ("nosuch://bucket/out.csv", "protocol"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_output_is_refused_ahead(tmp_path, monkeypatch, to, cause):
    monkeypatch.chdir(tmp_path)
    write("in.csv", [])
    os.mkdir("folder.csv")
    os.symlink("in.csv", "soft.csv")
    os.link("in.csv", "hard.csv")
    os.mkfifo("pipe.csv")
    with pytest.raises(InputError, match=cause):
        Output(to, source="in.csv")


def test_a_store_that_refuses_writes_is_found_ahead(monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError

    with pytest.raises(InputError, match="is the input"):
        Output("memory://bucket/in.csv", source="memory:///bucket/in.csv")
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "put_file", refuse)
    with pytest.raises(InputError, match="PermissionError"):
        Output("memory://bucket/out.csv", source=[])


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_file_or_folder_is_refused_ahead(tmp_path):
    write(tmp_path / "out.csv", []).chmod(0o444)
    (tmp_path / "locked").mkdir(0o555)
    for to in ("out.csv", "locked/out.csv"):
        with pytest.raises(InputError, match="Permission denied"):
            Output(tmp_path / to, source=[])


@pytest.mark.parametrize("suffix", FORMATS)
@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@example(texts=["<r>\x01_x0041_</r>", " a ", "\uffff", "a\rb", "_x005F_"])
@given(texts=st.lists(st.text() | st.text('<>&"\r\n\t ,=_x0'), max_size=8))
def test_any_text_comes_back(tmp_path_factory, suffix, texts):
    rows = [{"n": "row", "a": text} for text in texts]
    found = [row["a"] for row in read(write(tmp_path_factory.getbasetemp() / f"any.{suffix}", rows, "na"))]
    for text, back in zip(texts, found, strict=True):
        assert back == text or (suffix in ("csv", "tsv") and back == f"'{text}")
