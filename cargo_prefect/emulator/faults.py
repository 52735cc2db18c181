"""Failures to inject between a client and the emulated service."""

from collections import deque
from dataclasses import dataclass
from random import Random
from time import monotonic
from typing import Literal, get_args

FaultKind = Literal["status", "drop", "garbage", "slow", "late", "trickle", "slow_upload"]
DOWNLOAD = "GET download"


@dataclass(frozen=True)
class Fault:
    """A failure to inject between a client and the emulator.

    Attributes:
        kind: What the client gets: an error `status`, a connection that is closed (`drop`), a body that is
            not JSON (`garbage`), a `slow` reply, a reply that comes in a `trickle`, a `slow_upload`, or a
            504 for a request that lands `late`.
        route: The route that fails, such as "POST ai/messages". None is every API route.
        when: With "after", Cargo acts first, and the fault then takes the place of its reply.
        times: How often it fires. None never runs out.
        skip: How many matching requests pass before it first fires.
        rate: The chance that it fires on a matching request.
        status: The HTTP status, for the kind `status`.
        reason: Cargo's code in that reply's body, such as "notEnoughCredits".
        seconds: How long the slow and late kinds take.
        retry_after: That reply's `Retry-After` header.
    """

    kind: FaultKind
    route: str | None = None
    when: Literal["before", "after"] = "before"
    times: int | None = 1
    skip: int = 0
    rate: float = 1.0
    status: int = 502
    reason: str | None = None
    seconds: float = 1.0
    retry_after: float | str | None = None

    def __post_init__(self) -> None:
        if self.kind not in get_args(FaultKind):
            raise ValueError(f"A fault's kind is one of {get_args(FaultKind)}, not {self.kind!r}.")
        if self.when not in ("before", "after"):
            raise ValueError(f"A fault's `when` is 'before' or 'after', not {self.when!r}.")


class ArmedFault:
    """A fault, and how far it has been used up."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault
        self._seen = 0
        self._fired = 0

    def fires(self, route: str, random: Random) -> bool:
        fault = self.fault
        matches = route != DOWNLOAD if fault.route is None else route == fault.route
        if not matches or self._fired == fault.times:
            return False
        self._seen += 1
        if self._seen <= fault.skip or random.random() >= fault.rate:
            return False
        self._fired += 1
        return True


class RateLimit:
    """A token bucket that holds one second of requests."""

    def __init__(self) -> None:
        self._tokens = float("inf")
        self._filled = monotonic()

    def allows(self, per_second: float) -> bool:
        now = monotonic()
        self._tokens = min(max(per_second, 1), self._tokens + (now - self._filled) * per_second)
        self._filled = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class SlidingRateLimit:
    """Counts the requests that it allowed in the last second, so it saves nothing up for a burst."""

    def __init__(self) -> None:
        self._allowed: deque[float] = deque()

    def allows(self, per_second: float) -> bool:
        now = monotonic()
        while self._allowed and self._allowed[0] <= now - max(1, 1 / per_second):
            self._allowed.popleft()
        if len(self._allowed) >= per_second:
            return False
        self._allowed.append(now)
        return True
