"""The bulk tasks: `batch/`, with its hooks tied to the Prefect run."""

import contextlib
import functools
import inspect
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Concatenate, cast

from prefect import get_client
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from pydantic import BaseModel

from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import BatchError, EvaluationError, InputError
from cargo_prefect.batch import estimate as estimates
from cargo_prefect.batch import runner
from cargo_prefect.batch.estimate import Estimate
from cargo_prefect.batch.jobs import cancel_abandoned
from cargo_prefect.batch.options import BatchRequest, Hooks, Paid
from cargo_prefect.batch.result import BatchResult
from cargo_prefect.docstrings import described_args, with_args
from cargo_prefect.reporting.batches import BatchReport
from cargo_prefect.reporting.spending import Payment, total_of
from cargo_prefect.tasks.payments import add_payments, paid_so_far
from cargo_prefect.tasks.scope import TaskScope, task_scope
from cargo_prefect.tasks.slots import holding_slots

# The root run, attempt and job of each call that has succeeded. Another like it is no retry.
_finished_calls: set[tuple[str, int, str]] = set()
# When an estimate began that has asked failed rows again, until its run begins.
_retrying_estimates: dict[tuple[str, int, str], float] = {}


@dataclass(repr=False)
class _EstimateRequest(BatchRequest[Any]):
    """Project a job's credits and time from a sample. It takes all that `run_batch` does, and `sample`.

    Args:
        sample: How many new rows to answer, drawn from the whole input. They are paid for, and kept.
    """

    _: KW_ONLY
    sample: int = 20


def with_fields_of[**P, Q, R](
    request: Callable[P, Q], function: Callable[[CargoClient, Q], Coroutine[Any, Any, R]]
) -> Callable[Concatenate[CargoClient, P], Coroutine[Any, Any, R]]:
    """`function`, made public with the request's fields as its parameters, so that they are written once.

    Its docstring gains the `Args:` entries of the request's class and of that class's bases.
    """

    @functools.wraps(function)
    async def call(client: CargoClient, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await function(client, request(*args, **kwargs))

    signature = inspect.signature(function)
    parameters = [signature.parameters["client"], *inspect.signature(request).parameters.values()]
    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    call.__name__ = call.__name__.removeprefix("_")
    classes = reversed(inspect.getmro(cast(type, request)))
    call.__doc__ = with_args(function.__doc__, *map(described_args, classes))
    return call


async def _run_batch[AnswerT: BaseModel = Any](
    client: CargoClient, request: BatchRequest[AnswerT]
) -> BatchResult[AnswerT]:
    """Run an agent over many records, paying for each prompt once within `job`.

    ```python
    run_batch(cargo, "Scorer", "accounts.csv", prompt="Score {Company}", job="scores", to="scored.csv")
    ```

    Raises:
        InputError: Something is wrong with the input, or the prompt or agent has changed. No row was sent.
        BatchError: The run stopped early, or too many rows failed. It has the `result` so far.
    """
    async with within_run(client, request) as (hooks, report):
        call = hooks.scope, flow_run.run_count, request.job
        hooks.progress, hooks.refreshes_own = report.progress, call in _finished_calls
        hooks.estimated_at = (
            None if request.dry_run else _retrying_estimates.pop(_pairing(hooks, request), None)
        )
        result = await runner.run_batch(client, request, hooks)
    if not request.dry_run:
        _finished_calls.add(call)
    report.finished(result)
    return result


async def _estimate_batch(client: CargoClient, request: _EstimateRequest) -> Estimate:
    """Answer a sample of the new rows, keep those answers, and project credits and time for the rest.

    ```python
    estimate = estimate_batch(cargo, "Scorer", "accounts.csv", prompt="Score {Company}", job="scores")
    ```
    """
    async with within_run(client, request) as (hooks, report):
        began_at = time.monotonic()
        estimate = await estimates.estimate_batch(client, request, request.sample, hooks)
        if request.retry_failed or request.resend_unknown:
            _retrying_estimates[_pairing(hooks, request)] = began_at
    report.estimated(estimate)
    return estimate


def _pairing(hooks: Hooks, request: BatchRequest) -> tuple[str, int, str]:
    """What an estimate has in common with its run. Outside a flow, that is only the job."""
    return (hooks.scope, flow_run.run_count, request.job) if flow_run.id else ("", 0, request.job)


run_batch = with_fields_of(BatchRequest, _run_batch)
estimate_batch = with_fields_of(_EstimateRequest, _estimate_batch)


@contextlib.asynccontextmanager
async def within_run(client: CargoClient, request: BatchRequest) -> AsyncIterator[tuple[Hooks, BatchReport]]:
    """Give a bulk run its hooks and slots, count what it pays, and track what it leaves on Cargo."""
    async with task_scope(client) as scope, _occupying(request, scope):
        scope.raise_if_stopped()
        name, job, journal = f"records of job {request.job!r}", request.job, request.journal
        what, payments = f"Job {job}", dict[str, Payment]()
        report = BatchReport(request, scope.log, (await paid_so_far(what)).credits)

        def paid(by_run: Mapping[str, Paid]) -> None:
            payments.update((run, Payment(what, each.credits, each.unpriced)) for run, each in by_run.items())

        async def add_up() -> None:
            report.flow_run_total = await add_payments(payments)
            report.job_total = total_of(what, payments.values())

        # While it runs, the engine cancels its own records. This is for those that it leaves behind.
        is_first = scope.track(name, lambda client: cancel_abandoned(client, job, journal, scope.root_id))
        try:
            yield (
                Hooks(scope.root_id, notice=scope.log.info, is_cancelled=scope.is_stopped, paid=paid),
                report,
            )
        except BaseException as error:
            await add_up()
            report.failed(error, cancelled=scope.stopped)
            if _left_nothing_open(error) and is_first:
                scope.untrack(name)
            if isinstance(error, BatchError | EvaluationError):
                scope.raise_if_stopped()
            raise
        if is_first or not request.dry_run:
            scope.untrack(name)
        await add_up()


def _left_nothing_open(error: BaseException) -> bool:
    """Whether the run was refused, or else collected all that it sent before it raised."""
    result = error.result if isinstance(error, BatchError) else None
    return isinstance(error, InputError) or (result is not None and result.stopped != "error")


@contextlib.asynccontextmanager
async def _occupying(request: BatchRequest, scope: TaskScope) -> AsyncIterator[None]:
    """Hold one slot of the global limit for each record that may be in flight, for the whole run."""
    if (name := request.concurrency_limit) is None or request.dry_run:
        yield
        return
    try:
        async with get_client() as prefect:
            limit = await prefect.read_global_concurrency_limit_by_name(name)
    except ObjectNotFound:
        raise InputError(
            f"Prefect has no global concurrency limit {name!r}. Create it with `prefect gcl create`."
        ) from None
    if not limit.active or limit.limit < 1:
        raise InputError(f"The global concurrency limit {name!r} is inactive or has no slots.")
    request.concurrency = min(request.concurrency_on(request.via), limit.limit)
    async with holding_slots(name, request.concurrency, while_waiting=scope.raise_if_stopped):
        yield
