"""The journal as the event loop sees it: one thread does the work, and commits are grouped."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from cargo_prefect.batch.database import Database
from cargo_prefect.batch.entries import Flight, Outcome
from cargo_prefect.batch.journal import Changes, Worker
from cargo_prefect.batch.request import JournalLocation

T = TypeVar("T")

_COMMIT_SPACING = 0.01


class Desk:
    database: Database

    def __init__(self, thread: ThreadPoolExecutor) -> None:
        self._thread = thread

    async def do(self, work: Callable[..., T], *args: Any) -> T:
        """Run `work` on the journal's thread. It is carried out even if the caller is cancelled."""
        return await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, work, *args))


@contextlib.asynccontextmanager
async def open_desk(location: JournalLocation) -> AsyncIterator[Desk]:
    thread = ThreadPoolExecutor(1, "cargo-journal")
    desk = Desk(thread)
    try:
        desk.database = await desk.do(Database, location)
        try:
            yield desk
        finally:
            await desk.do(desk.database.close)
    finally:
        thread.shutdown(wait=False)


class Commits:
    """Gathers the changes of many records into each transaction."""

    def __init__(self, desk: Desk, worker: Worker, committed: Callable[[Changes], None]) -> None:
        self._desk, self._worker, self._committed = desk, worker, committed
        self._changes = Changes()
        self._done = asyncio.Event()
        self._wanted = asyncio.Event()

    def save(self, flights: Iterable[Flight]) -> asyncio.Event:
        """The event is set once the flights are safely stored."""
        self._changes.saved.update((flight.key, flight) for flight in flights)
        self._wanted.set()
        return self._done

    def finish(self, outcome: Outcome) -> None:
        self._changes.saved.pop(outcome.flight.key, None)
        self._changes.finished.append(outcome)
        self._wanted.set()

    def release(self, flights: Iterable[Flight]) -> asyncio.Event:
        """Give up flights that are known not to be on Cargo."""
        self._changes.released += [flight.key for flight in flights]
        self._wanted.set()
        return self._done

    async def serve(self) -> None:
        while True:
            await self._wanted.wait()
            await self.flush()
            await asyncio.sleep(_COMMIT_SPACING)

    async def flush(self) -> None:
        changes, done = self._changes, self._done
        self._changes, self._done = Changes(), asyncio.Event()
        self._wanted.clear()
        committing = asyncio.ensure_future(self._desk.do(self._worker.commit, changes))
        try:
            await asyncio.wait([committing])
        finally:  # A commit that has begun is seen through, so that the run's totals include it.
            await committing
            done.set()
            self._committed(changes)
