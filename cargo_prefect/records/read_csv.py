"""Reads CSV and TSV."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import TextIO

from cargo_prefect.records import grid
from cargo_prefect.records.cells import MAX_RECORD_SIZE, TOO_LARGE, is_unicode
from cargo_prefect.records.reader import Numbered, Reading

_IF_TEXT = "If quotes are only text in this file, set `quoted` to False"
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t ]*[\r\n]*', re.IGNORECASE)


def read_csv(path: str, reading: Reading) -> Numbered:
    # The csv module has one limit for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_SIZE + 4))
    with reading.open_text(path, newline="") as file:
        yield from grid.records(_rows(file, reading), reading)


def _rows(file: TextIO, reading: Reading) -> grid.Rows:
    head = _head(file, reading)
    if head and (declared := _SEP_LINE.fullmatch(head[0])):
        separators, head[0] = declared[1], "\n"
    else:
        separators = "\t,;|" if reading.suffix == ".tsv" else ",;\t|"
    separator = max(separators, key=lambda candidate: _fit(head, candidate, reading))
    header, _ = _sample(head, separator, reading)
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:] if cell) and any(header[1:])

    start, size = 1, 0
    # Many programs never quote such files, so a cell that begins with a quote could swallow the next rows.
    may_be_unquoted = reading.quoted is None and separator in "\t|"
    widths: set[int] = set()

    def lines() -> Iterator[str]:
        nonlocal size
        for line in chain(head, iter(lambda: file.readline(MAX_RECORD_SIZE + 3), "")):
            size += len(line)
            if size > MAX_RECORD_SIZE and size - len(line) + len(line.rstrip("\r\n")) > MAX_RECORD_SIZE:
                hint = ", or a quote in it is never closed" if size > len(line) else ""
                raise reading.error(start, TOO_LARGE + hint)
            if not is_unicode(line):
                raise reading.error(parser.line_num + 1, reading.wrong_encoding)
            if may_be_unquoted and line.strip():
                widths.add(line.count(separator) + 1)
            yield line

    parser = csv.reader(
        lines(),
        delimiter=separator,
        quotechar=_quote(reading),
        skipinitialspace=spaced,
        strict=True,
    )
    try:
        for cells in parser:
            if parser.line_num > start and widths == {len(header)}:
                raise reading.error(
                    start,
                    f"a quote joins it with the lines up to {parser.line_num}, each of which looks like a "
                    "record. Set `quoted` to False if quotes are text in this file, or to True if not",
                )
            widths.clear()
            yield start, cells
            start, size = parser.line_num + 1, 0
    except csv.Error as error:
        if "end of data" in str(error):
            raise reading.error(start, f"a quote is opened and never closed. {_IF_TEXT}") from None
        raise reading.error(
            start,
            f"a quote is not closed, or text follows its closing quote on line {parser.line_num}. "
            f'Inside a quoted cell, write a quote as "". {_IF_TEXT}',
        ) from None


def _quote(reading: Reading) -> str | None:
    return None if reading.quoted is False else '"'


def _head(file: TextIO, reading: Reading) -> list[str]:
    head: list[str] = []
    size = 0
    while len(head) < 4 * grid.SAMPLE_ROWS and size <= MAX_RECORD_SIZE:
        if not (line := file.readline(MAX_RECORD_SIZE + 4)):
            break
        head.append(line if head else line.removeprefix("\ufeff"))
        size += len(line)
    if head and "\0" in head[0]:  # UTF-16 without a BOM is valid UTF-8.
        raise reading.error(1, reading.wrong_encoding)
    if head and head[0].startswith("```"):
        raise reading.error(1, "the table is inside a Markdown code fence. Remove the ``` lines")
    return head


def _sample(head: list[str], separator: str, reading: Reading) -> tuple[list[str], list[list[str]]]:
    """The header and the first records, as this separator would split them."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows.extend(
            islice(csv.reader(head, delimiter=separator, quotechar=_quote(reading)), grid.SAMPLE_ROWS)
        )
    found = grid.find_header([_unquoted(row) for row in rows], reading.fields)
    return ([], []) if found is None else (rows[found], [row for row in rows[found + 1 :] if row])


def _unquoted(row: list[str]) -> list[str]:
    return [cell.strip().strip('"') for cell in row]


def _fit(head: list[str], separator: str, reading: Reading) -> tuple[int, bool, float, int]:
    header, body = _sample(head, separator, reading)
    even = sum(len(row) == len(header) for row in body) / len(body) if body and len(header) > 1 else 0
    return grid.matched(reading.fields, _unquoted(header)), len(header) > 1, even, len(header)
