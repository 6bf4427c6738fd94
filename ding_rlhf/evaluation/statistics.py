"""Estimates from one prompt's scores, and 95% intervals for their mean over prompts."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

import numpy as np

from ding_rlhf.errors import InputError

CONFIDENCE = 0.95


def best_at_k(scores: Sequence[float], k: int) -> float:
    """Return the unbiased estimate of the best score among `k` answers (Nakano et al. 2021, WebGPT).

    It is the mean of the maximum, over every choice of `k` of these scores.
    """
    if not 1 <= k <= len(scores):
        raise InputError(f"k must be from 1 to the number of scores, {len(scores)}, but is {k}.")
    ordered = sorted(scores, reverse=True)
    best, all_lower = ordered[0], 1.0
    for above in range(1, len(ordered) - k + 1):
        all_lower *= 1 - k / (len(ordered) - above + 1)  # the chance that none of the top `above` is chosen
        best -= all_lower * (ordered[above - 1] - ordered[above])
    return best


def pass_at_k(passed: Sequence[bool], k: int) -> float:
    """Return the unbiased estimate of the chance that one of `k` answers passes (Chen et al. 2021, Codex)."""
    return best_at_k([float(one) for one in passed], k)


def wilson_interval(shares: Sequence[float]) -> list[float]:
    """Return Wilson's 95% interval for the mean of values from 0 to 1.

    It has a width even if all are 0, and errs on the wide side if some lie between 0 and 1.
    """
    share = fmean(shares)
    pull = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) ** 2 / len(shares)  # z² / n
    half_width = math.sqrt(pull * max(share * (1 - share), 0) + pull**2 / 4)
    low, high = ((share + pull / 2 + sign * half_width) / (1 + pull) for sign in (-1, 1))
    return [min(max(low, 0.0), share), max(min(high, 1.0), share)]


def student_interval(values: Sequence[float]) -> list[float] | None:
    """Return Student's 95% interval for the mean, or None for a single value, which says nothing of the spread."""
    if len(values) < 2:
        return None
    mean, half_width = fmean(values), t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return [mean - half_width, mean + half_width]


@functools.cache
def t_quantile(freedom: float, confidence: float = CONFIDENCE) -> float:
    """Return the two-sided critical value of Student's t with `freedom` degrees of freedom.

    It is integrated numerically, since SciPy is not a dependency. With t = sqrt(freedom) * tan(angle), the angle's
    density is cos(angle) ** (freedom - 1), on a finite range.
    """
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 10_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(confidence * mass[-1], mass, edges[1:]))
