"""Reads one sheet of an Excel workbook."""

from collections.abc import Iterator
from typing import Any

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import grid
from cargo_prefect.records.cells import MAX_RECORD_SIZE, TOO_LARGE
from cargo_prefect.records.reader import Numbered, Reading
from cargo_prefect.records.storage import import_extra


def read_xlsx(path: str, reading: Reading) -> Numbered:
    calamine = import_extra("python_calamine", "xlsx")
    try:
        with open(path, "rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            sheets = (
                book.get_sheet_by_name(about.name, load_merged_cells=False)
                for about in book.sheets_metadata
                if about.typ == calamine.SheetTypeEnum.WorkSheet
                and (
                    about.name == reading.sheet
                    if reading.sheet
                    else about.visible == calamine.SheetVisibleEnum.Visible
                )
            )
            sheet = _choose(sheets, reading)
    except calamine.CalamineError as error:
        if "Cell limit" in str(error):
            raise InputError(
                f"Cannot read {reading.name}: a sheet spans too many cells. "
                "Look for a stray one far from the table."
            ) from None
        raise InputError(
            f"Cannot read {reading.name}: it is empty, damaged, protected by a password, "
            "or not an Excel workbook."
        ) from None
    if sheet is not None:
        yield from grid.records(_rows(sheet, reading), reading)


def _choose(sheets: Iterator[Any], reading: Reading) -> Any:
    """The first sheet with all of the prompt's fields, or else the closest, for the error to describe."""
    best, best_score = None, -1
    for sheet in sheets:
        sample = [grid.labels(cells) for _, cells in grid.first_rows(_rows(sheet, reading))]
        if (found := grid.find_header(sample, reading.fields)) is None:
            continue
        if (score := grid.matched(reading.fields, sample[found])) == len(reading.fields):
            return sheet
        if score > best_score:
            best, best_score = sheet, score
    return best


def _rows(sheet: Any, reading: Reading) -> Iterator[tuple[int, grid.Cells]]:
    if not sheet.height:
        return
    for number, cells in enumerate(sheet.iter_rows(preserve_errors=True), 1):
        if sum([len(cell) for cell in cells if type(cell) is str]) > MAX_RECORD_SIZE:
            raise reading.error(number, TOO_LARGE)
        yield number, [cell if type(cell) is str else _as_typed(cell) for cell in cells]


def _as_typed(cell: Any) -> Any:
    if type(cell) is float:  # Excel has no other kind of number.
        return int(cell) if cell.is_integer() and abs(cell) < 1e16 else cell
    if type(cell) is bool:
        return "TRUE" if cell else "FALSE"
    return getattr(cell, "value", cell)  # An error, such as #N/A.
