"""How fast this process may talk to Cargo: a request limit, a cool-down and a learnt rate."""

import math
import threading
import time
from collections import deque
from functools import cache

MAX_REQUESTS = 64
"""Requests at once, unless a bulk run was asked for more records at once."""
MOST_REQUESTS = 256

_FIRST_COOL_DOWN = 0.1
_LONGEST_COOL_DOWN = 10.0
# A stray 429 only earns a cool-down. This many among the last requests mean that we are over a limit.
_RECENT, _REFUSALS = 40, 4
# Once a rate is learnt, each 429 trims it, and it takes this many requests and seconds to win that back.
_TRIM, _REQUESTS_PER_TRIM, _SECONDS_PER_TRIM = 0.02, 140, 2.5
# Trims that go this far below the measured limit have not helped, so those 429s have another cause.
_LOWEST_TRIM = 0.85
# A second that was partly spent cooling down understates the limit, so a learnt rate falls in steps.
_DEEPEST_CUT = 0.7
_SLOWEST_RATE = 2.0
# With no 429 for this long, the rate has doubled.
_DOUBLES_AFTER = 35.0
# What is measured in the wake of the first burst can be far too low, so it is left behind sooner.
_ROUGH_SECONDS, _ROUGH_DOUBLES_AFTER = 5.0, 10.0
_FORGET_RATE_AFTER = 120.0
# Timers fire late on a busy machine, so a paced sender may make up this much lost time.
_CATCH_UP = 0.1


class Throttle:
    """Limits how many requests are open, and how fast they start.

    Shared by every client with one address and token. It holds no loop, as each task has its own.

    There is no rate until several requests are refused close together. The limit is then measured as the
    requests that Cargo accepted in the second before, and requests are spaced evenly just under it. From
    there the rate creeps up with each accepted request and is trimmed by each 429, which holds it at the
    limit with about 1% refused, whether Cargo counts by window or with a token bucket.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_flight = 0
        # Opens by one with each accepted request, so that a first burst cannot be far over a rate limit.
        self._window = MAX_REQUESTS
        self._not_before = 0.0
        self._probe_at = 0.0
        self._cooled_at = 0.0
        self._streak = 0
        self._refused: deque[bool] = deque(maxlen=_RECENT)
        self._starts: deque[float] = deque(maxlen=2000)
        self._accepted_starts: deque[float] = deque(maxlen=2000)
        self._limit = self._rate_when_measured = math.inf
        self._paced_since = self._measured_from = self._measured_at = -math.inf
        self._trims_help = True
        self._cut_rate = math.inf
        self._cut_at = -math.inf
        self._accepted_since_cut = 0

    def admit(self, limit: int) -> float:
        """Take a turn and return 0, or return how long to wait before asking again."""
        with self._lock:
            now = time.monotonic()
            rate = self._rate(now)
            if (wait := max(self._not_before, self._second_ends(rate)) - now) > 0:
                return wait
            if self._in_flight >= min(limit, self._window) or (self._streak and now < self._probe_at):
                return 0.02
            self._in_flight += 1
            self._starts.append(now)
            self._not_before = max(self._not_before, now - _CATCH_UP) + 1 / rate
            # While Cargo refuses everything, one request at a time finds out whether it still does.
            self._probe_at = now + self._cool_down()
            return 0.0

    def release(self, started: float, status: int | None, retry_after: float | None = None) -> None:
        """End the turn taken at `started`. `status` is None when no reply came."""
        with self._lock:
            now = time.monotonic()
            self._in_flight -= 1
            if status is None:
                return
            if started > self._measured_at:
                self._refused.append(status == 429)
            if status == 429:
                self._note_refused(started, now, retry_after)
            else:
                self._note_accepted(started)

    def _second_ends(self, rate: float) -> float:
        """When the next request can start without putting more than `rate` into one sliding second."""
        if rate > len(self._starts):
            return -math.inf
        count = math.ceil(rate)
        return self._starts[-count] + count / rate

    def _note_accepted(self, started: float) -> None:
        self._accepted_starts.append(started)
        self._accepted_since_cut += 1
        # A 429 can come back sooner than the replies that should have been measured with it.
        if self._measured_from < started <= self._measured_at:
            limit = min(self._limit + 1, self._rate_when_measured)
            self._cut_rate, self._limit = self._cut_rate + limit - self._limit, limit
        self._window = min(MOST_REQUESTS, self._window + 1)
        if started > self._cooled_at:
            self._streak = 0

    def _note_refused(self, started: float, now: float, retry_after: float | None) -> None:
        self._window = MAX_REQUESTS
        is_over_limit = sum(self._refused) >= _REFUSALS
        if self._rate(now) < math.inf and not (is_over_limit or self._streak):
            if started > self._cut_at:
                self._trim(now)
        elif started > self._cooled_at:
            self._streak += 1
            self._cooled_at = now
            self._not_before = self._probe_at = max(self._not_before, now + self._cool_down())
        if retry_after:
            self._not_before = max(self._not_before, now + retry_after)
        if is_over_limit:
            self._measure(started, now)

    def _cool_down(self) -> float:
        return min(_LONGEST_COOL_DOWN, _FIRST_COOL_DOWN * 2.0 ** min(self._streak - 1, 10))

    def _measure(self, refused_at: float, now: float) -> None:
        """Take the limit to be what Cargo accepted in the second before a refused request."""
        self._refused.clear()
        accepted = sum(at > refused_at - 1 for at in self._accepted_starts)
        if accepted:  # An outage says nothing about the limit.
            self._measured_from, self._measured_at = refused_at - 1, now
            self._rate_when_measured = rate = self._rate(now)
            if rate == math.inf:
                self._limit, self._paced_since = accepted, now
            else:
                self._limit = min(rate, max(accepted, _DEEPEST_CUT * rate))
            self._trims_help = True
            self._cut(self._limit * (1 - _TRIM), now)

    def _trim(self, now: float) -> None:
        """Slow down a little after a single 429, or undo all such trims if they have not stopped the 429s."""
        if self._trims_help:
            rate = self._rate(now) * (1 - _TRIM)
            self._trims_help = rate >= _LOWEST_TRIM * self._limit
            self._cut(rate if self._trims_help else self._limit, now)

    def _cut(self, rate: float, now: float) -> None:
        self._cut_rate, self._cut_at, self._accepted_since_cut = max(_SLOWEST_RATE, rate), now, 0

    def _rate(self, now: float) -> float:
        """The requests a second that are allowed now.

        Creeps up from the last cut, then faster, in case the limit has gone.
        """
        age = now - self._cut_at
        if age > _FORGET_RATE_AFTER:
            return math.inf
        creep = _TRIM * min(self._accepted_since_cut / _REQUESTS_PER_TRIM, age / _SECONDS_PER_TRIM)
        is_rough = self._cut_at - self._paced_since < _ROUGH_SECONDS
        doubles_after = _ROUGH_DOUBLES_AFTER if is_rough else _DOUBLES_AFTER
        return self._cut_rate * (1 + creep + (age / doubles_after) ** 4)


@cache
def shared_throttle(base_url: str, token_digest: str) -> Throttle:
    return Throttle()
