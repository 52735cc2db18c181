"""The Prefect runs around a task: which they are, and whether one of them was cancelled."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from uuid import UUID, uuid4

from cachetools import LRUCache
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext, SettingsContext, TaskRunContext
from prefect.exceptions import CancelledRun

logger = logging.getLogger("prefect.cargo")

POLL_SECONDS = 1.0

Attempts = dict[UUID, int]

# Shared, so that a subflow that starts after the cancellation sends nothing either.
_cancelled_runs: set[UUID] = set()


def _enclosing(context: Any) -> Iterator[Any]:
    """A run context, then those that it hides. Prefect has no public way to reach the outer ones."""
    while isinstance(context, (FlowRunContext, TaskRunContext)):
        yield context
        context = getattr(context._token, "old_value", None)


def _attempts() -> Attempts:
    """Which attempt each flow run and task run around this call is on."""
    runs = [context.flow_run for context in _enclosing(FlowRunContext.get())]
    runs += [context.task_run for context in _enclosing(TaskRunContext.get())]
    return {run.id: run.run_count for run in reversed(runs) if run}


class RunWatch:
    """One flow run and those above it, shared by all its tasks in this process.

    A submitted task is never told of a cancellation, so a thread watches the states for as long as
    there is work on Cargo that would have to be cancelled.
    """

    def __init__(self, flow_run: FlowRun | None, fallback_id: UUID) -> None:
        self._lineage = [flow_run.id] if flow_run else []
        self._parent_task_run = flow_run.parent_task_run_id if flow_run else None
        self._fallback_id = fallback_id
        self._settings = SettingsContext.get()
        self._lock = threading.Lock()
        self._api_lock = threading.Lock()
        self._open: dict[str, Callable[[], None] | None] = {}
        self._watching = False
        self._read_at = 0.0
        self._ended = False

    @property
    def cancelled(self) -> bool:
        return not _cancelled_runs.isdisjoint(self._lineage)

    async def root_id(self) -> str:
        """The one id that survives every kind of retry."""
        if self._parent_task_run:
            await asyncio.to_thread(self._ask_prefect, self._find_parents)
        return str(self._lineage[-1] if self._lineage else self._fallback_id)

    async def is_cancelled(self, interrupted: bool = False) -> bool:
        """After an interrupt the state is read afresh, as an eviction sends the same signal."""
        if interrupted and self._lineage and not self.cancelled:
            await asyncio.to_thread(self._refresh, time.monotonic())
        return self.cancelled

    def raise_if_cancelled(self) -> None:
        if self.cancelled:
            raise CancelledRun("The flow run was cancelled, and so was its open work on Cargo.")

    def open(self, name: str, cancel: Callable[[], None] | None = None) -> None:
        """Watch until `close(name)`. `cancel` is called if the run is cancelled before then."""
        with self._lock:
            self._open[name] = cancel
            if self._lineage and not self._watching:
                self._watching, self._ended = True, False
                threading.Thread(target=self._watch, daemon=True).start()

    def close(self, name: str) -> None:
        with self._lock:
            self._open.pop(name, None)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self.raise_if_cancelled()
        self.open(name := str(uuid4()))
        try:
            yield
        finally:
            self.close(name)

    def cancel_open_work(self) -> None:
        """Returns once everything is cancelled, whichever thread did it."""
        with self._api_lock:
            with self._lock:
                work, self._open = self._open, {}
            threads = [threading.Thread(target=cancel, daemon=True) for cancel in work.values() if cancel]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    def _watch(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            with self._lock:
                if self._ended or not self._open:
                    self._watching = False
                    return
            self._refresh(time.monotonic())
            if self.cancelled:
                self.cancel_open_work()

    def _refresh(self, not_before: float) -> None:
        def read(client: SyncPrefectClient) -> None:
            if self._read_at < not_before and not self.cancelled:
                self._read_at = time.monotonic()
                self._find_parents(client)
                for run in self._lineage:
                    if state := client.read_flow_run(run).state:
                        if state.is_cancelling() or state.is_cancelled():
                            _cancelled_runs.add(run)
                        self._ended = state.is_final()  # The root's, in the end.

        try:
            self._ask_prefect(read)
        except Exception as error:  # Paid work goes on while Prefect's server is away.
            logger.debug("Could not read the flow run's state: %r", error)

    def _find_parents(self, client: SyncPrefectClient) -> None:
        while self._parent_task_run:
            parent = client.read_task_run(self._parent_task_run).flow_run_id
            above = client.read_flow_run(parent).parent_task_run_id if parent else None
            self._lineage += [parent] if parent else []
            self._parent_task_run = above

    def _ask_prefect(self, question: Callable[[SyncPrefectClient], None]) -> None:
        settings = self._settings.model_copy() if self._settings else contextlib.nullcontext()
        with self._api_lock, settings, get_client(sync_client=True, httpx_settings={"timeout": 5}) as client:
            question(client)


_lock = threading.Lock()
_watches: LRUCache[tuple[UUID, int], RunWatch] = LRUCache(1000)
_calls: LRUCache[str, dict[str, list[Attempts]]] = LRUCache(1000)


def current_watch() -> RunWatch:
    flow, task = FlowRunContext.get(), TaskRunContext.get()
    if not (flow and flow.flow_run):
        outermost = [context.task_run.id for context in _enclosing(task)]
        return RunWatch(None, outermost[-1] if outermost else uuid4())
    with _lock:
        attempt = flow.flow_run.id, flow.flow_run.run_count
        if attempt not in _watches:
            _watches[attempt] = RunWatch(flow.flow_run, flow.flow_run.id)
        return _watches[attempt]


def call_number(root_id: str, call: str) -> int:
    """Which of the equal calls under a root run this one is.

    A number is handed out again only to a later attempt of a run that enclosed its first holder. So a
    retry of the task, of a task around it or of any flow above it repeats its numbers, and nothing else does.
    """
    mine = _attempts()
    with _lock:
        holders = _calls.setdefault(root_id, {}).setdefault(call, [])
        for number, holder in enumerate(holders):
            if any(mine.get(run, 0) > attempt for run, attempt in holder.items()):
                holders[number] = mine
                return number
        holders.append(mine)
        return len(holders) - 1
