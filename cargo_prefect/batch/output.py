"""Where a run's rows go: checking the place before anything is spent, and writing without losing answers."""

import contextlib
import math
import os
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from cargo_prefect.api.errors import InputError
from cargo_prefect.batch.intake import Intake
from cargo_prefect.batch.layout import Layout, Step
from cargo_prefect.batch.options import BatchRequest
from cargo_prefect.batch.result import BatchResult
from cargo_prefect.batch.rows import Repeatable
from cargo_prefect.records import Output, Records, Table, names
from cargo_prefect.records.cells import Row, as_text, standard_spelling
from cargo_prefect.records.sink import Column
from cargo_prefect.records.storage import cause_of
lazy from cargo_prefect.records import TableOutput

_ANSWERS_ARE_KEPT = "The answers are kept; run the job again."


class Destination:
    """For a run with no `to`. Its subclasses write a file or a table."""

    def __init__(self, origin: Records) -> None:
        self.origin = origin
        """The file or table that the chain began with, or else nothing."""

    def lay_out(self, before: Layout, step: Step, intake: Intake) -> Layout:
        """The result's columns. Raises if they, or the rows, cannot be written."""
        replacing = self._earlier_output(before, step)
        _refuse_feedback([*before.steps, step], replacing)
        return before.then(step, replacing)

    def write(self, result: BatchResult[Any], *, is_failure: bool) -> str | None:
        """Write the result's rows. Returns what the user must be told if any were not."""
        return None

    def _earlier_output(self, before: Layout, step: Step) -> list[str]:
        """The columns of a source table that hold what this step gave on an earlier night."""
        if not (isinstance(self.origin, Table) and {step.status, step.error} <= set(before.inputs)):
            return []
        return step.clashes(before.inputs)


def destination_for(request: BatchRequest, origin: Records) -> Destination:
    if request.to is None:
        return Destination(origin)
    if isinstance(request.to, Table):
        return _Table(request.to, origin)
    return _File(request.to, origin, is_dry_run=request.dry_run)


class _Table(Destination):
    def __init__(self, table: Table, origin: Records) -> None:
        super().__init__(origin)
        self._output = TableOutput(table, source=origin)
        self._flags: dict[str, Step] = {}
        """The columns that mark corrected rows and that the table keeps, of steps with no corrections."""
        self._withheld: set[str] = set()
        """Earlier steps' results that would make a `where` pass over a row which a later step still owes."""

    def lay_out(self, before: Layout, step: Step, intake: Intake) -> Layout:
        replacing, steps = self._earlier_output(before, step), [*before.steps, step]
        if self._output.feeds_source:
            sources = self._output.written_columns(Layout([], steps).columns(nested=False))
            step.fed_back = set(sources)
            filtered = (sources.get(name) for each in steps for name in each.filters_on)
            self._withheld = {source for source in filtered if source and before.is_result(source)}
        _refuse_feedback(steps, replacing)
        self._output.rows_show_table &= not any(each.fed_back for each in before.steps)
        if self._output.is_source:
            replacing += [name for name in step.clashes(before.inputs) if name in step.fed_back]
        layout = before.then(step, replacing)
        flags = {f"{each.prefix}corrected": each for each in steps if not each.corrected}
        self._flags = {name: flags[name] for name in self._output.those_taken(flags)}
        if intake.columns:  # An empty list has no key to check, and nothing to write.
            self._output.check(self._columns(layout), Repeatable(intake.all_rows))
        return layout

    def write(self, result: BatchResult[Any], *, is_failure: bool) -> str | None:
        layout = result.stored_rows().layout
        if _could_not_begin(result) or not (result.total or layout.inputs):
            return None
        rows = Repeatable(lambda: map(partial(self._for_table, layout), result.rows()))
        try:
            written = self._output.write(self._columns(layout), rows)
        except InputError as error:
            result.stopped = "error"
            return f"{error} {_ANSWERS_ARE_KEPT}"
        result.output, result.written = self._output.label, written.changed
        result.not_in_table = written.missing
        return " ".join(written.problems) or None

    def _columns(self, layout: Layout) -> list[Column]:
        own = (column for column in layout.columns(nested=False) if column.name not in self._flags)
        return [*own, *(Column(name, {"type": "boolean"}) for name in self._flags)]

    def _for_table(self, layout: Layout, row: Row) -> Row:
        withheld = self._withheld if self._withheld and layout.is_unanswered(row) else ()
        for name, step in self._flags.items():
            if row[step.status] == "success":
                row[name] = False
        layout.for_table(row, marks_skipped=not self._output.feeds_source)
        for name in withheld:
            row.pop(name, None)
        return row


