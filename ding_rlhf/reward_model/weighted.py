from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from ding_rlhf.errors import InputError
from ding_rlhf.reward_model.base import Figures, Reward, Scores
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

    def check_columns(self, columns: Collection[str], source: str) -> None:
        for reward, _ in self.parts.values():
            reward.check_columns(columns, source)

    def score(self, batch: EpisodeBatch, is_eval: bool = False) -> Scores:
        """Beside "score", each answer has every part's unweighted score under the part's name.

        The score is NaN where a part that always applies, such as a judge, has failed.
        """
        totals = [Figures() for _ in range(len(batch))]
        for name, (reward, weight) in self.parts.items():
            scores = reward.score(batch, is_eval)
            for place, (total, figures) in enumerate(zip(totals, scores, strict=True)):
                notes = getattr(scores, "notes", {}).get(place) or getattr(figures, "notes", {})
                total.notes |= {f"{name}/{key}": note for key, note in notes.items()}
                if figures is not None:
                    total["score"] = total.get("score", 0.0) + weight * figures["score"]
                    total.update({name if key == "score" else f"{name}/{key}": x for key, x in figures.items()})
                elif reward.always_applies:
                    total["score"] = math.nan
        return [total or None for total in totals]


def _single(reward: Any) -> Reward:
    if isinstance(reward, Reward):
        return reward
    return WeightedReward(reward) if isinstance(reward, list) else FunctionReward(reward)


def as_reward(reward: Any) -> WeightedReward:
    """From a reward, a function, or a list of those."""
    if isinstance(reward, WeightedReward):
        return reward
    return WeightedReward(reward if isinstance(reward, list) else [reward])
