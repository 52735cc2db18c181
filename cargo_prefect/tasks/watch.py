"""Watching Prefect's runs, to cancel their open work on Cargo when one is cancelled or times out."""

import asyncio
import concurrent.futures.thread  # noqa: F401  Its exit handler must be older than ours; see below.
import contextvars
import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from prefect import State, get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext

from cargo_prefect.api.client import CargoClient
from cargo_prefect.reporting import artifacts
from cargo_prefect.reporting.artifacts import Log
from cargo_prefect.tasks.bridge import run_in_thread
from cargo_prefect.tasks.runs import RunAttempt, flow_contexts, logger, read_parents

POLL_SECONDS = 5.0
# A pool has many processes. Prefect kills them 30 s after a cancellation, which leaves time to cancel.
_POOL_SLOWDOWN = 3
_TICK_SECONDS, _TIMEOUT_SLACK = 0.25, 2.0
_READ_SECONDS, _CANCEL_SECONDS = 5.0, 20.0
_CANCELS_AT_ONCE = 64

Cancel = Callable[[CargoClient], Awaitable[object]]


@dataclass
class OpenWork:
    """A message, batch or job that may be running on Cargo."""

    name: str
    attempts: list[RunAttempt]
    """Those around the task that last started it or waited for it."""
    client: CargoClient
    cancel: Cancel
    log: Log
    reported: bool = False


