"""A folder of results, on this machine or behind an fsspec URL."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from typing import Any

from fsspec.core import url_to_fs

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import Output


class ResultsFolder:
    """A folder for results, which is made if it is missing. `folder / "name.csv"` is a path for `to`.

    Args:
        location: A path, or an fsspec URL such as `s3://bucket/results`.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._location = os.fspath(location).strip("\r\n") or "."
        try:
            self._store, self._path = url_to_fs(self._location)
            self._store.makedirs(self._path, exist_ok=True)
        except Exception as error:  # Each store has its own, and their words may hold a signed URL.
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise InputError(f"Cannot make the folder for the results: {cause}.") from None

    def __truediv__(self, name: str) -> str:
        return posixpath.join(self._location, name)

    def names(self) -> list[str]:
        """The names of its files, in order."""
        self._store.invalidate_cache()
        return sorted(posixpath.basename(path) for path in self._store.ls(self._path, detail=False))

    def write(self, name: str, columns: Iterable[str], rows: list[Mapping[str, Any]]) -> str:
        """Write a file, and return its location without any password.

        Args:
            name: The file's name, whose suffix gives its format.
            columns: Its header.
            rows: Its rows.
        """
        output = Output(self / name, source=())
        output.write(list(columns), rows)
        return output.label


Folder = ResultsFolder
"""The name that earlier versions documented."""
