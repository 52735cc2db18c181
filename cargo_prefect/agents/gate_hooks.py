"""What the caller of an apply can hear from its gate, and tell it."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from cargo_prefect.api.errors import CargoError
from cargo_prefect.batch.options import BatchRequest, Hooks
from cargo_prefect.chat.handle import MessageHandle
from cargo_prefect.chat.wait import Reply

WatchJob = Callable[[BatchRequest], AbstractAsyncContextManager[Hooks]]


async def _ignore(handle: MessageHandle, outcome: Reply | CargoError | None) -> None:
    pass


async def _never() -> bool:
    return False


@dataclass(frozen=True)
class GateHooks:
    watch_job: WatchJob | None = None
    """Encloses the runs of the table's job, and gives the hooks that follow and steer them."""
    paid: Callable[[MessageHandle, Reply | CargoError | None], Awaitable[None]] = _ignore
    """Told of each case once it is sent, and again with its outcome."""
    will_retry: Callable[[], Awaitable[bool]] = _never
    """Whether a failed apply is going to be repeated, so that the answers to its cases must be kept."""
