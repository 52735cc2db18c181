"""The one retry policy: whether a request may be repeated, after how long, and until when."""

from collections.abc import Awaitable, Callable

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_random_exponential

from cargo_prefect.api.errors import OutcomeUnknownError, UnavailableError

_backoff = wait_random_exponential(multiplier=0.2, min=0.05, max=10)


class RateLimitedError(UnavailableError):
    """A 429. The throttle already makes everyone wait, so the retry adds no pause of its own."""


class LongPauseError(UnavailableError):
    """`Retry-After` is longer than we are prepared to wait."""


def may_repeat(error: BaseException, safe: bool) -> bool:
    """Whether a request that failed may be sent again.

    No route takes an idempotency key, so only a `safe` request survives being done twice.
    """
    if isinstance(error, LongPauseError):
        return False
    return isinstance(error, UnavailableError) or (safe and isinstance(error, OutcomeUnknownError))


def _pause(state: RetryCallState) -> float:
    limited = state.outcome is not None and isinstance(state.outcome.exception(), RateLimitedError)
    return 0.0 if limited else _backoff(state)


async def retrying[T](
    attempt: Callable[[], Awaitable[T]],
    *,
    safe: bool,
    patience: Callable[[], float],
    on_retry: Callable[[BaseException], None],
) -> T:
    """Repeat `attempt` for up to `patience()` seconds after its first failure.

    `on_retry` is given each error after which it is repeated.
    """

    def before_sleep(state: RetryCallState) -> None:
        if state.outcome and (error := state.outcome.exception()):
            on_retry(error)

    try:
        return await attempt()  # Outside tenacity, whose set-up costs a third of a request.
    except (UnavailableError, OutcomeUnknownError) as error:
        if not may_repeat(error, safe):
            raise
        on_retry(error)
    policy = AsyncRetrying(
        retry=retry_if_exception(lambda error: may_repeat(error, safe)),
        wait=_pause,
        stop=lambda state: (state.seconds_since_start or 0) + state.upcoming_sleep >= patience(),
        before_sleep=before_sleep,
        reraise=True,
    )
    try:
        return await policy(attempt)
    except (UnavailableError, OutcomeUnknownError) as error:
        if not may_repeat(error, safe):
            raise
        raise UnavailableError(
            f"{error} Gave up after trying for {patience():g} s; try again later."
        ) from None
