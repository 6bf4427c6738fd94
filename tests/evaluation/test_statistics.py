import itertools
import math
import random
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ding_rlhf.evaluation import best_at_k, pass_at_k
from ding_rlhf.evaluation.statistics import (
    ranking_intervals,
    ranking_verdicts,
    student_interval,
    t_quantile,
    wilson_interval,
)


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


def test_independent_comparisons_get_wilsons_interval():
    found = ranking_intervals([1] * 36 + [0] * 64, [1] * 82 + [0] * 18, range(100))
    assert [found["accuracy/low"], found["accuracy/high"]] == pytest.approx([0.2727, 0.4576], abs=1e-4)
    assert found["length/advantage"] == pytest.approx(0.46)
    assert [found["length/advantage/low"], found["length/advantage/high"]] == pytest.approx([0.36, 0.56], abs=0.005)


def test_repeating_each_prompts_comparison_does_not_narrow_the_intervals():
    model, longer, prompts = [1] * 7 + [0] * 3, [0, 1] * 5, list(range(10))
    assert ranking_intervals(model * 6, longer * 6, prompts * 6) == pytest.approx(
        ranking_intervals(model, longer, prompts)
    )


def test_the_intervals_cover_the_truth_when_comparisons_share_prompts():
    rng, prompts, covered = random.Random(0), [n // 6 for n in range(180)], [0, 0]
    for _ in range(300):
        ease = [rng.betavariate(0.7, 0.3) for _ in range(30)]  # their mean is 0.7
        model, longer = [rng.random() < ease[p] for p in prompts], [rng.random() < 0.5 for _ in prompts]
        found = ranking_intervals(model, longer, prompts)
        covered[0] += found["accuracy/low"] <= 0.7 <= found["accuracy/high"]
        covered[1] += found["length/advantage/low"] <= -0.2 <= found["length/advantage/high"]
    assert all(0.92 <= count / 300 <= 0.99 for count in covered)


def test_one_prompt_says_nothing_of_the_gap_to_length():
    found = ranking_intervals([1, 1, 1], [0, 0, 1], "aaa")
    assert (found["length/advantage/low"], found["length/advantage/high"]) == (-1, 1)
    assert found["accuracy/low"] < 0.5


@pytest.mark.parametrize(
    ("right", "by_length", "expected"),
    [
        (90, 60, []),
        (55, 50, ["as far as this shows"]),
        (80, 82, ["within the noise"]),
        (36, 82, ["chance:", "0.82 against 0.36."]),
    ],
)
def test_a_verdict_is_given_only_where_there_is_a_reason(right, by_length, expected):
    model, longer = ([n < count for n in range(100)] for count in (right, by_length))
    metrics = {
        "accuracy": right / 100,
        "length/accuracy": by_length / 100,
        **ranking_intervals(model, longer, range(100)),
    }
    verdicts = ranking_verdicts(metrics)
    assert len(verdicts) == len(expected)
    assert all(words in verdict for words, verdict in zip(expected, verdicts, strict=True))
