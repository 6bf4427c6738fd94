"""The signs of trouble in RL metrics: for each, the rule that detects it and the settings to try.

A rule takes the current metrics and the run's `History`. It returns the evidence as a sentence if its sign shows, False
if it does not, and None if these metrics cannot tell. docs/reference/metrics.md gives the same rules in words.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from ding_rlhf.evaluation.summary import training_note

Metrics = dict[str, float]
Evidence = str | Literal[False] | None
Window = Literal["iteration", "block", "evaluation"]  # what a rule reads. A block is the mean of a few iterations

KEYS = (  # all the training metrics that the rules read
    *("reward/mean", "reward/std", "reward/min", "reward/max", "reward/unscored", "reward/flat_groups"),
    *("reward/length_correlation", "length/mean", "length/truncated", "answers/repetition", "kl/mean", "kl/target"),
    *("policy/entropy", "policy/sampler_gap", "value/explained_variance", "data/cut", "data/rows", "tokens/prompt"),
    *("data/skipped", "env/tool_calls", "env/tool_faults"),
)
_COMPARED_WITH_START = ("reward/mean", "policy/entropy", "length/mean", "length/truncated", "answers/repetition")
_OPENING = 3  # iterations whose mean is a metric's starting value
_RECENT = 5  # iterations whose mean is the current training reward


def mean(values: list[float]) -> float:
    return sum(values) / len(values)


def usable_metrics(row: Mapping[str, Any], keys: Iterable[str]) -> Metrics:
    """Return those of `keys` whose values are numbers small enough to square. That leaves out NaN and null alike."""
    return {key: row[key] for key in keys if isinstance(row.get(key), float | int) and -1e100 < row[key] < 1e100}


def evaluation_metrics(row: Mapping[str, Any]) -> Metrics:
    """Return the evaluation's reward, and each part of it that is not trained on: a trained part may be traded away."""
    names = [found[1] for key in row if (found := re.fullmatch(r"eval/(reward(?:/[^/]+)?)/std", key))]
    held_out = [name for name in names if name == "reward" or f"{name}/mean" not in row]
    keys = [f"eval/{name}/{statistic}" for name in held_out for statistic in ("mean", "std")]
    return usable_metrics(row, [*keys, "iter", "eval/data/rows", "eval/data/also_trained", "reward/std", "data/rows"])


@dataclass
class History:
    """What the rules need of a run's past. It does not grow with the run. Checkpoints store these fields by name."""

    opening: dict[str, list[float]] = field(default_factory=dict)  # each metric's first few values
    recent_rewards: list[float] = field(default_factory=list)
    lowest_score: float = math.inf
    highest_score: float = -math.inf
    mean_at_highest: float = 0.0  # the mean reward when the highest score first came
    highest_streak: int = 0  # iterations in a row in which some answer got exactly that score
    # For each held-out reward: its best evaluation, and the count and summed variance of all its evaluations.
    peaks: dict[str, Metrics] = field(default_factory=dict)

    def add(self, now: Metrics) -> None:
        for key in _COMPARED_WITH_START:
            if key in now and len(self.opening.setdefault(key, [])) < _OPENING:
                self.opening[key].append(now[key])
        if "reward/mean" not in now:
            return
        reward = now["reward/mean"]
        self.recent_rewards = [*self.recent_rewards, reward][-_RECENT:]
        self.lowest_score = min(self.lowest_score, now.get("reward/min", reward))
        best = now.get("reward/max", reward)
        if best > self.highest_score:
            self.highest_score, self.mean_at_highest, self.highest_streak = best, reward, 0
        self.highest_streak = self.highest_streak + 1 if best == self.highest_score else 0

    def forget_rewards(self) -> None:
        """Keep only what does not depend on the reward's scale."""
        self.opening.pop("reward/mean", None)
        vars(self).update(vars(History(opening=self.opening)))

    def start(self, key: str) -> float:
        """Return a metric's starting value. If it was never logged that is NaN, which passes no comparison."""
        return mean(self.opening[key]) if key in self.opening else math.nan

    def is_solved(self, now: Metrics) -> bool:
        """Return whether the reward has a maximum, which most answers now get.

        A maximum is a top score that keeps coming back, and that came before the mean was halfway there. The top score
        of a reward model, or of a count that the policy inflates, rises with the mean instead.
        """
        if self.highest_streak < 2 or "reward/mean" not in now:
            return False
        first, top = self.opening["reward/mean"][0], self.highest_score
        came_early = self.mean_at_highest < (first + top) / 2
        return came_early and now["reward/mean"] >= top - 0.2 * (top - self.lowest_score)

    def has_been_learned(self, now: Metrics) -> bool:
        """Return whether this run solved the task. Prompts that were too easy from the start deserve a warning."""
        return self.is_solved(now) and not self.is_solved({"reward/mean": self.opening["reward/mean"][0]})


Rule = Callable[[Metrics, History], Evidence]


