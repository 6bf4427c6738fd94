"""The top of the page: what a run is, how it is doing, and its headline numbers."""

from __future__ import annotations

import bisect
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ding_rlhf.evaluation.ranking import ranking_verdicts
from ding_rlhf.report.run import Run
from ding_rlhf.report.settings import settings
from ding_rlhf.report.shorten import clipped, duration, figure, listed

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
_TIME = "Training time"
_STAGES = {"rl": "RL", "sft": "SFT", "dpo": "DPO", "reward": "Reward model"}


class Headline(NamedTuple):
    value: str
    detail: str
    method: str


class Verdict(NamedTuple):
    title: str
    detail: str
    is_clear: bool = False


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


def headlines(run: Run) -> dict[str, Headline]:
    """By title."""
    found = {}
    for key, title in _HEADLINES.items():
        iterations, values = _comparable(run, key)
        if values:
            window = 1 if key.startswith("eval/") else min(max(len(values) // 10, 1), 20)
            latest = statistics.fmean(values[-window:])
            first = figure(values[0] if abs(values[0]) > abs(latest) / 500 else 0)  # KL starts at rounding noise
            detail = f"from {first}" if len(values) > 1 else f"at iteration {iterations[0]:,}"
            now = f"The mean of the last {window} iterations" if window > 1 else f"At iteration {iterations[-1]:,}"
            method = f"{now}; it began at {figure(values[0])}, at iteration {iterations[0]:,}"
            if key.startswith("eval/"):
                evaluation, name = run.latest_evaluation, key.removeprefix("eval/")
                if {f"{name}/low", f"{name}/high"} <= evaluation.keys():
                    low, high = evaluation[f"{name}/low"], evaluation[f"{name}/high"]
                    detail = f"(95% interval {low:.2f} to {high:.2f}) {detail}"
                if run.training_note:
                    title, detail = _not_held_out(title), f"{detail}; {run.training_note}"
            found[title] = Headline(figure(latest), detail, method)
    if seconds := run.values("time/iter"):
        detail = f"{duration(statistics.fmean(seconds))} an iteration"
        found[_TIME] = Headline(duration(math.fsum(seconds)), detail, "Without evaluation and saving")
    return found


def _comparable(run: Run, key: str) -> list[list[float]]:
    """A metric's iterations and values. Of a score, only those on the latest scale that has any."""
    iterations, values = run.points("iter", key)
    is_score = key == "reward/mean" or key.startswith("eval/")
    since = max((at for at in run.new_scales if is_score and iterations and at < iterations[-1]), default=-1)
    first = bisect.bisect_right(iterations, since)
    return [iterations[first:], values[first:]]


def _not_held_out(title: str) -> str:
    return title.replace("Held-out", "Evaluation")


def titles(found: Sequence[Mapping[str, Headline]]) -> list[str]:
    """Those that any run has, so that several runs share their columns."""
    every = dict.fromkeys(form for title in (*_HEADLINES.values(), _TIME) for form in (title, _not_held_out(title)))
    return [title for title in every if any(title in one for one in found)]


def notes(runs: Sequence[Run]) -> dict[str, list[int]]:
    """Each note once, with the places of the runs that it is about."""
    found: dict[str, list[int]] = {}
    for number, run in enumerate(runs):
        for note in _notes(run):
            found.setdefault(note, []).append(number)
    return found


def _notes(run: Run) -> list[str]:
    found = list(run.notes)
    if run.training_note:
        found.append("The evaluation is measured on training prompts, so it does not show how new prompts would fare.")
    if "eval/reward/mean" in run.metrics and any(key.startswith("eval.reward") for key in settings(run)):
        found.append("The evaluation's reward is eval.reward, so its scale may differ from the training reward's.")
    found += ranking_verdicts(run.latest_evaluation)
    for iteration in sorted(run.new_scales):
        found.append(f"The scoring changed after iteration {iteration:,}: scores before and after it do not compare.")
    return found
