"""Rows kept on disk between passes, so that memory stays flat and the input is read only once."""

import contextlib
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator

from cargo_prefect.api.errors import JournalError


class Spool[T]:
    """Pages in a temporary file with no name, so that not even `kill -9` leaves records behind."""

    def __init__(self) -> None:
        with _explained():
            # Unbuffered, or closing it on a full disk would fail once more.
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._pages: list[tuple[int, int]] = []
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, page: T) -> None:
        with self._lock:
            offset, data = self._file.seek(0, 2), pickle.dumps(page, pickle.HIGHEST_PROTOCOL)
            size = len(data)
            with _explained():
                while data:  # A disk that fills up takes a part, and refuses only the next write.
                    data = data[self._file.write(data) :]
            self._pages.append((offset, size))

    def __iter__(self) -> Iterator[T]:
        return self.pages(slice(None))

    def pages(self, which: slice) -> Iterator[T]:
        for offset, size in self._pages[which]:
            with self._lock:
                self._file.seek(offset)
                data = self._file.read(size)
            yield pickle.loads(data)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JournalError(
            f"Cannot keep the rows in the temporary folder: {error.strerror}. Make room there, or point "
            "TMPDIR at a larger disk. Answers that were paid for are kept."
        ) from None
