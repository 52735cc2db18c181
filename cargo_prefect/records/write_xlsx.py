"""Writes an Excel workbook, one row at a time."""

import math
import tempfile
from datetime import date, datetime
from decimal import Decimal
from functools import cache
from typing import Any

lazy from xlsxwriter.utility import xl_rowcol_to_cell

from cargo_prefect.api.errors import InputError
from cargo_prefect.records.cells import as_text, encodable, tolerant
from cargo_prefect.records.sheet_cells import Formatted
from cargo_prefect.records.sink import Rows
from cargo_prefect.records.storage import import_extra

MAX_ROWS = 1_048_575  # Below the header.
MAX_COLUMNS = 16_384
SHEET = "Results"
OVERFLOW_HEADER = ["Cell", "Rest of its text"]
_MAX_CELL = 32_767  # In UTF-16 units, of which a character takes up to two.
_PART = 16_000
_MAX_DIGITS = 15
_CONTINUED = " [continued on the Overflow sheet]"


def write_xlsx(path: str, columns: list[str], rows: Rows) -> None:
    xlsxwriter = import_extra("xlsxwriter", "xlsx")
    with tempfile.TemporaryDirectory() as scratch:
        options = {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}
        with open(path, "wb") as file, xlsxwriter.Workbook(file, options) as book:
            sheet = _Sheet(book)
            for position, name in enumerate(columns):
                sheet.write(0, position, name)
            for number, row in enumerate(rows, 1):
                if number > MAX_ROWS or len(columns) > MAX_COLUMNS:  # XlsxWriter would drop the rest.
                    raise InputError("The result is too large for an xlsx sheet. Write another format.")
                for position, cell in enumerate(map(row.get, columns)):
                    if cell is not None:
                        sheet.write(number, position, cell)


class _Sheet:
    def __init__(self, book: Any) -> None:
        self._book = book
        self._sheet = book.add_worksheet(SHEET)
        self._sheet.freeze_panes(1, 0)
        self._style = cache(lambda code: book.add_format({"num_format": code}))
        self._wide: set[int] = set()
        self._overflow: Any = None
        self._overflow_row = 0

    def write(self, row: int, column: int, cell: Any) -> None:
        """What Excel cannot hold exactly is written as text."""
        if isinstance(cell, Formatted):
            self._sheet.write_number(row, column, cell.stored, self._style(cell.code))
            self._widen(column)
            return
        if type(cell) is not str:
            cell = cell if type(cell) in (dict, list) else tolerant(cell)
            if type(cell) is bool:
                self._sheet.write_boolean(row, column, cell)
                return
            if _is_excel_number(cell):
                self._sheet.write_number(row, column, cell)
                return
            if _is_excel_date(cell):
                style = self._style("yyyy-mm-dd hh:mm:ss" if isinstance(cell, datetime) else "yyyy-mm-dd")
                self._sheet.write_datetime(row, column, cell, style)
                self._widen(column)
                return
            cell = as_text(cell)
        text = encodable(cell)
        if len(text) > _PART and len(text.encode("utf-16-le")) > 2 * _MAX_CELL:
            self._spill(row, column, text)
            text = text[:_PART] + _CONTINUED
        if text:
            self._sheet.write_string(row, column, text)

    def _widen(self, column: int) -> None:
        if column not in self._wide:  # Excel shows ### for a date or a number that does not fit.
            self._wide.add(column)
            self._sheet.set_column(column, column, 19)

    def _spill(self, row: int, column: int, text: str) -> None:
        """One row of the Overflow sheet: the cell's address, then the rest of its text."""
        if self._overflow is None or self._overflow_row == MAX_ROWS:
            self._overflow = self._book.add_worksheet(None if self._overflow else "Overflow")
            self._overflow.write_row(0, 0, OVERFLOW_HEADER)
            self._overflow_row = 0
        self._overflow_row += 1
        self._overflow.write_string(self._overflow_row, 0, xl_rowcol_to_cell(row, column))
        for position, start in enumerate(range(_PART, len(text), _PART), 1):
            self._overflow.write_string(self._overflow_row, position, text[start : start + _PART])


def _is_excel_number(cell: Any) -> bool:
    if type(cell) is Decimal:
        return cell.is_finite() and len(cell.as_tuple().digits) <= _MAX_DIGITS and abs(cell.adjusted()) < 300
    if type(cell) is float:
        return math.isfinite(cell) and abs(cell) < 1e308
    return type(cell) is int and abs(cell) < 10**_MAX_DIGITS


def _is_excel_date(cell: Any) -> bool:
    if type(cell) is datetime:
        return cell.year > 1900 and cell.tzinfo is None and cell.microsecond == 0
    return type(cell) is date and cell.year > 1900
