"""Finds in an xlsx file what calamine does not give: number formats, formulas, and its size unpacked.

A sheet is searched with regular expressions, as an XML parser would take several times as long as reading
the values does.
"""

import html
import os
import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import chain
from xml.etree import ElementTree

lazy from xlrd.formatting import std_format_strings
lazy from xlsxwriter.utility import xl_cell_to_rowcol, xl_col_to_name

from cargo_prefect.records import limits
from cargo_prefect.records.excel.details import Details, Link, changes_numbers

_BLOCK = 1 << 20
_LINK_FORMULA = re.compile(r'HYPERLINK\(\s*"((?:[^"]|"")*)"\s*[,)]')

# These expect tags as `_in_usual_form` leaves them.
_PLACE = rb'<c r="([A-Z]+)(\d+)"'
_FILLED = rb"[^>]*+(?<!/)>(?!\s*</c>)"
_FILLED_COLUMN = re.compile(rb'<c r="([A-Z]+)' + _FILLED)
_FILLED_ROW = re.compile(rb'(?s:.*)<c r="[A-Z]+(\d+)"' + _FILLED)
_FORMULA = re.compile(
    _PLACE + rb"([^>]*+)>\s*<f\b[^>]*+>(?:([^<]*)</f>)?\s*(?:<v\b[^>]*+>\s*([^<]*)|<(is)>)?"
)
_SHARED_TEXT = re.compile(rb' t="s"[^>]*+>\s*<v>(\d+)')
_UNUSUAL = re.compile(rb'<c(?:[\t\r\n/>]| (?!r="))')
_PREFIX = re.compile(rb"<(/?)\w+:")
_TAG = re.compile(rb"<(row|c)\b([^>]*)>")
_REFERENCE = re.compile(rb'\sr="([A-Z]*)(\d+)"')


class XlsxFile:
    """An xlsx file that is safe to open. Making one refuses any other."""

    def __init__(self, archive: zipfile.ZipFile, path: str, name: str) -> None:
        self._archive, self._name, self._size = archive, name, os.path.getsize(path)
        self._parts = {part.filename.lower().replace("\\", "/"): part for part in archive.infolist()}
        self._unpacked = sum(part.file_size for part in archive.infolist())
        limits.check_unpacked(name, self._size, self._unpacked, limits.HELD_BYTES)
        self._book_path = self._related("")["officeDocument"]
        self._book, self._paths = self._xml(self._book_path), self._related(self._book_path)

    def details(self, sheet: str, label: str) -> Details:
        """A sheet's formats and formulas. Refuses a sheet that would take too much memory."""
        details, formulas = Details(), _Formulas(self._asks_to_be_calculated)
        rows = width = values = text = 0
        for block in _in_usual_form(self._blocks(self._path_of(sheet), b"row>")):
            if columns := _FILLED_COLUMN.findall(block):
                values, width = values + len(columns), max(width, *(_index(c) + 1 for c in set(columns)))
                rows = max(rows, int(last[1])) if (last := _FILLED_ROW.match(block)) else rows
            if self._styled:
                for column, row, style in self._styled.findall(block):
                    details.formats[_index(column)][int(row) - 1] = self._codes[style]
            if b"<f" in block:
                formulas.read(block, details)
            if self._long_texts:  # Each cell that shares a text gets its own copy.
                text += sum(self._long_texts.get(number, 0) for number in _SHARED_TEXT.findall(block))
            details.has_merged = details.has_merged or b"<mergeCell" in block
            details.has_hyperlinks = details.has_hyperlinks or b"<hyperlink" in block
        limits.check_span(label, rows, width, values)
        limits.check_unpacked(self._name, self._size, self._unpacked + text, limits.HELD_BYTES)
        details.uncalculated = formulas.uncalculated()
        return details

    @property
    def _asks_to_be_calculated(self) -> bool:
        return any(each.get("fullCalcOnLoad") in ("1", "true") for each in self._book.iterfind("{*}calcPr"))

    @cached_property
    def _codes(self) -> dict[bytes, str]:
        """The number format of each cell style that has one."""
        if self._paths.get("styles") not in self._parts:
            return {}
        styles = self._xml(self._paths["styles"])
        # The currency of a built-in format depends on the reader's computer.
        codes = {str(number): code.replace("$", "") for number, code in std_format_strings.items()}
        for each in styles.iterfind("{*}numFmts/{*}numFmt"):
            codes[each.get("numFmtId", "")] = each.get("formatCode", "")
        used = (codes.get(each.get("numFmtId", ""), "") for each in styles.iterfind("{*}cellXfs/{*}xf"))
        return {b"%d" % style: code for style, code in enumerate(used) if changes_numbers(code)}

    @cached_property
    def _styled(self) -> re.Pattern[bytes] | None:
        pattern = _PLACE + rb'[^>]*?\ss="(%b)"' % b"|".join(self._codes) + _FILLED
        return re.compile(pattern) if self._codes else None

    @cached_property
    def _long_texts(self) -> dict[bytes, int]:
        """The length of each long text in the table that cells share, by its number."""
        if self._paths.get("sharedStrings") not in self._parts:
            return {}
        blocks = self._blocks(self._paths["sharedStrings"], b"si>")
        ended = (block.replace(b"<si/>", b"</si>").replace(b"<si />", b"</si>") for block in blocks)
        texts = chain.from_iterable(block.split(b"</si>")[:-1] for block in ended)
        return {b"%d" % number: len(text) for number, text in enumerate(texts) if len(text) > 500}

    def _path_of(self, sheet: str) -> str:
        found = {each.get("name"): each.attrib for each in self._book.iterfind("{*}sheets/{*}sheet")}[sheet]
        return self._paths[{name.rpartition("}")[2]: value for name, value in found.items()}["id"]]

    def _related(self, path: str) -> dict[str, str]:
        """The paths of the parts that a part refers to, by their ids and by their types."""
        folder, name = posixpath.split(path)
        paths = {}
        for each in self._xml(posixpath.join(folder, "_rels", f"{name}.rels")):
            target = posixpath.normpath(posixpath.join(folder, each.attrib["Target"])).lstrip("/").lower()
            paths[each.attrib["Id"]] = paths[posixpath.basename(each.attrib["Type"])] = target
        return paths

    def _xml(self, path: str) -> ElementTree.Element:
        return ElementTree.fromstring(self._archive.read(self._parts[path]))

    def _blocks(self, path: str, end: bytes) -> Iterator[bytes]:
        """A part in blocks that end with a tag that ends with `end`, and without namespace prefixes."""
        with self._archive.open(self._parts[path]) as part:
            pending, has_prefixes = bytearray(), None
            while more := part.read(_BLOCK):
                if has_prefixes is None:
                    has_prefixes = bool(re.search(rb"<\w+:(?:worksheet|sst)\b", more))
                pending += more
                if (cut := pending.rfind(end, -len(more) - len(end))) >= 0:
                    block = bytes(pending[: cut + len(end)])
                    del pending[: len(block)]
                    yield _PREFIX.sub(rb"<\1", block) if has_prefixes else block
            yield _PREFIX.sub(rb"<\1", pending) if has_prefixes else bytes(pending)


