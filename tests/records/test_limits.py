"""Large and hostile inputs take little memory, or are refused."""

import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cargo_prefect.api.errors import InputError
from cargo_prefect.batch.intake import read_input
from cargo_prefect.batch.rows import Repeatable
from cargo_prefect.batch.selection import Selection
from cargo_prefect.records import Output, Prompt, Source, limits, read_parquet


@pytest.mark.parametrize("template", ["{n}", "{n} {text}"])
@pytest.mark.parametrize("nested", [False, True])
def test_large_rows_are_never_all_in_memory(tmp_path, template, nested):
    prompt = Prompt(template)
    texts = (f"{n:5}" * 100_000 for n in range(200))
    source = Source({"n": n, "text": [text] if nested else text} for n, text in enumerate(texts))
    tracemalloc.start()
    try:
        intake = read_input(source, prompt, Selection(prompt, None, []), "", None)
        assert sum(len(keys) for keys, _ in intake.shuffled) == 200
        Output(tmp_path / "out.parquet", source=[]).write(["n", "text"], Repeatable(intake.all_rows))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 80_000_000  # The rows come to 100 MB.


@pytest.mark.parametrize("wrap", [str, lambda text: [text], lambda text: {"k": text}])
def test_a_text_that_parquet_stores_once_is_unpacked_a_few_rows_at_a_time(tmp_path, monkeypatch, wrap):
    monkeypatch.setattr(read_parquet, "BATCH_BYTES", 500_000)
    pq.write_table(pa.table({"A": [wrap("short")] + [wrap("x" * 50_000)] * 400}), tmp_path / "in.parquet")
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in Source(tmp_path / "in.parquet")]
    assert len(held) == 401
    assert max(held) < 5_000_000


@pytest.mark.parametrize(
    "column",
    [["x" * 3_000_000], ["x" * 10_000] * 1000, [0] * 500_000, [[None] * 500_000]],
    ids=["a huge cell", "a repeated cell", "endless rows", "an endless list"],
)
def test_a_small_parquet_file_that_unpacks_to_a_huge_one_is_refused(tmp_path, monkeypatch, column):
    monkeypatch.setattr(limits, "HELD_BYTES", 1_000_000)
    monkeypatch.setattr(limits, "STREAMED_BYTES", 2_000_000)
    pq.write_table(pa.table({"A": column}), tmp_path / "in.parquet", compression="zstd")
    with pytest.raises(InputError, match="unpacks to over"):
        list(Source(tmp_path / "in.parquet"))


def test_records_may_be_wide_but_may_not_each_bring_new_columns(tmp_path):
    records = [{"A": 1, f"key {n}": 1} for n in range(3000)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "in.csv").write_text(",".join(map(str, range(20_000))))
    for source in (records, tmp_path / "in.jsonl", tmp_path / "in.csv"):
        with pytest.raises(InputError, match="over the limit of"):
            list(Source(source))
    assert len(list(Source([dict.fromkeys(range(5000))] * 2))) == 2
