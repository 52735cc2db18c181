"""Writes Parquet in two passes: one to find a type that holds all of each column, and one to write."""

from collections.abc import Iterator, Sequence
from datetime import date, datetime
from decimal import Decimal
from functools import cached_property
from itertools import accumulate
from typing import Any

from cargo_prefect.records.cells import Number, as_text, encodable, tolerant
from cargo_prefect.records.pages import in_pages, size_of
from cargo_prefect.records.sink import Column, Rows
from cargo_prefect.records.sql import schemas
from cargo_prefect.records.storage import import_extra

_BATCH_ROWS = 500
_GROUP_BYTES = 16 << 20
_KINDS = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
_READY = frozenset({str, int, bool, type(None), Number, dict, list, date, bytes})


def write_parquet(path: str, described: list[Column], rows: Rows) -> None:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    if iter(rows) is rows:
        rows = list(rows)
    columns, surveys = [each.name for each in described], [_Survey(each.schema) for each in described]
    for batch in _batches(columns, rows):
        for survey, cells in zip(surveys, batch, strict=True):
            survey.add(cells)
    types = [survey.arrow_type(arrow) for survey in surveys]
    schema = arrow.schema(zip(map(encodable, columns), types, strict=True))

    def array(cells: list[Any], kind: Any) -> Any:
        if isinstance(kind, arrow.ListType):
            lists = [cell if type(cell) is list else None for cell in cells]
            ends = arrow.array(accumulate((len(each or ()) for each in lists), initial=0), arrow.int32())
            items = array(_plain([item for each in lists for item in each or ()]), kind.value_type)
            return arrow.ListArray.from_arrays(
                ends, items, mask=arrow.array([each is None for each in lists])
            )
        if kind != arrow.string():
            return arrow.array([None if type(cell) is str else cell for cell in cells], kind)
        texts = [cell if cell is None or type(cell) is str else as_text(cell) for cell in cells]
        try:
            return arrow.array(texts, kind)
        except UnicodeEncodeError:
            return arrow.array([text and encodable(text) for text in texts], kind)

    with open(path, "wb") as file, parquet.ParquetWriter(file, schema) as writer:
        group, size = [], 0
        for batch in _batches(columns, rows):
            group.append(arrow.Table.from_arrays(list(map(array, batch, types, strict=True)), schema=schema))
            size += group[-1].get_total_buffer_size()
            if size > _GROUP_BYTES:
                writer.write_table(arrow.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(arrow.concat_tables(group))


def _batches(columns: list[str], rows: Rows) -> Iterator[list[list[Any]]]:
    """A few rows at a time, turned into columns of plain values."""
    remaining = (tuple(map(row.get, columns)) for row in rows)
    for batch in in_pages(remaining, size_of, _BATCH_ROWS):
        yield [_plain(cells) for cells in zip(*batch, strict=True)]


def _plain(cells: Sequence[Any]) -> list[Any]:
    if _READY.issuperset(map(type, cells)):
        return list(cells)
    return [cell if type(cell) in _READY else tolerant(cell) for cell in cells]


class _Survey:
    """What one column holds. A mix that no Parquet type holds exactly is written as text.

    Empty text, which is what a sheet's blank cell gives, is null in a column of any other type.
    """

    def __init__(self, schema: schemas.Schema | None = None) -> None:
        """A `schema` gives the column one type on every run, even one in which it has no values."""
        declared = schemas.json_types(schema) - {"null"} if schema else set()
        self._kinds: set[type] = {_KINDS[name] for name in declared if name in _KINDS}
        self._item_schema = next(iter(schemas.item_schemas(schema or {})), None)
        self._zoned: set[bool] = set()
        self._largest = self._whole_digits = self._scale = 0

    @cached_property
    def _items(self) -> _Survey:
        return _Survey(self._item_schema)

    def add(self, cells: list[Any]) -> None:
        kinds = set(map(type, cells)) - {type(None)}
        if str in kinds and str not in self._kinds and not any(type(cell) is str and cell for cell in cells):
            kinds.remove(str)
        self._kinds |= kinds
        if list in kinds:
            items = _plain([item for cell in cells if type(cell) is list for item in cell])
            self._items.add(items)
            self._items._kinds |= {str} if "" in items else set()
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

    @property
    def _is_uniform(self) -> bool:
        """Whether the values are scalars of one kind. A list of anything else is exact only as JSON."""
        return self._kinds.isdisjoint({dict, list}) and (
            len(self._kinds) < 2 or self._kinds <= {int, float, Number}
        )

    def arrow_type(self, arrow: Any) -> Any:
        kinds = self._kinds
        if kinds == {list} and self._items._is_uniform:
            return arrow.list_(self._items.arrow_type(arrow))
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