@dataclass(frozen=True)
class Sign:
    """One sign of trouble."""

    rule: Rule
    title: str
    metric: str  # the key that shows it best
    remedy: str
    window: Window
    readings: int  # blocks or evaluations in a row that must show it. For iterations, the monitor's patience decides


SIGNS: dict[str, Sign] = {}  # by name, in the order below, which has the gravest first


def sign(
    title: str, metric: str, remedy: str, window: Window = "iteration", readings: int = 2
) -> Callable[[Rule], Sign]:
    """Add the decorated rule to `SIGNS`, under the function's name."""
    return lambda rule: SIGNS.setdefault(rule.__name__, Sign(rule, title, metric, remedy, window, readings))


@sign(
    "No answer is scored",
    "reward/unscored",
    "Check what reward.function returns for these rows, or the log for a judge or server that fails.",
)
def unscored(now: Metrics, past: History) -> Evidence:
    count = 0 if "reward/mean" in now else now.get("reward/unscored", 0)
    return count > 0 and f"The reward was None for every answer, {count:.0f} in an iteration, so nothing was trained."


@sign(
    "The reward tells no answers apart",
    "reward/std",
    "Check the reward on a few answers (log.rollouts: true). If it is right, the prompts in data.train are too hard or "
    "too easy, or collect.temperature is too low.",
)
def flat_reward(now: Metrics, past: History) -> Evidence:
    if (reward := now.get("reward/mean")) is None:
        return None
    is_flat = (now.get("reward/std") == 0 or now.get("reward/flat_groups") == 1) and not past.has_been_learned(now)
    return is_flat and (
        f"The answers to each prompt got the same reward ({reward:.3g} on average), so there is nothing to learn from."
    )


@sign(
    "Sampler and learner disagree",
    "policy/sampler_gap",
    "With overlap, lower that or learn.learning_rate. With a server, check the precision of its weights. Otherwise try "
    "precision: fp32, or model.path: plain.",
)
def sampler_gap(now: Metrics, past: History) -> Evidence:
    if (gap := now.get("policy/sampler_gap")) is None:
        return None
    return gap > 0.2 and f"The sampler's log-probs were far from the learner's: {gap:.2g} nats a token."


@sign(
    "Training reward rises while the evaluation's falls",
    "eval/reward/mean",
    "The policy is exploiting the reward or memorising the prompts. Use the model in best/, and raise "
    "learn.kl_penalty_weight, fix the reward or add prompts to data.train.",
    "evaluation",
)
def overoptimisation(now: Metrics, past: History) -> Evidence:
    keys = [key for key in now if key.endswith("/mean") and key.removesuffix("mean") + "std" in now]
    falls = [_fall_from_peak(key, now, past) for key in sorted(keys, key=len)]  # all, to keep each one's peak current
    return next(filter(None, falls), False)


def _fall_from_peak(key: str, now: Metrics, past: History) -> str | None:
    """Return the evidence that a held-out reward has fallen while the training reward rose, both beyond their noise."""
    # Standard errors count prompts, not answers, since the answers to one prompt are not independent.
    prompts = now.get("eval/data/rows", 0)
    if prompts < 2:
        return None
    value, variance = now[key], now[key.removesuffix("mean") + "std"] ** 2 / (prompts - 1)
    peak = past.peaks.setdefault(key, {"value": -math.inf, "count": 0, "variances": 0.0})
    peak["count"] += 1
    peak["variances"] += variance
    if value > peak["value"]:
        peak |= {"value": value, "variance": variance, "iter": now["iter"]}
        if past.recent_rewards:
            peak["trained"] = mean(past.recent_rewards)
    if value == peak["value"] or not past.recent_rewards:
        return None
    # A small evaluation may have no spread by chance, so that of all evaluations is the floor. The best of k of them is
    # lucky by up to sqrt(2 ln k) standard errors.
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


@sign(
    "KL runaway",
    "kl/mean",
    "Raise learn.kl_penalty_weight, or lower learn.learning_rate. With a learn.kl_target, lower learn.kl_horizon.",
    "block",
)
def kl_runaway(now: Metrics, past: History) -> Evidence:
    if (kl := now.get("kl/mean")) is None:
        return None
    if target := now.get("kl/target"):
        return kl > 3 * target and f"KL from the reference is {kl:.3g} nats an answer, against a target of {target:g}."
    per_token = kl / max(now.get("length/mean", 1), 1)
    is_large = kl > 20 and per_token > 0.25
    return is_large and f"KL from the reference has reached {kl:.3g} nats an answer, or {per_token:.2g} a token."


@sign(
    "Entropy collapse",
    "policy/entropy",
    "Lower learn.learning_rate, raise learn.kl_penalty_weight, or try learn.entropy_weight: 0.01.",
    "block",
)
def entropy_collapse(now: Metrics, past: History) -> Evidence:
    if (entropy := now.get("policy/entropy")) is None:
        return None
    start = past.start("policy/entropy")
    has_collapsed = entropy < start / 10 and not past.is_solved(now)
    return has_collapsed and f"Entropy fell from {start:.3g} to {entropy:.2g} nats a token, so little is explored."


