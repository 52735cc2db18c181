"""Cutting a stream of rows into pages, so that memory stays flat however large each row is."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

PAGE_BYTES = 4_000_000
_CELL_BYTES = 50


def size_of(cells: Iterable[Any]) -> int:
    """Roughly how many bytes some cells take in memory, for filling a page."""
    size = 0
    for cell in cells:
        kind = type(cell)
        if kind is str or kind is bytes:
            size += len(cell)
        elif kind is dict or kind is list:
            size += size_of([*cell, *cell.values()] if kind is dict else cell)
        size += _CELL_BYTES
    return size


def in_pages[T](items: Iterable[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """The items in lists of up to `most`, each of which ends once it has `PAGE_BYTES`."""
    page: list[T] = []
    total = 0
    for item in items:
        page.append(item)
        if (total := total + size(item)) >= PAGE_BYTES or len(page) == most:
            yield page
            page, total = [], 0
    if page:
        yield page
