"""A running task's view of the runs around it: its open work on Cargo, and whether it must stop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any
from uuid import uuid4

from prefect import get_run_logger
from prefect.exceptions import CancelledRun, MissingContextError

from cargo_prefect.api.client import CargoClient
from cargo_prefect.reporting.artifacts import Log
from cargo_prefect.tasks.runs import RunAttempt, local_attempts, logger
from cargo_prefect.tasks.watch import Cancel, OpenWork, RunWatch, current_watch


class TaskScope:
    """A task's enclosing runs and its open work on Cargo. `task_scope` makes it."""

    def __init__(self, client: CargoClient, watch: RunWatch, attempts: list[RunAttempt]) -> None:
        self._client, self._watch = client, watch
        self.attempts = attempts
        outer = [attempt for attempt in attempts if attempt.is_flow] or attempts
        self.root_id = str(outer[-1].run.id if outer else uuid4())
        """Of the outermost flow run, or else task run. It is the one id that every kind of retry keeps."""
        self.log: Log = logger
        with contextlib.suppress(MissingContextError):
            self.log = get_run_logger()

    def track(self, name: str, cancel: Cancel) -> bool:
        """Have `cancel` called if a run around this task stops before `untrack(name)`, even after the task.

        Returns whether the name was not tracked yet.
        """
        return self._watch.add(OpenWork(name, self.attempts, self._client, cancel, self.log))

    def untrack(self, name: str) -> None:
        self._watch.remove(name)

    @property
    def stopped(self) -> bool:
        """Whether a flow run around this task was cancelled, or a run timed out with no retry left."""
        return self._watch.stop_reason(self.attempts) is not None

    async def is_stopped(self, interrupted: bool) -> bool:
        """`stopped`, read afresh after an interruption, since an eviction looks just like a cancellation."""
        if interrupted:
            for attempt in self.attempts:  # Prefect does not say why it interrupts a task.
                attempt.check_deadline()
            if not self.stopped:
                await asyncio.to_thread(self._watch.refresh)
        return self.stopped

    def raise_if_stopped(self) -> None:
        if reason := self._watch.stop_reason(self.attempts):
            raise CancelledRun(f"{reason}, so its open work on Cargo was cancelled.")

    async def unless_stopped[T](self, work: Coroutine[Any, Any, T], *, grace: float = 0.0) -> T:
        """Await `work`, or raise CancelledRun once the task must stop. It then has `grace` seconds to end."""
        task = asyncio.ensure_future(work)
        interrupted = True
        try:
            if self.stopped:
                task.cancel()
            while not task.done() and not self.stopped:
                await asyncio.wait([task], timeout=0.2)
            interrupted = False
        finally:
            if grace and await self.is_stopped(interrupted):
                await asyncio.wait([task], timeout=grace)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        self.raise_if_stopped()
        return task.result()


async def enclosing_attempts() -> list[RunAttempt]:
    """The attempts around this call, innermost first, with those of flow runs in other processes."""
    return local_attempts() + await asyncio.to_thread(current_watch().parents)


@contextlib.asynccontextmanager
async def task_scope(client: CargoClient) -> AsyncIterator[TaskScope]:
    """Enclose a task that starts or awaits work on Cargo.

    A task that is stopped cancels its work before it ends. One that is only interrupted logs what it leaves.
    """
    watch = current_watch()
    scope = TaskScope(client, watch, await enclosing_attempts())
    watch.task_started(scope.attempts)
    interrupted = False
    try:
        yield scope
    except BaseException as error:
        interrupted = not isinstance(error, Exception)
        raise
    finally:
        try:
            if await scope.is_stopped(interrupted):
                await asyncio.to_thread(watch.cancel_stopped)
            elif interrupted:
                timed_out = [attempt for attempt in scope.attempts if attempt.timed_out]
                watch.report_left({attempt.run.id for attempt in timed_out or scope.attempts[:1]}, scope.log)
        finally:
            watch.task_ended(scope.attempts)
