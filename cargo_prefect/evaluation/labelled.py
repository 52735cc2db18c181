"""Reading and checking the labelled rows, and drawing a sample of them, before anything is spent."""

import hashlib
import heapq
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from cargo_prefect.api.base import JSON
from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.batch.copied_rows import WHOLE, answer_columns, identity, output_prefixes
from cargo_prefect.batch.inputs import open_input
from cargo_prefect.batch.intake import reading
from cargo_prefect.batch.labels import ANY, TEXT, Field, is_blank
from cargo_prefect.batch.spool import Spool
from cargo_prefect.chat.schema_parts import fields_of
from cargo_prefect.evaluation.options import Candidate, Evaluation
from cargo_prefect.records import Prompt, Records, names
from cargo_prefect.records.cells import Row, as_json, as_text
from cargo_prefect.records.sheet_cells import without_respelling
from cargo_prefect.records.write_text import unguarded

MOST_ROWS = 100_000

_PREFIX = "cargo_"
_PAGE_ROWS = 500
_NAMED_LABELS = 5
_MOST_WORDS = 3


class LabelledRow(NamedTuple):
    """A row, with its prompt and its labels as each candidate has them."""

    rank: bytes
    """A sample is the rows of the lowest ranks."""
    number: int
    place: str
    """Such as "line 3 of labelled.csv"."""
    cells: Row
    prompts: tuple[str, ...]
    labels: tuple[dict[str, Any], ...]
    """By field. One whose cell is blank is left out."""


@dataclass
class Labelled:
    """The rows to ask, and how many were left out."""

    columns: list[str]
    label_columns: dict[str, str]
    """By field."""
    fields: list[dict[str, Field]]
    """For each candidate."""
    origin: Records
    is_from_excel: bool
    rows: list[LabelledRow] = field(default_factory=list)
    unlabelled: int = 0
    repeated: int = 0
    not_sampled: int = 0
    not_compared: list[str] = field(default_factory=list)
    """Answer columns that hold sentences."""


def read_labelled(evaluation: Evaluation, candidates: Sequence[Candidate]) -> Labelled:
    """Read the rows that have a label.

    Raises:
        InputError: A column is missing, or a label is one that some candidate could never give.
    """
    prompt, source, origin, earlier = open_input(evaluation.as_batch())
    pages: Spool[list[tuple[int, Row]]] = Spool()
    with reading(source) as records:
        while page := list(islice(records, _PAGE_ROWS)):
            pages.append(page)
    if not source.columns:
        source.refuse_if_blank()
        raise InputError("There are no rows to evaluate.")
    answer_fields = fields_of(candidates[0].schema.written) if candidates[0].schema else {}
    if evaluation.expected is None:
        found = _answer_columns(answer_fields, source.columns, prompt.fields)
        columns = _without_prose(found, answer_fields, (row for page in pages for _, row in page))
    else:
        found = columns = _expected_columns(evaluation.expected, answer_fields, source.columns)
    fields = [{path: _field_at(path, each) for path in columns} for each in candidates]
    labelled = Labelled(source.columns, columns, fields, origin, source.is_from_excel)
    labelled.not_compared = [column for name, column in found.items() if name not in columns]
    reader = _RowReader(labelled, evaluation, candidates, is_output=not earlier)

    def distinct_rows() -> Iterator[LabelledRow]:
        for where, row in (pair for page in pages for pair in page):
            if read := reader.read(row, source.describe(where)):
                yield read

    wanted = min(evaluation.sample or MOST_ROWS + 1, MOST_ROWS + 1)
    drawn = (
        heapq.nsmallest(wanted, distinct_rows())
        if evaluation.sample
        else list(islice(distinct_rows(), wanted))
    )
    reader.refuse_bad_labels()
    if len(drawn) > MOST_ROWS:
        raise InputError(f"An evaluation takes up to {MOST_ROWS:,} rows. Set `sample` to draw fewer.")
    if not drawn:
        raise InputError(f"No row has a label in {' or '.join(map(repr, columns.values()))}.")
    labelled.rows, labelled.not_sampled = sorted(drawn, key=attrgetter("number")), reader.count - len(drawn)
    return labelled


