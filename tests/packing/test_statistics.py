"""The audit's bound, against SciPy and by simulation."""

import math
import random

import pytest

from cargo_prefect.batch.packing import statistics
from cargo_prefect.batch.packing.statistics import (
    SAMPLE_PER_PACK,
    PackScore,
    decide,
    first_wave,
    lower_bound,
    risk_of,
)

TARGET, TRIALS = 0.9, 1000


def test_the_bound_is_within_clopper_pearsons_and_meets_it_at_full_stake(monkeypatch):
    from scipy import special

    for packs, wrong in [(30, 0), (46, 1), (100, 3), (200, 20)]:
        scores = [PackScore(1, 1)] * (packs - wrong) + [PackScore(0, 1)] * wrong
        assert 0.5 < lower_bound(scores, 0.05) < special.betaincinv(packs - wrong, wrong + 1, 0.05)
    monkeypatch.setattr(statistics, "_STAKE", 1)
    assert lower_bound([PackScore(1, 1)] * 46, 0.05) == pytest.approx(special.betaincinv(46, 1, 0.05))


@pytest.mark.parametrize("packs", [34, 46, 100, 200])
def test_the_exact_chance_of_a_false_pass_is_within_the_risk(packs):
    """For packs that are all right or all wrong, where the count of wrong ones is binomial."""
    from scipy import special

    def passes(wrong):
        scores = [PackScore(1, 1)] * (packs - wrong) + [PackScore(0, 1)] * wrong
        return lower_bound(scores, risk_of(0)) >= TARGET

    most_wrong = max(wrong for wrong in range(20) if passes(wrong))
    assert 0 < special.bdtr(most_wrong, packs, 1 - TARGET) <= risk_of(0)


def test_the_sizes_share_five_percent():
    assert sum(map(risk_of, range(30))) <= 0.05


def passes_some_size(draw_pack, sizes=5):
    """One whole audit as a run makes it, with as many rows as it wants."""
    for tried in range(sizes):
        scores, risk = [], risk_of(tried)
        more = first_wave(TARGET, risk)
        while more:
            scores += [draw_pack() for _ in range(more)]
            outcome, more = decide(scores, TARGET, risk)
        if outcome == "passed":
            return True
    return False


def sampled(chance, agreement, weight=1.0):
    return PackScore(
        sum(chance.random() < agreement for _ in range(SAMPLE_PER_PACK)) / SAMPLE_PER_PACK, weight
    )


MODELS = {
    "independent errors": lambda chance, true: sampled(chance, true),
    "whole packs wrong": lambda chance, true: sampled(chance, chance.random() < true),
    "some packs half wrong": lambda chance, true: sampled(
        chance, 0.5 if chance.random() < 2 * (1 - true) else 1
    ),
    "the fullest packs err": lambda chance, true: (
        sampled(chance, 1, 0.2) if chance.random() < 0.5 else sampled(chance, 1.2 * true - 0.2)
    ),
}


@pytest.mark.parametrize("model", MODELS)
def test_a_model_just_under_the_target_seldom_passes_at_any_size(model):
    chance = random.Random(model)
    passed = sum(passes_some_size(lambda: MODELS[model](chance, TARGET - 0.001)) for _ in range(TRIALS))
    print(f"{model}: {passed} of {TRIALS} passed")
    assert passed <= 0.05 * TRIALS


@pytest.mark.parametrize(("true", "share"), [(0.99, 0.99), (0.97, 0.95)])
def test_a_good_model_nearly_always_passes_at_the_first_size(true, share):
    chance = random.Random(true)
    passed = sum(passes_some_size(lambda: sampled(chance, true), sizes=1) for _ in range(TRIALS))
    print(f"{true}: {passed} of {TRIALS} passed")
    assert passed >= math.floor(share * TRIALS)
