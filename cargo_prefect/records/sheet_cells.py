"""Cells of a sheet that have more to them than a value. To a user's function, each is a number or text."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Self

# Digits with leading zeros or in groups, as in 00000 or (###) ###-####, and no decimals or thousands.
_IDENTIFIER = re.compile(r"(?!.*(?:[%/]|[0#][.,]|[.,][0#]|[eE][+-])).*(?:0[0#]|[0#][-\\\" )]+[0#])")
_BARE_NUMBER = re.compile(r"-?(?:0|[1-9][\d,]*)(?:\.\d+)?|\([\d,.]+\)")


class Formatted:
    """A number with a number format. It prints, and goes in a prompt, as the sheet shows it."""

    stored: int | float
    code: str

    def __repr__(self) -> str:
        from xlfmt import format_value

        text = str(format_value(self.stored, self.code)).strip()
        if not text:  # A format can hide a number.
            return repr(self.stored)
        is_only_coloured = self.stored < 0 and re.search("[1-9]", text) and not re.search("[-−(<▲△▼↓]", text)
        return f"-{text}" if is_only_coloured else text

    def __reduce__(self) -> tuple[Any, ...]:
        return formatted, (self.stored, self.code)

    @property
    def exported(self) -> int | float | str:
        """What an output holds: the whole number, or the text of an identifier such as a ZIP code."""
        return repr(self) if type(self.stored) is int and _is_identifier(self.code) else self.stored

    @property
    def says_more(self) -> bool:
        """Whether the format does more than round the number and group its digits."""
        return not _BARE_NUMBER.fullmatch(repr(self)) or bool(re.search(r",(?![#0?])", self.code))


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


def as_stored(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row without its number formats and link columns, which is how release 0.1.0 read it."""
    return {
        name: cell.stored if isinstance(cell, Formatted) else cell
        for name, cell in row.items()
        if not isinstance(cell, Address)
    }
