"""How a prompt's fields are matched with column names."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from cargo_prefect.api.errors import InputError, near_matches

LITERAL_BRACES = r"For braces that are only text, write \{ and \}."
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))


@lru_cache(maxsize=4096)
def _fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name.translate(_INVISIBLE)).casefold().split())


def alike(field: str, columns: Iterable[str]) -> list[str]:
    """The columns that equal the field, apart from case and stray spaces."""
    wanted = _fold(field)
    return [column for column in columns if len(column) < len(field) + 1000 and _fold(column) == wanted]


def match(field: str, columns: Collection[str]) -> str | None:
    if field in columns:
        return field
    found = alike(field, columns)
    if len(found) > 1:
        raise ambiguous(field, found)
    return found[0] if found else None


def ambiguous(field: str, columns: list[str]) -> InputError:
    names = " or ".join(map(repr, columns))
    return InputError(f"The prompt's field {{{field}}} could mean {names}. Rename one of these columns.")


def require(fields: Iterable[str], columns: Collection[str], source: str = "the input") -> None:
    for field in fields:
        if match(field, columns) is None:
            hint = f" {LITERAL_BRACES}" if any(mark in field for mark in ":,|\"'") else ""
            raise InputError(
                f"The prompt's field {{{field}}} matches no column of {source}."
                f"{near_matches(field, columns)}{hint} Add or rename the column, or change the prompt."
            )


def refuse_duplicates(names: Iterable[str], place: str) -> None:
    seen: dict[str, int] = {}
    for position, name in enumerate(names, 1):
        if name and seen.setdefault(name, position) != position:
            raise InputError(
                f"Cannot read {place}: duplicate column name {name[:60]!r} "
                f"(columns {seen[name]} and {position}). Rename one of them."
            )


def is_within(field: str, column: str) -> bool:
    """Whether a field names a column, or a part of the object in it."""
    return f"{field.casefold()}.".startswith(f"{column.casefold()}.")


def cell_in(row: Mapping[str, Any], field: str) -> Any:
    """The row's cell for a field, or None if it has none. `a.b` can also be `b` in the object `a`."""
    if (column := match(field, row)) is not None:
        return row[column]
    for place in (place for place, character in enumerate(field) if character == "."):
        if (column := match(field[:place], row)) is not None and isinstance(row[column], dict):
            return cell_in(row[column], field[place + 1 :])
    return None
