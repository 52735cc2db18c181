import collections
import contextlib
import csv
import datetime as dt
import functools
import pickle
import sqlite3
import subprocess
import sys
import threading
import uuid
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import MAX_RECORD_SIZE, Output, Prompt, Source

TYPED = {
    "zip": ["00501", None],
    "n": [5, None],
    "f": [0.1, float("nan")],
    "at": [dt.datetime(2024, 1, 2, 3, 4), None],
    "tags": [["a"], None],
}


def typed(kind, folder):
    if kind == "pandas":
        return pd.DataFrame(TYPED).astype({"f": "float32"})
    if kind == "pandas-nullable":
        return pd.DataFrame(TYPED).astype({"f": "Float32", "n": "Int64", "zip": "category"})
    if kind == "mappings":
        return [dict(zip(TYPED, row, strict=True)) for row in zip(*TYPED.values(), strict=True)]
    frame = pl.DataFrame(TYPED).cast({"f": pl.Float32, "at": pl.Datetime("ns")})
    frame.write_parquet(folder / "in.parquet")
    return {"polars": frame, "lazy": frame.lazy(), "parquet": folder / "in.parquet"}[kind]


@pytest.mark.parametrize("kind", ["mappings", "pandas", "pandas-nullable", "polars", "lazy", "parquet"])
def test_typed_inputs_give_the_same_prompts(kind, tmp_path):
    prompt = Prompt("{zip}|{n}|{f}|{at}|{tags}")
    source = Source(typed(kind, tmp_path), fields=prompt.fields)
    found = [(where, prompt.render(pickle.loads(pickle.dumps(row)))) for where, row in source]
    assert found == [(1, '00501|5|0.1|2024-01-02T03:04:00|["a"]'), (2, "||||")]
    assert source.columns == list(TYPED)


def test_a_named_pandas_index_is_a_column():
    frame = pd.DataFrame({"id": ["x"], 7: [1]}).set_index("id")
    assert list(Source(frame)) == [(1, {"id": "x", "7": 1})]


def test_duplicate_or_missing_frame_columns_are_refused():
    with pytest.raises(InputError, match="duplicate column name 'a'"):
        list(Source(pd.DataFrame([[1, 2]], columns=["a", "a"])))
    with pytest.raises(InputError, match="Did you mean 'name'"):
        list(Source(pl.DataFrame({"name": [1]}), fields=["nme"]))


def test_mappings_are_copied_into_plain_values():
    record = {
        1: np.int64(5),
        "id": uuid.UUID(int=1),
        "on": np.datetime64("2024-01-02", "ns"),
        "v": np.ones(1),
    }
    [(_, row)] = Source(iter([record]))
    assert row == {"1": 5, "id": str(uuid.UUID(int=1)), "on": dt.datetime(2024, 1, 2), "v": [1.0]}
    assert type(row["1"]) is int
    assert type(record[1]) is np.int64


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ({"a": 1}, "not dict"),
        (None, "not NoneType"),
        ([{"a": 1}, "text"], "row 2: a record must be a mapping"),
        ([{1: 1, "1": 2}], "same text"),
        ([{"a": object()}], "no text form"),
        ([{"a": ["x" * MAX_RECORD_SIZE]}], "row 1: .*limit"),
        (csv.DictReader(["a", "1,2"]), "too many cells"),
    ],
)
def test_bad_mappings_are_refused(records, cause):
    with pytest.raises(InputError, match=cause):
        list(Source(records))


def test_nanoseconds_survive_parquet(tmp_path):
    pq.write_table(pa.table({"at": pa.array([1], pa.timestamp("ns"))}), tmp_path / "in.parquet")
    [(_, row)] = Source(tmp_path / "in.parquet")
    Output(tmp_path / "out.parquet", source=[]).write(["at"], [row])
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == [{"at": "1970-01-01T00:00:00.000000001"}]


def test_xlsx_finds_the_sheet_and_the_header_and_keeps_cells(tmp_path):
    book = openpyxl.Workbook()
    book.create_sheet("Notes").append(["Read me first"])
    hidden = book.create_sheet("Old")
    hidden.append(["Zip", "N"])
    hidden.sheet_state = "hidden"
    sheet = book.create_sheet("Data")
    for row in ([], [], [None, "Accounts"], [], [None, "Zip ", "N", 2024, "Ok", "On", "Bad"], []):
        sheet.append(row)
    sheet.append([None, "00501", 5, 1.5, True, dt.date(2024, 1, 2), "#N/A"])
    book.save(tmp_path / "in.xlsx")
    prompt = Prompt("{zip} {N} {2024} {Ok} {On} {Bad}")
    source = Source(tmp_path / "in.xlsx", fields=prompt.fields)
    [(where, row)] = source
    assert prompt.render(row) == "00501 5 1.5 TRUE 2024-01-02 #N/A"
    assert source.describe(where) == "row 7 of in.xlsx"
    assert source.columns == ["Zip", "N", "2024", "Ok", "On", "Bad"]


def test_rows_that_know_their_columns_are_records():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        assert list(Source(database.execute("select 1 as a, 'x' as b"))) == [(1, {"a": 1, "b": "x"})]
        with pytest.raises(InputError, match="duplicate column name 'id'"):
            list(Source(database.execute("select 1 as id, 2 as id")))
    assert list(Source([collections.namedtuple("Firm", "a")(1)])) == [(1, {"a": 1})]


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n"])
@pytest.mark.parametrize("name", ["in.xlsx", "in.parquet"])
def test_a_damaged_file_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*damaged"):
        list(Source(tmp_path / name))


@pytest.mark.parametrize(
    ("extra", "modules"),
    [("xlsx", ["python_calamine", "xlsxwriter"]), ("parquet", ["pyarrow", "pyarrow.parquet"])],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, extra, modules):
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / f"in.{extra}").touch()
    with pytest.raises(InputError, match=rf"pip install .*\[{extra}\]"):
        list(Source(tmp_path / f"in.{extra}"))
    with pytest.raises(InputError, match=rf"pip install .*\[{extra}\]"):
        Output(tmp_path / f"out.{extra}", source=[])


def test_a_signed_url_is_read_and_its_signature_stays_out_of_errors(tmp_path):
    (tmp_path / "in.csv").write_text("a\n1\n")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        base = f"http://127.0.0.1:{server.server_port}"
        try:
            assert list(Source(f"{base}/in.csv?signature=secret")) == [(2, {"a": "1"})]
            with pytest.raises(InputError, match=r"gone\.csv") as caught:
                list(Source(f"{base}/gone.csv?signature=secret"))
            with pytest.raises(InputError, match="only be read"):
                Output(f"{base}/out.csv", source=[])
        finally:
            server.shutdown()
    assert "secret" not in str(caught.value)


def test_csv_needs_no_heavy_library(tmp_path):
    script = """
import sys
from cargo_prefect.records import Output, Source
Output("out.csv", source=[]).write(["a"], [{"a": 1}])
list(Source("out.csv"))
print(sorted({"fsspec", "pyarrow", "pandas", "polars", "numpy", "prefect", "xlsxwriter"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
