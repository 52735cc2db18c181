"""The throttle against limits that are not announced, on a fake clock."""

import heapq
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from cargo_prefect.api import throttle
from cargo_prefect.emulator import faults

SECONDS = 90
FIRST_BURST = 1.5 * throttle.MAX_REQUESTS
"""The refusals that it may take to find a limit."""


class FixedWindow:
    def __init__(self):
        self._counts = Counter()

    def allows(self, per_second):
        second = int(faults.monotonic() + 0.4)
        self._counts[second] += 1
        return self._counts[second] <= per_second


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(throttle, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(faults, "monotonic", lambda: clock.now)
    return clock


def send_flat_out(clock, allows, *, accepted_after=0.05):
    """Count the statuses of as many requests as the throttle lets out. A 429 takes 50 ms."""
    chance, limiter, replies, statuses = random.Random(0), throttle.Throttle(), [], Counter()
    while clock.now < SECONDS:
        while replies and replies[0][0] <= clock.now:
            limiter.release(*heapq.heappop(replies)[1:])
        if wait := limiter.admit(throttle.MOST_REQUESTS):
            clock.now += min(wait, 0.05) + chance.expovariate(1000)
            continue
        status, seconds = (200, accepted_after) if allows() else (429, 0.05)
        statuses[status] += 1
        heapq.heappush(replies, (clock.now + seconds * chance.lognormvariate(0, 0.3), clock.now, status))
    return statuses


@pytest.mark.parametrize("rate", [5, 20, 50, 200])
@pytest.mark.parametrize("kind", [faults.SlidingRateLimit, FixedWindow, faults.RateLimit])
def test_nearly_all_of_a_limit_is_used_and_little_is_refused_after_the_first_burst(clock, kind, rate):
    limit = kind()
    statuses = send_flat_out(clock, lambda: limit.allows(rate))

    assert statuses[200] > 0.94 * rate * SECONDS
    assert statuses[429] < FIRST_BURST + 0.01 * statuses[200]


def test_refusals_that_come_back_first_do_not_make_the_limit_look_lower(clock):
    limit = faults.SlidingRateLimit()
    assert send_flat_out(clock, lambda: limit.allows(50), accepted_after=0.3)[200] > 0.94 * 50 * SECONDS


def test_429s_that_slowing_down_does_not_stop_do_not_slow_everything(clock):
    limit, chance = faults.SlidingRateLimit(), random.Random(0)
    statuses = send_flat_out(clock, lambda: chance.random() > 0.02 and limit.allows(100))
    assert statuses[200] > 0.7 * 100 * SECONDS


def test_a_first_measurement_that_is_too_low_is_soon_left_behind(clock):
    limit = faults.SlidingRateLimit()
    statuses = send_flat_out(clock, lambda: limit.allows(25 if clock.now < 2 else 50))
    assert statuses[200] > 0.9 * 50 * SECONDS


def test_a_limit_that_falls_is_followed(clock):
    limit = faults.SlidingRateLimit()
    statuses = send_flat_out(clock, lambda: limit.allows(100 if clock.now < SECONDS / 2 else 50))
    assert statuses[200] > 0.94 * 75 * SECONDS
    assert statuses[429] < FIRST_BURST + 0.015 * statuses[200]


def test_the_emulators_sliding_limit_frees_a_request_only_a_second_after_another(clock):
    limit, allowed = faults.SlidingRateLimit(), []
    for clock.now in (0, 0.5, 0.9, 1.1, 1.2, 1.6):
        allowed.append(limit.allows(2))
    assert allowed == [True, True, False, True, False, True]
