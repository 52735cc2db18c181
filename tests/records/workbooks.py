import openpyxl


def save(path, rows, merged=()):
    """Write a workbook, in which a cell may be a pair of a value and a number format."""
    book = openpyxl.Workbook()
    for number, row in enumerate(rows, 1):
        for column, cell in enumerate(row, 1):
            if isinstance(cell, tuple):
                book.active.cell(number, column, cell[0]).number_format = cell[1]
            elif cell is not None:
                book.active.cell(number, column, cell)
    for area in merged:
        book.active.merge_cells(area)
    book.save(path)
    return path
