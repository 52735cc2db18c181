"""The records of a run, from a file, a database, a frame or any iterable of mappings."""

import io
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any, Protocol, get_args, runtime_checkable

from cachetools import LRUCache

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import names
from cargo_prefect.records.excel.read import read_excel
from cargo_prefect.records.parts import Part, find_parts
from cargo_prefect.records.read_csv import read_csv
from cargo_prefect.records.read_json import read_json
from cargo_prefect.records.read_objects import (
    is_arrow,
    is_frame,
    read_arrow,
    read_frame,
    read_mappings,
)
from cargo_prefect.records.read_parquet import read_parquet
from cargo_prefect.records.reader import Links, Numbered, Reading
from cargo_prefect.records.sql.table import Query, Table
from cargo_prefect.records.storage import DataFile
lazy from cargo_prefect.records.sql.read import read_sql


@runtime_checkable
class Frame(Protocol):
    """A pandas or Polars frame, described without importing either."""

    @property
    def columns(self) -> Any: ...


@runtime_checkable
class ArrowStream(Protocol):
    """Anything that offers Arrow's stream interface, such as a pyarrow table or a DuckDB relation."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


type Records = str | os.PathLike[str] | Iterable[Mapping[str, Any]] | Frame | ArrowStream | Table | Query

_READERS: dict[str, Callable[[str, Reading], Numbered]] = {
    ".csv": read_csv,
    ".tsv": read_csv,
    ".txt": read_csv,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".parquet": read_parquet,
    ".xlsx": read_excel,
    ".xlsm": read_excel,
    ".xls": read_excel,
}

# A record's number holds its part's too, above these bits.
_LINE_BITS = 40

# The iterators that have been read, by id. Each is held, so that its id cannot pass to another.
_used_iterators: LRUCache[int, object] = LRUCache(256)
_lock = threading.Lock()


class Source:
    """Yields each record with its line or row number, once.

    `fields` are the prompt's. They help to find the header and the separator, and a table that lacks
    one is refused before its first record.
    """

    def __init__(
        self,
        records: Records,
        *,
        encoding: str | None = None,
        quoted: bool | None = None,
        sheet: str | None = None,
        links: Links | None = None,
        fields: Iterable[str] = (),
    ) -> None:
        self._records: Any = records
        self._file = DataFile(records) if isinstance(records, str | os.PathLike) else None
        self._reading = Reading(
            encoding=encoding, quoted=quoted, sheet=sheet, links=links, fields=tuple(fields)
        )
        self._parts: list[Reading] = []
        if not (self._file or _has_header(records)) and (
            isinstance(records, Mapping | bytes | io.IOBase) or not isinstance(records, Iterable)
        ):
            raise InputError(
                "`records` must be a path, a URL, a Table, a Query, a frame or an iterable of mappings, "
                f"not {type(records).__name__}."
            )
        if not (quoted is None or isinstance(quoted, bool)):
            raise InputError("`quoted` must be True or False.")
        if not (sheet is None or isinstance(sheet, str)):
            raise InputError("`sheet` must be a sheet's name, as text.")
        if links not in (None, *get_args(Links)):
            raise InputError(f"`links` must be 'text' or 'address', not {links!r}.")
        try:
            io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
        except LookupError:
            raise InputError(f"Unknown `encoding` {encoding!r}. Try 'utf-8', 'cp1252' or 'utf-16'.") from None

    def __iter__(self) -> Generator[tuple[int, dict[str, Any]]]:
        """Read the records. Closing or dropping the generator releases the file or the connection."""
        if self._file:
            self._parts = []
            parts = find_parts(self._file)
            for part in parts:
                yield from self._read_part(part)
                if part.file is not self._file and not (
                    self._parts[-1].columns or self._parts[-1].may_be_empty
                ):
                    part.refuse_as_empty()
                    self._parts[-1].may_be_empty = True
        elif isinstance(self._records, Table | Query):
            yield from read_sql(self._records, self._reading)
        else:
            records = self._records
            _refuse_second_use(records)
            read = read_frame if is_frame(records) else read_arrow if is_arrow(records) else read_mappings
            yield from read(records, self._reading)

    def _read_part(self, part: Part) -> Numbered:
        read, first = _reader_of(part), len(self._parts) << _LINE_BITS
        reading = replace(
            self._reading,
            name=part.name,
            suffix=part.suffix,
            unit="line" if read in (read_csv, read_json) else "row",
            fields=tuple(field for field in self._reading.fields if not names.alike(field, part.partition)),
        )
        earlier = set(self.columns)
        self._parts.append(reading)
        with part.reading() as path:
            if not (first or part.partition):
                yield from read(path, reading)
                return
            for where, row in read(path, reading):
                yield (
                    first + where,
                    row | {name: row.get(name, cell) for name, cell in part.partition.items()},
                )
        if earlier and reading.columns and earlier.isdisjoint(reading.columns):
            raise InputError(
                f"Cannot read {part.name}: it shares no column with earlier parts. Each needs a header."
            )
        reading.columns += part.partition if reading.columns else ()

    @property
    def is_from_excel(self) -> bool:
        """Whether what was read is a workbook, or has a byte-order mark."""
        return any(part.is_from_excel for part in self._parts)

    @property
    def is_iterator(self) -> bool:
        """Whether the records come from the caller's own code, which may be tied to its thread."""
        return not (self._file or isinstance(self._records, Sized) or _has_header(self._records))

    @property
    def columns(self) -> list[str]:
        """The column names, which are complete once iteration has ended."""
        return list(dict.fromkeys(name for each in (self._reading, *self._parts) for name in each.columns))

    def refuse_if_blank(self) -> None:
        """Call this after finding no record. A header, or an empty list, says that there are none."""
        if self.columns or any(part.may_be_empty for part in self._parts) or _has_header(self._records):
            return
        if self._file:
            raise InputError(
                f"Cannot read {self._parts[0].name}: the file is empty, as after a failed export."
            )
        if not isinstance(self._records, Sized):
            raise InputError(
                "`records` gave no records, as an iterator does once it has been read. "
                "If there may be none, pass a list."
            )

    def describe(self, where: int) -> str:
        """Such as "line 3 of accounts.csv", for the number that came with a record."""
        part, line = divmod(where, 1 << _LINE_BITS)
        return (self._parts[part] if self._parts else self._reading).describe(line)


def _reader_of(part: Part) -> Callable[[str, Reading], Numbered]:
    if part.suffix not in _READERS:
        raise InputError(
            f"Cannot read {part.file.label}: its extension picks the format, and must be one of "
            f"{', '.join(_READERS)}, with or without .gz, .bz2 or .xz."
        )
    return _READERS[part.suffix]


def _has_header(records: object) -> bool:
    return isinstance(records, Table | Query) or is_frame(records) or is_arrow(records)


def _refuse_second_use(records: Any) -> None:
    # Arrow's interface does not say whether a stream can be read again. One that has a length can.
    if isinstance(records, Iterator) or (is_arrow(records) and not isinstance(records, Sized)):
        with _lock:
            if id(records) in _used_iterators:
                raise InputError(
                    "`records` is an iterator, which can be read only once, and an earlier call or attempt "
                    "has read it. Pass a list or a path."
                )
            _used_iterators[id(records)] = records
