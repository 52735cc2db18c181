"""Where a run's results go."""

import os
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import write_xlsx
from cargo_prefect.records.parts import would_read
from cargo_prefect.records.reader import SeveralSheetsError
from cargo_prefect.records.sink import Column, Rows
from cargo_prefect.records.source import Records, Source
from cargo_prefect.records.storage import DataFile, import_extra
from cargo_prefect.records.write_parquet import write_parquet
from cargo_prefect.records.write_text import write_csv, write_json_lines

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_NESTED = (".jsonl", ".ndjson")
_SUFFIXES = (*_SEPARATORS, *_NESTED, ".parquet", ".xlsx")
_EXTRAS = {".parquet": ("pyarrow.parquet", "parquet"), ".xlsx": ("xlsxwriter", "xlsx")}


class Output:
    """An output file. Making one proves that it can be written, so do that before spending."""

    def __init__(self, to: str | os.PathLike[str], *, source: Records) -> None:
        if not isinstance(to, str | os.PathLike):
            raise InputError(f"`to` must be a path or a URL, not {type(to).__name__}.")
        file = self._file = DataFile(to)
        if file.is_folder():
            raise InputError(f"Cannot write {file.label}: it is a directory, not a file.")
        if file.suffix not in _SUFFIXES:
            raise InputError(
                f"Cannot write {file.label}: its extension picks the format, "
                f"and must be one of {', '.join(_SUFFIXES)}."
            )
        if file.suffix in _EXTRAS:
            import_extra(*_EXTRAS[file.suffix])
        if isinstance(source, str | os.PathLike):
            if file.is_same(origin := DataFile(source)):
                raise InputError(f"Cannot write {file.label}: it is the input. Choose another output file.")
            if would_read(origin, file):
                raise InputError(
                    f"Cannot write {file.label}: the next run would read it as a part of the input. "
                    "Write it to another folder."
                )
        file.probe()
        self._location = to
        self.label = file.label
        self.nested: bool = file.suffix in _NESTED

    def check(self, rows: int, columns: list[str]) -> None:
        """Refuse a result that the format cannot hold."""
        if self._file.suffix != ".xlsx":
            return
        limits = ((rows, write_xlsx.MAX_ROWS, "rows"), (len(columns), write_xlsx.MAX_COLUMNS, "columns"))
        for count, limit, what in limits:
            if count > limit:
                raise InputError(
                    f"Cannot write {self._file.label}: an xlsx sheet holds {limit:,} {what}, and the "
                    f"result has {count:,}. Write .csv, .jsonl or .parquet."
                )

    def present_rows(self, column: str) -> Iterator[dict[str, Any]]:
        """The rows that writing would replace. If our sheet was renamed, any that has `column` counts."""
        if not self._file.exists():
            return
        records = iter(Source(self._location, quoted=True, sheet=write_xlsx.SHEET))
        try:
            first = list(islice(records, 1))
        except InputError:
            first, records = [], self._from_any_sheet(column)
        yield from (row for _, row in chain(first, records))

    def _from_any_sheet(self, column: str) -> Generator[tuple[int, dict[str, Any]]]:
        try:
            yield from Source(self._location, quoted=True, fields=[column])
        except SeveralSheetsError as several:
            for title in several.titles:
                yield from Source(self._location, fields=[column], sheet=title)

    def write(self, columns: Iterable[str | Column], rows: Rows, *, for_excel: bool = False) -> None:
        """Replace the file in one step, or leave it as it was. `rows` may be iterated twice.

        Args:
            for_excel: Begin CSV or TSV with a byte-order mark, without which Excel garbles accents.
        """
        described = [Column(each) if isinstance(each, str) else each for each in columns]
        names, suffix = [column.name for column in described], self._file.suffix
        with self._file.replacing() as draft:
            if suffix in _SEPARATORS:
                write_csv(draft, names, rows, _SEPARATORS[suffix], has_bom=for_excel)
            elif suffix == ".parquet":
                write_parquet(draft, described, rows)
            elif suffix == ".xlsx":
                write_xlsx.write_xlsx(draft, names, rows)
            else:
                write_json_lines(draft, names, rows)
