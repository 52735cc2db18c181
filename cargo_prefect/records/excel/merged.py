"""Merged cells, whose value a workbook keeps only in their first cell."""

from collections import Counter
from itertools import chain

from cargo_prefect.records import grid
from cargo_prefect.records.excel.details import Area
from cargo_prefect.records.grid import Rows

_TALLEST_HEADER = 4


def fill_down(rows: Rows, merged: list[Area]) -> Rows:
    """Give each row the merged cells that reach into it. A row with nothing of its own stays blank."""
    starts: dict[int, list[tuple[int, int]]] = {}
    for (top, left), (bottom, _) in merged:
        if bottom > top:
            starts.setdefault(top + 1, []).append((left, bottom + 1))
    reaching: list[tuple[int, int, object]] = []
    for number, cells in rows:
        reaching = [each for each in reaching if number <= each[1]]
        if reaching and any(grid.labels(cells)):
            for column, _, value in reaching:
                cells[column] = value
        reaching += [(left, last, cells[left]) for left, last in starts.get(number, ()) if left < len(cells)]
        yield number, cells


def join_header(rows: Rows, merged: list[Area], fields: tuple[str, ...]) -> Rows:
    """Make one row of a header whose merged cells span several. The rows are already filled down."""
    sample = grid.first_rows(rows)
    labels = {number - 1: grid.labels(cells) for number, cells in sample}
    if (found := grid.find_header(list(labels.values()), fields)) is None:
        return rows
    header = sample[found][0] - 1
    # Only a cell that is blank can begin above the first row, or to the right of the last column.
    merged = [area for area in merged if any(labels.get(area[0][0], ())[area[0][1] : area[0][1] + 1])]
    tall = [(top, bottom) for (top, _), (bottom, _) in merged if top <= header <= bottom and top < bottom]
    top, bottom = min([top for top, _ in tall], default=0), max([bottom for _, bottom in tall], default=0)
    groups = [
        (row, left, right)
        for (row, left), (last, right) in merged
        if top <= row <= last < bottom and right > left
    ]
    # A label that runs down the side of a table is not a header.
    is_stacked = groups or 2 * len(tall) >= grid.filled(labels[header])
    if not (tall and is_stacked and bottom - top < _TALLEST_HEADER):
        return chain(sample, rows)
    names = _names({row: cells for row, cells in labels.items() if top <= row <= bottom}, groups)
    kept = [(number, cells) for number, cells in sample if not top < number <= bottom + 1]
    return chain(sorted([*kept, (top + 1, names)]), rows)


def _names(levels: dict[int, list[str]], groups: list[tuple[int, int, int]]) -> grid.Cells:
    """Each column's own label, with its group's in front if another column has the same."""
    paths = []
    for column in range(len(next(iter(levels.values())))):
        above = {row: levels[row][left] for row, left, right in sorted(groups) if left <= column <= right}
        own = [cells[column] for row, cells in levels.items() if row not in above and cells[column]]
        paths.append([*above.values(), *own[:1]] or [""])
    uses = Counter(path[-1] for path in paths)
    return [path[-1] if uses[path[-1]] == 1 else " ".join(path) for path in paths]
