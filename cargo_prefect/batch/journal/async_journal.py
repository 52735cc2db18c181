"""The journal as the event loop sees it: one thread does the work, and commits are grouped."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cargo_prefect.batch.attempt import Attempt
from cargo_prefect.batch.journal.database import Database
from cargo_prefect.batch.journal.worker import Changes, Settlement, Worker
from cargo_prefect.batch.options import JournalLocation

_COMMIT_SPACING = 0.01


class AsyncJournal:
    """An open journal, and the thread that uses it."""

    database: Database

    def __init__(self, thread: ThreadPoolExecutor) -> None:
        self._thread = thread

    async def do[T](self, work: Callable[..., T], *args: Any) -> T:
        """Run `work` on the journal's thread. It is carried out even if the caller is cancelled."""
        future = asyncio.get_running_loop().run_in_executor(self._thread, work, *args)
        future.add_done_callback(asyncio.Future.exception)  # Or asyncio logs a failure that nobody awaits.
        return await asyncio.shield(future)


@contextlib.asynccontextmanager
async def open_journal(location: JournalLocation) -> AsyncIterator[AsyncJournal]:
    thread = ThreadPoolExecutor(1, "cargo-journal")
    journal = AsyncJournal(thread)
    opened = contextlib.ExitStack()  # The database is opened even if the caller is cancelled meanwhile.
    try:
        journal.database = await journal.do(
            lambda: opened.enter_context(contextlib.closing(Database(location)))
        )
        yield journal
    finally:
        try:
            await journal.do(opened.close)
        finally:
            thread.shutdown(wait=False)


class Commits:
    """Gathers the changes of many attempts into each transaction.

    Each method returns an event that is set once its change is safely stored.
    """

    def __init__(self, journal: AsyncJournal, worker: Worker, committed: Callable[[Changes], None]) -> None:
        self._journal, self._worker, self._committed = journal, worker, committed
        self._changes = Changes()
        self._done = asyncio.Event()
        self._wanted = asyncio.Event()

    def save(self, attempt: Attempt) -> asyncio.Event:
        self._changes.save(attempt)
        return self._next_commit()

    def settle(self, settlement: Settlement) -> asyncio.Event:
        self._changes.saved.pop(settlement.attempt.id, None)
        self._changes.settled.append(settlement)
        return self._next_commit()

    def release(self, attempt: Attempt, successors: list[Attempt]) -> asyncio.Event:
        """Drop an attempt that is not on Cargo. `successors` take over its rows."""
        self._changes.released.append(attempt)
        self._changes.added += successors
        return self._next_commit()

    def mark_stuck(self, attempt: Attempt) -> asyncio.Event:
        self._changes.stuck.append(attempt.id)
        return self._next_commit()

    async def serve(self) -> None:
        while True:
            await self._wanted.wait()
            await self.flush()
            await asyncio.sleep(_COMMIT_SPACING)

    async def flush(self) -> None:
        changes, done = self._changes, self._done
        self._changes, self._done = Changes(), asyncio.Event()
        self._wanted.clear()
        committing = asyncio.ensure_future(self._journal.do(self._worker.commit, changes))
        try:
            await asyncio.wait([committing])
        finally:  # A commit that has begun is seen through, so that the run's totals include it.
            await committing
            self._committed(changes)
            done.set()

    def _next_commit(self) -> asyncio.Event:
        self._wanted.set()
        return self._done
