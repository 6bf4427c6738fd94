import itertools
import math
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ding_rlhf.evaluation import best_at_k, pass_at_k
from ding_rlhf.evaluation.statistics import student_interval, t_quantile, wilson_interval


@given(st.lists(st.floats(-100, 100), min_size=1, max_size=7), st.data())
def test_best_at_k_is_the_mean_over_every_choice(scores, data):
    k = data.draw(st.integers(1, len(scores)))
    assert best_at_k(scores, k) == pytest.approx(fmean(map(max, itertools.combinations(scores, k))), abs=1e-9)


@given(st.integers(1, 8), st.floats(0, 1), st.data())
def test_pass_at_k_is_unbiased(n, chance, data):
    k = data.draw(st.integers(1, n))
    expected = sum(
        math.comb(n, c) * chance**c * (1 - chance) ** (n - c) * pass_at_k([True] * c + [False] * (n - c), k)
        for c in range(n + 1)
    )
    assert expected == pytest.approx(1 - (1 - chance) ** k, abs=1e-9)


def test_pass_at_k_holds_for_thousands_of_answers():
    assert pass_at_k([True] * 3 + [False] * 4093, 2048) == pytest.approx(
        1 - math.comb(4093, 2048) / math.comb(4096, 2048)
    )


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 12.7062), (2, 4.3027), (8, 2.3060), (30, 2.0423), (10**6, 1.96)])
def test_the_t_quantile_matches_the_tables(freedom, tabled):
    assert t_quantile(freedom) == pytest.approx(tabled, abs=1e-4)


def test_wilsons_interval_matches_known_values():
    assert wilson_interval([0] * 10) == pytest.approx([0, 0.2775], abs=1e-4)
    assert wilson_interval([1] * 8 + [0] * 2) == pytest.approx([0.4902, 0.9433], abs=1e-4)


def test_students_interval_covers_the_truth_19_times_in_20():
    intervals = map(student_interval, np.random.default_rng(0).normal(3, 2, (2000, 5)).tolist())
    assert fmean(low <= 3 <= high for low, high in intervals) == pytest.approx(0.95, abs=0.015)
    assert student_interval([1.0]) is None
