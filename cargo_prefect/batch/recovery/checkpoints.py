"""A job's checkpoints: private, unindexed files on Cargo from which any journal can be filled.

A checkpoint holds what has changed since the last one, or else everything. A file is never changed, so a
journal reads it once. After a number of checkpoints a full one replaces them all, which bounds their size.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Callable
from dataclasses import replace

from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import (
    APIError,
    AuthenticationError,
    CargoError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
)
from cargo_prefect.batch.journal.async_journal import AsyncJournal
from cargo_prefect.batch.journal.catalog import reset_job
from cargo_prefect.batch.journal.exchange import Cursor, Exchange, Slice
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.names import Names
from cargo_prefect.batch.recovery.checkpoint_file import GZIP_SIGNATURE, CheckpointReader, CheckpointWriter

_ROWS_PER_FILE = 50_000
_BYTES_PER_FILE = 16_000_000
_MOST_INCREMENTS = 16
_ABANDONED_AFTER = 24 * 3600
# The end of a file's name says whether it is part of a full checkpoint, and whether it is the last part.
_FULL, _INCREMENT, _PART, _LAST = ".full", ".more", ".part.gz", ".gz"


class Checkpoints:
    """Copies one job's state between its journal and its files on Cargo."""

    def __init__(
        self,
        client: CargoClient,
        journal: AsyncJournal,
        job: Job,
        names: Names,
        notice: Callable[[str], None],
    ) -> None:
        self._client, self._journal, self._job, self._names, self._notice = (
            client,
            journal,
            job,
            names,
            notice,
        )
        self._exchange = Exchange(job)
        self._sizes: dict[str, int] = {}
        self._must_rewrite = self._is_bloated = False
        self._refusal: CargoError | None = None
        self._unfinished: set[str] = set()
        self.fully_booked: set[str] = set()
        """Runs whose totals are final, although some of their answers must be read back."""
        self._has_warned = False
        self._turn = asyncio.Lock()

    async def download(self) -> None:
        """Read the files that the journal has not seen. If Cargo will not give them, do without."""
        try:
            while not await self._try_download():
                pass
        except AuthenticationError:
            raise
        except (APIError, UnavailableError) as error:
            self._refusal = error
            await self._drop_if_forgotten()

    async def _try_download(self) -> bool:
        known, _ = await self._journal.do(self._exchange.checkpoint_state)
        listed = await list_files(self._client, self._names)
        # The parts of a checkpoint count only once its last file is there.
        finished = {_checkpoint_of(path) for path in listed if not path.endswith(_PART)}
        self._sizes = {path: size for path, size in listed.items() if _checkpoint_of(path) in finished}
        self._unfinished = listed.keys() - self._sizes.keys()
        if not known & listed.keys() and await self._drop_if_forgotten():
            known = set()
        try:
            await self._read(known)
        except NotFoundError:  # Another run may just have replaced them.
            if await list_files(self._client, self._names) == listed:
                raise
            return False
        return True

    async def is_behind(self) -> bool:
        """Whether the journal has something that no checkpoint has, such as a new prompt."""
        return (await self._journal.do(self._exchange.checkpoint_state))[1] is not None

    async def upload(self) -> bool:
        """Store what Cargo lacks. Returns False if it refuses; the job is then read back from its chats."""
        async with self._turn:
            known, since = await self._journal.do(self._exchange.checkpoint_state)
            if since is None and not self._must_rewrite:
                return not self._refusal
            cause = self._refusal
            try:
                if not cause:
                    await self._write(known, since or 0)
                    return True
            except AuthenticationError:
                raise
            except APIError as error:
                self._refusal = cause = error
            except UnavailableError as error:  # The next checkpoint may get through.
                cause = error
        if not self._has_warned:
            self._has_warned = True
            self._notice(
                "Cargo does not keep this job's checkpoints. A worker without this journal must read all of "
                f"its answers back, and cannot reuse them after an edit. {cause}"
            )
        return False

    async def _read(self, known: set[str]) -> None:
        listed = self._sizes.keys()
        offset = self._client.now() - await self._journal.do(self._job.now)
        snapshots, is_whole = [], not known - listed
        for path in sorted(listed - known):
            content = await self._client.read_file(path, signature=GZIP_SIGNATURE)
            file = await asyncio.to_thread(CheckpointReader, path, content, offset)
            for answers, links in file.slices():
                await self._journal.do(self._exchange.import_rows, answers, links)
            snapshot = file.snapshot
            if file.builds_on is not None:
                is_whole = listed >= {self._names.folder + name for name in file.builds_on}
            if file.builds_on is None or not is_whole:
                # Some rows are missing, so its runs must be read back from their chats.
                self.fully_booked |= {
                    run["id"] for run in snapshot.runs if run["complete"] and file.builds_on
                }
                runs = [run | {"complete": False} for run in snapshot.runs]
                snapshot = replace(snapshot, runs=runs, read_through=None)
            snapshots.append(snapshot)
        for snapshot in snapshots:
            await self._journal.do(self._exchange.import_snapshot, snapshot)
        if known != listed:
            await self._journal.do(self._exchange.note_files, list(listed), known - listed)
        self._must_rewrite = not is_whole
        increments = [size for path, size in self._sizes.items() if _INCREMENT in path]
        self._is_bloated = len(increments) > 2 and 3 * sum(increments) > 2 * sum(self._sizes.values()) + 3e6

    async def _write(self, known: set[str], since: int) -> None:
        increments = sum(path.endswith(_INCREMENT + _LAST) for path in known)
        is_due = increments >= _MOST_INCREMENTS + sum(path.endswith(_FULL + _PART) for path in known)
        is_full = is_due or self._must_rewrite or self._is_bloated or not known
        kept = set() if is_full else set(known)
        cursor, last = Cursor(-1 if is_full else since), None
        name = f"{self._names.folder}{self._client.now() * 1000:.0f}-{uuid.uuid4().hex[:12]}"
        while not (last and last.is_last):
            file, last = await self._next_file(cursor)
            ending = (_FULL if is_full else _INCREMENT) + (_LAST if last.is_last else _PART)
            path = f"{name}.{len(kept):05}{ending}"
            offset = self._client.now() - await self._journal.do(self._job.now)
            builds_on = sorted(each.removeprefix(self._names.folder) for each in kept)
            content = file.finish(last.snapshot, builds_on if last.is_last else None, offset)
            await self._client.upload_file(path, content, content_type="application/gzip", index=False)
            kept.add(path)
        await self._journal.do(self._exchange.note_files, kept, known - kept, last.snapshot.revision)
        self._must_rewrite = self._is_bloated = False
        long_ago = 1000 * (self._client.now() - _ABANDONED_AFTER)
        abandoned = {
            path for path in self._unfinished if float(_checkpoint_of(path).partition("-")[0]) < long_ago
        }
        self._unfinished -= abandoned
        for path in known - kept | abandoned:
            await self._client.delete_file(path)

    async def _next_file(self, cursor: Cursor) -> tuple[CheckpointWriter, Slice]:
        """A file with as many of the next rows as it may hold, and the last slice of them."""
        file = CheckpointWriter()
        while True:
            part = await self._journal.do(self._exchange.export, cursor)
            await asyncio.to_thread(file.add, part.answers, part.links)
            if part.is_last or file.rows >= _ROWS_PER_FILE or file.size >= _BYTES_PER_FILE:
                return file, part

    async def _drop_if_forgotten(self) -> bool:
        """Empty the journal's copy of the job, if `jobs forget` has run since it last saw Cargo."""
        if (seen := (await self._journal.do(self._exchange.knowledge)).read_through) is None:
            return False
        marks = await self._client.list_chats(name=self._names.forgotten)
        if is_forgotten := any(mark.created_at.timestamp() > seen for mark in marks):
            await self._journal.do(reset_job, self._job)
        return is_forgotten


def _checkpoint_of(path: str) -> str:
    """A file is named for its checkpoint, which starts with its time in milliseconds, and for its part."""
    return path.rpartition("/")[2].partition(".")[0]


async def list_files(client: CargoClient, names: Names) -> dict[str, int]:
    """The paths and sizes of a job's files."""
    return {names.folder + file.name: file.size or 0 for file in await client.find_files(names.folder)}


async def delete_files(client: CargoClient, names: Names) -> None:
    """Delete a job's files, if the token may see them."""
    paths: dict[str, int] = {}
    with contextlib.suppress(PermissionDeniedError, NotFoundError):
        paths = await list_files(client, names)
    for path in paths:
        await client.delete_file(path)
