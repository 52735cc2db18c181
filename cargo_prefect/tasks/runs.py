"""The Prefect flow runs and task runs that enclose a call."""

import contextvars
import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from prefect import __version__ as prefect_version
from prefect import get_client
from prefect.client.schemas.objects import FlowRun, TaskRun
from prefect.context import FlowRunContext, TaskRunContext
from prefect.task_runners import ThreadPoolTaskRunner

from cargo_prefect.api.errors import CargoError

logger = logging.getLogger("prefect.cargo")


@dataclass
class RunAttempt:
    """One attempt of a flow run or a task run."""

    run: FlowRun | TaskRun
    """If the run is in this process, Prefect keeps its `state` up to date."""
    number: int
    retries: int
    deadline: datetime | None = None
    began: float | None = None
    """Tells two attempts of a flow run apart when it resumes from a suspension, which keeps its number."""
    timed_out: bool = False

    @property
    def is_flow(self) -> bool:
        return isinstance(self.run, FlowRun)

    @property
    def is_first(self) -> bool:
        """Whether the run is known to have been neither retried nor resumed."""
        if self.is_flow and not (self.run.state and self.run.state.timestamp == self.run.start_time):
            return False
        return self.number <= 1

    @property
    def has_retry_left(self) -> bool:
        return self.number <= self.retries

    def check_deadline(self, slack: float = 0.0) -> None:
        """Set `timed_out` if the run is still going `slack` seconds after its deadline."""
        if self.deadline and self.run.state and self.run.state.is_running():
            self.timed_out |= (datetime.now(UTC) - self.deadline).total_seconds() >= slack


def unsupported_prefect() -> CargoError:
    """The error for a Prefect that has changed an undocumented detail which shows the runs around a call."""
    return CargoError(
        f"Prefect {prefect_version} does not show the runs around a task in the way that this release of "
        "cargo-prefect expects. A retry could then pay again, so nothing was sent. Upgrade cargo-prefect, "
        "or go back to the Prefect that you used before."
    )


def _outer(context: Any) -> Any:
    """The context that this one hides, if any. Prefect has no public way to reach it."""
    return getattr(getattr(context, "_token", None), "old_value", None)


@functools.cache
def _check_outer_works() -> None:
    """Raise unless `_outer` works with this Prefect, by trying it on two empty contexts of each kind."""

    def finds_outer(kind: Any) -> bool:
        with kind.model_construct() as outer, kind.model_construct() as inner:
            return _outer(inner) is outer

    if not all(contextvars.Context().run(finds_outer, kind) for kind in (FlowRunContext, TaskRunContext)):
        raise unsupported_prefect()


def _enclosing(context: Any) -> list[Any]:
    """A run context, then those that it hides."""
    _check_outer_works()
    contexts = []
    while isinstance(context, (FlowRunContext, TaskRunContext)):
        contexts.append(context)
        context = _outer(context)
    return contexts


def flow_contexts() -> list[FlowRunContext]:
    """The contexts of the enclosing flow runs that this process can see, innermost first."""
    return [context for context in _enclosing(FlowRunContext.get()) if context.flow_run]


def spans_processes() -> bool:
    """Whether tasks of the enclosing flow runs may be running in other processes too."""
    return any(
        context.detached or not isinstance(context.task_runner, ThreadPoolTaskRunner)
        for context in flow_contexts()
    )


def local_attempts() -> list[RunAttempt]:
    """The attempts around this call that this process can see, innermost first."""
    tasks: dict[Any, RunAttempt] = {}
    for task in _enclosing(TaskRunContext.get()):  # A run has an outer context, and one for each attempt.
        run, deadline = task.task_run, _deadline(task.start_time, task.task.timeout_seconds)
        tasks.setdefault(run.id, RunAttempt(run, run.run_count, task.task.retries, deadline))
    attempts = []
    for flow in flow_contexts():
        assert flow.flow_run
        own = [
            key for key, task in tasks.items() if getattr(task.run, "flow_run_id", None) == flow.flow_run.id
        ]
        attempt = _flow_attempt(flow.flow_run)
        attempt.deadline = _deadline(flow.start_time, flow.flow.timeout_seconds if flow.flow else None)
        attempt.began = flow.flow_run.updated.timestamp() if flow.flow_run.updated else None
        attempts += [*map(tasks.pop, own), attempt]
    return [*attempts, *tasks.values()]


def read_parents(flow_run: FlowRun) -> Iterator[RunAttempt]:
    """Ask Prefect's server for the flow runs above one, innermost first."""
    while flow_run.parent_task_run_id:
        with get_client(sync_client=True) as prefect:
            if not (parent := prefect.read_task_run(flow_run.parent_task_run_id).flow_run_id):
                return
            flow_run = prefect.read_flow_run(parent)
        yield _flow_attempt(flow_run)


def _flow_attempt(run: FlowRun) -> RunAttempt:
    return RunAttempt(run, run.run_count, run.empirical_policy.retries or 0)


def _deadline(start: datetime, timeout: float | None) -> datetime | None:
    return None if timeout is None else start + timedelta(seconds=timeout)
