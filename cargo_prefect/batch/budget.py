"""How many more messages a run may send, given its spending caps and its failures.

Cargo bills by the message, so a pack counts as one record here.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cargo_prefect.batch.attempt import Outcome

Limit = Literal["max_credits", "max_job_credits", "budget", "unknown_cost"]

ROUNDING = 1e-9

_UNPRICED_SAMPLE = 3
_FAILING_SAMPLE, _FAILING_SHARE = 20, 0.9
_SURPRISE = 3
FIRST_HOLD = 1e-6
"""Of a shared budget, for the record that shows the price."""


@dataclass
class Spend:
    """The spending of one run, or of several."""

    spent: float = 0.0
    priced: int = 0
    """Answers whose cost is known. Failures add only to `spent`, so cheap ones cannot lower the price."""
    unpriced: int = 0
    in_flight: int = 0
    dearest: float = 0.0
    """The most that one record has cost. By server, among those whose own cost was read."""

    def add(self, other: Spend) -> None:
        self.spent += other.spent
        self.priced += other.priced
        self.unpriced += other.unpriced
        self.in_flight += other.in_flight
        self.dearest = max(self.dearest, other.dearest)

    def book(self, cost: float | None, answered: bool, dearest: float = 0.0) -> None:
        if cost is None:
            self.unpriced += 1
        else:
            self.spent += cost
            self.priced += answered
            self.dearest = max(self.dearest, cost, dearest)

    def book_rows(self, outcomes: Iterable[Outcome]) -> None:
        """Book each message once, from the outcomes of its rows."""
        packs: defaultdict[str, list[Outcome]] = defaultdict(list)
        for outcome in outcomes:
            if outcome.pack:
                packs[outcome.pack].append(outcome)
            else:
                self.book(outcome.cost, outcome.status == "answered", outcome.dearest)
        for rows in packs.values():
            share, is_answered = rows[0].cost, any(row.status == "answered" for row in rows)
            self.book(None if share is None else share * len(rows), is_answered, rows[0].dearest)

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


class Ramp:
    """Holds a capped run to three times as many messages as it has had back without a gap.

    Cheap answers tend to come back first. Counted as they arrive, they would let dear rows out unpriced.
    """

    def __init__(self) -> None:
        self._started = 0
        self._open: dict[str, int] = {}
        """How many messages had started before each open attempt."""

    def start(self, attempt: str, messages: int) -> None:
        self._open[attempt] = self._started
        self._started += messages

    def end(self, attempt: str, successors: Iterable[str] = ()) -> None:
        if (before := self._open.pop(attempt, None)) is not None:
            self._open |= dict.fromkeys(successors, before)

    def room(self, priced: int) -> int:
        unbroken = min(self._open.values(), default=self._started)
        return max(1, 2 * min(priced, unbroken)) - (self._started - unbroken)


class Prices(NamedTuple):
    """What a run expects of each record."""

    usual: float
    reserve: float
    """The dearest that it has seen."""

    @classmethod
    def seen_by(cls, run: Spend, job: Spend) -> Prices:
        usual = run.price or job.price or 0.0
        return cls(usual, max(usual, job.dearest))

    @property
    def in_flight(self) -> float:
        """What is set aside for one in flight: the dearest price, or several times the average."""
        return max(self.reserve, _SURPRISE * self.usual)

    def used(self, spend: Spend) -> float:
        return spend.spent + spend.unpriced * self.usual


class Cap(NamedTuple):
    name: Limit
    credits: float
    spend: Spend
    """What counts against it."""


def allowance(caps: Iterable[Cap], run: Spend, job: Spend, ramp: Ramp) -> tuple[float, Limit | None]:
    """The records that may start now, and the limit that was reached if none may.

    With no limit named, more may start once work in flight has shown what it cost.
    """
    prices = Prices.seen_by(run, job)
    costless = run.priced + (0 if prices.usual else run.unpriced)
    if not (run.priced and run.spent) and costless >= _UNPRICED_SAMPLE:
        return 0, "unknown_cost"
    # Until there is a price, one record at a time in the whole job.
    allowed: float = ramp.room(run.priced) if prices.usual else 1 - job.in_flight
    for name, cap, spend in caps:
        left = cap - prices.used(spend)
        if left <= ROUNDING or left < prices.reserve - ROUNDING:
            return 0, name
        if prices.reserve:
            allowed = min(allowed, max(1, math.floor(left / prices.in_flight)) - spend.in_flight)
    return max(0, allowed), None


class Demand(NamedTuple):
    """How much of a shared budget a run needs, in all."""

    used: float = 0.0
    least: float = 0.0
    """To send one more record."""
    wanted: float = 0.0
    """To send all that it has room for."""

    @classmethod
    def of(cls, run: Spend, job: Spend, more: float) -> Demand:
        prices = Prices.seen_by(run, job)
        least = (used := prices.used(run)) + max(prices.reserve, FIRST_HOLD)
        return cls(used, least, max(least, used + (run.in_flight + more) * prices.in_flight))
