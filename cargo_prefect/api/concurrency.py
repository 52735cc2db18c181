"""Running a few requests at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

AT_ONCE = 8
_GRACE = 5.0


async def map_concurrently[T, R](
    work: Callable[[T], Awaitable[R]], items: Iterable[T], at_once: int = AT_ONCE
) -> list[R]:
    """Run `work` on a few items at once, and return the results in order. The first failure stops all."""
    slots = asyncio.Semaphore(at_once)

    async def run(item: T) -> R:
        async with slots:
            return await work(item)

    return await _all_or_none(map(run, items))


async def both[T, R](first: Awaitable[T], second: Awaitable[R]) -> tuple[T, R]:
    """Await two things at once. The failure of one stops the other."""
    results = await _all_or_none([first, second])
    return results[0], results[1]


async def _all_or_none(work: Iterable[Awaitable[Any]]) -> list[Any]:
    """Await all at once. At the first failure, or a cancellation, cancel the rest and wait for them."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def await_with_grace[R](work: Awaitable[R]) -> R:
    """Await `work`. If the caller is cancelled, `work` first gets a few seconds to finish."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task])
    finally:
        await asyncio.wait([task], timeout=_GRACE)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    return task.result()
