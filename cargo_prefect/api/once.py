"""Creating something exactly once, although no route takes an idempotency key."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from cargo_prefect.api.errors import OutcomeUnknownError

T = TypeVar("T")

SETTLE = 60.0
_ATTEMPTS = 3


async def create_once(
    create: Callable[[], Awaitable[T]], look: Callable[[], Awaitable[T | None]], settle: float
) -> T:
    """After a lost reply, `look` for the result. A request can land late, so absence takes `settle` s."""
    attempts = 0
    while True:
        try:
            return await create()
        except OutcomeUnknownError:
            started, attempts = time.monotonic(), attempts + 1
            while True:
                waited = time.monotonic() - started
                if (found := await look()) is not None:
                    return found
                if waited >= settle:
                    break
                await asyncio.sleep(min(0.1 + waited / 2, 5.0, settle - waited))
            if attempts == _ATTEMPTS:
                raise
