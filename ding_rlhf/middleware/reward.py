from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.framework import Middleware, OnlineRLContext, declare
from ding_rlhf.middleware import symptoms
from ding_rlhf.reward_model import WeightedReward, as_reward
from ding_rlhf.rl_utils import RunningMoments


class EnvReward(WeightedReward):
    """The reward of a run that has only its env's: a sum of no parts, to which `add_scores` adds the steps."""

    def __init__(self) -> None:
        self.parts = {}


def reward_estimator(
    reward: Any, normalize: bool = False, clip: float | None = None, missing_eos_penalty: float = 0.0
) -> Middleware:
    """Scores each answer, and puts the score on its last token. `reward` is a reward, a function, or a list of those.

    An env's step rewards count toward the score, and stay on their own turns. With those, `reward` may be None.

    `batch.scores` stay as given. The rewards lose `missing_eos_penalty` where the length limit cut the answer, are then
    normalised by the mean and spread of the whole run so far, and are then clipped to plus or minus `clip`.
    """
    reward, state = EnvReward() if reward is None else as_reward(reward), dataclasses.asdict(RunningMoments())

    @declare(
        reads=["train_data"], writes=["train_data.scores", "train_data.rewards"], name="reward_estimator", state=state
    )
    def step(ctx: OnlineRLContext) -> None:
        batch = ctx.train_data
        ctx.metrics |= add_scores(batch, reward, is_eval=False)
        if (unscored := batch.scores.isnan()).any():  # left out, not counted as 0, which would move the baseline
            ctx.left_out_data, ctx.train_data = batch.select(unscored), batch.select(~unscored)
            batch = ctx.train_data
        scores = batch.scores - missing_eos_penalty * torch.tensor([r == "length" for r in batch.finish_reasons])
        steps = torch.zeros(batch.mask.shape) if batch.step_rewards is None else batch.step_rewards
        if normalize:
            moments = RunningMoments(**state)
            moments.update(scores)
            state.update(dataclasses.asdict(moments))
            scores, steps = moments.normalize(scores), moments.normalize(steps) - moments.normalize(steps * 0)
            steps = steps * bool(moments.squared_error)  # with no spread yet, they would be divided by 0
        total = scores if clip is None else scores.clamp(-clip, clip)
        batch.rewards = steps + batch.on_last_token(total - steps.sum(1))

    return step


def add_scores(batch: EpisodeBatch, reward: WeightedReward, is_eval: bool) -> dict[str, float]:
    """Sets `scores`, NaN where no part applies, and `score_parts`. Returns their metrics."""
    figures = [found or {} for found in reward.score(batch, is_eval)]
    batch.score_notes = [_notes(found) for found in figures]
    names = dict.fromkeys(["score", *reward.parts, *(name for found in figures for name in found)])
    batch.score_parts = {name: torch.tensor([found.get(name, math.nan) for found in figures]) for name in names}
    batch.scores = batch.score_parts.pop("score")
    if batch.env_scores is not None and not batch.env_scores.isnan().all():
        batch.score_parts["env_steps"] = batch.env_scores
        has_own = torch.tensor(["score" in found for found in figures])  # a failed judge's NaN must stay
        batch.scores = torch.where(has_own, batch.scores + batch.env_scores.nan_to_num(), batch.env_scores)
    # An episode that hung its env has escaped the later steps' penalties, so any score might reward it for that.
    is_hung = torch.tensor([reason == "timeout" for reason in batch.finish_reasons], dtype=torch.bool)
    batch.scores = batch.scores.masked_fill(is_hung, math.nan)
    return score_metrics(batch)


def _notes(figures: Mapping[str, float]) -> dict[str, str | float]:
    """The reward's text, and any figure too large for fp32 to keep its last digit, such as an id."""
    large = {name: value for name, value in figures.items() if name != "score" and 2**24 < abs(value) < math.inf}
    return {**getattr(figures, "notes", {}), **large}


def score_metrics(batch: EpisodeBatch) -> dict[str, float]:
    assert batch.scores is not None
    is_scored = ~batch.scores.isnan()
    given, groups = batch.scores[is_scored].double(), batch.group_ids[is_scored]
    metrics: dict[str, float] = {"reward/unscored": len(batch) - len(given)}
    if len(given):
        spread = (given - given[0]).std(correction=0)
        summary = {"mean": given.mean(), "std": spread, "min": given.min(), "max": given.max()}
        metrics = {f"reward/{name}": float(value) for name, value in summary.items()} | metrics
        metrics |= symptoms.flat_groups(given, groups)
        metrics |= symptoms.length_correlation(given, batch.mask.sum(1)[is_scored], groups)
    summed = [name for name in batch.score_parts if "/" not in name]  # the rest are a part's further figures
    for name, part in batch.score_parts.items():
        if not part.isnan().all():
            metrics[f"reward/{name}/mean"] = float(part.double().nanmean())
            if name in summed and len(summed) > 1:  # a lone part's spread is that of the score
                metrics[f"reward/{name}/std"] = float(part[~part.isnan()].double().std(correction=0))
        if name in summed and part.isnan().any():
            metrics[f"reward/{name}/unscored"] = int(part.isnan().sum())
    return metrics
