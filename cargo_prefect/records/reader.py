"""What the readers of all formats share."""

import codecs
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, TextIO

import webencodings

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import limits
from cargo_prefect.records.cells import Row

Numbered = Iterator[tuple[int, Row]]
Links = Literal["text", "address"]


@dataclass
class Reading:
    """One pass over an input: what a reader is told, and the columns that it has found."""

    name: str = ""
    suffix: str = ""
    unit: str = "row"
    encoding: str | None = None
    quoted: bool | None = None
    sheet: str | None = None
    links: Links | None = None
    fields: tuple[str, ...] = ()
    columns: list[str] = field(default_factory=list, init=False)
    may_be_empty: bool = False
    """Whether it is known to be whole even with no header, as a JSON array or a finished export's part is."""
    is_from_excel: bool = False
    """Whether the file is a workbook, or has the byte-order mark that Excel needs."""
    _known: set[str] = field(default_factory=set, init=False)
    _most_columns: int = 0

    def describe(self, where: int) -> str:
        return f"{self.unit} {where} of {self.name}" if self.name else f"{self.unit} {where}"

    def error(self, where: int, cause: str) -> InputError:
        return InputError(f"Cannot read {self.describe(where)}: {cause}.")

    def add_columns(self, row: Row, where: int) -> None:
        """Note the keys of a record that has its own."""
        if not self._known.issuperset(row):
            self._most_columns = self._most_columns or min(
                limits.MAX_COLUMNS, len(row) + limits.MAX_LATE_KEYS
            )
            self.columns += [key for key in row if key not in self._known]
            self._known.update(row)
            if len(self.columns) > self._most_columns:
                raise self.error(
                    where,
                    f"the records are over the limit of {self._most_columns:,} different keys, each of which "
                    "is a column. Put keys that are data, such as ids or dates, inside one nested object",
                )

    @contextmanager
    def open_text(self, path: str, newline: str | None) -> Iterator[TextIO]:
        """Open a file as text, in the encoding of its byte-order mark if it has one.

        Bad bytes arrive as lone surrogates, so that the reader can say which line holds them.
        """
        named = webencodings.Encoding("", codecs.lookup(self.encoding or "utf-8"))
        with open(path, "rb") as raw:
            _, found = webencodings.decode(raw.peek(3)[:3], named)
            # The mark of UTF-32 begins with that of UTF-16.
            if found is not named and not named.codec_info.name.startswith("utf-32"):
                self.encoding, self.is_from_excel = found.codec_info.name, True
            try:
                with io.TextIOWrapper(raw, self.encoding or "utf-8", "surrogateescape", newline) as file:
                    yield file
            except UnicodeError:
                raise InputError(f"Cannot read {self.name}: {self.wrong_encoding}.") from None

    @property
    def wrong_encoding(self) -> str:
        return (
            f"the text is not {self.encoding or 'UTF-8'}. Save the file as UTF-8, "
            "or set `encoding` to what it is, such as 'cp1252' or 'utf-16'"
        )


class SeveralSheetsError(InputError):
    """More than one sheet of a workbook has the columns that are wanted."""

    def __init__(self, message: str, titles: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.titles = titles
