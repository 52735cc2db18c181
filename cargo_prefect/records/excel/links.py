"""Cells that link to an address which their text does not show."""

import re
from itertools import chain
from urllib.parse import unquote

from cargo_prefect.records import grid, names
from cargo_prefect.records.cells import as_text
from cargo_prefect.records.excel.details import Area, Link, cell_name
from cargo_prefect.records.grid import Rows
from cargo_prefect.records.reader import Reading
from cargo_prefect.records.sheet_cells import Address, Unusable

_SCHEME = re.compile(r"^(?:https?://|mailto:|tel:)?(?:www\.)?")
_LOOKS_LIKE_ADDRESS = re.compile(r"\S+[.@]\S+")

Linked = dict[int, dict[int, Link]]
"""Links by column, and by the number of their row."""


def hidden_links(rows: Rows, links: list[tuple[Area, Link]]) -> Linked:
    """The links that have more to them than their cell's text."""
    waiting = sorted((each for each in links if each[1].address), reverse=True)
    reaching: list[tuple[Area, Link]] = []
    found: Linked = {}
    for number, cells in rows:
        while waiting and waiting[-1][0][0][0] < number:
            reaching.append(waiting.pop())
        reaching = [each for each in reaching if number - 1 <= each[0][1][0]]
        for ((_, left), (_, right)), link in reaching:
            for column, cell in enumerate(cells[left : right + 1], left):
                if (text := as_text(cell).strip()) and not _shows(text, link):
                    found.setdefault(column, {})[number] = link
    return found


def _shows(text: str, link: Link) -> bool:
    return (
        bool(_LOOKS_LIKE_ADDRESS.fullmatch(text)) if link.is_computed else _bare(text) == _bare(link.address)
    )


def _bare(address: str) -> str:
    return _SCHEME.sub("", unquote(address).casefold()).rstrip("/")


def with_addresses(rows: Rows, linked: Linked, reading: Reading) -> Rows:
    """Put the addresses below the header in columns of their own, or in place of their cells' text."""
    sample = grid.first_rows(rows)
    if (found := grid.find_header([grid.labels(cells) for _, cells in sample], reading.fields)) is None:
        return
    top, header = sample[found][0], grid.labels(sample[found][1])
    linked = {column: linked[column] for column in sorted(linked) if max(linked[column]) > top}
    added = {} if reading.links == "address" else {column: _name_for(column, header) for column in linked}
    yield top, [*header, *added.values()]
    first_uses: dict[tuple[int, str], Link] = {}
    for number, cells in chain(sample[found + 1 :], rows):
        for column, by_row in linked.items():
            link = by_row.get(number)
            if added:
                cells.append(Address("") if link is None else _address(link, number, column, Address))
            if link and not added:
                cells[column] = _address(link, number, column, str)
            elif link and first_uses.setdefault((column, text := as_text(cells[column])), link) != link:
                cells[column] = Unusable(
                    text,
                    f"Cell {cell_name(number - 1, column)} has the same text as an earlier one but another "
                    f"link. Use {{{added[column]}}} for the address, or set `links` to 'address' or 'text'.",
                )
        yield number, cells


def _address(link: Link, number: int, column: int, kind: type[str]) -> str:
    if not link.is_computed:
        return kind(link.address)
    return Unusable(
        "",
        f"A formula makes the address of the link in cell {cell_name(number - 1, column)}, so the file does "
        "not hold it. Put the address in a column of its own.",
    )


def _name_for(column: int, header: list[str]) -> str:
    name = f"{header[column] or f'column_{column + 1}'} link"
    while names.alike(name, header):
        name += "_"
    return name
