"""Creating something exactly once, although no route takes an idempotency key."""

from collections.abc import Awaitable, Callable

from cargo_prefect.api.errors import OutcomeUnknownError
from cargo_prefect.api.polling import Polling, write_pause

SETTLE = 60.0
_ATTEMPTS = 3


async def create_once[T](
    create: Callable[[], Awaitable[T]], look: Callable[[], Awaitable[T | None]], settle: float
) -> T:
    """Call `create`. If its reply is lost, `look` for the result for `settle` seconds before trying again."""
    attempts = 0
    while True:
        try:
            return await create()
        except OutcomeUnknownError:
            async for _ in Polling(settle, write_pause):
                if (found := await look()) is not None:
                    return found
            if (attempts := attempts + 1) == _ATTEMPTS:
                raise
