"""A result's columns: the input's, and those that each step of a chain has added."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from cargo_prefect.api.base import JSON
from cargo_prefect.api.errors import InputError
from cargo_prefect.records import Records
from cargo_prefect.records.cells import Row
from cargo_prefect.records.sink import Column

Status = Literal["success", "error", "invalid", "cancelled", "not_sent", "unknown", "skipped"]

FAILURES: tuple[Status, ...] = ("error", "invalid", "cancelled", "unknown")

_TEXT: JSON = {"type": "string"}
_AFTER_THE_ANSWER: dict[str, JSON] = {"error": _TEXT, "credits": {"type": "number"}, "chat": _TEXT}
_CORRECTED: dict[str, JSON] = {"corrected": {"type": "boolean"}}
DETAILS: dict[str, JSON] = {
    "sources": {"type": "array", "items": _TEXT},
    "tokens": {"type": "integer"},
    "score": {"type": "number"},
}
MESSAGE_DETAILS: dict[str, JSON] = {"seconds": {"type": "number"}, "rows": {"type": "integer"}}
"""What only an evaluation's answers have: how long Cargo took over their message, and how many it held."""


class Step:
    """The columns that one bulk run adds."""

    def __init__(
        self,
        prefix: str,
        schema: JSON | None,
        reads: Collection[str],
        *,
        details: Mapping[str, JSON],
        corrections: Records | None,
        filters_on: Collection[str],
        limit: int | None,
        model: str,
    ) -> None:
        """
        Args:
            schema: Of its answers as they are written. None for text.
            reads: The columns that its prompts depend on.
            details: The schema of each of an answer's details that gets a column.
            corrections: If there are any, a column marks the corrected rows.
            filters_on: The columns that its `where` has asked for.
            limit: Its `limit`, if that may have cut its input short.
            model: The `model_digest` of its schema.
        """
        self.filters_on, self.limit, self.model = filters_on, limit, model
        self.prefix, self.reads, self.corrections = prefix, reads, corrections
        has_corrections = corrections is not None
        self.status, self.answer, self.error = (prefix + name for name in ("status", "answer", "error"))
        self.schema = schema or _TEXT
        self.fields = {name: f"{self.answer}.{name}" for name in self.schema.get("properties", ())}
        self.credits, self.chat = f"{prefix}credits", f"{prefix}chat"
        self.corrected = f"{prefix}corrected" if has_corrections else None
        self.details = {name: prefix + name for name in details}
        last = {**_AFTER_THE_ANSWER, **(_CORRECTED if has_corrections else {}), **details}
        self._last = {prefix + name: kind for name, kind in last.items()}
        self.added = [self.status, self.answer, *self._last]
        """Its keys in a row, where a structured answer is one object."""
        self.bookkeeping = [prefix + name for name in ("credits", "chat", "tokens", "corrected")]
        """Those that change when the same answer is given again."""
        self.fed_back: set[str] = set()
        """The columns that it writes to where the chain's input comes from."""

    def columns(self, *, nested: bool) -> list[Column]:
        kinds = self.schema.get("properties", {})
        fields = (
            [] if nested else [Column(column, kinds.get(name, {})) for name, column in self.fields.items()]
        )
        status = Column(self.status, _TEXT | {"enum": list(get_args(Status))})
        return [status, Column(self.answer, self.schema), *fields, *map(Column._make, self._last.items())]

    def note_fields(self, answer: Mapping[str, Any]) -> None:
        """Add a column for each of an answer's keys that the schema does not name."""
        if not answer.keys() <= self.fields.keys():
            self.fields |= {name: f"{self.answer}.{name}" for name in answer}

    def clashes(self, columns: Iterable[str]) -> list[str]:
        """The columns that its own would overwrite."""
        taken, dotted = {name.casefold() for name in self.added}, f"{self.answer.casefold()}."
        return [name for name in columns if name.casefold() in taken or name.casefold().startswith(dotted)]


@dataclass
class Layout:
    """The columns of an output."""

    inputs: list[str]
    steps: list[Step] = field(default_factory=list)

    def then(self, step: Step, replacing: Collection[str] = ()) -> Layout:
        """The layout after one more step, which may overwrite only the inputs that it is `replacing`."""
        for column in step.clashes(self.names(nested=False)):
            if column not in replacing:
                raise InputError(
                    f"The input already has a column {column!r}, which the results would overwrite. "
                    "Set `column_prefix` to something else."
                )
        return Layout([name for name in self.inputs if name not in replacing], [*self.steps, step])

    def columns(self, *, nested: bool) -> list[Column]:
        return [
            *map(Column, self.inputs),
            *(each for step in self.steps for each in step.columns(nested=nested)),
        ]

    def names(self, *, nested: bool) -> list[str]:
        return [column.name for column in self.columns(nested=nested)]

    def is_result(self, column: str) -> bool:
        return any(step.clashes([column]) for step in self.steps)

    def is_unanswered(self, row: Row) -> bool:
        """Whether a row lacks its last step's answer for another reason than `where`."""
        statuses = [row[step.status] for step in self.steps]
        return statuses[-1] != "success" and any(status not in ("success", "skipped") for status in statuses)

    def flatten(self, row: Row) -> Row:
        """Change a row to have a column for each field of a structured answer, in place of the object."""
        for step in self.steps:
            if isinstance(answer := row[step.answer], dict):
                row[step.answer] = None
                for name, value in answer.items():
                    row[step.fields[name]] = value
        return row

    def for_table(self, row: Row, *, marks_skipped: bool) -> Row:
        """Change a row to have only the values that may replace a table's.

        A step that did not succeed keeps its status and its error, so that it blanks no earlier answer.

        Args:
            marks_skipped: False to leave even the status of a skipped row, as `where` may have gone by it.
        """
        for step in self.steps:
            if row[step.status] == "skipped" and not marks_skipped:
                for column in step.added:
                    del row[column]
            elif row[step.status] != "success":
                for column in step.added[1:]:
                    if column != step.error or row[column] is None:
                        del row[column]
            elif isinstance(answer := row[step.answer], dict):
                for name, column in step.fields.items():
                    row[column] = answer.get(name)
        return row
