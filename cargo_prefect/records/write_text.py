"""Writes CSV, TSV and JSON Lines."""

import csv
import re
from typing import Any, TextIO

from cargo_prefect.records.cells import as_json, as_text
from cargo_prefect.records.sink import Rows

# Spreadsheets skip leading white space, and some locales take the full-width signs too.
_SIGNS = "=+-@＝＋－＠"
_SKIPPED = " \t\r\n\0\xa0\ufeff"
_SUSPECT = frozenset(_SIGNS + _SKIPPED)
_HARMLESS = re.compile(
    r"""
      [+-] [$€£¥]? [\d.,]+ (?: [eE][+-]?\d+ | \ ?[%$€£¥] | [kKMB] )?            # a number
    | - \d{1,3} (?: [\ \xa0\u202f'] \d{3} )+ (?: [.,]\d+ )?                     # with grouped thousands
    | \+ [\ (]* \d [\d\ \xa0()./-]* (?: ,?\ ? (?i: x | ext\.? | \# ) \ ?\d+ )?  # a phone number
    | @ [\w.-]+ (?: @[\w.-]+ | /[\w.-]+ )?                                      # a handle
    | -+ | [+@=]                                                                # a placeholder
    """,
    re.VERBOSE,
)


def _open(path: str) -> TextIO:
    # A lone surrogate is spelt out as \ud83d, which is also its JSON escape.
    return open(path, "w", encoding="utf-8", errors="backslashreplace", newline="")


def write_json_lines(path: str, columns: list[str], rows: Rows) -> None:
    with _open(path) as file:
        for row in rows:
            line = as_json({column: row[column] for column in columns if column in row})
            if not line.isascii():  # Some readers take these for line ends.
                line = line.replace("\x85", r"\u0085").replace("\u2028", r"\u2028")
                line = line.replace("\u2029", r"\u2029")
            file.write(f"{line}\n")


def write_csv(path: str, columns: list[str], rows: Rows, separator: str, *, has_bom: bool) -> None:
    with _open(path) as file:
        file.write("\ufeff" * has_bom)
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(map(_inert, columns))
        writer.writerows(
            [
                cell if cell is None or (type(cell) is str and cell[:1] not in _SUSPECT) else _inert(cell)
                for cell in map(row.get, columns)
            ]
            for row in rows
        )


def _inert(cell: Any) -> str:
    """The cell's text, behind an apostrophe if a spreadsheet would evaluate it."""
    text = as_text(cell)
    if text[:1] not in _SUSPECT or isinstance(cell, float):
        return text
    bare = text.strip(_SKIPPED)
    return f"'{text}" if bare and bare[0] in _SIGNS and not _HARMLESS.fullmatch(bare) else text


def unguarded(cell: Any) -> Any:
    """A cell as it was before `write_csv` put an apostrophe in front of it."""
    return cell[1:] if isinstance(cell, str) and cell[:1] == "'" and _inert(cell[1:]) == cell else cell
