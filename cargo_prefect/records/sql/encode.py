"""Turning result rows into pages of staging rows."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from cargo_prefect.api.errors import InputError
from cargo_prefect.records.sink import Rows
from cargo_prefect.records.sql.converters import UnfitError
from cargo_prefect.records.sql.plan import Plan

Page = list[dict[str, Any]]

_PAGE_ROWS = 5000
_PAGE_CHARACTERS = 2_000_000
_ABSENT: Any = object()


class Encoder:
    """Converts rows, and counts the values that their columns cannot hold.

    A staging row has its position in the input as `n`, its key as `k0`, `k1`, … and its values as `v0`,
    `v1`, …. `keep0` is set if the table's value must stay as it is. A name that a row lacks is NULL.
    """

    def __init__(self, plan: Plan, action: str) -> None:
        self._plan, self._action = plan, action
        self.unfit: Counter[tuple[str, str]] = Counter()
        """How many values were left out, by table column and cause."""

    def pages(self, rows: Rows, *, inputs_only: bool = False, shows_table: bool = False) -> Iterator[Page]:
        """Yield the rows.

        Args:
            inputs_only: Whether to pass over the result columns.
            shows_table: Whether a row also has the table's cells, as they were read.
        """
        key = [(f"k{at}", each.source.name, each.converter.convert) for at, each in enumerate(self._plan.key)]
        values = [
            (f"v{at}", f"keep{at}", each.source.name, each.converter.convert, each)
            for at, each in enumerate(self._plan.values)
            if not inputs_only or each.source.schema is None
        ]
        page: Page = []
        size = 0
        for number, row in enumerate(rows, 1):
            staged: dict[str, Any] = {"n": number}
            for name, source, convert in key:
                if (value := row.get(source)) is None or value == "":
                    raise self._bad_key(number, source, "empty")
                try:
                    staged[name] = convert(value)
                except UnfitError as error:
                    raise self._bad_key(number, source, str(error)) from None
            for name, keep, source, convert, target in values:
                value = row.get(source, _ABSENT)
                was = row.get(target.name, _ABSENT) if shows_table and target.name != source else _ABSENT
                # With nothing new to say of a cell, leave it: someone may have edited it since it was read.
                if value is _ABSENT or (type(was) is type(value) and was == value):
                    staged[keep] = 1
                elif value is not None:
                    try:
                        staged[name] = value = convert(value)
                    except UnfitError as error:
                        staged[keep] = 1
                        self.unfit[target.name, str(error)] += 1
                    if type(value) is str:
                        size += len(value)
                    elif type(value) in (dict, list):
                        size += len(repr(value))
                elif not target.is_nullable:
                    staged[keep] = 1
                    self.unfit[target.name, "null, and the column is NOT NULL"] += 1
            page.append(staged)
            if len(page) == _PAGE_ROWS or size > _PAGE_CHARACTERS:
                yield page
                page, size = [], 0
        if page:
            yield page

    def _bad_key(self, number: int, column: str, cause: str) -> InputError:
        return InputError(
            f"Cannot {self._action}: the key {column!r} of row {number:,} is {cause}. "
            "Correct that row, or choose another `key`."
        )
