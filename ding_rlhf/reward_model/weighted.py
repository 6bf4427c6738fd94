from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from ding_rlhf.errors import InputError
from ding_rlhf.reward_model.base import OVERRUNS, Figures, Reward, Scores
from ding_rlhf.reward_model.function import FunctionReward

if TYPE_CHECKING:
    from ding_rlhf.data.batch import EpisodeBatch


class WeightedReward(Reward):
    """The sum of the parts that apply to an answer. Each part is a reward or a function, or that and its weight."""

    name = "sum"

    def __init__(self, parts: Sequence[Any]) -> None:
        if not parts:
            raise InputError("A reward needs at least one part.")
        self.parts: dict[str, tuple[Reward, float]] = {}
        for part in parts:
            given, weight = part if isinstance(part, tuple) else (part, 1.0)
            if not math.isfinite(weight):
                raise InputError(f"A reward's weight must be finite, but is {weight}.")
            reward = _single(given)
            names = (reward.name if n == 1 else f"{reward.name}_{n}" for n in range(1, len(parts) + 2))
            self.parts[next(name for name in names if name != "score" and name not in self.parts)] = reward, weight

    @property
    def made_of(self) -> tuple[Any, ...]:  # type: ignore[override]
        return tuple((name, weight, reward.made_of) for name, (reward, weight) in self.parts.items())

    def check_columns(self, columns: Collection[str], source: str) -> None:
        for reward, _ in self.parts.values():
            reward.check_columns(columns, source)

    def score(self, batch: EpisodeBatch, is_eval: bool = False) -> Scores:
        """Beside "score", each answer has every part's unweighted score under the part's name.

        The score is NaN where a part has failed. If that was for want of time or room, `ceiling` is the sum with
        that part at its worst. A part of weight 0 is only logged.
        """
        totals = [Figures() for _ in range(len(batch))]
        sums: dict[int, float] = {}
        failed: set[int] = set()
        overran: set[int] = set()
        for name, (reward, weight) in self.parts.items():
            scores = reward.score(batch, is_eval)
            _record(name, scores, totals)
            if not weight:
                continue
            terms = {place: weight * found["score"] for place, found in enumerate(scores) if found and "score" in found}
            worst = min([0.0, *(term for term in terms.values() if not math.isnan(term))])
            for place, figures in enumerate(scores):
                failure = getattr(scores, "failures", {}).get(place)
                inner_ceiling = getattr(figures, "ceiling", None)  # of a sum within this sum
                if inner_ceiling is not None or (failure is not None and failure.kind in OVERRUNS):
                    overran.add(place)
                    term = min(worst, weight * (inner_ceiling or 0.0))
                elif place in terms and not math.isnan(terms[place]):
                    term = terms[place]
                else:
                    if place in terms or failure is not None or reward.always_applies:
                        failed.add(place)
                    continue
                sums[place] = sums.get(place, 0.0) + term
        for place, total in enumerate(totals):
            if place in overran:
                total["score"], total.ceiling = math.nan, sums[place]
            elif place in failed:
                total["score"] = math.nan
            elif place in sums:
                total["score"] = sums[place]
        return [total if total or total.notes else None for total in totals]


def _record(name: str, scores: Scores, totals: list[Figures]) -> None:
    """Copy one part's figures and notes into each answer's, under the part's name."""
    for place, total in enumerate(totals):
        figures = scores[place] or getattr(scores, "remarks", {}).get(place, {})
        notes = getattr(figures, "notes", {})
        if (failure := getattr(scores, "failures", {}).get(place)) is not None:
            notes = {**notes, **failure.notes, "failure": str(failure), "failure_kind": failure.kind}
        total.update({name if key == "score" else f"{name}/{key}": figure for key, figure in figures.items()})
        total.notes |= {f"{name}/{key}": note for key, note in notes.items()}


def _single(reward: Any) -> Reward:
    if isinstance(reward, Reward):
        return reward
    return WeightedReward(reward) if isinstance(reward, list) else FunctionReward(reward)


def as_reward(reward: Any) -> WeightedReward:
    """From a reward, a function, or a list of those."""
    if isinstance(reward, WeightedReward):
        return reward
    return WeightedReward(reward if isinstance(reward, list) else [reward])
