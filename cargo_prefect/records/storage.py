"""A file on this machine or behind an fsspec URL: reading it, and replacing it in one step."""

import importlib
import os
import posixpath
import re
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from cargo_prefect.api.errors import InputError, near_matches

_URL = re.compile(r"[A-Za-z][\w+.:-]+://")
_WEB = re.compile(r"https?://", re.IGNORECASE)


def import_extra(module: str, extra: str, what: str = "This file") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{what} needs the {extra!r} extra. In a clone of cargo-prefect: pip install '.[{extra}]'"
        ) from error


class DataFile:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        given = os.fsdecode(location)
        self._fs: Any = None
        self._web = bool(_WEB.search(given))
        self.label = given
        """The location for messages, without a URL's password or signature."""
        if _URL.match(given):
            self.label = re.sub(r"//[^/]*@", "//", given).partition("?")[0]
            self._connect(given)
        else:
            self._path = os.path.join(os.getcwd(), os.path.expanduser(given))
        self.name = os.path.basename(self.label)
        self.suffix = os.path.splitext(self.name)[1].lower()

    def _connect(self, url: str) -> None:
        from fsspec.core import url_to_fs
        from fsspec.implementations.local import LocalFileSystem

        with self._explained("open", Exception):
            try:
                fs, self._path = url_to_fs(url)
            except ImportError as error:
                raise InputError(f"Cannot open {self.label}: {error}") from None
            except ValueError as error:
                if "Protocol not known" not in str(error):
                    raise
                raise InputError(f"Cannot open {self.label}: fsspec does not know its protocol.") from None
        self._fs = None if isinstance(fs, LocalFileSystem) else fs

    @contextmanager
    def _explained(self, verb: str, kind: type[Exception] | None = None) -> Iterator[None]:
        # Each remote store has its own exceptions, and their words may hold a signed URL.
        caught = kind or (OSError if self._fs is None else Exception)
        try:
            yield
        except InputError:
            raise
        except caught as error:
            cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else None
            raise InputError(f"Cannot {verb} {self.label}: {cause or type(error).__name__}.") from None

    def require_suffix(self, known: Iterable[str], verb: str) -> None:
        if self._fs is None and os.path.isdir(self._path):
            raise InputError(f"Cannot {verb} {self.label}: it is a directory, not a file.")
        if self.suffix not in known:
            raise InputError(
                f"Cannot {verb} {self.label}: its extension picks the format, "
                f"and must be one of {', '.join(known)}."
            )

    def exists(self) -> bool:
        with self._explained("read"):
            return bool(self._fs.exists(self._path)) if self._fs else os.path.exists(self._path)

    def is_same(self, other: "DataFile") -> bool:
        if self._fs is None and other._fs is None:
            with suppress(OSError):
                return os.path.samefile(self._path, other._path)
            return os.path.realpath(self._path) == os.path.realpath(other._path)
        same_path = posixpath.normpath(self._path) == posixpath.normpath(other._path)
        return same_path and self._fs == other._fs

    @contextmanager
    def reading(self) -> Iterator[str]:
        """A local path to the content. Parquet and xlsx need to seek, which not every store allows."""
        if self._fs is None:
            with self._explained("read"):
                self._require_present()
                yield self._path
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = os.path.join(folder, f"input{self.suffix}")
            with self._explained("read"):
                self._fs.get_file(self._path, copy)
            with self._explained("read", OSError):
                yield copy

    def _require_present(self) -> None:
        try:
            os.stat(self._path)
        except FileNotFoundError:
            others = [path.name for path in Path(self._path).parent.glob(f"*{self.suffix}")]
            raise InputError(
                f"Cannot read {self.label}: the file does not exist.{near_matches(self.name, others)}"
            ) from None

    def probe(self) -> None:
        """Prove that the file can be replaced, and leave it as it is."""
        with self._explained("write"):
            if self._fs is None:
                self._probe_local()
            elif self._web:
                raise InputError(f"Cannot write {self.label}: web addresses can only be read.")
            elif self._fs.isdir(self._path):
                raise InputError(f"Cannot write {self.label}: it is a directory, not a file.")
            else:
                trial = _beside(self._path)
                with self._uploading(trial) as draft:
                    Path(draft).write_bytes(b"\n")
                self._fs.rm_file(trial)

    def _probe_local(self) -> None:
        target = os.path.realpath(self._path)
        if not os.path.isdir(os.path.dirname(target)):
            raise InputError(f"Cannot write {self.label}: its folder does not exist.")
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(os.stat(target).st_mode):
                raise InputError(f"Cannot write {self.label}: it is not a regular file.")
            # Fails for a read-only file, and on Windows for one that Excel has open.
            os.close(os.open(target, os.O_WRONLY))
        trial = _beside(target)
        with _drafting(trial) as draft:
            Path(draft).write_bytes(b"\n")
        os.unlink(trial)

    @contextmanager
    def replacing(self) -> Iterator[str]:
        """A local path to write to. It becomes the file only if the block succeeds."""
        if self._fs is None:
            with _drafting(os.path.realpath(self._path)) as draft:
                yield draft
        else:
            with self._uploading(self._path) as draft:
                yield draft

    @contextmanager
    def _uploading(self, target: str) -> Iterator[str]:
        with tempfile.TemporaryDirectory() as folder:
            draft, staged = os.path.join(folder, "output"), _beside(target)
            yield draft
            try:
                self._fs.put_file(draft, staged)
                self._fs.mv(staged, target)
            except BaseException:
                with suppress(Exception):
                    self._fs.rm_file(staged)
                raise


def _beside(path: str) -> str:
    return f"{path.removesuffix(os.path.basename(path))}.cargo-{os.urandom(8).hex()}.tmp"


@contextmanager
def _drafting(target: str) -> Iterator[str]:
    draft = _beside(target)
    try:
        old = os.stat(target)
    except FileNotFoundError:
        old = None
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666)
    try:
        try:
            yield draft
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        if old:
            for owner in ((-1, old.st_gid), (old.st_uid, -1)):
                with suppress(OSError, AttributeError):  # Not every user, or system, may give files away.
                    os.chown(draft, *owner)
            with suppress(PermissionError):  # Some mounts have no modes.
                os.chmod(draft, stat.S_IMODE(old.st_mode))
        os.replace(draft, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
