"""What a bulk run returns."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, get_args

from pydantic import BaseModel, Field, PrivateAttr
lazy import pandas
lazy import polars

from cargo_prefect import markup
from cargo_prefect.api.errors import InputError
from cargo_prefect.batch.layout import FAILURES as FAILURES
from cargo_prefect.batch.layout import Status
from cargo_prefect.batch.packing.audit import Audit
from cargo_prefect.batch.rows import Repeatable, ResultRows
from cargo_prefect.batch.scheduler import StopReason
from cargo_prefect.records import Output
from cargo_prefect.records.cells import Row

_NOTEBOOK_ROWS = 10


class BatchResult[AnswerT: BaseModel = Any](BaseModel):
    """The figures of a bulk run. Its rows stay on disk until a method such as `rows()` reads them.

    Attributes:
        job: The job's name.
        agent_name: The agent that answered.
        agent_url: Its page in Cargo.
        total: How many rows the input has.
        counts: How many rows have each status.
        sent: How many prompts this call paid for. With `pack`, one that was asked again counts again.
        reused: How many rows got their answer from an earlier run, another worker or an equal row.
        credits: What this call paid.
        earlier_sent: How many of the job's prompts the flow run paid for in other calls, such as an
            estimate or an earlier attempt. They count as `reused`, and are not in `sent`.
        earlier_credits: What those cost. It is not in `credits`.
        job_credits: What the job has cost over all of its runs.
        unpriced: How many records `credits` leaves out, because Cargo gave no cost, or they were left on it.
        asked: How many rows this flow run asked, in any of its tasks and attempts.
        new_failures: How many of those failed.
        stale: How many rows show an answer older than `max_age`, since no newer one could be had.
        corrected: How many rows show a correction.
        unmatched_corrections: Where the corrections are that match no row or only skipped ones, such
            as `line 3 of fixes.csv`.
        causes: The commonest errors, and how many rows have each.
        pack_size: With `pack`, the most rows that the job puts in one message. 1 if they go alone after
            all.
        audit: With `pack`, the job's audit, if it has had one.
        asked_again: How often these rows were paid for a second time, in any run: for the audit, or after
            a bad pack.
        saved: What this run's rows would have cost alone, at the price that the audit found, less
            `credits`.
        seconds: How long the run took.
        stopped: Why the run ended early: `"cap"`, `"credits"`, `"failures"`, `"error"` or `"cancelled"`.
            None if it reached its end.
        output: Where the rows were written, if they were.
        written: For a table, how many of its rows were changed or added.
        not_in_table: How many rows were left out, since a table that is only updated does not have their
            key.
        column_prefix: What the names of the result's columns start with.
        new: In a dry run, how many prompts a real one would send.
        new_messages: In a dry run with `pack`, about how many messages they would take, if an audit that
            is due passes.
        prompts: In a dry run, the first few new prompts.
    """

    job: str
    agent_name: str
    agent_url: str
    total: int = 0
    counts: dict[Status, int] = Field(default_factory=lambda: dict.fromkeys(get_args(Status), 0))
    sent: int = 0
    reused: int = 0
    credits: float = 0.0
    earlier_sent: int = 0
    earlier_credits: float = 0.0
    job_credits: float = 0.0
    unpriced: int = 0
    asked: int = 0
    new_failures: int = 0
    stale: int = 0
    corrected: int = 0
    unmatched_corrections: list[str] = Field(default=[], repr=False)
    causes: dict[str, int] = Field(default={}, repr=False)
    pack_size: int | None = None
    audit: Audit | None = None
    asked_again: int = 0
    saved: float | None = None
    seconds: float = 0.0
    stopped: StopReason | None = None
    output: str | None = None
    written: int | None = None
    not_in_table: int = 0
    column_prefix: str = Field(default="cargo_", repr=False)
    new: int | None = None
    new_messages: int | None = None
    prompts: list[str] = Field(default=[], repr=False)

    _rows: ResultRows | None = PrivateAttr(None)
    _unsent_refreshes: int = PrivateAttr(0)
    _no_longer_valid: int = PrivateAttr(0)

    if not TYPE_CHECKING:

        def __class_getitem__(cls, model):
            """Only for type checkers. As a flow's parameter, a subclass would get a copy that has no rows."""
            return cls

    @property
    def failed(self) -> int:
        return sum(self.counts[status] for status in FAILURES)

    @property
    def is_complete(self) -> bool:
        """Whether every row that was due has been asked, with whatever outcome."""
        return not (self.stopped or self.counts["not_sent"] or self._unsent_refreshes)

    def rows(self, *statuses: Status) -> Iterator[Row]:
        """Each input row with its result columns, as a dict, in input order.

        Args:
            *statuses: Only the rows that have one of these, such as `"error"`. With none, all rows.
        """
        return self.stored_rows().having(*statuses)

    def answers(self) -> Iterator[tuple[Row, AnswerT]]:
        """Each row that succeeded, with its answer: an output model's instance, a JSON value or text."""
        return self.stored_rows().answers()

    def to_pandas(self) -> Any:
        """All rows as a pandas frame, with a column for each field of a structured answer."""
        # An integer column that has a gap would otherwise become floats.
        return pandas.DataFrame(self._by_column(), dtype=object).convert_dtypes()

    def to_polars(self) -> Any:
        """All rows as a Polars frame, with a column for each field of a structured answer."""
        return polars.DataFrame(self._by_column(), strict=False)

    def write(self, to: Any, *statuses: Status) -> None:
        """Write the rows to another file.

        Args:
            to: Its path or URL. The extension picks the format.
            *statuses: Only the rows that have one of these, such as `*FAILURES`. With none, all rows.
        """
        self.write_to(Output(to, source=()), *statuses)

    def write_to(self, output: Output, *statuses: Status) -> None:
        """Write the rows to an output that a run has already checked. `write` takes a path.

        Args:
            output: Where they go.
            *statuses: Only the rows that have one of these. With none, all rows.
        """
        read = self.rows if output.nested else self._flat_rows
        rows = self.stored_rows()
        columns = rows.layout.columns(nested=output.nested)
        output.write(columns, Repeatable(lambda: read(*statuses)), for_excel=rows.is_from_excel)

    def stored_rows(self) -> ResultRows:
        if self._rows is None:
            raise InputError("A stored result, or a dry run's, has only counts. Read the output file.")
        return self._rows

    def flow_run_figures(self) -> tuple[int, int, float]:
        """`sent`, `reused` and `credits` for the whole flow run, with its estimate and earlier attempts."""
        credits = round(self.credits + self.earlier_credits, 9)
        return self.sent + self.earlier_sent, max(0, self.reused - self.earlier_sent), credits

    def about_failures(self) -> str:
        """What to do about the rows that failed. Empty if none did."""
        steps = [f"Each failed row's {self.column_prefix}error says why."] if self.failed else []
        if self.failed > self.counts["unknown"]:
            steps.append("Set retry_failed to ask them again.")
        if unknown := self.counts["unknown"]:
            steps.append(
                f"{markup.count(unknown, 'row')} of unknown outcome may have been billed. A rerun picks up "
                "any that are still open on Cargo, and only resend_unknown pays for the others again."
            )
        return " ".join(steps)

    def summary(self) -> str:
        if self.new is not None:
            packed = ""
            if self.new and self.new_messages:
                how = f"with packs of {self.pack_size}" if self.pack_size != 1 else "as they would go alone"
                packed = f" in about {self.new_messages:,} messages, {how}"
            skipped = f" ({self.counts['skipped']:,} skipped)" if self.counts["skipped"] else ""
            return (
                f"Dry run: {self.total:,} rows{skipped}, {self.new:,} new prompts{packed}. Nothing was sent."
                + self._corrections()
            )
        counts = ", ".join(f"{count:,} {status}" for status, count in self.counts.items() if count)
        stale = f"; {self.stale:,} could not be refreshed" if self.stale else ""
        sent, reused, credits = self.flow_run_figures()
        earlier = f" ({self.earlier_sent:,} by an estimate or an earlier try)" if self.earlier_sent else ""
        return (
            f"{self.total:,} rows{': ' if counts else ''}{counts}{stale}. "
            f"Sent {sent:,}{earlier}, reused {reused:,}, {markup.cost(credits, self.unpriced)}."
            + self._corrections()
            + self._packing()
            + (f" The table lacks {self.not_in_table:,} of the rows." if self.not_in_table else "")
        )

    def _corrections(self) -> str:
        unmatched = len(self.unmatched_corrections)
        return (f" Corrected {markup.count(self.corrected, 'row')}." if self.corrected else "") + (
            f" {markup.count(unmatched, 'correction')} matched no row." if unmatched else ""
        )

    def _packing(self) -> str:
        if not (self.pack_size and self.sent):
            return ""
        facts = [self.audit.summary()] if self.audit else []
        if self.pack_size > 1:
            facts.append(f"Up to {self.pack_size} rows went in a message.")
        elif not self.stopped:
            facts.append(
                "Rows went alone."
                if self.audit
                else "Rows went alone: too few to repay an audit, or too long."
            )
        if self.asked_again:
            facts.append(f"Rows were asked again {self.asked_again:,} times.")
        if self.saved is not None:
            facts.append(
                f"Packing {'saved' if self.saved >= 0 else 'lost'} about {abs(self.saved):,.3g} credits."
            )
        return "".join(f" {fact}" for fact in facts)

    def _repr_html_(self) -> str:
        """The summary and the first rows, for a notebook."""
        heading = markup.page(
            markup.title(f"Job {self.job}: {self.agent_name}"), markup.paragraph(self.summary())
        )
        if self._rows is None:
            return markup.page(
                heading, markup.table(["First prompts"], [[prompt] for prompt in self.prompts])
            )
        rows = list(islice(self._flat_rows(), _NOTEBOOK_ROWS))
        names = self._rows.layout.names(nested=False)
        names = [name for name in names if any(row.get(name) is not None for row in rows)]
        causes = [(f"{count:,}", cause) for cause, count in self.causes.items()]
        return markup.page(
            heading,
            markup.table(names, [list(map(row.get, names)) for row in rows], 80, fit=False),
            markup.table(["Rows", "Cause of failure"], causes),
        )

    def _flat_rows(self, *statuses: Status) -> Iterator[Row]:
        return map(self.stored_rows().layout.flatten, self.rows(*statuses))

    def _by_column(self) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {name: [] for name in self.stored_rows().layout.names(nested=False)}
        for row in self._flat_rows():
            for name, cells in columns.items():
                cells.append(row.get(name))
        return columns
