"""How many more records a run may send, given its spending caps and its failures."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Literal

Limit = Literal["max_credits", "max_job_credits", "unknown_cost"]

_UNPRICED_SAMPLE = 3
_FAILING_SAMPLE, _FAILING_SHARE = 20, 0.9
_ROUNDING = 1e-9


@dataclass
class Books:
    """The spending of one run, or of several."""

    spent: float = 0.0
    priced: int = 0
    """Answers whose cost is known. Failures add only to `spent`, so cheap ones cannot lower the price."""
    unpriced: int = 0
    in_flight: int = 0

    def add(self, other: "Books") -> None:
        self.spent += other.spent
        self.priced += other.priced
        self.unpriced += other.unpriced
        self.in_flight += other.in_flight

    def book(self, cost: float | None, answered: bool) -> None:
        if cost is None:
            self.unpriced += 1
        else:
            self.spent += cost
            self.priced += answered

    @property
    def price(self) -> float | None:
        return self.spent / self.priced if self.priced else None


class FailureRate:
    """Whether nearly all of the most recent records failed."""

    def __init__(self, size: int) -> None:
        self._recent: deque[bool] = deque(maxlen=size)
        self._failures = 0

    def __str__(self) -> str:
        return f"{self._failures} of the last {len(self._recent)}"

    def add(self, failed: bool) -> None:
        self._failures += failed - (len(self._recent) == self._recent.maxlen and self._recent[0])
        self._recent.append(failed)

    def is_past(self, tolerated: float) -> bool:
        share = self._failures / len(self._recent) if len(self._recent) >= _FAILING_SAMPLE else 0.0
        return share >= _FAILING_SHARE and share > tolerated


def allowance(
    max_credits: float | None, max_job_credits: float | None, run: Books, scope: Books, job: Books
) -> tuple[float, Limit | None]:
    """The records that may start now, and the limit that was reached if none may.

    With no limit named, more may start once work in flight has shown what a record costs.
    """
    price = run.price if run.price is not None else job.price
    if not run.priced and run.unpriced >= _UNPRICED_SAMPLE and price is None:
        return 0, "unknown_cost"
    # Until there is a price, one record at a time in the whole job. Then twice what has been measured.
    allowed: float = 1 - job.in_flight if price is None else max(1, 2 * run.priced) - run.in_flight
    caps: list[tuple[Limit, float | None, Books]] = [
        ("max_credits", max_credits, scope),
        ("max_job_credits", max_job_credits, job),
    ]
    for name, cap, books in caps:
        if cap is None:
            continue
        left = cap - books.spent - (books.unpriced + books.in_flight) * (price or 0)
        affordable = math.floor(left / price + _ROUNDING) if price else math.inf if left > _ROUNDING else 0
        if affordable < 1:
            return 0, name
        allowed = min(allowed, affordable)
    return max(0, allowed), None
