"""This package, through each way in."""

import asyncio
import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.data import PROMPT, SCHEMA
from benchmarks.harness import AGENT, warm_up_prefect

BATCH = {"prompt": PROMPT, "output_schema": SCHEMA, "job": "bench", "to": "out.csv"}


def _plain(result: Any) -> Any:
    return result.counts["success"] if hasattr(result, "counts") else None


@contextlib.contextmanager
def sync_task(name: str, *arguments: Any, **options: Any) -> Iterator[Callable[[], Any]]:
    from prefect import flow

    from cargo_prefect import CargoCredentials, tasks

    @flow
    def pipeline() -> Any:
        return _plain(getattr(tasks, name)(CargoCredentials.from_env(), *arguments, **options))

    warm_up_prefect()
    yield pipeline


@contextlib.contextmanager
def async_task(name: str, *arguments: Any, **options: Any) -> Iterator[Callable[[], Any]]:
    from prefect import flow

    from cargo_prefect import CargoCredentials
    from cargo_prefect.tasks import aio

    @flow
    async def pipeline() -> Any:
        return _plain(await getattr(aio, name)(CargoCredentials.from_env(), *arguments, **options))

    warm_up_prefect()
    yield lambda: asyncio.run(pipeline())


@contextlib.contextmanager
def command(*arguments: str) -> Iterator[Callable[[], bytes]]:
    """The whole process, start-up included. Gives what it printed."""

    def run() -> bytes:
        words = [sys.executable, "-m", "cargo_prefect", *arguments]
        return subprocess.run(words, check=True, capture_output=True).stdout

    yield run


@contextlib.contextmanager
def batch(source: str = "in.csv", **options: Any) -> Iterator[Callable[[], int]]:
    """`run_batch` as the command line runs it, with no Prefect."""
    from cargo_prefect.cli.common import run_with_client

    try:
        from cargo_prefect.batch.runner import BatchRequest, run_batch
    except ImportError:  # The first release, measured with --against.
        from cargo_prefect.batch.run import BatchRequest, run_batch

    request = BatchRequest(AGENT, source, **BATCH | options)
    yield lambda: _plain(run_with_client(None, lambda client: run_batch(client, request)))


@contextlib.contextmanager
def one_ask(text: str, latency: float) -> Iterator[Callable[[], float]]:
    """Gives how long after its answer was ready the task returned."""
    from prefect import flow

    from cargo_prefect import CargoCredentials, tasks

    @flow
    def pipeline() -> float:
        reply = tasks.ask(CargoCredentials.from_env(), AGENT, text)
        return time.time() - reply.created_at.timestamp() - latency

    warm_up_prefect()
    yield pipeline
