"""Finds in an Excel 97-2003 file what calamine does not give: number formats and links."""

import io

from cargo_prefect.records import limits
from cargo_prefect.records.excel.details import Details, Link, address_of, changes_numbers
from cargo_prefect.records.storage import import_extra


class XlsFile:
    """An xls file that is safe to open. Making one refuses any other."""

    def __init__(self, path: str, name: str) -> None:
        self._xlrd = import_extra("xlrd", "xlsx")
        try:
            self._book = self._xlrd.open_workbook(
                path, logfile=io.StringIO(), use_mmap=False, formatting_info=True, ragged_rows=True
            )
        except Exception as error:  # It has no one error for a damaged file.
            raise ValueError from error
        blank = (self._xlrd.XL_CELL_EMPTY, self._xlrd.XL_CELL_BLANK)
        for sheet in self._book.sheets():  # Calamine loads them all.
            rows = width = values = 0
            for row in range(sheet.nrows):
                if filled := [at for at, kind in enumerate(sheet.row_types(row), 1) if kind not in blank]:
                    rows, width, values = row + 1, max(width, filled[-1]), values + len(filled)
            limits.check_span(f"sheet {sheet.name!r} of {name}", rows, width, values)

    def details(self, sheet: str, label: str) -> Details:
        book, cells, details = self._book, self._book.sheet_by_name(sheet), Details(has_merged=True)
        codes = [book.format_map[style.format_key].format_str or "" for style in book.xf_list]
        for row in range(cells.nrows):
            for column, kind in enumerate(cells.row_types(row)):
                if kind == self._xlrd.XL_CELL_NUMBER and changes_numbers(
                    code := codes[cells.cell_xf_index(row, column)]
                ):
                    details.formats[column][row] = code
        for link in cells.hyperlink_list:
            if link.type == "url":
                area = (link.frowx, link.fcolx), (link.lrowx, link.lcolx)
                details.links.append((area, Link(address_of(link.url_or_path, link.textmark))))
        return details
