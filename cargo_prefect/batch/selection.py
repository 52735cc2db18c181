"""Which rows a run skips: those that `where` refuses, and those that lack an answer which they need."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.batch.layout import Step
from cargo_prefect.records import Prompt
from cargo_prefect.records.cells import Row
from cargo_prefect.records.prompt_function import place_of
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
        if self._where is None:
            return None
        gap = next(filter(_is_gap, row.values()), None) if Unusable in map(type, row.values()) else None
        watched = None if gap is None else _RowWithGaps(row)
        try:
            return None if self._where(watched or dict(row)) else Skip(None)
        except Exception as error:
            if isinstance(error, TypeError | AttributeError):
                if unanswered:  # It looked into a missing answer.
                    return _lacking(unanswered[0])
                if gap is not None:  # It needs the whole row as a dict, as `json.dumps` does.
                    raise InputError(gap.problem) from None
            hint = near_matches(str(error), row) if isinstance(error, KeyError) else ""
            raise InputError(
                f"The `where` function raised {type(error).__name__}{place_of(error)}.{hint}"
            ) from None
        finally:
            if watched and watched.problem:
                raise InputError(watched.problem) from None

    def _needs(self, step: Step, row: Row) -> bool:
        if function := self._prompt.function:
            return function.depends_on(row, step.answer)
        answer = step.answer.casefold()
        return any(f"{field.casefold()}.".startswith(f"{answer}.") for field in self._prompt.fields)


class _RowWithGaps(Mapping[str, Any]):
    """A row with cells that only look blank, as a formula with no result does. It notes the use of one."""

    def __init__(self, row: Row) -> None:
        self._row = row
        self.problem: str | None = None

    def __getitem__(self, name: str) -> Any:
        if _is_gap(cell := self._row[name]):
            self.problem = cell.problem
        return cell

    def __iter__(self) -> Iterator[str]:
        return iter(self._row)

    def __len__(self) -> int:
        return len(self._row)


def _is_gap(cell: Any) -> bool:
    return type(cell) is Unusable and not cell


def _lacking(step: Step) -> Skip:
    return Skip(f"It has no {step.answer}.")
