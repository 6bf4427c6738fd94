"""Training reward against the evaluation's reward, with allowance for the noise of both."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, Literal

from ding_rlhf.evaluation.labels import training_note
from ding_rlhf.monitoring.diagnosis.history import Figures, History, figures, mean

_REWARD = re.compile(r"eval/(reward(?:/[^/]+)?)/std")


def evaluation_figures(row: Mapping[str, Any]) -> Figures:
    """The evaluation's reward and those of its parts that are not trained on. A trained part may be traded away."""
    names = [found[1] for key in row if (found := _REWARD.fullmatch(key))]
    held_out = [name for name in names if name == "reward" or f"{name}/mean" not in row]
    keys = [f"eval/{name}/{figure}" for name in held_out for figure in ("mean", "std")]
    return figures(row, [*keys, "iter", "eval/data/rows", "eval/data/also_trained", "reward/std", "data/rows"])


def overoptimisation(now: Figures, past: History) -> str | Literal[False]:
    keys = [key for key in now if key.endswith("/mean") and key.removesuffix("mean") + "std" in now]
    falls = [_fall(key, now, past) for key in sorted(keys, key=len)]  # each one's peak is kept up to date
    return next(filter(None, falls), False)


def _fall(key: str, now: Figures, past: History) -> str | None:
    # Errors count prompts, not answers, since the answers to one prompt are not independent.
    prompts = now.get("eval/data/rows", 0)
    if prompts < 2:
        return None
    value, variance = now[key], now[key.removesuffix("mean") + "std"] ** 2 / (prompts - 1)
    peak = past.peaks.setdefault(key, {"value": -math.inf, "count": 0, "variances": 0.0})
    peak["count"] += 1
    peak["variances"] += variance
    if value > peak["value"]:
        peak |= {"value": value, "variance": variance, "iter": now["iter"]}
        peak |= {"trained": mean(past.recent_rewards)} if past.recent_rewards else {}
    if value == peak["value"] or not past.recent_rewards:
        return None
    # A small evaluation may have no spread by chance, so that of all evaluations is the floor. The best of k of them is
    # lucky by up to sqrt(2 ln k) errors.
    error = math.sqrt(max((variance + peak["variance"]) / 2, peak["variances"] / peak["count"]))
    has_fallen = peak["value"] - value > error * (2.5 + math.sqrt(2 * math.log(peak["count"])))
    before, after = peak.get("trained", past.start("reward/mean")), mean(past.recent_rewards)
    has_risen = after - before > 2 * now.get("reward/std", 0) / math.sqrt(max(now.get("data/rows", 1), 1) * 2)
    if not (has_fallen and has_risen):
        return None
    note = training_note(now, "eval/") or "held out"
    return (
        f"After iteration {peak['iter']:.0f}, the training reward rose from {before:.3g} to {after:.3g}, while {key} "
        f"fell from {peak['value']:.3g} to {value:.3g} ({note}; standard error {error:.2g})."
    )
