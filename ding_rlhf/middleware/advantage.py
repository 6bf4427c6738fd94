from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ding_rlhf import defaults
from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.errors import InputError
from ding_rlhf.framework import Middleware, OnlineRLContext, declare
from ding_rlhf.middleware.tensor_use import TensorUse
from ding_rlhf.policy import LanguagePolicy
from ding_rlhf.rl_utils import gae, group_normalized
from ding_rlhf.user_code import name_of


def gae_estimator(
    policy: LanguagePolicy, discount_factor: float = 1.0, gae_lambda: float = defaults.GAE_LAMBDA
) -> Middleware:
    if policy.model.critic is None:
        raise InputError("gae_estimator needs a critic, but the model has none.")

    @declare(
        reads=["train_data.rewards"],
        writes=["train_data.values", "train_data.advantages", "train_data.returns"],
        name="gae_estimator",
    )
    def step(ctx: OnlineRLContext) -> None:
        batch = ctx.train_data
        batch.check_shapes("rewards")
        values = policy.estimate_values(batch)
        batch.advantages, batch.returns = gae(batch.rewards, values, batch.mask, discount_factor, gae_lambda)

    return step


def advantage_estimator(estimate: Callable[[EpisodeBatch], Tensor], name: str = "advantage_estimator") -> Middleware:
    """`estimate` gives an advantage for each answer, or for each token.

    The KL and length penalties are in `batch.rewards`. If `estimate` does not use their values, but `scores`, say, each
    token's advantage gets the penalties from that token on.
    """

    @declare(reads=["train_data.rewards"], writes=["train_data.advantages"], name=name)
    def step(ctx: OnlineRLContext) -> None:
        batch = ctx.train_data
        batch.check_shapes("rewards")
        scores = None if batch.scores is None else batch.scores.clone()  # `estimate` may change them in place
        with TensorUse(batch.rewards) as rewards:
            found = estimate(batch) if len(batch) else batch.rewards
        batch.advantages = found[:, None] * batch.mask if getattr(found, "shape", None) == (len(batch),) else found
        if not rewards.is_used(found) and scores is not None:
            batch.check_shapes("advantages")
            batch.advantages = batch.advantages + _penalties_to_come(batch, scores, name_of(estimate))

    return step


def _penalties_to_come(batch: EpisodeBatch, scores: Tensor, estimator: str) -> Tensor:
    """[answers, tokens]: all that `rewards` hold beside the score, summed from each token to its answer's end."""
    assert batch.rewards is not None
    for setting in ("reward_norm", "reward_clip"):  # these are no sum of terms, so they cannot be added afterwards
        if setting in batch.shaped_by:
            raise InputError(
                f"{setting} would have no effect, since the estimator '{estimator}' does not read batch.rewards. Use "
                f"batch.rewards.sum(1) in place of batch.scores, or turn {setting} off."
            )
    if batch.given_scores is not None and not torch.equal(scores, batch.given_scores):
        # What `rewards` hold beside these scores is then no penalty: adding it would undo the step's change.
        if batch.shaped_by:
            raise InputError(
                f"{batch.shaped_by[-1]} would have no effect, since a step has changed batch.scores and the estimator "
                f"'{estimator}' does not read batch.rewards. Change and read batch.rewards, or turn that off."
            )
        return torch.zeros_like(batch.rewards)
    steps = torch.zeros_like(batch.rewards) if batch.step_rewards is None else batch.step_rewards
    penalties = batch.rewards - (steps + batch.on_last_token(scores - steps.sum(1)))
    return penalties.flip(1).cumsum(1).flip(1) * batch.mask


def return_estimator(discount_factor: float = 1.0) -> Middleware:
    """REINFORCE++ (Hu 2025): the reward still to come. The trainer's whitening is its only baseline."""

    def estimate(batch: EpisodeBatch) -> Tensor:
        assert batch.rewards is not None
        return gae(batch.rewards, torch.zeros_like(batch.rewards), batch.mask, discount_factor, 1.0)[0]

    return advantage_estimator(estimate, "return_estimator")


def group_estimator(baseline: Callable[[Tensor, Tensor], Tensor] = group_normalized) -> Middleware:
    """Compares each answer's summed reward with the other answers to its prompt, by one of `rl_utils`' baselines."""
    estimate = advantage_estimator(lambda batch: baseline(batch.rewards.sum(1), batch.group_ids))  # type: ignore[union-attr]

    @declare(reads=["train_data.rewards"], writes=["train_data.advantages"], name="group_estimator")
    def step(ctx: OnlineRLContext) -> None:
        batch, groups = ctx.train_data, len(ctx.train_data.group_ids.unique())
        if 0 < groups == len(batch) and ctx.left_out_data is None:
            raise InputError("A group estimator compares a prompt's answers: answers_per_question must be 2 or more.")
        estimate(ctx)
        if groups and "reward/flat_groups" not in ctx.metrics:  # a user's own reward step has not counted them
            ctx.metrics["reward/flat_groups"] = 1 - len(batch.group_ids[batch.advantages.any(1)].unique()) / groups

    return step
