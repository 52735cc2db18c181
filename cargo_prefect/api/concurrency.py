"""Running a few requests at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 8
_GRACE = 5.0


async def map_concurrently(
    work: Callable[[T], Awaitable[R]], items: Iterable[T], at_once: int = AT_ONCE
) -> list[R]:
    """Run `work` on a few items at once, and return the results in order. The first failure stops all."""
    slots = asyncio.Semaphore(at_once)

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


async def both(first: Awaitable[T], second: Awaitable[R]) -> tuple[T, R]:
    """Await two things at once. The failure of one stops the other."""
    tasks = asyncio.ensure_future(first), asyncio.ensure_future(second)
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def await_with_grace(work: Awaitable[R]) -> R:
    """Await `work`. If the caller is cancelled, `work` first gets a few seconds to finish."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task])
    finally:
        await asyncio.wait([task], timeout=_GRACE)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    return task.result()
