"""Reading and checking the whole input before anything is spent."""

import contextlib
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import Any

from cargo_prefect.api.errors import InputError
from cargo_prefect.batch.caller import on_callers_thread
from cargo_prefect.batch.keys import keyer
from cargo_prefect.batch.rows import AS_GIVEN, EarlierRows
from cargo_prefect.batch.selection import Selection
from cargo_prefect.batch.spool import Spool
from cargo_prefect.records import Prompt, Source
from cargo_prefect.records.pages import PAGE_BYTES, in_pages, size_of
from cargo_prefect.records.sheet_cells import has_sheet_cells

Row = dict[str, Any]
Page = tuple[list[bytes], list[str]]

# A page's answers are in memory together too, and their size is not known yet.
_PAGE_ROWS = 500
# How much is sorted in memory at once.
_SHUFFLED_ROWS, _SHUFFLED_CHARACTERS = 50_000, 16_000_000


@dataclass
class Intake:
    """The input, in pages: each row's key and prompt, apart from those its cells, and the skipped rows."""

    salt: str
    prompts: Spool[Page] = field(default_factory=Spool)
    rows: Spool[list[Row]] = field(default_factory=Spool)
    skipped: Spool[list[tuple[int, Row, str | None]]] = field(default_factory=Spool)
    """Each with its place in its page, and the reason."""
    columns: list[str] = field(default_factory=list)
    sparse_columns: set[str] = field(default_factory=set)
    """For a prompt function, the columns that some rows lack."""
    total: int = 0
    """The rows that are not skipped."""
    total_skipped: int = 0
    characters: int = 0
    is_from_excel: bool = False
    """Whether the chain began with a workbook, or with a file that has a byte-order mark."""
    has_sheet_cells: bool = False
    """Whether a cell has a number format, or was added for a link."""
    has_other_spellings: bool = False
    """Whether a template's prompt has a cell that is not in its standard spelling."""
    has_earlier_answers: bool = False
    """Whether a row has an earlier step's answer."""

    def pages(self) -> Iterator[tuple[list[bytes], list[str], list[Row]]]:
        for (keys, texts), rows in zip(self.prompts, self.rows, strict=True):
            yield keys, texts, rows

    def all_rows(self) -> Iterator[Row]:
        """The skipped ones too, in no particular order."""
        for rows, skipped in zip(self.rows, self.skipped, strict=True):
            yield from rows
            yield from (row for _, row, _ in skipped)

    def use_salt(self, salt: str) -> None:
        """Give the rows the keys of another salt."""
        if salt != self.salt:
            key_of, old, self.salt, self.prompts = keyer(salt), self.prompts, salt, Spool()
            for _, texts in old:
                self.prompts.append((list(map(key_of, texts)), texts))
            vars(self).pop("shuffled", None)

    @cached_property
    def shuffled(self) -> Spool[Page]:
        """The prompts in the order of their keys. Keys are hashes, so any first part is an even sample."""
        count = 1 + max(self.total // _SHUFFLED_ROWS, self.characters // _SHUFFLED_CHARACTERS)
        parts: Spool[list[tuple[bytes, str]]] = Spool()
        for page in self.prompts:
            buckets: list[list[tuple[bytes, str]]] = [[] for _ in range(count)]
            for item in zip(*page, strict=True):
                buckets[int.from_bytes(item[0][:4]) * count >> 32].append(item)
            for bucket in buckets:
                parts.append(bucket)
        shuffled: Spool[Page] = Spool()
        for number in range(count):
            items = sorted(chain.from_iterable(parts.pages(slice(number, None, count))))
            for chunk in in_pages(items, lambda item: len(item[1]), _PAGE_ROWS):
                shuffled.append(([key for key, _ in chunk], [prompt for _, prompt in chunk]))
        return shuffled


@contextlib.contextmanager
def reading(source: Source | EarlierRows, limit: int | None = None) -> Iterator[Iterator[tuple[int, Row]]]:
    """A source's first records with their numbers, for a thread other than the caller's."""
    with contextlib.closing(iter(source)) as records:  # It may hold a database's cursor.
        first = islice(records, limit)
        yield on_callers_thread(first) if source.is_iterator else first


def read_input(
    source: Source | EarlierRows, prompt: Prompt, selection: Selection, salt: str, limit: int | None
) -> Intake:
    intake = Intake(salt)
    with reading(source, limit) as records:
        _read_pages(intake, records, source, prompt, selection)
    if not (intake.total or intake.total_skipped) and limit != 0:
        source.refuse_if_blank()
    intake.columns, intake.is_from_excel = source.columns, source.is_from_excel
    prompt.check(intake.columns)
    if function := prompt.function:  # Only now, so that a function which keeps state gives the same prompts.
        for _, texts, rows in intake.pages():
            for row, text in zip(rows, texts, strict=True):
                function.study(row, text)
                prompt.check_cells(row)
                if len(row) - (AS_GIVEN in row) < len(intake.columns):
                    intake.sparse_columns.update(intake.columns - row.keys())
    return intake


def _read_pages(
    intake: Intake,
    records: Iterator[tuple[int, Row]],
    source: Source | EarlierRows,
    prompt: Prompt,
    selection: Selection,
) -> None:
    key_of = keyer(intake.salt)
    as_given = source.as_given() if isinstance(source, EarlierRows) else None
    while True:
        rows: list[Row] = []
        prompts: list[str] = []
        skipped: list[tuple[int, Row, str | None]] = []
        size = characters = 0
        for where, row in records:
            try:
                if not selection.takes_all and (skip := selection.skip(row)):
                    skipped.append((len(rows) + len(skipped), row, skip.reason))
                else:
                    prompts.append(text := prompt.render(row))
                    rows.append(row)
                    characters += len(text)
            except InputError as error:
                raise InputError(f"At {source.describe(where)}: {error}") from error.__cause__
            if as_given and (given := next(as_given)):
                row[AS_GIVEN], intake.has_earlier_answers = given, True
            size += size_of(row.values())
            if size + characters > PAGE_BYTES or len(rows) + len(skipped) == _PAGE_ROWS:
                break
        if not (rows or skipped):
            break
        if source.is_from_excel and not intake.has_sheet_cells:
            intake.has_sheet_cells = has_sheet_cells(rows)
        if not (prompt.function or intake.has_other_spellings):
            intake.has_other_spellings = list(map(prompt.standardise, rows, prompts, strict=True)) != prompts
        try:
            intake.prompts.append((list(map(key_of, prompts)), prompts))
            intake.rows.append(rows)
            intake.skipped.append(skipped)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(f"A record holds a value that is not plain data: {error}") from None
        intake.total += len(rows)
        intake.total_skipped += len(skipped)
        intake.characters += characters
