"""A lower confidence bound on agreement, which holds when errors cluster by pack and however often one looks.

It is a test by betting (Waudby-Smith and Ramdas, "Estimating means of bounded random variables by betting",
2024). Each pack is one bet that agreement is above a level. If it is not, the wealth is a non-negative
supermartingale, so by Ville's inequality it ever reaches 1/risk with a probability of at most `risk`.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

SAMPLE_PER_PACK = 3

_RISK = 0.05
_FIRST_SHARE = 0.7
# Less than everything, so that one pack that is all wrong does not decide the audit.
_STAKE = 0.95
# Beside the packs that perfect agreement needs: the first wave, and the most that an audit may take.
_FIRST_WAVE, _LONGEST = 1.35, 6
_MARGIN = 1.25


class PackScore(NamedTuple):
    """How the sampled rows of one pack compare with their single answers."""

    agreement: float
    weight: float
    """The pack's usable answers, as a share of the largest pack's rows."""


class Decision(NamedTuple):
    outcome: Literal["passed", "failed", "undecided"]
    more_packs: int = 0
    """If it is undecided, how many more are likely to decide it. 0 if there is too little to tell."""


def risk_of(sizes_tried_before: int) -> float:
    """One pack size's share of the 5% chance of a false pass. Any number of shares add up to less."""
    return _RISK * _FIRST_SHARE * (1 - _FIRST_SHARE) ** sizes_tried_before


def log_wealth(scores: Sequence[PackScore], level: float) -> float:
    """The evidence that agreement is above `level`."""
    return sum(math.log1p(_STAKE * weight * (agreement / level - 1)) for agreement, weight in scores)


def lower_bound(scores: Sequence[PackScore], risk: float) -> float:
    """The highest level that the scores rule out. The evidence falls as the level rises."""
    low, high = 0.0, 1.0
    for _ in range(40):
        level = (low + high) / 2
        low, high = (level, high) if log_wealth(scores, level) >= -math.log(risk) else (low, level)
    return low


def fewest_packs(target: float, risk: float) -> float:
    """How many packs it takes to pass, if every sampled row agrees."""
    return -math.log(risk) / log_wealth([PackScore(1, 1)], target)


def first_wave(target: float, risk: float) -> int:
    """How many packs to send before the first look."""
    return math.ceil(_FIRST_WAVE * fewest_packs(target, risk))


def decide(scores: Sequence[PackScore], target: float, risk: float) -> Decision:
    """Pass, fail, or ask for more. It fails once more packs are unlikely to make it pass."""
    evidence, needed = log_wealth(scores, target), -math.log(risk)
    if evidence >= needed:
        return Decision("passed")
    most = _LONGEST * fewest_packs(target, risk)
    if len(scores) < fewest_packs(target, risk):
        return Decision("undecided")
    if evidence <= 0 or (projected := len(scores) * needed / evidence) > most:
        return Decision("failed")
    return Decision("undecided", math.ceil(_MARGIN * projected) - len(scores))
