"""Writes Parquet in two passes: one to find a type that holds all of each column, and one to write."""

from collections.abc import Iterator
from datetime import date, datetime
from decimal import Decimal
from itertools import islice
from typing import Any

from cargo_prefect.records.cells import Number, as_text, encodable, tolerant
from cargo_prefect.records.storage import import_extra
from cargo_prefect.records.write_text import Rows

_BATCH_ROWS = 500
_GROUP_BYTES = 16 << 20
_READY = frozenset({str, int, bool, type(None), Number, dict, list, date, bytes})


def write_parquet(path: str, columns: list[str], rows: Rows) -> None:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    if iter(rows) is rows:
        rows = list(rows)
    surveys = [_Survey() for _ in columns]
    for batch in _batches(columns, rows):
        for survey, cells in zip(surveys, batch, strict=True):
            survey.add(cells)
    types = [survey.arrow_type(arrow) for survey in surveys]
    schema = arrow.schema(zip(map(encodable, columns), types, strict=True))

    def array(cells: list[Any], kind: Any) -> Any:
        if kind != arrow.string():
            return arrow.array(cells, kind)
        texts = [cell if cell is None or type(cell) is str else as_text(cell) for cell in cells]
        try:
            return arrow.array(texts, kind)
        except UnicodeEncodeError:
            return arrow.array([text and encodable(text) for text in texts], kind)

    with open(path, "wb") as file, parquet.ParquetWriter(file, schema) as writer:
        group, size = [], 0
        for batch in _batches(columns, rows):
            group.append(arrow.Table.from_arrays(list(map(array, batch, types)), schema=schema))
            size += group[-1].get_total_buffer_size()
            if size > _GROUP_BYTES:
                writer.write_table(arrow.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(arrow.concat_tables(group))


def _batches(columns: list[str], rows: Rows) -> Iterator[list[list[Any]]]:
    """A few rows at a time, turned into columns of plain values."""
    remaining = (tuple(map(row.get, columns)) for row in rows)
    while batch := list(islice(remaining, _BATCH_ROWS)):
        yield [
            list(cells)
            if _READY.issuperset(map(type, cells))
            else [cell if type(cell) in _READY else tolerant(cell) for cell in cells]
            for cells in zip(*batch, strict=True)
        ]


class _Survey:
    """What one column holds. A mix that no Parquet type holds exactly is written as text."""

    def __init__(self) -> None:
        self._kinds: set[type] = set()
        self._zoned: set[bool] = set()
        self._largest = self._whole_digits = self._scale = 0

    def add(self, cells: list[Any]) -> None:
        kinds = set(map(type, cells)) - {type(None)}
        self._kinds |= kinds
        if int in kinds:
            self._largest = max(self._largest, *[abs(cell) for cell in cells if type(cell) is int])
        if datetime in kinds:
            self._zoned |= {cell.utcoffset() is not None for cell in cells if type(cell) is datetime}
        if Decimal in kinds:
            for cell in cells:
                if type(cell) is not Decimal:
                    continue
                if isinstance(exponent := cell.as_tuple().exponent, int):
                    self._whole_digits = max(self._whole_digits, cell.adjusted() + 1)
                    self._scale = max(self._scale, -exponent)
                else:  # Infinity.
                    self._kinds.add(str)

    def arrow_type(self, arrow: Any) -> Any:
        kinds = self._kinds
        if kinds == {int} and self._largest < 2**63:
            return arrow.int64()
        if kinds in ({float}, {int, float}) and self._largest <= 2**53:
            return arrow.float64()
        if kinds == {Decimal} and self._whole_digits + self._scale <= 38:
            return arrow.decimal128(38, self._scale)
        if kinds == {datetime} and len(self._zoned) == 1:
            return arrow.timestamp("us", "UTC" if True in self._zoned else None)
        simple = {bool: arrow.bool_(), date: arrow.date32(), bytes: arrow.binary()}
        return next((found for kind, found in simple.items() if kinds == {kind}), arrow.string())
