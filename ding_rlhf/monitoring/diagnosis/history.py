"""The little that the signs need to know of a run's past. Its size does not grow with the run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

Figures = dict[str, float]
OPENING = 3  # iterations whose mean is a metric's starting value
RECENT = 5  # iterations whose mean is the training reward of the moment
_COMPARED_WITH_START = ("reward/mean", "policy/entropy", "length/mean", "length/truncated", "answers/repetition")


def figures(row: Mapping[str, Any], keys: Iterable[str]) -> Figures:
    """Those of `keys` that are numbers, and small enough to square. NaN in the loop and null in the file go alike."""
    return {key: value for key in keys if isinstance(value := row.get(key), (float, int)) and -1e100 < value < 1e100}


def mean(values: list[float]) -> float:
    return sum(values) / len(values)


@dataclass
class History:
    opening: dict[str, list[float]] = field(default_factory=dict)
    recent_rewards: list[float] = field(default_factory=list)
    lowest_score: float = math.inf
    highest_score: float = -math.inf
    mean_at_highest: float = 0.0  # the mean reward when the highest score first came
    highest_streak: int = 0  # iterations in a row in which some answer got exactly that score
    # For each held-out reward: its best evaluation, and the count and summed variance of all its evaluations.
    peaks: dict[str, Figures] = field(default_factory=dict)

    def add(self, now: Figures) -> None:
        for key in _COMPARED_WITH_START:
            if key in now and len(values := self.opening.setdefault(key, [])) < OPENING:
                values.append(now[key])
        if "reward/mean" not in now:
            return
        reward = now["reward/mean"]
        self.recent_rewards = [*self.recent_rewards[1 - RECENT :], reward]
        self.lowest_score = min(self.lowest_score, now.get("reward/min", reward))
        best = now.get("reward/max", reward)
        if best > self.highest_score:
            self.highest_score, self.mean_at_highest, self.highest_streak = best, reward, 0
        self.highest_streak = self.highest_streak + 1 if best == self.highest_score else 0

    def forget_rewards(self) -> None:
        """Keep only what does not depend on the reward's scale."""
        self.opening.pop("reward/mean", None)
        self.recent_rewards, self.peaks = [], {}
        self.lowest_score, self.highest_score = math.inf, -math.inf
        self.mean_at_highest, self.highest_streak = 0.0, 0

    def start(self, key: str) -> float:
        """NaN, which passes no comparison, if the metric has never been logged."""
        return mean(self.opening[key]) if key in self.opening else math.nan

    def is_solved(self, now: Figures) -> bool:
        """Whether the reward has full marks, which most answers now get.

        Full marks are a top score that keeps coming back, and that came before the mean was halfway there. The top
        score of a reward model, or of a count that the policy inflates, rises with the mean.
        """
        if self.highest_streak < 2 or "reward/mean" not in now:
            return False
        first, top = self.opening["reward/mean"][0], self.highest_score
        came_early = self.mean_at_highest < (first + top) / 2
        return came_early and now["reward/mean"] >= top - 0.2 * (top - self.lowest_score)

    def has_been_learned(self, now: Figures) -> bool:
        """Solved by this run. Prompts that were too easy from the first iteration on deserve a warning."""
        return self.is_solved(now) and not self.is_solved({"reward/mean": self.opening["reward/mean"][0]})
