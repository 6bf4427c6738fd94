"""What the page says in words and single numbers."""

from __future__ import annotations

import json
import math
import re
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from ding_rlhf.report.run import Run
from ding_rlhf.report.shorten import clipped, listed

_HEADLINES = {
    "eval/reward/mean": "Held-out reward",
    "reward/mean": "Training reward",
    "kl/mean": "KL, nats",
    "policy/entropy": "Entropy, nats",
    "length/mean": "Length, tokens",
    "eval/accuracy": "Held-out accuracy",
    "accuracy": "Training accuracy",
    "eval/loss": "Held-out loss",
    "loss": "Training loss",
}
_STAGES = {"rl": "RL", "sft": "SFT", "dpo": "DPO", "reward": "Reward model"}
_NOT_STEPS = ("iter", "eval", "env_wait", "push", "limit_gflops")  # under time/, but a sum, a part of a step, or a rate
_STEPS = {
    "ChatCollector": "Sampling",
    "dynamic_sampling": "Sampling and scoring",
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


class Headline(NamedTuple):
    title: str
    value: str
    detail: str
    method: str


class Verdict(NamedTuple):
    title: str
    detail: str
    is_clear: bool = False


class Step(NamedTuple):
    title: str
    name: str
    seconds: float  # over the whole run
    share: float


def figure(value: float) -> str:
    if 100 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:#.3g}".rstrip(".") if value else "0"


def duration(seconds: float) -> str:
    for unit, size, least in (("days", 86400, 3), ("h", 3600, 1.5), ("min", 60, 1.5), ("s", 1, 0.1)):
        if seconds >= size * least:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds * 1000)} ms"


def description(run: Run) -> list[str]:
    algorithm, planned = run.config.get("algorithm"), run.config.get("max_iter")
    is_short = isinstance(planned, int) and planned > run.iterations
    answers = run.values("env_step")[-1:]
    facts = [
        algorithm.upper() if isinstance(algorithm, str) and algorithm.isidentifier() else _STAGES.get(run.stage or ""),
        run.config.get("model.actor") or run.config.get("model.base"),
        f"iteration {run.iterations:,}" + (f" of {planned:,}" if is_short else ""),
        *(f"{count:,.0f} {'rows' if run.is_supervised else 'answers'}" for count in answers if count),
    ]
    return [clipped(str(fact), 120) for fact in facts if fact]


def verdict(run: Run) -> Verdict:
    """For a run without findings."""
    if not run.iterations:
        return Verdict("No iteration has finished yet", "")
    if "reward/mean" not in run.metrics:
        return Verdict("No diagnosis", "its rules are for RL, and this run logs no reward")
    ignored = f"; log.ignore_warnings turns off {listed(run.ignored_warnings, 20)}" if run.ignored_warnings else ""
    return Verdict("No sign of trouble", f"in the metrics up to iteration {run.iterations:,}{ignored}", is_clear=True)


def around_keys(remedy: str) -> list[str]:
    """Words and config keys by turns."""
    return re.split(r"\b([a-z_]{3,}(?:\.[a-z_]{2,})+)", remedy)


def headlines(run: Run) -> list[Headline]:
    found = []
    for key, title in _HEADLINES.items():
        iterations, values = run.points("iter", key)
        if values:
            window = 1 if key.startswith("eval/") else min(max(len(values) // 10, 1), 20)
            detail = f"from {figure(values[0])}" if len(values) > 1 else f"at iteration {iterations[0]:,}"
            now = f"The mean of the last {window} iterations" if window > 1 else f"At iteration {iterations[-1]:,}"
            method = f"{now}; it began at {figure(values[0])}, at iteration {iterations[0]:,}"
            found.append(Headline(title, figure(statistics.fmean(values[-window:])), detail, method))
    if seconds := run.values("time/iter"):
        detail = f"{duration(statistics.fmean(seconds))} an iteration"
        found.append(Headline("Training time", duration(math.fsum(seconds)), detail, "Without evaluation and saving"))
    return found


def notes(run: Run) -> list[str]:
    found = list(run.notes)
    if "eval/reward/mean" in run.metrics and run.config:
        if run.config.get("data.eval") is None:
            found.append("The config sets no data.eval, so the held-out figures are measured on training prompts.")
        if any(key.startswith("eval.reward") for key in settings(run)):
            found.append("The held-out reward is eval.reward, so its scale may differ from the training reward's.")
    return found


def speeds(run: Run) -> list[str]:
    """Medians over the iterations."""
    found = []
    for phase in ("sampling", "learning"):
        if rates := run.values(f"tokens/per_second/{phase}"):
            shares = run.values(f"time/share_of_limit/{phase}")
            limit = f", {statistics.median(shares):.0%} of the hardware's limit" if shares else ""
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


def settings(run: Run) -> dict[str, str]:
    return {key: _setting(value) for key, value in run.config.items() if value not in (None, [], {})}


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Of the runs that have a config. An unset key equals one that an older release did not have."""
    configs = [run.config for run in runs if run.config]
    keys = dict.fromkeys(key for run in runs for key in settings(run) if key != "exp_name")
    return {
        key: [_setting(config.get(key)) for config in configs]
        for key in keys
        if any(config.get(key) != configs[0].get(key) for config in configs)
    }


def _setting(value: Any) -> str:
    if value is None:
        return "not set"
    return clipped(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str), 600)