@sign(
    "The answers repeat themselves",
    "answers/repetition",
    "Raise learn.kl_penalty_weight, set learn.missing_eos_penalty, or add a part to the reward that punishes it.",
    "block",
)
def repetition(now: Metrics, past: History) -> Evidence:
    if (share := now.get("answers/repetition")) is None:
        return None
    start = past.start("answers/repetition")
    repeats = share >= 0.6 or share >= start + 0.3
    return repeats and f"{share:.0%} of the answers' text repeats what came just before; at the start, {start:.0%} did."


@sign(
    "The reward only follows length",
    "reward/length_correlation",
    "Add a part to the reward that offsets length, or retrain the reward model on pairs of similar length. Against "
    "growth, set learn.overlong_penalty; against shrinking, collect.min_new_tokens.",
    "block",
)
def length_reward(now: Metrics, past: History) -> Evidence:
    # Once all answers have the rewarded length, there is no correlation left to see.
    if (correlation := now.get("reward/length_correlation")) is None or "length/mean" not in now:
        return None
    return abs(correlation) >= 0.85 and (
        f"{'Longer' if correlation > 0 else 'Shorter'} answers score higher, with a correlation of {correlation:.2f}. "
        f"The mean length went from {past.start('length/mean'):.1f} to {now['length/mean']:.1f} tokens."
    )


@sign(
    "Most groups give no signal",
    "reward/flat_groups",
    "Raise collect.answers_per_question or learn.dynamic_sampling_rounds, or put prompts in data.train that the model "
    "gets right some of the time.",
    "block",
)
def flat_groups(now: Metrics, past: History) -> Evidence:
    if (share := now.get("reward/flat_groups")) is None or share == 1:  # all of them is `flat_reward`
        return None
    is_flat = share >= 0.9 and not past.has_been_learned(now)
    return is_flat and f"For {share:.0%} of the prompts all answers scored alike, so only the rest teach anything."


@sign(
    "The critic explains nothing",
    "value/explained_variance",
    "Try a learn.critic_learning_rate of 1e-3 for a value head (lower it if the figure is far below 0), set "
    "learn.reward_norm: true, or do without a critic: algorithm: grpo.",
    "block",
    readings=6,
)
def weak_critic(now: Metrics, past: History) -> Evidence:
    if (explained := now.get("value/explained_variance")) is None or now.get("reward/std") == 0:
        return None
    # A critic that chases a fast-rising reward hovers about 0, or a little under. One that is not learning sits on 0.
    has_risen = now.get("reward/mean", -math.inf) > past.start("reward/mean") + now.get("reward/std", 0) / 2
    is_chasing = has_risen and 0.005 < abs(explained) < 1
    is_weak = explained < 0.02 and not is_chasing and not past.is_solved(now)
    return is_weak and f"The critic's explained variance is {explained:.2f}, where a constant gets 0 and the best is 1."


@sign(
    "Lasting truncation",
    "length/truncated",
    "Raise collect.max_new_tokens, check collect.stop_ids, or set learn.missing_eos_penalty. If answers are meant to "
    "run to the limit, add truncation to log.ignore_warnings.",
)
def truncation(now: Metrics, past: History) -> Evidence:
    if (share := now.get("length/truncated")) is None:
        return None
    start = past.start("length/truncated")
    if share >= start + 0.5:
        return f"{share:.0%} of the answers were cut off at max_new_tokens, up from {start:.0%} at the start."
    return share >= 0.9 and f"{share:.0%} of the answers were cut off at max_new_tokens."


@sign("Overlong prompts", "data/cut", "Raise data.max_prompt_tokens, or lower collect.max_new_tokens to make room.")
def overlong(now: Metrics, past: History) -> Evidence:
    if "tokens/prompt" not in now:  # a supervised stage, which has no prompts and other settings
        return None
    cut, skipped = now.get("data/cut", 0), now.get("data/skipped", 0)
    read = now.get("data/rows", 0) + skipped
    is_most = cut + skipped > read / 2
    return is_most and f"To fit the limit, most prompts were cut or skipped: {cut:.0f} and {skipped:.0f} of {read:.0f}."


@sign("Tool calls fail", "env/tool_faults", "See the metrics under env/tool_faults/. Check env.parser and env.timeout.")
def tool_faults(now: Metrics, past: History) -> Evidence:
    faults, calls = now.get("env/tool_faults", 0), now.get("env/tool_calls", 0)
    return faults > 0.9 * calls and f"{faults:.0f} of {calls:.0f} tool calls failed."


@sign("No tool is used", "env/tool_calls", "Check env.parser and collect.max_new_tokens, or teach it to call by SFT.")
def no_tool_use(now: Metrics, past: History) -> Evidence:
    return now.get("env/tool_calls") == 0 and "The model called no tool."


if TYPE_CHECKING:
    WarningName = str
else:
    WarningName = Literal[tuple(SIGNS)]  # so that a config's `log.ignore_warnings` is checked
