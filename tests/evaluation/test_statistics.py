"""The statistics agree with SciPy's, and keep their stated risk."""

import random

import pytest

from cargo_prefect.evaluation.scoring import compare
from cargo_prefect.evaluation.statistics import holm_adjusted, interval, paired_p_value

CHANCE = random.Random(0)
COUNTS = [(0, 1), (1, 1), (0, 50), (50, 50), (2464, 3080), (1, 100_000), (50_000, 100_000)]
COUNTS += [(CHANCE.randint(0, rows), rows) for rows in CHANCE.sample(range(1, 2000), 30)]


def test_intervals_and_p_values_are_scipys():
    from scipy import stats

    for count, rows in COUNTS:
        test = stats.binomtest(count, rows)
        assert interval(count, rows) == pytest.approx(tuple(test.proportion_ci()), abs=1e-9)
        assert paired_p_value(count, rows - count) == pytest.approx(test.pvalue, rel=1e-7, abs=1e-300)
    assert paired_p_value(0, 0) == 1


def test_holms_method_on_a_worked_example():
    assert holm_adjusted([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def trials(accuracies, rows, count):
    """How often any two are called different. Half of the rows are three times as hard as the others."""
    chance, found = random.Random(1), 0
    for _ in range(count):
        outcomes = {
            str(name): [chance.random() > (1 - accuracy) * (0.5 + row % 2) for row in range(rows)]
            for name, accuracy in enumerate(accuracies)
        }
        found += any(difference.is_real for difference in compare(outcomes))
    return found


@pytest.mark.parametrize("candidates", [2, 4])
def test_equal_candidates_are_called_different_in_at_most_5_percent_of_trials(candidates):
    assert 0 < trials([0.8] * candidates, 300, 1000) <= 50


def test_80_and_95_percent_are_told_apart_on_200_rows():
    assert trials([0.8, 0.95], 200, 200) >= 190
