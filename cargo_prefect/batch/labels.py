"""Reading the values that people type for an answer's field, and comparing them with an agent's."""

import contextlib
import json
import math
import re
import unicodedata
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import Any

import jsonschema_rs

from cargo_prefect.api.base import JSON
from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.chat.schema_parts import branches_of, choices_of, fields_of, parts_of
from cargo_prefect.records.cells import as_json, as_shown, as_text, standard_spelling
from cargo_prefect.records.sheet_cells import Formatted, Unusable
from cargo_prefect.records.write_text import unguarded

TEXT: JSON = {"type": "string"}

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_INTEGER = re.compile("[+-]?[0-9]{1,300}")
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)
_SHOWN_CHARACTERS = 60


def is_blank(cell: Any) -> bool:
    """Whether a cell gives no value. A formula whose result was not saved is not blank."""
    return cell is None or (isinstance(cell, str) and not (cell.strip() or isinstance(cell, Unusable)))


class Field:
    """One field of an answer, or a whole answer, as its schema describes it."""

    def __init__(self, schema: JSON) -> None:
        branches = branches_of(schema)
        is_date = any(branch.get("format") == "date" for branch in branches)
        self._validator = jsonschema_rs.validator_for(schema, validate_formats=is_date)
        self._choices = [choice for branch in branches for choice in choices_of(branch)]
        self._words = {choice for choice in self._choices if isinstance(choice, str)}
        self._items = Field({"anyOf": kinds}) if (kinds := parts_of(branches, "items")) else None
        self._fields = {name: Field(its) for name, its in fields_of(schema).items() if isinstance(its, dict)}
        self._is_tuple = any("prefixItems" in branch for branch in branches)
        self._is_free_text = any(
            "string" in branch.get("type", "string") and not choices_of(branch) for branch in branches
        )
        self.empty_values: list[Any] = list(filter(self.allows, (None, "", [])))
        """What an output's blank cell may stand for."""

    @property
    def is_choice(self) -> bool:
        """Whether it is an enum, a boolean, or a list of those."""
        return bool(self._choices or (self._items and self._items.is_choice))

    @property
    def holds_free_text(self) -> bool:
        """Whether it, or any part of it, is text that is not one of some choices."""
        parts = filter(None, [self._items, *self._fields.values()])
        return self._is_free_text or any(part.holds_free_text for part in parts)

    def allows(self, value: Any) -> bool:
        return self._validator.is_valid(value)

    def read(self, cell: Any) -> Any:
        """The value that a cell stands for.

        Raises:
            InputError: The schema allows no such value. The message is a clause that names the cell.
        """
        if isinstance(cell, Unusable):
            raise InputError(cell.problem)
        cell = unguarded(cell)
        is_text = isinstance(cell, str) and cell not in self._words and self.allows(cell)
        for value in self._readings(cell):
            # Where any text will do, `007` and `n` are text. Only what an output would write is more.
            if self.allows(value) and not (is_text and value != cell and as_json(value) != cell):
                return value
        text, choices = as_text(cell).strip(), (self._items or self)._choices
        raise InputError(
            f"the schema cannot produce {text[:_SHOWN_CHARACTERS]!r}."
            + near_matches(text[:_SHOWN_CHARACTERS], map(as_text, choices))
        )

    def comparable(self, value: Any) -> Hashable:
        """A form in which values are equal if they differ only in spelling, or in the order of a list."""
        if value in ("", []):
            return None
        if isinstance(value, str):
            return value if value in self._words else _folded(value)
        if isinstance(value, list):
            items = list(map((self._items or ANY).comparable, value))
            return tuple(items if self._is_tuple else sorted(items, key=repr))
        if isinstance(value, dict):
            given = ((name, part) for name, part in value.items() if part is not None)
            return frozenset((name, self._fields.get(name, ANY).comparable(part)) for name, part in given)
        if isinstance(value, bool):
            return bool, value  # Python would take True for 1.
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def _readings(self, cell: Any) -> Iterator[Any]:
        """What a cell could mean, the likeliest first."""
        if isinstance(cell, list | dict):
            yield from self._container_readings(json.loads(as_json(cell)))
            return
        text = as_text(cell if isinstance(cell, str) else standard_spelling(cell))
        folded = _folded(text)
        if text in self._words:
            yield text
        yield from _if_only([word for word in self._words if _folded(word) == folded])
        if _INTEGER.fullmatch(folded):
            yield int(folded)
        elif _NUMBER.fullmatch(folded) and math.isfinite(number := float(folded)):
            yield int(number) if number.is_integer() else number
        if folded in _BOOLEANS:
            yield _BOOLEANS[folded]
        if folded == "null":
            yield None
        if folded[:1] in ("[", "{"):
            with contextlib.suppress(ValueError, RecursionError):
                yield from self._container_readings(json.loads(text))
        yield as_shown(cell) if isinstance(cell, Formatted) else text
        yield from _if_only([word for word in self._words if _as_words(word) == _as_words(text)])
        if self._items and self._items.is_choice:
            yield from self._container_readings([part for part in re.split("[,;]", text) if part.strip()])

    def _container_readings(self, value: Any) -> Iterator[Any]:
        yield value
        with contextlib.suppress(InputError):
            if isinstance(value, list) and self._items:
                yield list(map(self._items.read, value))
            elif isinstance(value, dict):
                yield {name: self._fields.get(name, ANY).read(part) for name, part in value.items()}


def _if_only(words: list[str]) -> list[str]:
    """The words, unless there are several, between which nobody should guess."""
    return words if len(words) == 1 else []


@lru_cache(maxsize=4096)
def _folded(text: str) -> str:
    return str(standard_spelling(" ".join(unicodedata.normalize("NFC", text).casefold().split())))


def _as_words(text: str) -> list[str]:
    """So that `Card arrival` can stand for `card_arrival`."""
    return re.split("[ _-]", _folded(text))


ANY = Field({})
