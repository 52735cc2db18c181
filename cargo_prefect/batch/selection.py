"""Which rows a run skips: those that `where` refuses, and those that lack an answer which they need."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.batch.layout import Step
from cargo_prefect.records import Prompt
from cargo_prefect.records.cells import Row
from cargo_prefect.records.prompt_function import PromptFunction, place_of
from cargo_prefect.records.sheet_cells import Unusable


class Skip(NamedTuple):
    reason: str | None
    """None if `where` refused the row."""


class Selection:
    """Decides of each row whether it is asked."""

    def __init__(
        self, prompt: Prompt, where: Callable[[Mapping[str, Any]], Any] | None, earlier: list[Step]
    ) -> None:
        self._prompt, self._where, self._earlier = prompt, where, earlier
        self.takes_all = not (where or earlier)

    def skip(self, row: Row) -> Skip | None:
        """Why a row is not asked, or None if it is."""
        unanswered = [step for step in self._earlier if row[step.status] != "success"]
        for step in unanswered:
            has_failed = row[step.status] != "skipped"
            if (self._where and has_failed) or self._needs(step, row):
                return _lacking(step)
        if self._where and Unusable in map(type, row.values()):
            _refuse_missing_cells(self._where, row)
        try:
            return None if self._where is None or self._where(dict(row)) else Skip(None)
        except Exception as error:
            if unanswered and isinstance(
                error, TypeError | AttributeError
            ):  # It looked into a missing answer.
                return _lacking(unanswered[0])
            hint = near_matches(str(error), row) if isinstance(error, KeyError) else ""
            raise InputError(
                f"The `where` function raised {type(error).__name__}{place_of(error)}.{hint}"
            ) from None

    def _needs(self, step: Step, row: Row) -> bool:
        if function := self._prompt.function:
            return function.depends_on(row, step.answer)
        answer = step.answer.casefold()
        return any(f"{field.casefold()}.".startswith(f"{answer}.") for field in self._prompt.fields)


def _refuse_missing_cells(where: Callable[[Mapping[str, Any]], Any], row: Row) -> None:
    """Refuse a row if `where` goes by a cell that only looks blank, as a formula with no result does."""
    verdict = PromptFunction(lambda row: str(bool(where(row))))
    for column, cell in row.items():
        if type(cell) is Unusable and not cell and verdict.depends_on(row, column):
            raise InputError(cell.problem)


def _lacking(step: Step) -> Skip:
    return Skip(f"It has no {step.answer}.")
