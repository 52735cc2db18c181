"""People's corrections: answers that stand in place of the agent's, for every row with the same prompt.

They are read anew by each run and never enter the journal. So they hold for any job, agent and worker, and
a row shows the agent's answer again once its correction is removed.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from itertools import compress
from typing import Any

from cargo_prefect.api.errors import InputError, InvalidAnswerError, first_few
from cargo_prefect.batch.answers import Answer, decode
from cargo_prefect.batch.copied_rows import WHOLE, answer_columns, identity
from cargo_prefect.batch.intake import Intake, reading
from cargo_prefect.batch.keys import keyer
from cargo_prefect.batch.labels import TEXT, Field, is_blank
from cargo_prefect.batch.layout import Layout
from cargo_prefect.batch.options import BatchRequest
from cargo_prefect.batch.spool import Spool
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.chat.written_form import WrittenForm
from cargo_prefect.records import Prompt, Records, Source, Table, names
from cargo_prefect.records.cells import Row, as_shown
from cargo_prefect.records.sheet_cells import without_respelling
from cargo_prefect.records.storage import DataFile
lazy from cargo_prefect.records.sql.catalog import is_same_table

_Cells = tuple[str, ...]


@dataclass(frozen=True)
class Correction:
    """What a person says of one prompt's answer."""

    place: str
    """Where it is in the corrections, such as `line 3`."""
    fields: dict[str, Any]
    """As an output would show them."""
    lacking: frozenset[str]
    """The fields that are left to the agent."""

    def merged_with(self, other: Correction) -> Correction:
        """One correction for two of the same prompt. Raises if they conflict."""
        for name in self.fields.keys() & other.fields.keys():
            if self.fields[name] != other.fields[name]:
                raise InputError(
                    f"The corrections at {self.place} and {other.place} are for the same prompt, and "
                    f"disagree about {repr(name) if name else 'its answer'}. Remove one of them."
                )
        return Correction(self.place, self.fields | other.fields, self.lacking & other.lacking)


@dataclass
class Corrections:
    """A run's corrections, matched with its rows."""

    form: WrittenForm | None
    by_prompt: dict[str, Correction] = field(default_factory=dict)
    unmatched: list[str] = field(default_factory=list)
    """The places of those that match no row, or only rows that are skipped."""
    _partial_by_salt: dict[str, dict[bytes, Correction]] = field(default_factory=dict)

    def over(self, correction: Correction, paid: Answer | None) -> tuple[Any, str | None]:
        """The answer as an output shows it, and the valid text that the correction is laid over, if any.

        Raises:
            InvalidAnswerError: The schema refuses it. A whole correction that was checked never raises.
        """
        if WHOLE in correction.fields or not self.form:
            value = correction.fields[WHOLE]
            return self.form.completed(value, None) if self.form else value, None
        if paid and correction.lacking:
            text, answered = self.form.mended(decode(paid.text) or "", correction.fields)
            return self.form.completed(answered | correction.fields, text), text
        with contextlib.suppress(InvalidAnswerError):  # What the output does not show may contradict it.
            basis = decode(paid.text) if paid else None
            return self.form.completed(correction.fields, basis), basis
        return self.form.completed(correction.fields, None), None

    def mends(self, answer: Answer, salt: str) -> bool:
        """Whether a correction of some fields makes a row's invalid answer valid. `salt` is its key's."""
        if salt not in self._partial_by_salt:
            partial = ((prompt, each) for prompt, each in self.by_prompt.items() if each.lacking)
            self._partial_by_salt[salt] = {keyer(salt)(prompt): each for prompt, each in partial}
        if correction := self._partial_by_salt[salt].get(answer.key):
            with contextlib.suppress(InvalidAnswerError):
                self.over(correction, answer)
                return True
        return False

    def still_to_ask(self, intake: Intake) -> Intake:
        """The input without the rows whose whole answer is corrected, which it counts as skipped."""
        answered = {prompt for prompt, correction in self.by_prompt.items() if not correction.lacking}
        if not answered:
            return intake
        rest = replace(intake, prompts=Spool(), rows=Spool(), skipped=Spool(), total=0, characters=0)
        for (keys, texts, rows), skipped in zip(intake.pages(), intake.skipped, strict=True):
            is_asked = [text not in answered for text in texts]
            rest.skipped.append(
                skipped + [(at, rows[at], None) for at, asked in enumerate(is_asked) if not asked]
            )
            texts = list(compress(texts, is_asked))
            rest.prompts.append((list(compress(keys, is_asked)), texts))
            rest.rows.append(list(compress(rows, is_asked)))
            rest.total += len(texts)
            rest.characters += sum(map(len, texts))
        rest.total_skipped += intake.total - rest.total
        return rest


