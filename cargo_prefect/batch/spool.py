"""Rows kept on disk between passes, so that memory stays flat and the input is read only once."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from cargo_prefect.api.errors import InputError

T = TypeVar("T")


class Spool(Generic[T]):
    """Pages in a private temporary file, which goes when its maker does."""

    def __init__(self) -> None:
        with tempfile.NamedTemporaryFile(prefix="cargo-prefect-", suffix=".rows", delete=False) as file:
            self._path = Path(file.name)
        self._owned = weakref.finalize(self, self._path.unlink, missing_ok=True)

    def __getstate__(self) -> dict[str, Any]:
        return {"_path": self._path}

    def __deepcopy__(self, memo: Any) -> "Spool[T]":
        return self

    def append(self, page: T) -> None:
        data = pickle.dumps(page, pickle.HIGHEST_PROTOCOL)
        with self._path.open("ab") as file:
            file.write(data)

    def __iter__(self) -> Iterator[T]:
        # A stored copy names a file that anyone could since have made, and unpickling that would run it.
        if not hasattr(self, "_owned"):
            raise InputError(
                "A stored BatchResult keeps its counts but not its rows. Read the output file, "
                "or run the job again, which reuses every answer."
            )
        with self._path.open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)
