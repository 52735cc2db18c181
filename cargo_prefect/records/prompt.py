"""Turns a record into the text that an agent is sent."""

import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.records import names
from cargo_prefect.records.cells import MAX_RECORD_SIZE, as_text, is_unicode

_TOKEN = re.compile(
    r"""
      (?P<json>   \{ (?= \s* (?: \} | "[^"\n]*" \s* : | '[^'\n]*' \s* : ) ) )
    | \{ (?P<field> [^{}\n]* [^{}\n\\] ) \}
    | \\ (?P<escaped> \} | \{ (?! [^{}\n]* [^{}\n\\] \} ) )   # In C:\{Folder}, the backslash is text.
    | (?P<close>  \} )
    | (?P<stray>  \{ )
    | [^{}\\]+ | \\
    """,
    re.VERBOSE,
)


class Prompt:
    """Text with `{Column name}` fields, or a function of the record."""

    def __init__(self, template: str | Callable[[Mapping[str, Any]], str]) -> None:
        self._function = template if callable(template) else None
        self._format = ""
        self._slots: list[str] = []
        self._inexact: set[str] = set()
        if isinstance(template, str):
            self._format, self._slots = _parse(template)
        elif self._function is None:
            raise InputError(f"The prompt must be text or a function, not {type(template).__name__}.")
        self.fields: tuple[str, ...] = tuple(dict.fromkeys(self._slots))

    def render(self, row: Mapping[str, Any]) -> str:
        if self._function is None:
            cells = [row[field] if field in row else self._find(field, row) for field in self._slots]
            text = self._format % tuple([cell if type(cell) is str else as_text(cell) for cell in cells])
        else:
            text = _call(self._function, row)
        if not text or text.isspace():
            absent = [field for field in self.fields if not names.alike(field, row)]
            hint = f" The record has no {absent[0]!r}.{near_matches(absent[0], row)}" if absent else ""
            raise InputError(f"The prompt is blank.{hint}")
        if len(text) > MAX_RECORD_SIZE:
            raise InputError(f"The prompt is over the limit of {MAX_RECORD_SIZE:,} characters.")
        if not is_unicode(text):
            raise InputError("The prompt is not valid Unicode: it holds a lone surrogate (half a character).")
        return text

    def check(self, columns: Sequence[str]) -> None:
        """Refuse a field that matches no column of the whole input. An input with no columns is empty."""
        if columns or self._inexact:
            names.require(self.fields, columns)
        for field in self._inexact:
            # Some record lacked the exact key, and may have been filled from a different column.
            if len(found := names.alike(field, columns)) > 1:
                raise names.ambiguous(field, found)

    def _find(self, field: str, row: Mapping[str, Any]) -> Any:
        column = names.match(field, row)
        if column is not None or not row:
            self._inexact.add(field)
        return None if column is None else row[column]


def _parse(template: str) -> tuple[str, list[str]]:
    """A %-format, and the field for each of its slots."""
    if re.search(r"(?<!\\)\{\{", template):
        raise InputError(
            "The prompt holds '{{'. Write a field as {Column name}, and JSON with single braces. "
            + names.LITERAL_BRACES
        )
    parts, slots = [], []
    opened: list[re.Match[str]] = []
    for token in _TOKEN.finditer(template):
        if token["field"]:
            parts.append("%s")
            slots.append(token["field"].strip())
            continue
        if token["stray"] or (token["close"] and not opened):
            raise _unpaired(token)
        if token["json"]:
            opened.append(token)
        elif token["close"]:
            opened.pop()
        parts.append(token["escaped"] or token[0].replace("%", "%%"))
    if opened:
        raise _unpaired(opened[-1])
    if not slots:
        raise InputError(
            "The prompt has no {Column name} field, so every record would get the same answer. "
            "Name a column in braces, as in 'Score {Company}'."
        )
    return "".join(parts), slots


def _unpaired(token: re.Match[str]) -> InputError:
    return InputError(
        f"The {token[0]!r} at character {token.start() + 1} of the prompt belongs neither to a "
        f"{{Column name}} field nor to a JSON object. {names.LITERAL_BRACES}"
    )


def _call(function: Callable[[Mapping[str, Any]], str], row: Mapping[str, Any]) -> str:
    try:
        text = function(dict(row))
    except Exception as error:
        # The error's own words often quote a cell, so give only its kind and place.
        frames = traceback.extract_tb(error.__traceback__)[1:]
        place = f" at line {frames[0].lineno} of {frames[0].filename}" if frames else ""
        hint = near_matches(str(error), row) if isinstance(error, KeyError) else ""
        raise InputError(f"The prompt function raised {type(error).__name__}{place}.{hint}") from None
    if not isinstance(text, str):
        raise InputError(f"The prompt function returned {type(text).__name__}, not a string.")
    return text
