"""A file on this machine or behind an fsspec URL: reading it, and replacing it in one step."""

import copy
import glob
import importlib
import os
import posixpath
import re
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

lazy from fsspec.core import url_to_fs
lazy from fsspec.implementations.local import LocalFileSystem

from cargo_prefect.api.errors import InputError, near_matches

_URL = re.compile(r"[A-Za-z][\w+.:-]+://")
_WEB = re.compile(r"https?://", re.IGNORECASE)
_S3_CAUSES = {
    "NoSuchBucket": "the bucket does not exist",
    "NoSuchKey": "the file does not exist",
    "AccessDenied": "access is denied. Reading takes s3:GetObject, and writing s3:PutObject",
}


def import_extra(module: str, extra: str, what: str = "This file") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{what} needs the {extra!r} extra. In a clone of cargo-prefect: pip install '.[{extra}]'"
        ) from error


def cause_of(error: BaseException) -> str:
    """Why a store refused, without its own words, which may hold a signed URL."""
    response = getattr(error.__cause__ or error, "response", None)
    if isinstance(response, dict) and (code := response.get("Error", {}).get("Code")):
        return _S3_CAUSES.get(code, f"the store answered {code}")
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__


class DataFile:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        given = os.fsdecode(location).strip("\r\n")  # A form's field or a secret often ends in one.
        self._fs: Any = None
        self._web = bool(_WEB.search(given))
        self.label = given
        """The location for messages, without a URL's password or signature."""
        if _URL.match(given):
            self.label = re.sub(r"//[^/]*@", "//", given).partition("?")[0]
            self._connect(given)
        else:
            self.path = os.path.join(os.getcwd(), os.path.expanduser(given))
        self.name = os.path.basename(self.label)
        self.suffix = os.path.splitext(self.name)[1].lower()

    def _connect(self, url: str) -> None:
        with self._explained("open", Exception):
            try:
                fs, self.path = url_to_fs(url)
                fs.invalidate_cache()  # fsspec shares a store's listings within a process.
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
            raise InputError(f"Cannot {verb} {self.label}: {cause_of(error)}.") from None

    def _at(self, path: str) -> DataFile:
        """Another path in the same store."""
        other = copy.copy(self)
        other.path, other.label = path, self._fs.unstrip_protocol(path) if self._fs else path
        other.name = os.path.basename(path)
        other.suffix = os.path.splitext(other.name)[1].lower()
        return other

    def folder(self) -> DataFile:
        return self._at(os.path.dirname(self.path))

    def is_pattern(self) -> bool:
        return "*" in self.path and not self._web and not (self._fs is None and self.exists())

    def is_folder(self) -> bool:
        if self._fs is None:
            return os.path.isdir(self.path)
        with self._explained("read"), suppress(PermissionError):  # One may read a file and not list any.
            return not self._web and bool(self._fs.isdir(self.path))
        return False

    def glob(self) -> list[DataFile]:
        """The files that match. Only `*` and `**` are special."""
        pattern = glob.escape(self.path).replace("[*]", "*")
        with self._explained("read"):
            if self._fs is None:
                return [self._at(path) for path in glob.glob(pattern, recursive=True) if os.path.isfile(path)]
            found = self._fs.glob(pattern, detail=True)
        return [self._at(path) for path, about in found.items() if about["type"] == "file"]

    def entries(self) -> list[tuple[DataFile, bool]]:
        """What this folder holds, and whether each is a folder."""
        with self._explained("read"):
            if self._fs is None:
                return [(self._at(str(path)), path.is_dir()) for path in Path(self.path).iterdir()]
            listed = {each["name"].rstrip("/"): each["type"] for each in self._fs.ls(self.path, detail=True)}
        listed.pop(self.path.rstrip("/"), None)  # Consoles make an empty object to stand for a folder.
        return [(self._at(path), kind == "directory") for path, kind in listed.items()]

    def holds(self, name: str) -> bool:
        """Whether this folder has a file or folder of that name, as far as we may look."""
        path = f"{self.path.rstrip('/')}/{name}"
        with self._explained("read"), suppress(PermissionError):
            return bool(self._fs.exists(path)) if self._fs else os.path.exists(path)
        return False

    def is_in_store_of(self, other: DataFile) -> bool:
        return bool(self._fs == other._fs)

    def exists(self) -> bool:
        with self._explained("read"):
            return bool(self._fs.exists(self.path)) if self._fs else os.path.exists(self.path)

    def is_same(self, other: DataFile) -> bool:
        if self._fs is None and other._fs is None:
            with suppress(OSError):
                return os.path.samefile(self.path, other.path)
            return os.path.realpath(self.path) == os.path.realpath(other.path)
        same_path = posixpath.normpath(self.path) == posixpath.normpath(other.path)
        return same_path and self.is_in_store_of(other)

    @contextmanager
    def reading(self) -> Iterator[str]:
        """A local path to the content. Parquet and xlsx need to seek, which not every store allows."""
        if self._fs is None:
            with self._explained("read"):
                self._require_present()
                yield self.path
            return
        with tempfile.TemporaryDirectory() as folder:
            local = os.path.join(folder, f"input{self.suffix}")
            with self._explained("read"):
                self._fs.get_file(self.path, local)
            with self._explained("read", OSError):
                yield local

    def _require_present(self) -> None:
        try:
            os.stat(self.path)
        except FileNotFoundError:
            others = [path.name for path in Path(self.path).parent.glob(f"*{self.suffix}")]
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
            elif self._is_s3:
                self._probe_s3()
            else:
                trial = _beside(self.path)
                with self._uploading(trial) as draft:
                    Path(draft).write_bytes(b"\n")
                self._fs.rm_file(trial)

    @property
    def _is_s3(self) -> bool:
        return hasattr(self._fs, "call_s3")

    def _probe_s3(self) -> None:
        """Begin an upload and drop it. That takes the right to write this very key, and leaves no object."""
        bucket, key, _ = self._fs.split_path(self.path)
        upload = self._fs.call_s3("create_multipart_upload", Bucket=bucket, Key=key)
        with suppress(PermissionError):  # It has no parts, so it takes no room.
            self._fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"])

    def _probe_local(self) -> None:
        target = os.path.realpath(self.path)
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
            with _drafting(os.path.realpath(self.path)) as draft:
                yield draft
        else:
            with self._uploading(self.path) as draft:
                yield draft

    @contextmanager
    def _uploading(self, target: str) -> Iterator[str]:
        with tempfile.TemporaryDirectory() as folder:
            draft, staged = os.path.join(folder, "output"), _beside(target)
            yield draft
            if self._is_s3:  # An object appears whole or not at all, and a move would need to delete.
                self._fs.put_file(draft, target)
                return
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
