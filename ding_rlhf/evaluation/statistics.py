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
    """The mean, over every choice of `k` of the scores, of the best one chosen (Nakano et al. 2021, WebGPT)."""
    if not 1 <= k <= len(scores):
        raise InputError(f"k must be from 1 to the number of scores, {len(scores)}, but is {k}.")
    ordered = sorted(scores, reverse=True)
    best, all_lower = ordered[0], 1.0
    for above in range(1, len(ordered) - k + 1):
        all_lower *= 1 - k / (len(ordered) - above + 1)  # the chance that none of the top `above` is chosen
        best -= all_lower * (ordered[above - 1] - ordered[above])
    return best


def pass_at_k(passed: Sequence[bool], k: int) -> float:
    """The unbiased estimate of the chance that one of `k` answers passes (Chen et al. 2021, Codex)."""
    return best_at_k([float(one) for one in passed], k)


def wilson_interval(shares: Sequence[float]) -> list[float]:
    """For values from 0 to 1. It has a width even if all are 0, and errs on the wide side if some lie between."""
    share, pull = fmean(shares), NormalDist().inv_cdf((1 + CONFIDENCE) / 2) ** 2 / len(shares)
    reach = math.sqrt(pull * max(share * (1 - share), 0) + pull**2 / 4)
    low, high = ((share + pull / 2 + sign * reach) / (1 + pull) for sign in (-1, 1))
    return [min(max(low, 0.0), share), max(min(high, 1.0), share)]


def student_interval(values: Sequence[float]) -> list[float] | None:
    """None for a single value, which says nothing of the spread."""
    if len(values) < 2:
        return None
    mean, reach = fmean(values), t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return [mean - reach, mean + reach]


@functools.cache
def t_quantile(freedom: float, confidence: float = CONFIDENCE) -> float:
    """With t = sqrt(freedom) * tan(angle), the angle's density is cos(angle) ** (freedom - 1), on a finite range."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 10_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(confidence * mass[-1], mass, edges[1:]))
