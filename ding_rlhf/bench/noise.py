"""Whether two sets of runs differ by more than runs differ among themselves."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from ding_rlhf.evaluation.statistics import t_quantile

MIN_RUNS = 3
FALSE_ALARMS = 0.02  # the chance that noise alone passes its bound anywhere in a table, in either direction
_TRIMMED = 0.2  # of the runs, at each end


def _cut(values: Sequence[float]) -> int:
    return int(_TRIMMED * len(values))


def trimmed_mean(values: Sequence[float]) -> float:
    return statistics.fmean(sorted(values)[_cut(values) : len(values) - _cut(values)])


def _squared_error(values: Sequence[float]) -> tuple[float, int]:
    """Of the trimmed mean, from the winsorised variance; and its degrees of freedom."""
    ordered, cut = sorted(values), _cut(values)
    winsorised, kept = [min(max(value, ordered[cut]), ordered[-1 - cut]) for value in values], len(values) - 2 * cut
    return statistics.variance(winsorised) * (len(values) - 1) / (kept * (kept - 1)), kept - 1


def noise(base: Sequence[float], head: Sequence[float], comparisons: int = 1) -> float | None:
    """How far apart the trimmed means may lie by chance (Yuen 1974). None if a side has too few runs to tell.

    The bound holds for `comparisons` of them at once, by Bonferroni's inequality.
    """
    if min(len(base), len(head)) < MIN_RUNS:
        return None
    sides = [_squared_error(base), _squared_error(head)]
    if not (total := sum(error for error, _ in sides)):
        return 0.0
    freedom = 1 / sum((error / total) ** 2 / its_freedom for error, its_freedom in sides)
    return t_quantile(freedom, 1 - FALSE_ALARMS / comparisons) * math.sqrt(total)
