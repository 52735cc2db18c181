"""What the readers of all formats share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, TextIO

from cargo_prefect.api.errors import InputError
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
    columns: list[str] = field(default_factory=list)
    is_array: bool = False
    """Whether the file is a JSON array, which says where its records end."""
    _known: set[str] = field(default_factory=set)

    def describe(self, where: int) -> str:
        return f"{self.unit} {where} of {self.name}" if self.name else f"{self.unit} {where}"

    def error(self, where: int, cause: str) -> InputError:
        return InputError(f"Cannot read {self.describe(where)}: {cause}.")

    def add_columns(self, row: Row) -> None:
        if not self._known.issuperset(row):
            self.columns += [key for key in row if key not in self._known]
            self._known.update(row)

    @contextmanager
    def open_text(self, path: str, newline: str | None) -> Iterator[TextIO]:
        """Open a file as text.

        Bad bytes arrive as lone surrogates, so that the reader can say which line holds them.
        """
        with open(path, encoding=self.encoding or "utf-8", errors="surrogateescape", newline=newline) as file:
            try:
                yield file
            except UnicodeError:
                raise InputError(f"Cannot read {self.name}: {self.wrong_encoding}.") from None

    @property
    def wrong_encoding(self) -> str:
        return (
            f"the text is not {self.encoding or 'UTF-8'}. Save the file as UTF-8, "
            "or set `encoding` to what it is, such as 'cp1252' or 'utf-16'"
        )
