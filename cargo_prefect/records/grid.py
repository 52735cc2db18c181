"""Turns rows of cells, from a text file or a sheet, into records: finds the header and applies it."""

from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile, islice
from typing import Any

from cargo_prefect.records import limits, names
from cargo_prefect.records.cells import as_text
from cargo_prefect.records.reader import Numbered, Reading
from cargo_prefect.records.sheet_cells import Unusable

SAMPLE_ROWS = 50
Cells = list[Any]
Rows = Iterator[tuple[int, Cells]]
"""Each with its line or row number."""


def labels(cells: Cells) -> list[str]:
    return [as_text(cell).strip() for cell in cells]


def filled(row: Sequence[str]) -> int:
    return len(row) - row.count("")


def matched(fields: Sequence[str], row: Sequence[str]) -> int:
    return sum(bool(names.alike(field, row)) for field in fields)


def find_header(rows: list[list[str]], fields: Sequence[str]) -> int | None:
    """The index of the header among the first rows' labels, or None if they are all blank.

    Rows above the header are dropped, so each must look like a title: narrower than the header, or
    set apart from it. Otherwise a record that happens to hold a field's name could pass for the header.
    """
    used = [index for index, row in enumerate(rows) if any(row)]
    if not used:
        return None
    best, best_score = used[0], matched(fields, rows[used[0]])
    for position, index in enumerate(used[1:], 1):
        row, above = rows[index], [rows[earlier] for earlier in used[:position]]
        score, width = matched(fields, row), filled(row)
        widest = max(map(filled, above))
        gap = index - best > position - used.index(best)
        if score > best_score:
            is_header = widest < width or (widest == width <= 2 and not any(rows[index - 1]))
        else:
            # The fields cannot tell the two rows apart, so only a clear shape counts.
            padded = width > 2 and widest == 1 and all(len(title) >= len(row) for title in above)
            aligned = _indent(rows[best]) == _indent(row)
            is_header = score == best_score and widest < min(width, 3) and aligned and (gap or padded)
            is_header = is_header and _mostly_wider(rows[index + 1 :], widest, default=position == 1)
        if is_header:
            best, best_score = index, score
    return best


def _mostly_wider(rows: list[list[str]], width: int, *, default: bool) -> bool:
    wider = [filled(row) > width for row in rows if any(row)]
    return 2 * sum(wider) >= len(wider) if wider else default


def _indent(row: list[str]) -> int:
    return next(index for index, cell in enumerate(row) if cell)


def first_rows(rows: Rows) -> list[tuple[int, Cells]]:
    return list(islice(dropwhile(lambda row: not any(labels(row[1])), rows), SAMPLE_ROWS))


def records(rows: Rows, reading: Reading) -> Numbered:
    sample = first_rows(rows)
    found = find_header([labels(cells) for _, cells in sample], reading.fields)
    if found is None:
        return
    header, body = labels(sample[found][1]), sample[found + 1 :]
    if len(header) > limits.MAX_COLUMNS:
        raise reading.error(
            sample[found][0], f"the header is over the limit of {limits.MAX_COLUMNS:,} columns"
        )
    names.refuse_duplicates(header, reading.describe(sample[found][0]))
    reading.columns = [name for name in header if name]
    names.require(reading.fields, reading.columns, reading.name)

    keys = [name or _spare_name(position, header) for position, name in enumerate(header, 1)]
    unnamed = [key for key, name in zip(keys, header, strict=True) if not name]
    width = len(keys)
    # Some exports end every record with a separator. On only some records, it means shifted cells.
    widths = {len(cells) for _, cells in body if any(labels(cells))}
    padded_width = widths.pop() if len(widths) == 1 else width

    for where, cells in chain(body, rows):
        first = cells[0] if cells else ""
        if isinstance(first, str) and not first.strip() and _is_blank(cells):
            continue
        if len(cells) < width:
            cells += [""] * (width - len(cells))
        elif len(cells) > width and (len(cells) != padded_width or any(labels(cells[width:]))):
            raise reading.error(
                where,
                f"too many cells ({len(cells)}, where the header on {reading.unit} {sample[found][0]} "
                f"has {width}). Put double quotes around a cell that holds the separator",
            )
        row = dict(zip(keys, cells, strict=False))
        for key in unnamed:
            if key in reading.columns:
                continue
            if as_text(row[key]).strip():
                reading.columns = [name for name in keys if name == key or name in reading.columns]
            else:
                del row[key]
        yield where, row


def _is_blank(cells: Cells) -> bool:
    return not any(labels(cells)) and Unusable not in map(type, cells)


def _spare_name(position: int, header: list[str]) -> str:
    name = f"column_{position}"
    while name in header:
        name += "_"
    return name
