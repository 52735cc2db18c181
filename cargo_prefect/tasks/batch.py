"""The bulk tasks: `batch/`, with its hooks tied to the Prefect run."""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import KW_ONLY, dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

from prefect import get_client
from prefect.concurrency.asyncio import concurrency
from prefect.exceptions import ObjectNotFound
from prefect.logging import get_run_logger

from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import BatchError, InputError
from cargo_prefect.batch import run
from cargo_prefect.batch.request import BatchRequest, Hooks
from cargo_prefect.batch.result import BatchResult
from cargo_prefect.batch.run import Estimate
from cargo_prefect.reporting.batches import BatchReport
from cargo_prefect.tasks.runs import current_watch

P = ParamSpec("P")
Q = TypeVar("Q")
R = TypeVar("R")


@dataclass(repr=False)
class _Request(BatchRequest):
    _: KW_ONLY
    concurrency_limit: str | None = None


@dataclass(repr=False)
class _EstimateRequest(_Request):
    _: KW_ONLY
    sample: int = 20


def _arguments_of(
    request: Callable[P, Q],
) -> Callable[
    [Callable[[CargoClient, Q], Coroutine[Any, Any, R]]],
    Callable[Concatenate[CargoClient, P], Coroutine[Any, Any, R]],
]:
    """Give a function the request's fields as its parameters, so that they are written only once."""

    def decorate(function: Callable[[CargoClient, Q], Coroutine[Any, Any, R]]) -> Any:
        @functools.wraps(function)
        async def call(client: CargoClient, /, *args: P.args, **kwargs: P.kwargs) -> R:
            return await function(client, request(*args, **kwargs))

        signature = inspect.signature(function)
        parameters = [signature.parameters["client"], *inspect.signature(request).parameters.values()]
        call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return call

    return decorate


@_arguments_of(_Request)
async def run_batch(client: CargoClient, request: _Request) -> BatchResult:
    """Run an agent over many records, paying for each prompt once within `job`.

    ```python
    run_batch(cargo, "Scorer", "accounts.csv", prompt="Score {Company}", job="scores", to="scored.csv")
    ```
    """
    report = BatchReport(request)
    async with _within_run(request, report) as hooks:
        hooks.progress = report.progress
        result = await run.run_batch(client, request, hooks)
    report.finished(result)
    get_run_logger().info("%s", result.summary())
    return result


@_arguments_of(_EstimateRequest)
async def estimate_batch(client: CargoClient, request: _EstimateRequest) -> Estimate:
    """Answer a sample of the new rows, keep those answers, and project credits and time for the rest.

    ```python
    estimate = estimate_batch(cargo, "Scorer", "accounts.csv", prompt="Score {Company}", job="scores")
    ```
    """
    report = BatchReport(request)
    async with _within_run(request, report) as hooks:
        estimate = await run.estimate_batch(client, request, request.sample, hooks)
    report.estimated(estimate)
    get_run_logger().info("%s", estimate.summary())
    return estimate


@contextlib.asynccontextmanager
async def _within_run(request: _Request, report: BatchReport) -> AsyncIterator[Hooks]:
    watch, logger = current_watch(), get_run_logger()
    hooks = Hooks(await watch.root_id(), notice=logger.info, is_cancelled=watch.is_cancelled)
    with watch.watching():
        async with _occupying(request):
            watch.raise_if_cancelled()
            try:
                yield hooks
            except BaseException as error:
                report.failed(error, cancelled=watch.cancelled)
                if isinstance(error, BatchError):
                    watch.raise_if_cancelled()
                raise


@contextlib.asynccontextmanager
async def _occupying(request: _Request) -> AsyncIterator[None]:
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
    async with concurrency(name, occupy=request.concurrency, strict=True):
        yield
