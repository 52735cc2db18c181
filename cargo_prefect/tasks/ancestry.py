"""Finding the task runs around a call that its process cannot see.

Prefect hands another process only the task that submitted the work, and the id of that task's parent. A
retry of that parent, or of a task above it, would look like a new call and pay again. So their attempts are
read from Prefect's server, which learns of task runs from events, in order and a moment late.
"""

from datetime import datetime
from itertools import pairwise
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.objects import FlowRun, State, TaskRun

from cargo_prefect.api.errors import UnavailableError
from cargo_prefect.api.polling import Polling, search_pause
from cargo_prefect.tasks.runs import RunAttempt, spans_processes, unsupported_prefect

PATIENCE = 60.0


async def unseen_attempts(attempts: list[RunAttempt]) -> dict[str, int]:
    """The attempt numbers, by run id, of the enclosing task runs that `attempts` lacks.

    Makes no request unless the flow uses other processes and there may be such a run.
    """
    if not spans_processes():
        return {}
    seen = {attempt.run.id for attempt in attempts}
    tasks = [attempt.run for attempt in attempts if isinstance(attempt.run, TaskRun)]
    _check_parents_are_named(tasks)
    # A subflow has a task run that stands for it in its parent flow.
    flows = [attempt.run for attempt in attempts if isinstance(attempt.run, FlowRun)]
    stand_ins = [flow.parent_task_run_id for flow in flows if flow.parent_task_run_id]
    if not (stand_ins or any(_parents(task) - seen for task in tasks)):
        return {}
    numbers: dict[str, int] = {}
    async with get_client() as prefect:
        children = [*tasks, *[await prefect.read_task_run(each) for each in stand_ins]]
        while children:
            child = children.pop()
            for parent in _parents(child) - seen:
                if tasks and not numbers:  # Once the newest run is recorded, so is what came before it.
                    await _recorded_states(prefect, tasks[0].id)
                began = min(state.timestamp for state in await _recorded_states(prefect, child.id))
                numbers[str(parent)] = _attempt_at(began, await _recorded_states(prefect, parent))
                seen.add(parent)
                children.append(await prefect.read_task_run(parent))
    return numbers


def _parents(run: TaskRun) -> set[UUID]:
    return {parent.id for parent in run.task_inputs.get("__parents__", ()) if hasattr(parent, "id")}


def _check_parents_are_named(tasks: list[TaskRun]) -> None:
    """Raise if `_parents`, which reads an undocumented input, finds none for a nested task."""
    for inner, outer in pairwise(tasks):
        if inner.flow_run_id == outer.flow_run_id and not _parents(inner):
            raise unsupported_prefect()


def _attempt_at(moment: datetime, states: list[State[Any]]) -> int:
    """Which attempt a run was on at `moment`. It may have gone on to another since."""
    return sum(state.is_running() and state.timestamp <= moment for state in states)


async def _recorded_states(prefect: PrefectClient, task_run: UUID) -> list[State[Any]]:
    """Wait until the server shows that a task run has started, and return its states."""
    async for _ in Polling(PATIENCE, search_pause):
        states = await prefect.read_task_run_states(task_run)
        if any(state.is_running() for state in states):
            return states
    raise UnavailableError(
        f"Prefect's server does not show task run {task_run} after {PATIENCE:g} s, so this call cannot be "
        "told from a retry of one that is paid for, and it was not sent. Submit it from the flow or from a "
        "task that the flow calls, or give a message an `idempotency_key`."
    )
