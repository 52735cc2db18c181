"""The files of an input: one file, or the parts in a folder or under a pattern with `*`."""

import bz2
import gzip
import lzma
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from glob import escape
from typing import Any
from urllib.parse import unquote

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import limits
from cargo_prefect.records.storage import DataFile

_UNPACKERS: dict[str, Callable[[str], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# Such as _SUCCESS, .part-0.crc, and the ~$book.xlsx of a workbook that is open.
_NOT_DATA = ("_", ".", "~$")
_TABLE_LOGS = ("_delta_log", ".hoodie")
_PARTITION = re.compile(r"([^=]+)=(.*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass
class Part:
    file: DataFile
    name: str
    partition: dict[str, str | None] = field(default_factory=dict)
    """The columns that its folders give, as `country=DE/` does."""

    def refuse_as_empty(self) -> None:
        """Call this for a part with neither header nor record. Spark writes such parts, and a `_SUCCESS`."""
        if not any(folder.holds("_SUCCESS") for folder in _dataset_folders(self.file.folder())):
            raise InputError(
                f"Cannot read {self.name}: the file is empty, as after a failed export. If it is meant to "
                "be, delete it, or mark the export as complete with a file named _SUCCESS in its folder."
            )

    @property
    def suffix(self) -> str:
        """The extension that picks its format, under any that says how it is compressed."""
        is_packed = self.file.suffix in _UNPACKERS
        return (
            os.path.splitext(os.path.splitext(self.file.name)[0])[1].lower()
            if is_packed
            else self.file.suffix
        )

    @contextmanager
    def reading(self) -> Iterator[str]:
        """A local path to its content, decompressed."""
        with self.file.reading() as path:
            if self.file.suffix not in _UNPACKERS:
                yield path
                return
            with tempfile.TemporaryDirectory() as folder:
                self._unpack(path, copy := os.path.join(folder, "input"))
                yield copy

    def _unpack(self, path: str, to: str) -> None:
        size = os.path.getsize(path)
        with _UNPACKERS[self.file.suffix](path) as packed, open(to, "wb") as copy:
            while block := self._read(packed):
                copy.write(block)
                limits.check_unpacked(self.name, size, copy.tell(), limits.STREAMED_BYTES)

    def _read(self, packed: Any) -> bytes:
        try:
            return bytes(packed.read(1 << 20))
        except OSError, EOFError, zlib.error, lzma.LZMAError:
            raise InputError(
                f"Cannot read {self.name}: it is cut short, damaged, or not a {self.file.suffix} file."
            ) from None


def find_parts(location: DataFile) -> list[Part]:
    """The input's files, in the order of their names."""
    if location.is_pattern():
        found = [file for file in location.glob() if not _is_skipped(file, location)]
        folder = location.path[: location.path.index("*")].replace(os.sep, "/").rpartition("/")[0]
    elif location.is_folder():
        found, folder = list(_files_in(location)), location.path
    else:
        return [Part(location, location.name)]
    _refuse_table_with_log(location, found, folder)
    if not found:
        error = InputError(f"Cannot read {location.label}: there are no files in it.")
        error.__context__ = FileNotFoundError()  # They may yet arrive, so a task's retries apply.
        raise error
    parts = []
    for file in sorted(found, key=lambda file: _in_natural_order(file.path)):
        name = file.path[len(folder) :].replace(os.sep, "/").lstrip("/")
        pairs = filter(None, map(_PARTITION.fullmatch, name.split("/")[:-1]))
        columns = {unquote(at[1]): None if at[2] == _NULL_PARTITION else unquote(at[2]) for at in pairs}
        parts.append(Part(file, name, columns))
    if len(kinds := sorted({part.suffix or "no extension" for part in parts})) > 1:
        raise InputError(
            f"Cannot read {location.label}: its files are of several kinds ({', '.join(kinds)}). "
            "Pick one with a pattern, such as exports/*.csv."
        )
    return parts


def would_read(location: DataFile, file: DataFile) -> bool:
    """Whether a file, once it is written, would be a part of the input."""
    if not location.is_in_store_of(file):
        return False
    if not location.is_pattern():
        return not file.name.startswith(_NOT_DATA) and file.folder().is_same(location)
    if _is_skipped(file, location):
        return False
    pattern, path = (os.path.normpath(each.path) for each in (location, file))
    is_as_deep = "**" in pattern or pattern.count(os.sep) == path.count(os.sep)
    return is_as_deep and _matches(path, pattern.replace(f"**{os.sep}", "*"))


def _is_skipped(file: DataFile, pattern: DataFile) -> bool:
    """Whether a match is no data, or is in a folder such as `_temporary` that the pattern does not name."""
    named = pattern.path.replace(os.sep, "/").split("/")
    return file.name.startswith(_NOT_DATA) or any(
        folder.startswith(_NOT_DATA)
        and not _PARTITION.fullmatch(folder)
        and not any(each.startswith(_NOT_DATA) and _matches(folder, each) for each in named)
        for folder in file.path.replace(os.sep, "/").split("/")[:-1]
    )


def _matches(text: str, pattern: str) -> bool:
    return fnmatchcase(text, escape(pattern).replace("[*]", "*"))


def _dataset_folders(folder: DataFile) -> Iterator[DataFile]:
    """A part's folder, and those above it as far as the first that is not a partition."""
    yield folder
    while _PARTITION.fullmatch(folder.name):
        yield (folder := folder.folder())


def _refuse_table_with_log(location: DataFile, files: list[DataFile], top: str) -> None:
    """Look for a log in the folders from the files up to `top`, and on up while those are partitions."""
    folders: dict[str, DataFile] = {}
    for file in files:
        while len(file.path.rstrip("/")) > len(top.rstrip("/")) or _PARTITION.fullmatch(file.name):
            if (file := file.folder()).path in folders:
                break
            folders[file.path] = file
    if any(folder.holds(log) for folder in folders.values() for log in _TABLE_LOGS):
        raise InputError(
            f"Cannot read {location.label}: it is a table with a log, so its files hold deleted rows too. "
            "Read it with its own library, and pass the frame."
        )


def _files_in(folder: DataFile) -> Iterator[DataFile]:
    for entry, is_folder in folder.entries():
        if is_folder and _PARTITION.fullmatch(entry.name):
            yield from _files_in(entry)
        elif not (is_folder or entry.name.startswith(_NOT_DATA)):
            yield entry


def _in_natural_order(path: str) -> list[str]:
    """A key that puts part-2 before part-10."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", path)]
