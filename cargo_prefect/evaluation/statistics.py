"""Exact statistics of right and wrong answers."""

import math
from collections.abc import Sequence

RISK = 0.05
"""Of an interval that misses, and of calling any two equal candidates different."""


def interval(right: int, rows: int) -> tuple[float, float]:
    """The Clopper-Pearson 95% interval of an accuracy."""
    return 1 - _upper_bound(rows - right, rows), _upper_bound(right, rows)


def paired_p_value(only_first: int, only_second: int) -> float:
    """McNemar's exact test, two-sided, from the rows that only one of two candidates got right."""
    fewer, rows = min(only_first, only_second), only_first + only_second
    return min(1.0, 2 * _at_most(fewer, rows, 0.5))


def holm_adjusted(p_values: Sequence[float]) -> list[float]:
    """The p-values of several tests, raised by Holm's method so that one risk holds for all of them."""
    adjusted, highest = list(p_values), 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[place] = highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[place]))
    return adjusted


def _upper_bound(count: int, rows: int) -> float:
    low, high = count / rows, 1.0
    while high - low > 1e-12:
        middle = (low + high) / 2
        low, high = (middle, high) if _at_most(count, rows, middle) > RISK / 2 else (low, middle)
    return high


def _at_most(count: int, rows: int, chance: float) -> float:
    """The binomial probability of `count` or fewer. It is at most the mean, so the terms only shrink."""
    ways = math.lgamma(rows + 1) - math.lgamma(count + 1) - math.lgamma(rows - count + 1)
    total = term = math.exp(ways + count * math.log(chance) + (rows - count) * math.log1p(-chance))
    for successes in range(count, 0, -1):
        term *= successes / (rows - successes + 1) * (1 - chance) / chance
        total += term
        if term <= total * 1e-17:
            break
    return total
