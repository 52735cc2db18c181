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
_PARTITION = re.compile(r"([^=]+)=(.*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass
class Part:
    file: DataFile
    name: str
    partition: dict[str, str | None] = field(default_factory=dict)
    """The columns that its folders give, as `country=DE/` does."""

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
        except (OSError, EOFError, zlib.error, lzma.LZMAError):
            raise InputError(
                f"Cannot read {self.name}: it is cut short, damaged, or not a {self.file.suffix} file."
            ) from None


def find_parts(location: DataFile) -> list[Part]:
    """The input's files, in the order of their names."""
    if location.is_pattern():
        found = [file for file in location.glob() if not file.name.startswith(_NOT_DATA)]
        folder = location.path[: location.path.index("*")].replace(os.sep, "/").rpartition("/")[0]
    elif location.is_folder():
        found, folder = list(_files_in(location)), location.path
    else:
        return [Part(location, location.name)]
    if not found:
        raise InputError(f"Cannot read {location.label}: there are no files in it.")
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
    if not location.is_in_store_of(file) or file.name.startswith(_NOT_DATA):
        return False
    if not location.is_pattern():
        return file.folder().is_same(location)
    pattern, path = (os.path.normpath(each.path) for each in (location, file))
    is_as_deep = "**" in pattern or pattern.count(os.sep) == path.count(os.sep)
    return is_as_deep and fnmatchcase(path, escape(pattern.replace(f"**{os.sep}", "*")).replace("[*]", "*"))


def _files_in(folder: DataFile) -> Iterator[DataFile]:
    for entry, is_folder in folder.entries():
        if entry.name in ("_delta_log", ".hoodie"):
            raise InputError(
                f"Cannot read {folder.label}: it is a table with a log, so its files hold deleted rows too. "
                "Read it with its own library, and pass the frame."
            )
        if is_folder and _PARTITION.fullmatch(entry.name):
            yield from _files_in(entry)
        elif not (is_folder or entry.name.startswith(_NOT_DATA)):
            yield entry


def _in_natural_order(path: str) -> list[str]:
    """A key that puts part-2 before part-10."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", path)]