class RunWatch:
    """The open work of one flow run and its subflows in this process.

    Work outlives the task that started it, and Prefect tells a submitted task of no cancellation. So a
    thread follows the runs' states for as long as there is work, and they are read once more when a flow's
    attempt or the process ends.
    """

    def __init__(self, outermost: FlowRunContext | None) -> None:
        self._outermost = outermost.flow_run if outermost else None
        self._slowdown = _POOL_SLOWDOWN if outermost and outermost.detached else 1
        self._context = contextvars.copy_context()
        self._work: dict[str, OpenWork] = {}
        self._tasks: dict[int, list[RunAttempt]] = {}
        self._local_flows: dict[UUID, FlowRun] = {}
        self._server_states: dict[UUID, State[Any] | None] = {}
        self._parents: list[RunAttempt] | None = None
        self._prefect: SyncPrefectClient | None = None
        self._read_at = time.monotonic()
        self._polling = False
        self._lock, self._reading, self._cancelling = (threading.Lock() for _ in range(3))

    def parents(self) -> list[RunAttempt]:
        """The flow runs above those in this process. The first call may ask Prefect's server."""
        if self._parents is None:
            self._parents = list(read_parents(self._outermost)) if self._outermost else []
        return self._parents

    def task_started(self, attempts: list[RunAttempt]) -> None:
        with self._lock:
            self._tasks[id(attempts)] = attempts
            for context in flow_contexts():
                assert context.flow_run
                if (
                    not context.detached
                    and self._local_flows.get(context.flow_run.id) is not context.flow_run
                ):
                    self._follow(context, context.flow_run)
            if self._outermost and not self._polling:
                self._polling = True
                threading.Thread(target=self._poll, name="cargo-watch", daemon=True).start()

    def task_ended(self, attempts: list[RunAttempt]) -> None:
        with self._lock:
            del self._tasks[id(attempts)]

    def add(self, work: OpenWork) -> bool:
        """Track `work` in place of any with its name. Returns whether there was none."""
        with self._lock:
            is_new = work.name not in self._work
            self._work[work.name] = work
        return is_new

    def remove(self, name: str) -> None:
        with self._lock:
            self._work.pop(name, None)

    def stop_reason(self, attempts: list[RunAttempt]) -> str | None:
        """Why work under these attempts must be cancelled, if it must. Makes no request."""
        may_retry, reason = False, None
        flow_is_over = False
        for attempt in reversed(attempts):
            state = self._state(attempt)
            is_over = bool(state and state.is_final())
            if attempt.is_flow:
                if state and (state.is_cancelling() or state.is_cancelled()):
                    return "The flow run was cancelled"
                flow_is_over = is_over
            # A last attempt that is under way counts as a retry, since it may yet pick the work up.
            may_retry |= attempt.has_retry_left and not (is_over or flow_is_over)
            if not may_retry and (attempt.timed_out or _is_timeout(state)):
                reason = "The run timed out with no retry left"
        return reason

    def refresh(self) -> None:
        """Read the flow runs' states from the server, waiting a few seconds at most."""
        reader = threading.Thread(target=self._context.copy().run, args=(self._read, time.monotonic()))
        reader.daemon = True
        reader.start()
        reader.join(_READ_SECONDS)

    def cancel_stopped(self) -> None:
        """Cancel the work that has a reason to stop. Returns once that is done, by whichever thread."""
        with self._cancelling:
            with self._lock:
                due = [
                    (work, why) for work in self._work.values() if (why := self.stop_reason(work.attempts))
                ]
                for work, _ in due:
                    del self._work[work.name]
            if due:
                self._context.copy().run(run_in_thread, _cancel_all(due))

    def report_left(self, runs: set[UUID], log: Log) -> None:
        """Log, once, the work that these runs leave on Cargo."""
        with self._lock:
            left = [work for work in self._under(runs) if not work.reported]
            for work in left:
                work.reported = True
        if left:
            log.warning(
                "This may still be running on Cargo, and billed: %s. A retry of this run picks it up. "
                "To stop it, use cancel_reply, cancel_batch or cancel_job.",
                _listing(left),
            )

    def process_ending(self) -> None:
        if self._work and self._polling:
            self.refresh()
            self.cancel_stopped()

    def _under(self, runs: set[UUID]) -> list[OpenWork]:
        return [work for work in self._work.values() if any(a.run.id in runs for a in work.attempts)]

    def _follow(self, context: FlowRunContext, flow_run: FlowRun) -> None:
        """Have `_attempt_ending` called when this attempt of a flow run ends, however it does.

        Each attempt has its own task runner, whose `cancel_all` Prefect calls at the end and on SIGTERM.
        Flow hooks would not do: a deployment's `on_cancellation` runs in another process.
        """
        self._local_flows[flow_run.id] = flow_run
        self._server_states.pop(flow_run.id, None)
        runner: Any = context.task_runner
        cancel_all, log = getattr(runner, "cancel_all", lambda: None), get_run_logger(context)

        def end_attempt() -> None:
            try:
                self._attempt_ending(flow_run, log)
            finally:
                cancel_all()

        runner.cancel_all = end_attempt

    def _attempt_ending(self, flow_run: FlowRun, log: Log) -> None:
        completed = bool(flow_run.state and flow_run.state.is_completed())
        if not completed and (self._work or self._tasks):
            self.refresh()
        self.cancel_stopped()
        if not completed:
            self.report_left({flow_run.id}, log)
        artifacts.flush(flow_run.id)

    def _state(self, attempt: RunAttempt) -> State[Any] | None:
        own = self._local_flows.get(attempt.run.id, attempt.run).state
        return own if own and own.is_final() else self._server_states.get(attempt.run.id, own)

    def _unfinished_flows(self) -> set[UUID]:
        """The flow runs, around open work or a running task, whose state can still change."""
        chains = [*self._tasks.values(), *(work.attempts for work in self._work.values())]
        flows = {attempt.run.id: attempt for chain in chains for attempt in chain if attempt.is_flow}
        return {run for run, flow in flows.items() if not ((state := self._state(flow)) and state.is_final())}

    def _poll(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            if time.monotonic() - self._read_at >= POLL_SECONDS * self._slowdown:
                self.refresh()
            with self._lock:
                # Off the main thread, Prefect's timeout cannot interrupt a run that waits for our task.
                for attempt in itertools.chain(*self._tasks.values()):
                    attempt.check_deadline(_TIMEOUT_SLACK)
                was_over = not self._unfinished_flows()
            self.cancel_stopped()
            with self._lock:
                if was_over and not self._unfinished_flows():
                    self._polling = False
                    return

    def _read(self, not_before: float) -> None:
        if not self._reading.acquire(timeout=_READ_SECONDS):
            return
        try:
            if self._read_at >= not_before:
                return
            with self._lock:
                runs = list(self._unfinished_flows())
            if runs:
                self._read_at = time.monotonic()
                if self._prefect is None:  # Kept, since each new client first asks for a CSRF token.
                    self._prefect = get_client(sync_client=True, httpx_settings={"timeout": _READ_SECONDS})
                    weakref.finalize(self, self._prefect.__enter__().__exit__, None, None, None)
                wanted = FlowRunFilter(id=FlowRunFilterId(any_=runs))
                for run in self._prefect.read_flow_runs(flow_run_filter=wanted):
                    self._server_states[run.id] = run.state
        except Exception as error:  # Paid work goes on while Prefect's server is away.
            logger.debug("Could not read the flow run's state: %r", error)
        finally:
            self._reading.release()


def _is_timeout(state: State[Any] | None) -> bool:
    """Whether a run ended by passing its own timeout.

    Prefect gives the same name to a run that raised any TimeoutError of its own.
    """
    return bool(state and state.name == "TimedOut" and "exceeded timeout" in (state.message or ""))


def _listing(work: Iterable[OpenWork]) -> str:
    names = [each.name for each in work]
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


async def _cancel_all(due: list[tuple[OpenWork, str]]) -> None:
    turns, cancelled = asyncio.Semaphore(_CANCELS_AT_ONCE), []

    async def cancel(work: OpenWork) -> None:
        try:
            async with turns, asyncio.timeout(_CANCEL_SECONDS), work.client.twin() as client:
                await work.cancel(client)
            cancelled.append(work)
        except Exception as error:  # One failure must not keep the rest from being cancelled.
            work.log.warning("Could not cancel %s, which may still be running: %r", work.name, error)

    await asyncio.gather(*(cancel(work) for work, _ in due))
    if cancelled:
        cancelled[0].log.info("%s, so this was cancelled on Cargo: %s.", due[0][1], _listing(cancelled))


_lock = threading.Lock()
# A watch is kept alive by its thread and by its flows' task runners.
_watches: weakref.WeakValueDictionary[tuple[UUID, int], RunWatch] = weakref.WeakValueDictionary()
# A pool's process has neither between two tasks.
_latest: deque[RunWatch] = deque(maxlen=1)


def current_watch() -> RunWatch:
    """The watch of the outermost flow run in this process. Outside a flow, each task gets its own."""
    if not (flows := flow_contexts()):
        return RunWatch(None)
    outermost = flows[-1]
    assert outermost.flow_run
    # A pool's process is not told when an attempt ends, so it must not carry states over to the next.
    key = outermost.flow_run.id, outermost.flow_run.run_count if outermost.detached else 0
    with _lock:
        if (watch := _watches.get(key)) is None:
            watch = _watches[key] = RunWatch(outermost)
            _latest.append(watch)
        return watch


def _process_ending() -> None:
    for watch in list(_watches.values()):
        watch.process_ending()
    artifacts.flush()


# `atexit` is skipped in a pool's process, and comes after the thread pools that resolve host names close.
threading._register_atexit(_process_ending)  # type: ignore[attr-defined]
