"""A decaying schedule is laid over the whole run, so making a run longer raises its learning rate."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

from ding_rlhf.rl_utils.schedule import rate_factor

_NOTICEABLE = 1.05


def rate_jump(folder: Path, learn: Any, done: int, total: int) -> str | None:
    """A warning, if the rate would rise after iteration `done` now that the run is to last `total` iterations."""
    if learn.lr_schedule == "constant" or not learn.warmup_iters <= done < total:
        return None
    before = _rate_at(folder / "metrics.jsonl", done)
    after = learn.learning_rate * rate_factor(learn.lr_schedule, done + 1, total, learn.warmup_iters)
    if not before or after < before * _NOTICEABLE:
        return None
    rates = {key: getattr(learn, key, None) for key in ("learning_rate", "critic_learning_rate")}
    overrides = " ".join(f"learn.{key}={rate * before / after:.3g}" for key, rate in rates.items() if rate)
    return (
        f"The {learn.lr_schedule} schedule now spans {total} iterations, so the learning rate jumps from {before:.3g} "
        f"to {after:.3g} ({after / before:.1f} times) at iteration {done + 1}. To decay from {before:.3g} instead, "
        f"resume from iteration {done} with {overrides}"
    )


def _rate_at(metrics: Path, iteration: int) -> float | None:
    """The rate of the last update up to that iteration."""
    rate = None
    with contextlib.suppress(OSError), metrics.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, LookupError, TypeError):
                if (row := json.loads(line))["iter"] <= iteration:
                    rate = float(row["learn/rate"])
    return rate
