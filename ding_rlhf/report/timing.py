"""Where a run's time goes."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

from ding_rlhf.report.run import Run
from ding_rlhf.report.shorten import clipped, figure, percent

_NOT_STEPS = ("iter", "eval", "env_wait", "limit_gflops")  # under time/, but a sum, a part of a step, or a rate
_STEPS = {
    "ChatCollector": "Sampling",
    "dynamic_sampling": "Dynamic sampling",
    "CkptSaver": "Saving",
    "reward_estimator": "Scoring",
    "kl_penalty": "Reference",
    "reference_scorer": "Reference",
    "gae_estimator": "Critic",
    "multistep_trainer": "Learning",
    "supervised_trainer": "Learning",
    "example_fetcher": "Reading data",
    "interaction_evaluator": "Evaluation",
    "supervised_evaluator": "Evaluation",
}


class Step(NamedTuple):
    title: str
    name: str
    seconds: float  # over the whole run
    share: float


def speeds(run: Run) -> list[str]:
    """Medians over the iterations."""
    found = []
    for phase in ("sampling", "learning"):
        if rates := run.values(f"tokens/per_second/{phase}"):
            shares = run.values(f"time/share_of_limit/{phase}")
            limit = f", {percent(statistics.median(shares))} of the hardware's limit" if shares else ""
            found.append(f"{phase.capitalize()}: {figure(statistics.median(rates))} tokens a second{limit}.")
    return found


def steps(run: Run) -> list[Step]:
    """By their time, the longest first. Those under a two-hundredth of it are counted together."""
    names = [key.removeprefix("time/") for key in run.metrics if key.startswith("time/") and key.count("/") == 1]
    taken = {name: math.fsum(run.values(f"time/{name}")) for name in names if name not in _NOT_STEPS}
    total = math.fsum(taken.values())
    if total <= 0:
        return []
    long = sorted((name for name in taken if taken[name] >= total / 200), key=lambda name: -taken[name])
    titles = _STEPS | ({"ChatCollector": "Waiting for samples"} if "policy/lag" in run.metrics else {})  # overlapped
    found = [Step(titles.get(name, ""), clipped(name, 200), taken[name], taken[name] / total) for name in long]
    if short := [seconds for name, seconds in taken.items() if name not in long]:
        found.append(Step("The rest", f"{len(short)} step{'s' * (len(short) > 1)}", sum(short), sum(short) / total))
    return found
