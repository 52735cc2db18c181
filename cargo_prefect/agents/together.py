"""Running a few requests at once, and taking turns at one agent."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 8

_locks: dict[str, threading.Lock] = {}


async def each(work: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """The results in order. The first failure stops the rest, and is raised as it is."""
    slots = asyncio.Semaphore(AT_ONCE)

    async def run(item: T) -> R:
        async with slots:
            return await work(item)

    tasks = [asyncio.ensure_future(run(item)) for item in items]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@contextlib.asynccontextmanager
async def turn(agent: str) -> AsyncIterator[None]:
    """Mapped tasks each have their own event loop, so they can only share a thread's lock."""
    lock = _locks.setdefault(agent, threading.Lock())
    while not lock.acquire(blocking=False):
        await asyncio.sleep(0.02)
    try:
        yield
    finally:
        lock.release()
