"""Whether a reward model or a DPO policy ranks answers better than chance, and better than their length does."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean
from typing import Any

from ding_rlhf.evaluation.statistics import t_quantile, wilson_interval


def ranking_intervals(model: Sequence[float], longer: Sequence[float], prompts: Sequence[Hashable]) -> dict[str, float]:
    """Return 95% intervals for the model's accuracy, and for how far "longer is better" is ahead of it.

    Comparisons that share a prompt are not independent, so the variances are clustered by prompt.

    Args:
        model: [comparisons] 1 where the model ranks the pair correctly, 0 where it does not, and 0.5 for a tie.
        longer: [comparisons] The same for the rule that prefers the longer answer.
        prompts: [comparisons] An id of each comparison's prompt.
    """
    count, prompt_count, accuracy = len(model), len(set(prompts)), fmean(model)
    # Wilson's interval, for as many independent comparisons as would give the same variance (Kish's design effect).
    variance = _clustered_variance(model, prompts)
    effective = accuracy * (1 - accuracy) / variance if variance > 0 else prompt_count
    low, high = wilson_interval([accuracy] * min(max(round(effective), prompt_count), count))

    leads = [by_length - by_model for by_length, by_model in zip(longer, model, strict=True)]
    advantage, half_width = fmean(leads), math.inf
    if prompt_count > 1:
        # The second term keeps a few prompts that happen to agree from giving an interval of no width.
        variance = _clustered_variance(leads, prompts) + 1 / prompt_count**2
        half_width = t_quantile(prompt_count - 1) * math.sqrt(variance)
    return {
        "accuracy/low": low,
        "accuracy/high": high,
        "length/advantage": advantage,
        "length/advantage/low": max(advantage - half_width, -1.0),
        "length/advantage/high": min(advantage + half_width, 1.0),
    }


def _clustered_variance(values: Sequence[float], clusters: Sequence[Hashable]) -> float:
    """Return the variance of the values' mean, where only the clusters are independent."""
    mean, residuals = fmean(values), defaultdict[Hashable, float](float)
    for value, cluster in zip(values, clusters, strict=True):
        residuals[cluster] += value - mean
    variance = sum(residual**2 for residual in residuals.values()) / len(values) ** 2
    return variance if variance > 1e-20 else 0.0  # rounding must not pass for a tiny variance


def ranking_verdicts(metrics: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each reason not to trust the model. Metrics with no intervals give none."""
    if metrics.get("accuracy/low") is None:
        return []
    accuracy, low, high = (metrics[key] for key in ("accuracy", "accuracy/low", "accuracy/high"))
    verdicts = []
    if low <= 0.5:
        finding = "is no better than chance" if accuracy <= 0.5 else "is no better than chance, as far as this shows"
        verdicts.append(f"The model {finding}: its accuracy is {accuracy:.2f} (95% interval {low:.2f} to {high:.2f}).")
    if metrics["length/advantage"] > 0:
        doubt = "" if metrics["length/advantage/low"] > 0 else ", though the gap is within the noise"
        verdicts.append(
            f'"Longer is better" does better than the model: {metrics["length/accuracy"]:.2f} against '
            f"{accuracy:.2f}{doubt}."
        )
    return verdicts