class _RowReader:
    """Renders each row's prompts and reads its labels, and counts the rows that it leaves out."""

    def __init__(
        self, labelled: Labelled, evaluation: Evaluation, candidates: Sequence[Candidate], *, is_output: bool
    ) -> None:
        self._labelled, self._names, columns = labelled, [each.name for each in candidates], labelled.columns
        self._labels = {name for name in columns if self._is_label(name)}
        self._steps = output_prefixes(columns) if is_output else []
        # In a copy of an output, the step whose answers are the labels. Its prompts saw no later step.
        self._step = next(
            (p for p in self._steps if any(c.startswith(f"{p}answer") for c in self._labels)), None
        )
        later = self._steps[self._steps.index(self._step) :] if self._step is not None else []
        self._earlier = [prefix for prefix in self._steps if prefix not in later]
        hidden = self._labels | {name for name in columns for prefix in later if name.startswith(prefix)}
        given = [evaluation.prompt, *(each.prompt for each in candidates)]
        self._prompts = {id(each): self._checked(Prompt(each, hidden)) for each in given}
        self._base, *self._order = map(id, given)
        self._values: dict[tuple[int, str, str], Any] = {}
        self._bad_labels: dict[tuple[str, str], str] = {}
        self._met: set[bytes] = set()
        self.count = 0

    def read(self, row: Row, place: str) -> LabelledRow | None:
        """None if the row has no label, or repeats an earlier one, which would count one answer twice."""
        labelled = self._labelled
        cells = {path: names.cell_in(row, column) for path, column in labelled.label_columns.items()}
        is_answer = self._step is not None and row.get(f"{self._step}status") == "success"
        for path in [path for path, cell in cells.items() if is_blank(cell)]:
            if is_answer and labelled.fields[0][path].empty_values:
                cells[path] = None  # Someone has cleared it, or seen it empty.
            else:
                del cells[path]
        if not cells:
            labelled.unlabelled += 1
            return None
        try:
            asked = self._as_asked(row) if self._steps else row
            texts = {key: _render(each, asked) for key, each in self._prompts.items()}
        except InputError as error:
            raise InputError(f"At {place}: {error}") from error.__cause__
        labels = tuple(
            {path: self._value(number, path, cell, place) for path, cell in cells.items()}
            for number in range(len(self._order))
        )
        compared = [labelled.fields[0][path].comparable(value) for path, value in labels[0].items()]
        if (same := _hash((*texts.values(), *cells, *compared))) in self._met:
            labelled.repeated += 1
            return None
        self._met.add(same)
        self.count += 1
        # By its cells, so that the sample stays when the prompt is reworded.
        rank = _hash(identity(row, sorted(self._prompts[self._base].fields)) or texts[self._base])
        return LabelledRow(rank, self.count, place, row, tuple(texts[key] for key in self._order), labels)

    def refuse_bad_labels(self) -> None:
        if problems := list(self._bad_labels.values()):
            more = len(problems) - _NAMED_LABELS
            lines = problems[:_NAMED_LABELS] + [f"So it is with {more:,} other labels."] * (more > 0)
            raise InputError("\n".join([*lines, "Mend or clear those cells. Nothing was spent."]))

    def _as_asked(self, row: Row) -> Row:
        """A row of an output as its prompt saw it, with each earlier step's answer as one object."""
        row = {name: unguarded(cell) for name, cell in row.items()}
        for answer in (f"{prefix}answer" for prefix in self._earlier):
            if parts := [name for name in row if name.startswith(f"{answer}.")]:
                cells = ((name.removeprefix(f"{answer}."), row.pop(name)) for name in parts)
                row[answer] = {name: None if is_blank(cell) else ANY.read(cell) for name, cell in cells}
        return row

    def _value(self, candidate: int, path: str, cell: Any, place: str) -> Any:
        if cell is None:
            return None
        if (key := (candidate, path, as_json(cell))) not in self._values:
            try:
                self._values[key] = self._labelled.fields[candidate][path].read(cell)
            except InputError as error:
                whose = f", for the candidate {self._names[candidate]!r}" if candidate else ""
                column, self._values[key] = self._labelled.label_columns[path], None
                self._bad_labels.setdefault(key[1:], f"In {column!r} at {place}{whose}: {error}")
        return self._values[key]

    def _is_label(self, name: str) -> bool:
        """Whether a column is a label's, or is an object that holds one."""
        columns = [*self._labelled.label_columns.values(), *self._labelled.not_compared]
        return any(f"{column}.".startswith(f"{name}.") for column in columns)

    def _checked(self, prompt: Prompt) -> Prompt:
        prompt.check(self._labelled.columns)
        for name in prompt.fields:
            if names.alike(name, [*self._labels, *self._labelled.label_columns.values()]):
                raise InputError(
                    f"The prompt's field {{{name}}} would show the agent its label. Leave it out."
                )
        return prompt


