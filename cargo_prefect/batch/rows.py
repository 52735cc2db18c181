"""A result's rows, which stay on disk, and reading them as the records of a chain's next step."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from cargo_prefect.batch.layout import Layout, Status
from cargo_prefect.batch.spool import Spool
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.chat.written_form import WrittenForm
from cargo_prefect.records import Records
from cargo_prefect.records.cells import Row, as_json

AS_GIVEN = "\0as given"
"""While a row is a step's input, this key holds its `AsGiven`. No user's function or output sees it."""


class GivenAnswer(NamedTuple):
    """What identifies an earlier step's answer, in ways that no edit of its schema changes."""

    identities: tuple[Any, ...]
    """One or two, the more exact first."""
    text: str | None = None
    """As the agent wrote it, unless a correction has changed it."""
    identity_if_whole: str | None = None
    """The identity that it will have if its correction ever covers every field."""

    @classmethod
    def corrected(cls, prompt: str, fields: Row, basis: str | None, *, changes_it: bool) -> GivenAnswer:
        """That of an answer to `prompt`, in which `fields` are laid over the agent's text, if it has one."""
        exact, if_whole = as_json([basis, fields]), as_json({prompt: fields})
        if not basis:
            return cls((exact, if_whole))
        return cls((exact,), None, if_whole) if changes_it else cls((exact, basis), basis, if_whole)


type AsGiven = dict[str, GivenAnswer]
"""By the column of each earlier answer."""


@dataclass(repr=False)
class ResultRows:
    """Every row of a run, with its result columns."""

    layout: Layout
    schema: OutputSchema | None
    origin: Records
    """The file or table that the chain began with, or else nothing."""
    pages: Spool[list[Row]] = field(default_factory=Spool)
    texts: Spool[list[str | None]] = field(default_factory=Spool)
    """Where there is a schema, each answer as the agent wrote it, if it did."""
    as_given: Spool[list[AsGiven | None]] = field(default_factory=Spool)
    """For the earlier steps' answers, and for this step's if it was corrected."""
    is_from_excel: bool = False
    """Whether a CSV output needs a byte-order mark."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Neither the rows nor a database's password may go with a stored copy, which has None instead."""
        return _nothing, ()

    def __deepcopy__(self, memo: Any) -> ResultRows:
        return self

    def having(self, *statuses: Status) -> Iterator[Row]:
        """Those whose last step has one of `statuses`, or all."""
        column = self.layout.steps[-1].status
        for page in self.pages:
            yield from (row for row in page if row[column] in statuses) if statuses else page

    def answers(self) -> Iterator[tuple[Row, Any]]:
        step, schema = self.layout.steps[-1], self.schema
        if not (schema and schema.model):
            return ((row, row[step.answer]) for row in self.having("success"))
        pairs = (
            pair for page in zip(self.pages, self.texts, strict=True) for pair in zip(*page, strict=True)
        )
        form = WrittenForm(schema)
        return (
            (
                row,
                form.instance(row[step.answer], text)
                if row.get(step.corrected or "")
                else schema.parse(text or ""),
            )
            for row, text in pairs
            if row[step.status] == "success"
        )


@dataclass
class Repeatable:
    """Rows that can be iterated more than once."""

    read: Callable[[], Iterator[Row]]

    def __iter__(self) -> Iterator[Row]:
        return self.read()


class EarlierRows:
    """A result's rows as an input, with the methods of a `Source`."""

    is_iterator = False

    def __init__(self, rows: ResultRows) -> None:
        self._rows, self.is_from_excel = rows, rows.is_from_excel
        # An empty list has no columns, so a later step's fields cannot be checked.
        is_blank = not rows.layout.inputs and not any(rows.pages)
        self.columns = [] if is_blank else rows.layout.names(nested=False)

    def __iter__(self) -> Generator[tuple[int, Row]]:
        yield from enumerate(self._rows.having(), 1)

    def as_given(self) -> Iterator[AsGiven]:
        """Each row's, in order."""
        rows, column = self._rows, self._rows.layout.steps[-1].answer
        texts = chain.from_iterable(rows.texts) if rows.schema else (row[column] for row in rows.having())
        for known, text in zip(chain.from_iterable(rows.as_given), texts, strict=True):
            yield ({column: GivenAnswer((text,), text)} if text else {}) | (known or {})

    def describe(self, where: int) -> str:
        return f"row {where}"

    def refuse_if_blank(self) -> None:
        """The earlier step has done that."""


def _nothing() -> None:
    return None