def read_corrections(
    request: BatchRequest,
    schema: OutputSchema | None,
    prompt: Prompt,
    intake: Intake,
    earlier: Layout | None,
    notice: Callable[[str], None],
) -> Corrections:
    """Read and check `request.corrections`, and match them with the input's rows."""
    for records in (request.corrections, *(step.corrections for step in (earlier.steps if earlier else ()))):
        _refuse_the_output(records, request.to)
    if request.corrections is None:
        return Corrections(None)
    corrections = Corrections(WrittenForm(schema) if schema else None)
    source, rows = _read_table(request.corrections, prompt.fields)
    # A function that has met no row has shown no columns.
    if not (rows and (columns := _prompt_columns(prompt, intake, earlier))):
        return corrections
    names.require(set(columns) - intake.sparse_columns, source.columns, "the corrections")
    reader = _Reader(corrections, source.columns, request.column_prefix, columns)
    by_cells: dict[_Cells, Correction] = {}
    spellings: defaultdict[_Cells, set[_Cells]] = defaultdict(set)
    empty = []
    for place, row in rows:
        if correction := reader.read(place, row):
            _add(by_cells, shown := identity(row, columns, as_shown), correction)
            for cells in (shown, _without_respelling(row, columns)):
                spellings[cells].add(shown)
        else:
            empty.append(place)
    unmatched, skipped = _match(by_cells, spellings, columns, intake, corrections.by_prompt)
    for correction in corrections.by_prompt.values():
        reader.check(correction)
    if reader.unknown:
        notice(f"The schema has no field {first_few(reader.unknown)}, so corrections to that are ignored.")
    if empty:
        notice(f"The corrections have no answer at {first_few(empty)}.")
    if unmatched and intake.total + intake.total_skipped != request.limit:
        corrections.unmatched = unmatched
        notice(
            f"No row has the {first_few(map(repr, columns))} of the corrections at {first_few(unmatched)}. "
            "A spreadsheet may have changed a cell, such as a date or a number with a leading zero."
        )
    if skipped:
        corrections.unmatched += skipped
        notice(
            f"The corrections at {first_few(skipped)} are not used, as their rows are skipped. "
            "To apply one, let `where` take its row."
        )
    return corrections


class _Reader:
    """Reads the answer in each row of a table of corrections."""

    def __init__(self, corrections: Corrections, columns: list[str], prefix: str, inputs: list[str]) -> None:
        self._corrections, self._prefix, form = corrections, prefix, corrections.form
        whole = form.json if form else TEXT
        self._fields = {
            name: Field(its) for name, its in ((form.fields if form else {}) or {WHOLE: whole}).items()
        }
        self._required = set(whole.get("required", ())) & self._fields.keys()
        self._columns = answer_columns(self._fields.keys() - {WHOLE}, columns, prefix, inputs)
        if not self._columns:
            example = f"{prefix}answer.{next(iter(self._fields))}".rstrip(".")
            raise InputError(
                f"The corrections have no answer column, such as {example!r}. Copy rows of the output, "
                "with its header, and edit them."
            )
        self._written = list(whole.get("properties", ()))
        self.unknown: dict[str, None] = {}
        """The names that were meant as fields, and that the schema lacks."""
        for column in set(columns) - {*inputs, *self._columns.values()}:
            name = column.removeprefix(f"{prefix}answer.")
            self._note_unknown(
                [name] if name != column or get_close_matches(name, self._written, 1, 0.8) else []
            )

    def read(self, place: str, row: Row) -> Correction | None:
        """A row's correction, or None if it gives no answer.

        A blank cell is left to the agent, except in a copy of an output's row that has a whole answer.
        """
        cells = {name: names.cell_in(row, column) for name, column in self._columns.items()}
        if self._written and isinstance(nested := row.get(f"{self._prefix}answer"), dict):
            self._note_unknown(nested)
        fields, absent = {}, set()
        for name, cell in cells.items():
            try:
                if not is_blank(cell):
                    fields[name] = self._fields[name].read(cell)
            except InputError as error:
                where = f", field {name!r}" if name else ""
                raise InputError(f"In the corrections at {place}{where}: {error}") from None
        status = names.cell_in(row, f"{self._prefix}status")
        is_whole = status == "success" or (status and fields and self._required <= fields.keys())
        for name in cells.keys() - fields if is_whole else ():
            if empty := self._fields[name].empty_values:
                fields[name] = empty[0]
            elif name not in self._required:
                absent.add(name)
        if not fields:
            return None
        self.check(correction := Correction(place, fields, frozenset(self._fields.keys() - fields - absent)))
        return correction

    def check(self, correction: Correction) -> None:
        """Raise if the schema, or its model's own validators, refuse a correction."""
        try:
            if not correction.lacking:
                self._corrections.over(correction, None)
            elif form := self._corrections.form:
                form.check_fields(correction.fields)
        except InvalidAnswerError as error:
            raise InputError(f"In the corrections at {correction.place}: {error}") from None

    def _note_unknown(self, meant: Iterable[str]) -> None:
        self.unknown |= dict.fromkeys(repr(name) for name in meant if not names.alike(name, self._written))


