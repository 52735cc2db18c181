"""Everything that can be asked of an evaluation."""

import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from cargo_prefect.api.base import JSON
from cargo_prefect.api.errors import InputError
from cargo_prefect.api.once import SETTLE
from cargo_prefect.batch.options import BatchRequest, Budget, EarlierResult, JournalLocation, check_number
from cargo_prefect.chat.schema import OutputSchema, SchemaLike
from cargo_prefect.chat.wait import DEFAULT_TIMEOUT
from cargo_prefect.records import Links, Records

PromptLike = str | Callable[[Mapping[str, Any]], str]


@dataclass(repr=False)
class Evaluation:
    """Which rows an evaluation asks, how it scores them, and what it may spend.

    Args:
        records: The labelled rows: anything that `run_batch` takes as records.
        prompt: Text with `{Column name}` fields, or a function of the row. That is not shown the labels.
        job: The evaluation's name. Within it, each candidate pays for a prompt once. It cannot also be the
            name of a `run_batch` job.
        expected: For each field of the answer, by name or dotted path, the column that holds its label. For
            an answer that is plain text, the column's name alone. By default the columns are those of an
            output or of corrections, such as `cargo_answer.tier`, or are named for their fields; those
            that hold sentences are not compared.
        output_schema: A Pydantic model or a JSON Schema for the answers, in place of the agent's own.
        sample: How many of the labelled rows to ask. They are the same for every candidate and every run,
            and a larger sample contains a smaller one.
        wrong_to: A file for the rows that each candidate got wrong, with its answers.
        max_credits: The most that this flow run may spend, over all candidates.
        max_job_credits: The most that the job may spend over all of its runs.
        budget: A lifetime cap that is shared with other jobs.
        concurrency: The most messages in flight. 32 by default.
        record_timeout: Seconds after which an answer is cancelled, and counts as wrong.
        settle: Seconds for which a request whose reply was lost is looked for, before it is sent again.
        retry_failed: Whether to pay again for rows that failed in an earlier run.
        resend_unknown: Whether to pay again for rows that may have been billed, and whose answer is lost.
        encoding: Of a text file. UTF-8 by default.
        quoted: Whether double quotes enclose a CSV or TSV cell, or are text.
        sheet: The sheet of a workbook to read.
        links: Whether a sheet's linked cell gives its `text` or its `address`.
        journal: A SQLite file, a PostgreSQL URL or a Secret block that holds one, as for `run_batch`.
    """

    records: Records | EarlierResult
    _: KW_ONLY
    prompt: PromptLike
    job: str
    expected: Mapping[str, str] | str | None = None
    output_schema: SchemaLike | None = None
    sample: int | None = None
    wrong_to: str | os.PathLike[str] | None = None
    max_credits: float | None = None
    max_job_credits: float | None = None
    budget: Budget | None = None
    concurrency: int | None = None
    record_timeout: float = DEFAULT_TIMEOUT
    settle: float = SETTLE
    retry_failed: bool = False
    resend_unknown: bool = False
    encoding: str | None = None
    quoted: bool | None = None
    sheet: str | None = None
    links: Links | None = None
    journal: JournalLocation = None

    def __post_init__(self) -> None:
        self.as_batch()  # It checks the options that the two have in common.
        check_number("sample", self.sample, 1, whole=True, optional=True)
        pairs = self.expected.items() if isinstance(self.expected, Mapping) else None
        is_mapping = pairs and all(isinstance(name, str) for pair in pairs for name in pair)
        if not (is_mapping or isinstance(self.expected, str | None)):
            raise InputError(
                '`expected` must name the column of each field\'s label, as {"tier": "Tier"} does.'
            )

    def as_batch(self, **changes: Any) -> BatchRequest:
        """A bulk run with the options that it has in common with this, and `changes`."""
        common = {each.name for each in fields(Evaluation)} & {each.name for each in fields(BatchRequest)}
        return BatchRequest(**{"agent": "", **{name: getattr(self, name) for name in common}, **changes})


@dataclass(frozen=True, repr=False)
class Candidate:
    """One way of answering the rows."""

    name: str
    prompt: PromptLike
    schema: OutputSchema | None
    model: str | None
    pack: int | None
    identity: JSON
    """All that shapes its answers apart from its prompt, in a form that is the same in every run."""
    prepare: Callable[[str], Awaitable[JSON]]
    """Stores any files that it needs with the agent of this uuid, and returns its messages' settings."""
