"""Making an async task, and its sync twin, from one coroutine function that takes a client."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import re
import threading
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any, Concatenate

import anyio
from prefect import State, Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import TaskRun
from prefect.utilities.annotations import BaseAnnotation, opaque, unmapped
from pydantic import BaseModel

from cargo_prefect.agents.spec_file import read_yaml
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import BatchError, GateError, InputError
from cargo_prefect.batch.caller import WaitingCaller, use_running_loop
from cargo_prefect.credentials import CargoCredentials
from cargo_prefect.docstrings import ReadableSignature, with_args
from cargo_prefect.markup import plain
from cargo_prefect.reporting.artifacts import delivered
from cargo_prefect.tasks.documented import DocumentedTask
from cargo_prefect.tasks.run_log import log_to_runs

# Prefect kills a cancelled run's process 30 s after it has signalled it.
_CLEAN_UP_SECONDS = 25.0
# The parameters that can say which agent a run is about, best first.
_SUBJECTS = ("agent", "spec", "handle", "name", "template")
_CARGO_ARG = "cargo: The credentials of the workspace, such as `CargoCredentials.load(name)`."


class CargoTask(DocumentedTask[..., Any]):
    """A task that annotates its own arguments, which users would otherwise have to do.

    Prefect would walk every record, at 40 µs each, and `map` would iterate over the fields of a block.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._annotate(args, kwargs, _skip_records)
        return super().__call__(*args, **kwargs)

    def submit(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._annotate(args, kwargs, _skip_records)
        return super().submit(*args, **kwargs)

    def map(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._annotate(args, kwargs, _keep_whole)
        return super().map(*args, **kwargs)

    def with_options(self, **options: Any) -> Any:
        task = super().with_options(**{"cache_policy": self.cache_policy, **options})
        task.__class__ = CargoTask
        return task

    def _annotate(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], annotate: Callable[[str, Any], Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        names = list(inspect.signature(self.fn).parameters)
        positional = tuple(annotate(name, value) for name, value in zip(names, args, strict=False))
        return positional + args[len(names) :], {
            name: annotate(name, value) for name, value in kwargs.items()
        }


def _skip_records(name: str, value: Any) -> Any:
    if name != "records" or isinstance(value, BaseAnnotation):
        return value
    # A list of futures, as `map` returns, still has to be resolved.
    if isinstance(value, (list, tuple)) and value and not isinstance(value[0], Mapping):
        return value
    return opaque(value)


def _keep_whole(name: str, value: Any) -> Any:
    return unmapped(value) if isinstance(value, (BaseModel, Mapping)) else value


def async_task[**P, R](
    function: Callable[Concatenate[CargoClient, P], Coroutine[Any, Any, R]],
) -> DocumentedTask[Concatenate[CargoCredentials, P], Coroutine[Any, Any, R]]:
    """A task like `function`, with credentials where that takes a client."""

    # Not `P.args`: a process pool pickles a task with its annotations, and `P` cannot be pickled.
    async def run(cargo: CargoCredentials, *args: Any, **kwargs: Any) -> R:
        log_to_runs()
        _check_credentials(cargo, function.__name__)

        async def call() -> R:
            use_running_loop()
            async with delivered(), cargo.get_client() as client:
                return await function(client, *args, **kwargs)

        return await _with_clean_up(call())

    signature = inspect.signature(function)
    cargo = inspect.Parameter("cargo", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=CargoCredentials)
    parameters = [cargo, *list(signature.parameters.values())[1:]]
    signature = ReadableSignature(parameters, return_annotation=signature.return_annotation)
    run.__doc__ = with_args(function.__doc__, _CARGO_ARG)
    task: DocumentedTask[Concatenate[CargoCredentials, P], Coroutine[Any, Any, R]] = _task(
        run, function, signature
    )
    return task


def _check_credentials(cargo: object, task: str) -> None:
    if inspect.iscoroutine(cargo):
        cargo.close()
        raise InputError(
            f"{task} was given a coroutine in place of its credentials. In an async flow or a notebook, "
            "`load` returns one: use `await CargoCredentials.aload(name)`."
        )
    if not isinstance(cargo, CargoCredentials):
        raise InputError(
            f"The first argument of {task} must be a CargoCredentials block, not {type(cargo).__name__}. "
            "Use CargoCredentials.load(name) or CargoCredentials.from_env()."
        )


async def _with_clean_up[R](coroutine: Coroutine[Any, Any, R]) -> R:
    """Await a coroutine. If this is cancelled, cancel it just once, and let it clean up.

    Prefect's async timeouts use anyio, which would cancel every `await` of the clean-up too.
    """
    task = asyncio.ensure_future(coroutine)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        if not task.cancelling():
            task.cancel()
        with anyio.move_on_after(_CLEAN_UP_SECONDS, shield=True):
            await asyncio.gather(task, return_exceptions=True)
        raise
    return task.result()


def sync_task[**P, R](task: Task[P, Coroutine[Any, Any, R]]) -> DocumentedTask[P, R]:
    """The same task, for sync flows."""

    def run(*args: Any, **kwargs: Any) -> R:
        return run_in_thread(task.fn(*args, **kwargs))

    run.__doc__ = task.fn.__doc__
    twin: DocumentedTask[P, R] = _task(run, task.fn, inspect.signature(task.fn))
    return twin


def _task(run: Any, like: Callable[..., Any], signature: inspect.Signature) -> Any:
    run.__name__ = like.__name__
    run.__qualname__ = f"{run.__qualname__}.{like.__name__}"
    run.__signature__ = signature
    # Two blocks that differ only in their secret share a cache key, so a cache could cross workspaces.
    task = CargoTask(run, name=like.__name__, cache_policy=NO_CACHE, retry_condition_fn=_is_worth_retrying)
    if {"agent", "spec", "handle", "template"} & signature.parameters.keys():
        task.task_run_name = functools.partial(_run_name, like.__name__)
    return task


def _is_worth_retrying(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    """Whether a retry could end differently. Wrong input, a cap and a cancelled job all need a person."""
    error: object = state.data
    if isinstance(error, GateError):  # Asking until it passes would be no test.
        return False
    if isinstance(error, BatchError) and error.result:
        return error.result.stopped not in ("cap", "cancelled")
    while isinstance(error, InputError):  # One that stands for another, such as a database's, may pass.
        error = error.__context__
    return error is not None


def _run_name(task: str, parameters: Mapping[str, Any]) -> str:
    """Name a task run for its subject, such as "run_batch: Account scorer"."""
    subject = next((parameters[key] for key in _SUBJECTS if parameters.get(key) is not None), "")
    if isinstance(subject, (str, os.PathLike)) and (
        "spec" in parameters or Path(subject).suffix in (".yaml", ".yml")
    ):
        with contextlib.suppress(Exception):  # The task itself says what is wrong with the file.
            subject = read_yaml(Path(subject)).value["name"]
    name = getattr(subject, "agent_name", None) or getattr(subject, "name", subject)
    # Prefect refuses these characters in a name.
    name = plain(re.sub("[/%&><]", " ", name), 80) if isinstance(name, str) else ""
    return f"{task}: {name}" if name else task


def run_in_thread[R](coroutine: Coroutine[Any, Any, R]) -> R:
    """Run on a private loop. A signal or timeout here cancels the coroutine, and lets it clean up."""
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    caller = WaitingCaller()
    task = loop.create_task(coroutine, context=caller.context)
    done = threading.Event()

    def serve() -> None:
        try:
            with runner:
                runner.run(asyncio.wait([task]))
        finally:
            done.set()
            caller.release()

    threading.Thread(target=contextvars.copy_context().run, args=(serve,), daemon=True).start()
    try:
        caller.serve()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(task.cancel)
        done.wait(_CLEAN_UP_SECONDS)
        raise
    return task.result()