class _Formulas:
    """Finds the formulas that have no saved result, and those that make a link."""

    def __init__(self, may_have_placeholders: bool) -> None:
        self._empty: defaultdict[int, set[int]] = defaultdict(set)
        # Some programs save 0 for every formula, and ask Excel to calculate the workbook when it opens.
        self._zero: defaultdict[int, set[int]] | None = defaultdict(set) if may_have_placeholders else None
        self._link_columns: set[int] = set()

    def read(self, block: bytes, details: Details) -> None:
        for letters, number, attributes, formula, result, inline in _FORMULA.findall(block):
            row, column = int(number) - 1, _index(letters)
            # Text can be empty, where a number cannot.
            if not (result or inline or b't="str"' in attributes):
                self._empty[column].add(row)
            elif result and result != b"0":
                self._zero = None
            elif result and self._zero is not None:
                self._zero[column].add(row)
            # A formula that is filled down is written out only in its first cell.
            if formula.startswith(b"HYPERLINK(") or (not formula and column in self._link_columns):
                self._link_columns.add(column)
                details.links.append((((row, column), (row, column)), _link_in(formula, row)))

    def uncalculated(self) -> defaultdict[int, set[int]]:
        for column, rows in (self._zero or {}).items():
            self._empty[column] |= rows
        return self._empty


def _link_in(formula: bytes, row: int) -> Link:
    if literal := _LINK_FORMULA.match(html.unescape(formula.decode())):
        return Link("" if literal[1].startswith("#") else literal[1].replace('""', '"'))
    return Link(f"{formula.decode() or row}", is_computed=True)


def _in_usual_form(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Blocks of a sheet in which each cell begins with its reference, which some programs leave out."""
    row = column = 0

    def rewrite(tag: re.Match[bytes]) -> bytes:
        nonlocal row, column
        attributes = tag[2].replace(b"'", b'"')
        given = _REFERENCE.search(attributes)
        if tag[1] == b"row":
            row, column = int(given[2]) if given else row + 1, -1
            return tag[0]
        row, column = (int(given[2]), _index(given[1])) if given else (row, column + 1)
        return b'<c r="%b%d"%b>' % (xl_col_to_name(column).encode(), row, _REFERENCE.sub(b"", attributes))

    for block in blocks:
        yield _TAG.sub(rewrite, block) if row or _UNUSUAL.search(block) else block


@lru_cache(maxsize=limits.MAX_COLUMNS)
def _index(letters: bytes) -> int:
    """A column's position, from 0."""
    return int(xl_cell_to_rowcol(f"{letters.decode()}1")[1])
