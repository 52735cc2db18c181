"""Rows that were written to an output and are read again, perhaps after a person has edited them."""

import unicodedata
from collections.abc import Callable, Collection, Iterable
from typing import Any

from cargo_prefect.records import names
from cargo_prefect.records.cells import Row, as_text, standard_spelling
from cargo_prefect.records.write_text import unguarded

WHOLE = ""
"""In place of a field's name, an answer that is text, or anything else that has no fields."""


def identity(row: Row, columns: Iterable[str], spell: Callable[[Any], str] = as_text) -> tuple[str, ...]:
    """Some of a row's cells, spelt the same way before and after a trip through a spreadsheet."""
    texts = (spell(standard_spelling(unguarded(names.cell_in(row, name)))) for name in columns)
    cells = (unicodedata.normalize("NFC", text).replace("\xa0", " ").strip() for text in texts)
    return tuple(cell.lower() if cell in ("TRUE", "FALSE", "True", "False") else cell for cell in cells)


def answer_columns(
    fields: Collection[str], columns: Collection[str], prefix: str, inputs: Collection[str]
) -> dict[str, str]:
    """The column that holds each of an answer's fields, as far as a table has them.

    They are named as in an output. In a table that has no such column, they are named for their fields.

    Args:
        fields: Empty if the answer has none.
        inputs: The prompt's columns, which are never taken for answers.
    """
    answer = f"{prefix}answer"
    if not fields:
        found = names.alike(answer, columns) or [
            column for column in names.alike("answer", columns) if not names.alike(column, inputs)
        ]
        return {WHOLE: found[0]} if found else {}
    if dotted := {field: name for field in fields for name in names.alike(f"{answer}.{field}", columns)}:
        return dotted
    if names.alike(answer, columns):  # JSON Lines holds the answer as one object.
        return {field: f"{answer}.{field}" for field in fields}
    named = {field: name for field in fields for name in names.alike(field, columns)}
    return {field: name for field, name in named.items() if not names.alike(name, inputs)}


def output_prefixes(columns: Collection[str]) -> list[str]:
    """The `column_prefix` of each step whose results a table holds, in the order of the steps."""
    found = (column.removesuffix("status") for column in columns if column.endswith("status"))
    return [prefix for prefix in found if any(f"{c}.".startswith(f"{prefix}answer.") for c in columns)]
