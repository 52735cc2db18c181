"""A prompt that is a function of the record: calling it, and learning which columns it depends on."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any

from cargo_prefect.api.errors import InputError, near_matches


def source_of(function: Callable[..., Any]) -> str:
    """A function's own code, as far as Python can show it."""
    try:
        return inspect.getsource(function)
    except OSError, TypeError:
        code = getattr(function, "__code__", None)
        return repr(code and (code.co_code, [c for c in code.co_consts if isinstance(c, str)]))


def place_of(error: Exception) -> str:
    """Where a user's function raised, for a message that is written where it was called."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    return f" at line {frames[0].lineno} of {frames[0].filename}" if frames else ""


class PromptFunction:
    """Calls a user's function. Its columns tell an edited function from an edited row."""

    def __init__(self, function: Callable[[Mapping[str, Any]], str], hidden: Collection[str] = ()) -> None:
        self._function, self._hidden = function, hidden
        self.columns: dict[str, None] = {}
        """Those that its prompts have depended on so far, in order of first use."""

    @property
    def source(self) -> str:
        return source_of(self._function)

    def render(self, row: Mapping[str, Any]) -> str:
        """The prompt for one of the user's rows."""
        try:
            text = self._function(self._copy(row))
        except Exception as error:
            # The error's own words often quote a cell, so give only its kind and place.
            hint = near_matches(str(error), row) if isinstance(error, KeyError) else ""
            raise InputError(
                f"The prompt function raised {type(error).__name__}{place_of(error)}.{hint}"
            ) from None
        if not isinstance(text, str):
            raise InputError(f"The prompt function returned {type(text).__name__}, not a string.")
        return text

    def study(self, row: Mapping[str, Any], text: str) -> None:
        """Learn which of a row's columns its prompt `text` depends on, by calling the function again."""
        if not row.keys() <= self.columns.keys() and self._without(row, row.keys() - self.columns) != text:
            self._learn_columns(row, text)

    def depends_on(self, row: Mapping[str, Any], column: str) -> bool:
        """Whether the function asks for a column of this row, or makes another prompt without it."""
        watched = WatchedRow(self._copy(row))
        watched.read = {}
        with contextlib.suppress(Exception):
            self._function(watched)
        return column in watched.read or self._without(row, {column}) != self.try_render(row)

    def try_render(self, row: Mapping[str, Any]) -> str | None:
        """The prompt for a row that the user did not give, or None if the function cannot take it."""
        try:
            text = self._function(self._copy(row))
        except Exception:
            return None
        return text if isinstance(text, str) else None

    def _copy(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return (
            {name: cell for name, cell in row.items() if name not in self._hidden}
            if self._hidden
            else dict(row)
        )

    def _without(self, row: Mapping[str, Any], columns: Collection[str]) -> str | None:
        return self.try_render({name: cell for name, cell in row.items() if name not in columns})

    def _learn_columns(self, row: Mapping[str, Any], text: str) -> None:
        """Add the columns that the function asks for by name, and those without which `text` changes.

        The second kind is read unseen, as by `**row`, `json.dumps` or Pydantic.
        """
        watched = WatchedRow(self._copy(row))
        watched.read = self.columns
        with contextlib.suppress(Exception):
            self._function(watched)
        needless = row.keys() - self.columns
        if self._without(row, needless) == text:
            return
        needless = set()
        for name in [name for name in row if name not in self.columns]:
            if self._without(row, needless | {name}) == text:
                needless.add(name)
            else:
                self.columns[name] = None


class WatchedRow(dict[str, Any]):
    """A copy of a record that notes which columns are asked for."""

    __slots__ = ("read",)
    read: dict[str, None]

    def __getitem__(self, name: str) -> Any:
        self._note(name)
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        self._note(name)
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._note(name)
        return super().get(name, default)

    def _note(self, name: object) -> None:
        if isinstance(name, str):
            self.read[name] = None
