"""Which rows a run skips: those that `where` refuses, and those that lack an answer which they need."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.batch.layout import Step
from cargo_prefect.records import Prompt
from cargo_prefect.records.cells import Row
from cargo_prefect.records.names import is_within
from cargo_prefect.records.prompt_function import WatchedRow, place_of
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
        self.columns: dict[str, None] = {}
        """Those that `where` has asked for by name."""

    def skip(self, row: Row) -> Skip | None:
        """Why a row is not asked, or None if it is."""
        unanswered = [step for step in self._earlier if row[step.status] != "success"]
        for step in unanswered:
            has_failed = row[step.status] != "skipped"
            if (self._where and has_failed) or self._needs(step, row):
                return _lacking(step)
        if self._where is None:
            return None
        gaps = _gaps_in(row)
        watched = WatchedRow(row | gaps if gaps else row)
        watched.read = {} if gaps else self.columns
        try:
            return None if self._where(watched) else Skip(None)
        except Exception as error:
            if gaps and not _raises(self._where, row):  # It cannot take a gap, as `json.dumps` cannot.
                raise InputError(next(iter(gaps.values())).problem) from None
            if unanswered and isinstance(
                error, TypeError | AttributeError
            ):  # It looked into a missing answer.
                return _lacking(unanswered[0])
            hint = near_matches(str(error), row) if isinstance(error, KeyError) else ""
            raise InputError(
                f"The `where` function raised {type(error).__name__}{place_of(error)}.{hint}"
            ) from None
        finally:
            for column, gap in gaps.items():
                if gap.is_used or column in watched.read:
                    raise InputError(gap.problem) from None

    def _needs(self, step: Step, row: Row) -> bool:
        if function := self._prompt.function:
            return function.depends_on(row, step.answer)
        return any(is_within(field, step.answer) for field in self._prompt.fields)


class _Gap:
    """Stands for a cell that only looks blank, as a formula with no result does, and notes any use."""

    def __init__(self, problem: str) -> None:
        self.problem, self.is_used = problem, False

    def __bool__(self) -> bool:
        self.is_used = True
        return False

    def __eq__(self, other: object) -> bool:
        return bool(self)

    def __repr__(self) -> str:
        self.is_used = True
        return ""


def _gaps_in(row: Row) -> dict[str, _Gap]:
    if Unusable not in map(type, row.values()):
        return {}
    return {name: _Gap(cell.problem) for name, cell in row.items() if type(cell) is Unusable and not cell}


def _raises(where: Callable[[Mapping[str, Any]], Any], row: Row) -> bool:
    try:
        where(dict(row))
    except Exception:
        return True
    return False


def _lacking(step: Step) -> Skip:
    return Skip(f"It has no {step.answer}.")