def _render(prompt: Prompt, row: Row) -> str:
    """A row's prompt, with its cells in their standard spelling so that a respelt file costs nothing."""
    text = prompt.render(row := without_respelling(row, row))
    if prompt.function:
        prompt.function.study(row, text)
        prompt.check_cells(row)
    return prompt.standardise(row, text)


def _answer_columns(fields: JSON, columns: list[str], inputs: Sequence[str]) -> dict[str, str]:
    """The columns that are named as an answer's. In a chain's output they are the last step's that fit."""
    for prefix in [*reversed(output_prefixes(columns)), _PREFIX]:
        found = answer_columns(fields, [name for name in columns if name.startswith(prefix)], prefix, inputs)
        has_other_fields = any(name.startswith(f"{prefix}answer.") for name in columns)
        if found and not (has_other_fields and set(found.values()).isdisjoint(columns)):
            return found
    if found := answer_columns(fields, columns, _PREFIX, inputs):
        return found
    example = f'{{"{next(iter(fields))}": "Label"}}' if fields else '"Label"'
    raise InputError(f"Set `expected` to say which column holds the labels, as {example} would.")


def _without_prose(found: dict[str, str], fields: JSON, rows: Iterable[Row]) -> dict[str, str]:
    """Leave out the fields that hold sentences, which no two answers would word alike, unless all do."""
    open_ended = {name for name in found if name and Field(fields[name]).holds_free_text}
    prose = {
        name
        for row in rows
        for name in open_ended
        if len(as_text(names.cell_in(row, found[name])).split()) > _MOST_WORDS
    }
    return {name: column for name, column in found.items() if name not in prose} or found


def _expected_columns(expected: Mapping[str, str] | str, fields: JSON, columns: list[str]) -> dict[str, str]:
    """The column that `expected` gives for each field's label."""
    if isinstance(expected, str):
        if len(fields) > 1:
            example = f'{{"{next(iter(fields))}": "{expected}"}}'
            raise InputError(
                f"The answer has several fields, so `expected` must name one, as {example} does."
            )
        expected = {next(iter(fields), WHOLE): expected}
    found = {}
    for path, column in expected.items():
        holder = [name for name in columns if column.startswith(f"{name}.")]  # JSON Lines nests an answer.
        if not ((exact := names.match(column, columns)) or holder):
            raise InputError(f"`expected` names no column {column!r}.{near_matches(column, columns)}")
        found[path] = exact or column
    return found


def _field_at(path: str, candidate: Candidate) -> Field:
    """The field of a candidate's answer that a name or a dotted path leads to."""
    schema = candidate.schema.written if candidate.schema else TEXT
    for step in steps_of(path, fields_of(schema)):
        if step not in (fields := fields_of(schema)):
            hint = (
                near_matches(step, fields) or " Give it an output_schema, or give `expected` only a column."
            )
            raise InputError(f"The answers of {candidate.name!r} have no field {path!r}.{hint}")
        schema = fields[step]
    return Field(schema)


def steps_of(path: str, fields: Mapping[str, Any]) -> list[str]:
    """The names that lead to a field. A field's own name may hold a dot."""
    return [] if path == WHOLE else [path] if path in fields else path.split(".")


def _hash(value: Hashable) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=12).digest()
