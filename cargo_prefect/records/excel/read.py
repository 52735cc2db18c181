"""Reads one sheet of an Excel workbook."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property
from itertools import chain, repeat
from typing import Any
from xml.etree.ElementTree import ParseError

from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.records import grid, names, write_xlsx
from cargo_prefect.records.cells import MAX_RECORD_SIZE, TOO_LARGE
from cargo_prefect.records.excel import links, merged
from cargo_prefect.records.excel.details import Details, Link, address_of, cell_name
from cargo_prefect.records.excel.xls import XlsFile
from cargo_prefect.records.excel.xlsx import XlsxFile
from cargo_prefect.records.reader import Numbered, Reading, SeveralSheetsError
from cargo_prefect.records.sheet_cells import Unusable, formatted
from cargo_prefect.records.storage import import_extra

_READY = frozenset({str, date, datetime})
_DAMAGED = (zipfile.BadZipFile, zlib.error, EOFError, ParseError, LookupError, ValueError, RuntimeError)


def read_excel(path: str, reading: Reading) -> Numbered:
    calamine = import_extra("python_calamine", "xlsx")
    for module in ("xlfmt", "xlrd", "xlsxwriter"):
        import_extra(module, "xlsx")
    reading.is_from_excel = True
    try:
        with ExitStack() as stack:
            file = stack.enter_context(open(path, "rb"))
            source: XlsxFile | XlsFile
            if file.peek(2).startswith(b"PK"):  # Exports often have the other format's extension.
                source = XlsxFile(stack.enter_context(zipfile.ZipFile(path)), path, reading.name)
            else:
                source = XlsFile(path, reading.name)
            book = stack.enter_context(calamine.CalamineWorkbook.from_filelike(file))
            titles = _candidates(calamine, book, reading)
            sheet = _choose((_load(book, source, name, reading) for name in titles), reading)
    except InputError:
        raise
    except (calamine.CalamineError, *_DAMAGED):
        raise InputError(
            f"Cannot read {reading.name}: it is empty, damaged, protected by a password, "
            "or not an Excel workbook."
        ) from None
    if sheet is not None:
        yield from grid.records(sheet.rows(), reading)


@dataclass
class _Sheet:
    values: Any
    """Calamine's sheet."""
    details: Details
    reading: Reading

    def rows(self) -> grid.Rows:
        """The rows as they look, without the blank columns on their left, which a position does not count."""
        rows, details = self._cells(), self.details
        if details.merged:
            rows = merged.fill_down(rows, details.merged)
            rows = merged.join_header(rows, details.merged, self.reading.fields)
        if self._linked:
            rows = links.with_addresses(rows, self._linked, self.reading)
        left = min([self.values.start[1], *details.uncalculated]) if self.values.height else 0
        return ((number, cells[left:]) for number, cells in rows) if left else rows

    @cached_property
    def _linked(self) -> links.Linked:
        is_wanted = self.details.links and self.reading.links != "text"
        return links.hidden_links(self._cells(), self.details.links) if is_wanted else {}

    def _cells(self) -> grid.Rows:
        """The rows, from column A, so that a cell's position is its column."""
        formats, uncalculated = list(self.details.formats.items()), list(self.details.uncalculated.items())
        left = [""] * self.values.start[1] if self.values.height else []
        width = 1 + max([*self.details.formats, *self.details.uncalculated], default=0)
        right = [""] * (width - len(left) - self.values.width)
        last = max((max(rows) for _, rows in uncalculated), default=-1)
        below = repeat([""] * self.values.width, last - self.values.end[0]) if self.values.height else ()
        stored = self.values.iter_rows(preserve_errors=True) if self.values.height else ()
        for row, values in enumerate(chain(stored, below)):
            if sum([len(cell) for cell in values if type(cell) is str]) > MAX_RECORD_SIZE:
                raise self.reading.error(row + 1, TOO_LARGE)
            cells: grid.Cells = left + [cell if type(cell) in _READY else _as_typed(cell) for cell in values]
            cells += right
            for column, codes in formats:
                if type(cell := cells[column]) in (int, float) and (code := codes.get(row)):
                    cells[column] = formatted(cell, code)
            for column, rows in uncalculated:
                if row in rows:
                    cells[column] = Unusable(
                        "",
                        f"The formula in cell {cell_name(row, column)} has no saved result. "
                        "Open the workbook in Excel and save it, or write values in place of formulas.",
                    )
            yield row + 1, cells


def _as_typed(cell: Any) -> Any:
    if type(cell) is float:  # Excel has no other kind of number.
        return int(cell) if cell.is_integer() and abs(cell) < 1e16 else cell
    if type(cell) is bool:
        return "TRUE" if cell else "FALSE"
    return getattr(cell, "value", cell)  # An error, such as #N/A.


def _candidates(calamine: Any, book: Any, reading: Reading) -> list[str]:
    """The sheet that was asked for, or else the visible ones."""
    sheets = [each for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
    if reading.sheet is None:
        return [each.name for each in sheets if each.visible == calamine.SheetVisibleEnum.Visible]
    present = [each.name for each in sheets]
    if not (found := [reading.sheet] if reading.sheet in present else names.alike(reading.sheet, present)):
        raise InputError(
            f"{reading.name} has no sheet {reading.sheet!r}.{near_matches(reading.sheet, present)}"
        )
    return found


def _load(book: Any, source: XlsxFile | XlsFile, name: str, reading: Reading) -> _Sheet:
    details = source.details(name, f"sheet {name!r} of {reading.name}")
    values = book.get_sheet_by_name(
        name, load_merged_cells=details.has_merged, load_hyperlinks=details.has_hyperlinks
    )
    details.merged = values.merged_cell_ranges if details.has_merged else []
    for link in values.hyperlinks if details.has_hyperlinks else ():
        details.links.append((link.range, Link(address_of(link.target, link.location))))
    return _Sheet(values, details, reading)


def _choose(sheets: Iterator[_Sheet], reading: Reading) -> _Sheet | None:
    """The one sheet with records under the prompt's fields, or else the closest, for an error to describe."""
    best, best_score, rivals = None, (-1, False), []
    for sheet in sheets:
        sample = [grid.labels(cells) for _, cells in grid.first_rows(sheet.rows())]
        found = grid.find_header(sample, reading.fields)
        if found is None or sample[found][:2] == write_xlsx.OVERFLOW_HEADER:
            continue
        score = grid.matched(reading.fields, sample[found]), any(map(any, sample[found + 1 :]))
        if score == (len(reading.fields), True):
            rivals.append(sheet.values.name)
        if score > best_score:
            best, best_score = sheet, score
    if len(rivals) > 1:
        raise SeveralSheetsError(
            f"Cannot read {reading.name}: the sheets {', '.join(map(repr, rivals))} could each be the one "
            "that is meant. Set `sheet` to its name.",
            rivals,
        )
    return best
