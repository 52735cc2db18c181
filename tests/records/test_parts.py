"""Compressed files, and folders or patterns of parts."""

import bz2
import gzip
import lzma
from types import SimpleNamespace

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import Output, Source, limits
from cargo_prefect.tasks.bridge import _is_worth_retrying


@pytest.fixture(params=["local", "remote"])
def folder(request, tmp_path):
    """Makes a folder with these files, and gives its address."""
    address = str(tmp_path / "in [1]") if request.param == "local" else f"memory://{tmp_path.name}/in"

    def make(files):
        for name, content in files.items():
            fs, path = fsspec.core.url_to_fs(f"{address}/{name}")
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            fs.pipe_file(path, content)
        return address

    return make


def cells(location, column="A"):
    return [row[column] for _, row in Source(location, fields=[column])]


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_file_is_read_and_a_cut_one_refused(folder, suffix, module):
    packed = module.compress(b'{"A": 1}\n{"A": 2}\n')
    address = folder({f"whole.jsonl.{suffix}": packed, f"cut.jsonl.{suffix}": packed[:-6]})
    assert cells(f"{address}/whole.jsonl.{suffix}") == [1, 2]
    with pytest.raises(InputError, match="cut short"):
        cells(f"{address}/cut.jsonl.{suffix}")


def test_a_compressed_file_may_not_grow_without_end(folder, monkeypatch):
    monkeypatch.setattr(limits, "STREAMED_BYTES", 1_000_000)
    with pytest.raises(InputError, match="unpacks to over 1 MB"):
        cells(folder({"in.csv.gz": gzip.compress(b"\n" * 3_000_000)}))


@pytest.mark.parametrize("ending", ["", "/", "/*", "/part-*"])
def test_parts_are_read_in_order_each_with_its_own_header(folder, ending):
    parts = {"part-10.csv": b"B,A\nx,3\n", "part-2.csv.gz": gzip.compress(b"A\n1\n2\n"), "part-3.csv": b""}
    source = Source(
        folder(parts | {"_SUCCESS": b"", ".part.crc": b"?", "old/part-1.csv": b"A\n0\n"}) + ending
    )
    found = [(source.describe(where), row["A"]) for where, row in list(source)]
    assert found == [
        ("line 2 of part-2.csv.gz", "1"),
        ("line 3 of part-2.csv.gz", "2"),
        ("line 2 of part-10.csv", "3"),
    ]
    assert source.columns == ["A", "B"]


def test_the_folders_of_a_partitioned_export_are_columns(tmp_path):
    table = pa.table({"Firm": ["Ash", "Elm"], "Town": ["St Ives", None]})
    pq.write_to_dataset(table, tmp_path / "out.parquet", partition_cols=["Town"])
    source = Source(tmp_path / "out.parquet", fields=["town"])
    assert ([row for _, row in source], source.columns) == (table.to_pylist(), ["Firm", "Town"])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"_SUCCESS": b""}, "no files"),
        ({"a.csv": b"A\n1\n", "manifest.json": b"[]"}, r"several kinds \(.csv, .json\)"),
        ({"a.csv": b"A\n1\n", "b.csv": b"2\n3\n"}, "b.csv: .*needs a header"),
        ({"a.parquet": b"", "_delta_log/0.json": b""}, "deleted rows"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(folder, files, cause):
    with pytest.raises(InputError, match=cause):
        list(Source(folder(files)))


@pytest.mark.parametrize("ending", ["", "/**/*.csv*"])
@pytest.mark.parametrize(
    ("name", "content"), [("b.csv", b""), ("b.csv.gz", gzip.compress(b""))], ids=["csv", "gz"]
)
def test_an_empty_part_is_refused_unless_its_export_is_marked_complete(folder, ending, name, content):
    address = folder({"k=1/a.csv": b"A\n1\n", f"k=2/{name}": content}) + ending
    with pytest.raises(InputError, match=f"{name}: .*empty"):
        cells(address)
    folder({"_SUCCESS": b""})
    assert cells(address) == ["1"]


def test_a_pattern_skips_work_folders_unless_it_names_them(folder):
    files = {"a.csv": b"A\n1\n", "_k=1/b.csv": b"A\n2\n", "_temporary/0/c.csv": b"A\n3\n"}
    address = folder(files | {".staging/d.csv": b"A\n4\n"})
    assert sorted(cells(f"{address}/**/*.csv")) == ["1", "2"]
    assert cells(f"{address}/**/_temporary/*/*.csv") == cells(f"{address}/_temporary/*/*.csv") == ["3"]
    Output(f"{address}/_temporary/out.csv", source=f"{address}/**/*.csv")


@pytest.mark.parametrize("ending", ["/**/*.csv", "/t/*/*.csv", "/t/k=1/*.csv", "/t/k=1"])
def test_a_table_with_a_log_is_refused_however_its_files_are_named(folder, ending):
    with pytest.raises(InputError, match="deleted rows"):
        cells(folder({"t/k=1/a.csv": b"A\n1\n", "t/_delta_log/0.json": b"{}"}) + ending)


@pytest.mark.parametrize("ending", ["", "/*.csv"])
def test_files_that_have_not_arrived_are_worth_a_retry(folder, ending):
    with pytest.raises(InputError, match="no files") as caught:
        cells(folder({"_started": b""}) + ending)
    assert _is_worth_retrying(None, None, SimpleNamespace(data=caught.value))


def test_the_output_may_not_become_a_part_of_the_input(folder):
    address = folder({"part-1.csv": b"A\n1\n"})
    for source in (address, f"{address}/", f"{address}/*.csv", f"{address}/**/*.csv"):
        with pytest.raises(InputError, match="part of the input"):
            Output(f"{address}/out.csv", source=source)
    Output(f"{address}/out.csv", source=f"{address}/part-*.csv")
