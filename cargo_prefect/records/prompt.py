"""Turns a record into the text that an agent is sent."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.records import names
from cargo_prefect.records.cells import (
    MAX_RECORD_SIZE,
    as_shown,
    is_unicode,
    standard_spelling,
    with_line_feeds,
)
from cargo_prefect.records.prompt_function import PromptFunction
from cargo_prefect.records.sheet_cells import Unusable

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
_SPELLING = re.compile(r"\.0\b|[\r\n]|\\[rn]")


class Prompt:
    """Text with `{Column name}` fields, or a function of the record."""

    def __init__(
        self, template: str | Callable[[Mapping[str, Any]], str], hidden: Collection[str] = ()
    ) -> None:
        """A function is not given the `hidden` columns."""
        self.template = template if isinstance(template, str) else None
        self.function = PromptFunction(template, hidden) if callable(template) else None
        self._format = ""
        self._slots: list[str] = []
        self._inexact: set[str] = set()
        if isinstance(template, str):
            self._format, self._slots = _parse(template)
        elif self.function is None:
            raise InputError(f"The prompt must be text or a function, not {type(template).__name__}.")
        self.fields: tuple[str, ...] = tuple(dict.fromkeys(self._slots))

    @property
    def columns(self) -> tuple[str, ...]:
        """A template's fields, or the columns that a function has depended on so far."""
        return tuple(self.function.columns) if self.function else self.fields

    def render(self, row: Mapping[str, Any]) -> str:
        if self.function is None:
            text = self._format % tuple([c if type(c) is str else _text_of(c) for c in self._cells(row)])
        else:
            text = self.function.render(row)
        if not text or text.isspace():
            absent = [field for field in self.fields if not names.alike(field, row)]
            hint = f" The record has no {absent[0]!r}.{near_matches(absent[0], row)}" if absent else ""
            raise InputError(f"The prompt is blank.{hint}")
        if len(text) > MAX_RECORD_SIZE:
            raise InputError(f"The prompt is over the limit of {MAX_RECORD_SIZE:,} characters.")
        if not is_unicode(text):
            raise InputError("The prompt is not valid Unicode: it holds a lone surrogate (half a character).")
        return text

    def standardise(self, row: Mapping[str, Any], text: str) -> str:
        """`text`, the row's prompt, as it would be with every cell in its standard spelling."""
        if not (".0" in text or "\r" in text or "\\r" in text):
            return text
        if self.function is None:
            text = self._format % tuple([as_shown(standard_spelling(cell)) for cell in self._cells(row)])
        else:
            # A function may tell the spellings apart, and they are then different questions.
            other = self.function.try_render(standard_spelling(dict(row))) or text
            text = other if _SPELLING.sub("", other) == _SPELLING.sub("", text) else text
        return with_line_feeds(text)

    def check_cells(self, row: Mapping[str, Any]) -> None:
        """Refuse a row in which a column that a function depends on cannot be used."""
        for column in self.columns:
            _text_of(row.get(column))

    def try_render(self, row: Mapping[str, Any]) -> str | None:
        """The prompt for a row that the user did not give, or None if a function cannot take it."""
        if self.function:
            return self.function.try_render(row)
        return self._format % tuple(map(as_shown, self._cells(row)))

    def is_renaming_of(self, other: Prompt) -> bool:
        """Whether two templates are the same but for the names of their fields."""

        def pattern(prompt: Prompt) -> tuple[str, list[int]]:
            return with_line_feeds(prompt._format), [prompt.fields.index(slot) for slot in prompt._slots]

        return pattern(self) == pattern(other)

    def could_render(self, text: str) -> bool:
        """Whether some row would give `text`. Nothing rules that out for a function."""
        if self.function:
            return True
        marker = "\ud800"  # No template holds half a character.
        first, *middle, last = with_line_feeds(self._format % ((marker,) * len(self._slots))).split(marker)
        rest = with_line_feeds(text)
        found, rest = rest.startswith(first), rest[len(first) :]
        for words in filter(None, middle):
            _, match, rest = rest.partition(words)
            found = found and bool(match)
        return found and rest.endswith(last)

    def check(self, columns: Sequence[str]) -> None:
        """Refuse a field that matches no column of the whole input. An input with no columns is empty."""
        if columns or self._inexact:
            names.require(self.fields, columns)
        for field in self._inexact:
            # Some record lacked the exact key, and may have been filled from a different column.
            if len(found := names.alike(field, columns)) > 1:
                raise names.ambiguous(field, found)

    def _cells(self, row: Mapping[str, Any]) -> list[Any]:
        return [row[field] if field in row else self._find(field, row) for field in self._slots]

    def _find(self, field: str, row: Mapping[str, Any]) -> Any:
        column = names.match(field, row)
        if column is not None or not row:
            self._inexact.add(field)
        return names.cell_in(row, field) if column is None else row[column]


def _text_of(cell: Any) -> str:
    if type(cell) is Unusable:
        raise InputError(cell.problem)
    return as_shown(cell)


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