def _read_table(records: Records, fields: Iterable[str]) -> tuple[Source, list[tuple[str, Row]]]:
    """The source of some corrections, and each of its rows with its place."""
    try:
        source = Source(records, links="text", fields=fields)
        with reading(source) as numbered:
            rows = [(source.describe(where), row) for where, row in numbered]
        if not rows:
            source.refuse_if_blank()
    except InputError as error:
        # Advice to set an option would mislead, since those are only for the input.
        sentences = re.split(r"(?<=\.) (?=[A-Z])", str(error))
        facts = [each for each in sentences if not re.search(r"\b(encoding|sheet|quoted)[=`]", each)]
        if facts != sentences:
            facts = [*(facts or sentences), "Please save them as UTF-8 CSV, or as a workbook of one sheet."]
        raise InputError(f"In the corrections: {' '.join(facts)}") from None
    return source, rows


def _refuse_the_output(corrections: Any, to: Any) -> None:
    if isinstance(corrections, Table) and isinstance(to, Table):
        is_output = is_same_table(corrections, to)
    else:
        are_files = all(isinstance(each, str | os.PathLike) for each in (corrections, to))
        is_output = are_files and DataFile(corrections).is_same(DataFile(to))
    if is_output:
        raise InputError(
            "`corrections` is the output, so every answer in it would stand for good. Copy the rows that "
            "you have corrected, and the header, to a file of their own, or select them with a Query."
        )


def _prompt_columns(prompt: Prompt, intake: Intake, earlier: Layout | None) -> list[str]:
    """The columns that the prompts depend on, as an output names them."""
    steps = earlier.steps if earlier else []
    spread = {step.answer: list(step.fields.values()) for step in steps if step.fields}
    present = (c for c in prompt.columns if not prompt.function or c in intake.columns)
    return [name for column in present for name in spread.get(column, [column])]


def _match(
    by_cells: dict[_Cells, Correction],
    spellings: Mapping[_Cells, set[_Cells]],
    columns: list[str],
    intake: Intake,
    by_prompt: dict[str, Correction],
) -> tuple[list[str], list[str]]:
    """Fill in `by_prompt`. Returns the places of the corrections with no row, and with only skipped rows.

    Args:
        spellings: For each way to spell a correction's cells, its keys in `by_cells`.
    """
    matched: dict[_Cells, _Cells] = {}
    used = set()
    for (_, texts, rows), skipped in zip(intake.pages(), intake.skipped, strict=True):
        for text, row in [*zip(texts, rows, strict=True), *((None, row) for _, row, _ in skipped)]:
            # An output holds a sheet's number without its format, and a person may type either.
            found = set(spellings.get(asked := identity(row, columns, as_shown), ()))
            if intake.is_from_excel:
                found.update(spellings.get(asked := _without_respelling(row, columns), ()))
                found |= {identity(row, columns)} & by_cells.keys()
            for cells in found:
                correction = by_cells[cells]
                if matched.setdefault(cells, asked) != asked:
                    raise InputError(
                        f"The correction at {correction.place} matches rows that differ only in a number's "
                        "format, as $5 and ¥5 do. Type that cell as the sheet shows it."
                    )
                if text is not None:
                    _add(by_prompt, text, correction)
                    used.add(cells)
    without_row = [each.place for cells, each in by_cells.items() if cells not in matched]
    only_skipped = [each.place for cells, each in by_cells.items() if cells in matched and cells not in used]
    return without_row, only_skipped


def _without_respelling(row: Row, columns: list[str]) -> _Cells:
    return identity(without_respelling(row, row), columns, as_shown)


def _add(corrections: dict[Any, Correction], key: Any, new: Correction) -> None:
    corrections[key] = corrections[key].merged_with(new) if key in corrections else new