class _File(Destination):
    def __init__(self, to: str | os.PathLike[str], origin: Records, *, is_dry_run: bool) -> None:
        super().__init__(origin)
        self._output, self._is_dry_run = Output(to, source=origin), is_dry_run

    def lay_out(self, before: Layout, step: Step, intake: Intake) -> Layout:
        layout, total = super().lay_out(before, step, intake), intake.total + intake.total_skipped
        self._output.check(total, layout.names(nested=self._output.nested))
        if any(each.limit is not None for each in layout.steps) and not self._is_dry_run:
            _refuse_to_shorten(self._output, total, step.prefix)
        return layout

    def write(self, result: BatchResult[Any], *, is_failure: bool) -> str | None:
        output, counts, layout = self._output, result.counts, result.stored_rows().layout
        unanswered = result.total - counts["success"] - counts["skipped"]
        for row in result.rows("skipped") if len(layout.steps) > 1 else ():
            unanswered += layout.is_unanswered(row)
            is_failure = is_failure or any(row[step.status] == "not_sent" for step in layout.steps)
        # Failures that an earlier run has reported do not fail this one, but they must not empty the file.
        if (is_failure or unanswered > counts["success"]) and _would_lose_answers(result, output):
            remedy = "" if is_failure else " Set retry_failed to ask those rows again, or move the file away."
            return f"{output.label} was left as it was, since it has answers that this run lacks.{remedy}"
        if _could_not_begin(result):
            return None
        try:
            result.write_to(output)
        except Exception as error:  # Each of fsspec's stores has its own, and they can quote a signed URL.
            cause = cause_of(error)
            result.stopped = "error"
            return f"The output could not be written ({cause}). {_ANSWERS_ARE_KEPT}"
        result.output = output.label
        return None


def _could_not_begin(result: BatchResult[Any]) -> bool:
    return result.stopped == "error" and result.counts["not_sent"] + result.counts["skipped"] == result.total


def _refuse_feedback(steps: list[Step], replaced: Collection[str]) -> None:
    """Refuse a prompt that reads what any step writes back, since its rows would look new on the next run."""
    written = {*replaced, *(column for step in steps for column in step.fed_back)}
    for number, step in enumerate(steps):
        for column in step.reads:
            if names.alike(column, written) and not Layout([], steps[:number]).is_result(column):
                raise InputError(
                    f"A prompt depends on the column {column!r}, which results are written to, so its rows "
                    "would be paid for on every run. Write to another column, or leave it out of the prompt. "
                    "A later step gets an earlier one's answer from its result columns, and a query can give "
                    "another table's column another name."
                )


def _refuse_to_shorten(output: Output, limit: int, prefix: str) -> None:
    """Refuse a trial of the first rows that would replace an output with more answers than that."""
    with contextlib.suppress(_NotOursError):
        if next(islice(_answered_rows(output, prefix), limit, None), None):
            raise InputError(
                f"{output.label} has more than {limit:,} answers, and limit={limit} would cut it down to "
                "that. Write the trial to another file."
            )


class _NotOursError(Exception):
    """The present file cannot be read as an output."""


def _answered_rows(output: Output, prefix: str) -> Iterator[Row]:
    try:
        status = f"{prefix}status"
        yield from (row for row in output.present_rows(status) if row.get(status) == "success")
    except InputError:
        raise _NotOursError from None


def _would_lose_answers(result: BatchResult[Any], output: Output) -> bool:
    """Whether the present file has an answer for a row that has none in `result`.

    A format may respell a cell, so a run that ended early must not have fewer answers either.
    """
    successes = result.counts["success"]
    with contextlib.suppress(_NotOursError):
        answered = _answered_rows(output, result.column_prefix)
        if (first := next(answered, None)) is None:
            return False
        # A column that the prompt has gained since is not in the file.
        layout = result.stored_rows().layout
        # A row that lacks an earlier step's answer is still known by its cells.
        reads = [name for step in layout.steps for name in step.reads if not layout.is_result(name)]
        columns = [name for name in reads if names.alike(name, first)]
        lacking = {_identity(row, columns) for row in filter(layout.is_unanswered, result.rows())}
        most = successes if not (result.is_complete and successes) else math.inf
        rows = enumerate(chain([first], answered), 1)
        return any(count > most or _identity(row, columns) in lacking for count, row in rows)
    return False


def _identity(row: Row, columns: list[str]) -> int:
    """The same for a row as it is read and as it was written, with a quote before a formula."""
    return hash(tuple(standard_spelling(as_text(names.cell_in(row, name))).lstrip("'") for name in columns))
