"""Reads Parquet, in batches of about the same size in memory whatever its rows hold."""

import os
from collections.abc import Iterator
from typing import Any

lazy from pyarrow import compute

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import limits
from cargo_prefect.records.read_objects import BATCH_BYTES, BATCH_ROWS, arrow_rows, read_tuples
from cargo_prefect.records.reader import Numbered, Reading
from cargo_prefect.records.storage import import_extra

_VALUE_BYTES = 8


def read_parquet(path: str, reading: Reading) -> Numbered:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    with open(path, "rb") as stream:
        try:
            options = {"buffer_size": 1 << 20, "pre_buffer": False}
            file = parquet.ParquetFile(stream, **options)
            texts = [column.path for column in file.schema if column.physical_type == "BYTE_ARRAY"]
            encoded = parquet.ParquetFile(stream, metadata=file.metadata, read_dictionary=texts, **options)
            batches = _batches(arrow, file, encoded, os.path.getsize(path), reading.name)
            yield from read_tuples(file.schema_arrow.names, arrow_rows(arrow, batches), reading)
        except arrow.ArrowException, OSError, UnicodeError:
            raise InputError(f"Cannot read {reading.name}: it is empty, damaged, or not Parquet.") from None


def _batches(arrow: Any, file: Any, encoded: Any, size: int, name: str) -> Iterator[Any]:
    """The file's batches. `encoded` is the same file, read with its repeated texts left in dictionaries."""
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    stored = [_stored_bytes(group, name) for group in groups]
    limits.check_unpacked(name, size, sum(stored), limits.STREAMED_BYTES)
    unpacked = 0
    for number, group in enumerate(groups):
        if not group.num_rows:
            continue
        first = next(encoded.iter_batches(1, [number], use_threads=False))
        # A text that is stored once may be in every row.
        row_bytes = stored[number] // group.num_rows + sum(_longest(arrow, each) for each in first.columns)
        rows = max(1, min(BATCH_ROWS, BATCH_BYTES // (row_bytes + 1)))
        for batch in file.iter_batches(rows, [number], use_threads=False):
            unpacked += batch.get_total_buffer_size()
            limits.check_unpacked(name, size, unpacked, limits.STREAMED_BYTES)
            yield batch


def _stored_bytes(group: Any, name: str) -> int:
    """About what a row group takes in memory, with each repeated text counted once."""
    total = 0
    for chunk in map(group.column, range(group.num_columns)):
        # A column's page, and a row's list, are unpacked in one piece.
        at_once = chunk.total_uncompressed_size + _VALUE_BYTES * max(0, chunk.num_values - group.num_rows)
        limits.check_unpacked(name, chunk.total_compressed_size, at_once, limits.HELD_BYTES)
        total += max(chunk.total_uncompressed_size, _VALUE_BYTES * chunk.num_values)
    return total


def _longest(arrow: Any, column: Any) -> int:
    """The bytes of the longest text in each of a column's dictionaries."""
    if isinstance(column, arrow.DictionaryArray):
        is_text = column.dictionary.type in (arrow.string(), arrow.binary(), arrow.large_string())
        return int(is_text and (compute.max(compute.binary_length(column.dictionary)).as_py() or 0))
    if isinstance(column, arrow.StructArray):
        return sum(_longest(arrow, each) for each in column.flatten())
    return _longest(arrow, column.values) if hasattr(column, "values") else 0
