"""What a sheet holds besides its values."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

lazy from xlsxwriter.utility import xl_rowcol_to_cell

Place = tuple[int, int]
"""A cell's row and column, from 0."""
Area = tuple[Place, Place]
"""Its first and last cells."""


class Link(NamedTuple):
    address: str
    is_computed: bool = False
    """A formula makes the address, and only the formula is saved."""


@dataclass
class Details:
    formats: defaultdict[int, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))
    """By column and row, the number formats that change how a number looks."""
    uncalculated: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    """By column, the rows whose formula has no saved result."""
    links: list[tuple[Area, Link]] = field(default_factory=list)
    merged: list[Area] = field(default_factory=list)
    has_merged: bool = False
    has_hyperlinks: bool = False
    """Whether to ask calamine for these, each of which takes it another pass over the sheet."""


@lru_cache(maxsize=1024)
def changes_numbers(code: str) -> bool:
    """Whether a format is for numbers, and not General, text or a date."""
    return any(mark in code for mark in '0#?"\\') and "yy" not in code


def address_of(target: str | None, location: str | None) -> str:
    """A link's address, which a workbook saves apart from its fragment. Empty for a link within the book."""
    return f"{target}#{location}" if target and location else target or ""


def cell_name(row: int, column: int) -> str:
    """Such as `C2`."""
    return str(xl_rowcol_to_cell(row, column))
