"""Looking at something again and again, with pauses that grow as the wait does."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Self

Pause = Callable[[float], float]
"""How long to sleep, given the seconds waited so far."""


def message_pause(waited: float) -> float:
    """The pause for a reply: a share of the time waited, so the delay is small beside the answer's."""
    return min(10.0, max(0.12, 0.085 * waited))


def batch_pause(waited: float) -> float:
    """The pause while a server-side batch runs."""
    return min(15.0, max(0.1, 0.15 * waited))


def search_pause(waited: float) -> float:
    """The pause for a look that takes several requests, or that seldom finds anything."""
    return min(10.0, max(0.2, 0.25 * waited))


def write_pause(waited: float) -> float:
    """The pause until a write shows on Cargo, which it usually does at once."""
    return min(5.0, 0.05 + waited / 4)


def index_pause(waited: float) -> float:
    """The pause while Cargo indexes a file."""
    return min(5.0, max(0.1, waited / 4))


class Polling:
    """Yields the seconds waited: at once, and then after each pause, until `seconds` have passed.

    The last look begins after that time, so what it does not find was absent for all of it.

    ```python
    async for _ in Polling(timeout):
        if (message := await client.get_message(uuid)).is_final:
            return message
    raise ReplyTimeoutError(...)
    ```

    Args:
        seconds: How long to go on. By default until the caller leaves the loop.
        pause: The time between two looks.
        waited: How much of `seconds` had passed before this began.
        sleep: Makes the pauses in place of `asyncio.sleep`. Only they then count as time waited, so it may
            run on a clock of its own.
    """

    def __init__(
        self,
        seconds: float = math.inf,
        pause: Pause = message_pause,
        *,
        waited: float = 0.0,
        sleep: Callable[[float], Awaitable[None]] | None = None,
    ) -> None:
        self._seconds, self._pause, self._sleep = seconds, pause, sleep
        self._started, self._slept = time.monotonic() - waited, waited
        self._last_look: float | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> float:
        if self._last_look is not None:
            if self._last_look >= self._seconds:
                raise StopAsyncIteration
            waited = self._waited()
            pause = max(0.0, min(self._pause(waited), self._seconds - waited))
            await (self._sleep or asyncio.sleep)(pause)
            self._slept += pause
        self._last_look = self._waited()
        return self._last_look

    def _waited(self) -> float:
        return self._slept if self._sleep else time.monotonic() - self._started


async def poll_until[T](
    read: Callable[[], Awaitable[T]], polling: Polling, is_done: Callable[[T], object] = bool
) -> T:
    """Repeat `read` until its result `is_done` or `polling` ends, and return its last result."""
    async for _ in polling:
        if is_done(found := await read()):
            break
    return found
