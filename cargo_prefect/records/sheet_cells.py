"""Cells of a sheet that have more to them than a value. To a user's function, each is a number or text."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, Self

lazy from xlfmt import format_value

# Digits with leading zeros or in groups, as in 00000 or (###) ###-####, and no decimals or thousands.
_IDENTIFIER = re.compile(r"(?!.*(?:[%/]|[0#][.,]|[.,][0#]|[eE][+-])).*(?:0[0#]|[0#][-\\\" )]+[0#])")
_BARE_NUMBER = re.compile(r"-?(?:0|[1-9][\d,]*)(?:\.\d+)?|\((?:0|[1-9][\d,]*)(?:\.\d+)?\)")


class Formatted:
    """A number with a number format. It prints, and goes in a prompt, as the sheet shows it."""

    stored: int | float
    code: str

    def __repr__(self) -> str:
        return self._shown

    @cached_property
    def _shown(self) -> str:
        text = str(format_value(self.stored, self.code)).strip()
        if not text:  # A format can hide a number.
            return repr(self.stored)
        is_only_coloured = self.stored < 0 and re.search("[1-9]", text) and not re.search("[-−(<▲△▼↓]", text)
        return f"-{text}" if is_only_coloured else text

    def __reduce__(self) -> tuple[Any, ...]:
        return formatted, (self.stored, self.code), vars(self)

    @property
    def exported(self) -> int | float | str:
        """What an output holds: the whole number, or the text of an identifier such as a ZIP code."""
        return repr(self) if type(self.stored) is int and _is_identifier(self.code) else self.stored

    @property
    def is_rounded(self) -> bool:
        """Whether the sheet hides some of its digits, which a function can still see."""
        digits = f"{self.stored:.14e}".partition("e")[0].replace(".", "").strip("-0")
        return digits not in re.sub(r"\D", "", repr(self))

    @property
    def is_only_respelt(self) -> bool:
        """Whether the sheet shows this very number and no more, as `1,200.00` does. Excel has 15 digits."""
        if not _BARE_NUMBER.fullmatch(text := repr(self)):
            return False
        shown = float(text.replace(",", "").replace("(", "-").rstrip(")"))
        return shown in (self.stored, float(f"{self.stored:.15g}"))


class _FormattedInt(Formatted, int):
    pass


class _FormattedFloat(Formatted, float):
    pass


def formatted(number: int | float, code: str) -> Formatted:
    cell = _FormattedInt(number) if type(number) is int else _FormattedFloat(number)
    cell.stored, cell.code = number, code
    return cell


@lru_cache(maxsize=1024)
def _is_identifier(code: str) -> bool:
    return bool(_IDENTIFIER.match(code))


class Address(str):
    """A cell of the column that is added for another column's links."""

    __slots__ = ()


class Unusable(str):
    """A cell whose text would make a wrong prompt. It matters only if a prompt needs it."""

    problem: str

    def __new__(cls, text: str, problem: str = "") -> Self:
        cell = super().__new__(cls, text)
        cell.problem = problem
        return cell


def as_stored(row: dict[str, Any], columns: Iterable[str]) -> dict[str, Any]:
    """The row without the number formats of these columns."""
    return _replacing_formatted(row, columns, lambda cell: cell.stored)


def as_exported(row: dict[str, Any], columns: Iterable[str]) -> dict[str, Any]:
    """The row with these columns as an output holds them."""
    return _replacing_formatted(row, columns, lambda cell: cell.exported)


def without_respelling(row: dict[str, Any], columns: Iterable[str]) -> dict[str, Any]:
    """The row without those formats of these columns that only respell a number."""
    return _replacing_formatted(row, columns, lambda cell: cell.stored if cell.is_only_respelt else cell)


def without_links(row: dict[str, Any]) -> dict[str, Any]:
    """The row without the columns that were added for links."""
    return {name: cell for name, cell in row.items() if not isinstance(cell, Address)}


def has_sheet_cells(rows: Iterable[dict[str, Any]]) -> bool:
    """Whether any cell has a number format, or was added for a link."""
    kinds = set(map(type, chain.from_iterable(map(dict.values, rows))))
    return any(issubclass(kind, Formatted | Address) for kind in kinds)


def _replacing_formatted(
    row: dict[str, Any], columns: Iterable[str], replace: Callable[[Formatted], Any]
) -> dict[str, Any]:
    """A copy of the row with other cells for its formatted ones, or the row itself if none changes."""
    changed = {
        name: new
        for name in columns
        if isinstance(cell := row.get(name), Formatted) and (new := replace(cell)) is not cell
    }
    return row | changed if changed else row
