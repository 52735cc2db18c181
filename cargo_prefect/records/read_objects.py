"""Reads what already has types: mappings, pandas and Polars frames, and Arrow streams."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import names
from cargo_prefect.records.cells import MAX_RECORD_SIZE, TOO_LARGE, Row, as_json, as_text, plain
from cargo_prefect.records.reader import Numbered, Reading
from cargo_prefect.records.storage import import_extra

BATCH_ROWS, BATCH_BYTES = 1000, 16_000_000


def read_mappings(records: Iterable[Any], reading: Reading) -> Numbered:
    for number, record in enumerate(records, 1):
        if type(record) is not dict and not isinstance(record, Mapping):
            record = _as_mapping(record, number, reading)
        if None in record:  # Where csv.DictReader puts a row's extra cells.
            raise reading.error(number, "a key is None, as when a row has too many cells")
        row = {key if type(key) is str else as_text(key): cell for key, cell in record.items()}
        if len(row) < len(record):
            raise reading.error(number, "two keys have the same text")
        reading.add_columns(row, number)
        yield number, _normalise(row, number, reading)


def _as_mapping(record: Any, number: int, reading: Reading) -> Mapping[Any, Any]:
    """A row that knows its columns' names: sqlite3's, SQLAlchemy's, or a named tuple."""
    if hasattr(type(record), "_fields"):
        keys, cells = list(record._fields), list(record)
    elif hasattr(type(record), "keys"):
        keys = list(record.keys())
        cells = list(record) if isinstance(record, Sequence) else [record[key] for key in keys]
    else:
        raise reading.error(number, f"a record must be a mapping, not {type(record).__name__}")
    names.refuse_duplicates(map(as_text, keys), reading.describe(number))
    return dict(zip(keys, cells, strict=True))


def is_frame(records: object) -> bool:
    return any(hasattr(type(records), method) for method in ("itertuples", "collect_schema"))


def read_frame(frame: Any, reading: Reading) -> Numbered:
    if hasattr(type(frame), "itertuples"):
        if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
            frame = frame.reset_index(level=named)
        columns = [_pandas_cells(column) for _, column in frame.items()]
        return read_tuples(frame.columns, zip(*columns, strict=True), reading)
    frame = frame.lazy().collect()
    narrow = [column.cast(str).cast(float) for column in frame if str(column.dtype) == "Float32"]
    return read_tuples(frame.columns, frame.with_columns(narrow).iter_rows(), reading)


def _pandas_cells(column: Any) -> Iterable[Any]:
    if str(column.dtype) == "float64" and column.hasnans:
        # One missing value makes pandas hold integers as floats, which would change every prompt.
        present = column.dropna()
        if ((present % 1 == 0) & (present.abs() <= 2**53)).all():
            column = column.astype("Int64")
    return column.to_numpy() if str(column.dtype) == "float32" else column  # type: ignore[no-any-return]


def is_arrow(records: object) -> bool:
    """Whether to read the object as an Arrow stream. Frames are streams too, but need no pyarrow."""
    return hasattr(type(records), "__arrow_c_stream__") and not is_frame(records)


def read_arrow(records: Any, reading: Reading) -> Numbered:
    arrow = import_extra("pyarrow", "parquet", "An Arrow stream")
    try:
        with arrow.RecordBatchReader.from_stream(records) as batches:
            yield from read_tuples(batches.schema.names, arrow_rows(arrow, batches), reading)
    except InputError:
        raise
    except Exception as error:  # Each producer has its own errors, and they can quote a record.
        raise InputError(
            f"Cannot read the {type(records).__name__} as an Arrow stream of rows ({type(error).__name__}). "
            "Read it with pyarrow.table() to see why."
        ) from None


def arrow_rows(arrow: Any, batches: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    def cells(column: Any) -> Any:
        if column.type == arrow.float32():  # Widening would turn 0.1 into 0.10000000149.
            column = column.cast(arrow.string()).cast(arrow.float64())
        elif arrow.types.is_timestamp(column.type) and column.type.unit == "ns":
            with suppress(arrow.ArrowInvalid):
                column = column.cast(arrow.timestamp("us", column.type.tz))
        try:
            return column.to_pylist()
        except ValueError, OverflowError:  # Finer or later than Python's dates and times go.
            return column.cast(arrow.string()).to_pylist()

    for batch in batches:
        step = max(1, min(BATCH_ROWS, BATCH_BYTES * batch.num_rows // (batch.nbytes + 1)))
        for start in range(0, batch.num_rows, step):
            yield from zip(*map(cells, batch.slice(start, step).columns), strict=True)


def read_tuples(header: Iterable[Any], rows: Iterable[Iterable[Any]], reading: Reading) -> Numbered:
    """Yield rows whose cells are in the order of the header."""
    source = reading.name or "the frame"
    keys = reading.columns = [as_text(name) or f"column_{at}" for at, name in enumerate(header, 1)]
    names.refuse_duplicates(keys, source)
    if keys:
        names.require(reading.fields, keys, source)
    for number, cells in enumerate(rows, 1):
        yield number, _normalise(dict(zip(keys, cells, strict=True)), number, reading)


def _normalise(row: Row, number: int, reading: Reading) -> Row:
    size = 0
    for key, cell in row.items():
        if type(cell) is not str:
            try:
                cell = row[key] = plain(cell)
            except InputError as error:
                raise reading.error(number, f"{error} (column {key!r})") from None
            if type(cell) in (dict, list):
                cell = as_json(cell)
            elif type(cell) not in (str, bytes):
                continue
        size += len(cell)
    if size > MAX_RECORD_SIZE:
        raise reading.error(number, TOO_LARGE)
    return row
