"""Advantage estimators: the steps that turn `rewards` into `advantages`."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ding_rlhf import defaults
from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.errors import InputError
from ding_rlhf.framework import Middleware, OnlineRLContext, declare
from ding_rlhf.middleware.reward_guard import ValueUse, penalties_to_go
from ding_rlhf.policy import LanguagePolicy
from ding_rlhf.rl_utils import gae, group_normalized
from ding_rlhf.user_code import name_of


def gae_estimator(
    policy: LanguagePolicy, discount_factor: float = 1.0, gae_lambda: float = defaults.GAE_LAMBDA
) -> Middleware:
    """Return the step that sets `values` from the critic, and `advantages` and `returns` by GAE."""
    if policy.model.critic is None:
        raise InputError("gae_estimator needs a critic, but the model has none.")

    @declare(
        reads=["train_data.rewards"],
        writes=["train_data.values", "train_data.advantages", "train_data.returns"],
        name="gae_estimator",
    )
    def step(ctx: OnlineRLContext) -> None:
        batch = ctx.train_data
        rewards, values = batch.require("rewards"), policy.estimate_values(batch)
        batch.advantages, batch.returns = gae(rewards, values, batch.mask, discount_factor, gae_lambda)

    return step


def advantage_estimator(estimate: Callable[[EpisodeBatch], Tensor], name: str = "advantage_estimator") -> Middleware:
    """Return a step that sets `advantages` to `estimate(batch)`, which is [answers] or [answers, tokens].

    The KL and length penalties are in `batch.rewards`. If `estimate` does not use those values, but `scores`, say, then
    the penalties from each token on are added to its advantage, so that they still act.
    """

    @declare(reads=["train_data.rewards"], writes=["train_data.advantages"], name=name)
    def step(ctx: OnlineRLContext) -> None:
        batch = ctx.train_data
        rewards = batch.require("rewards")
        scores = None if batch.scores is None else batch.scores.clone()  # `estimate` may change them in place
        with ValueUse(rewards) as use:
            found = estimate(batch) if len(batch) else rewards
        is_per_answer = getattr(found, "shape", None) == (len(batch),)
        batch.advantages = found[:, None] * batch.mask if is_per_answer else found
        if not use.is_used(found) and scores is not None:
            batch.advantages = batch.require("advantages") + penalties_to_go(batch, scores, name_of(estimate))

    return step


def return_estimator(discount_factor: float = 1.0) -> Middleware:
    """Return the step of REINFORCE++ (Hu 2025): the advantage is the reward-to-go, with whitening as its baseline."""

    def estimate(batch: EpisodeBatch) -> Tensor:
        rewards = batch.require("rewards")
        advantages, _ = gae(rewards, torch.zeros_like(rewards), batch.mask, discount_factor, 1.0)
        return advantages

    return advantage_estimator(estimate, "return_estimator")


def group_estimator(baseline: Callable[[Tensor, Tensor], Tensor] = group_normalized) -> Middleware:
    """Return the step of GRPO and its kin: each answer's total reward is compared with the others for its prompt.

    `baseline` maps total rewards and group ids, both [answers], to advantages. `rl_utils` has the usual ones.
    """
    estimate = advantage_estimator(lambda batch: baseline(batch.require("rewards").sum(1), batch.group_ids))

    @declare(reads=["train_data.rewards"], writes=["train_data.advantages"], name="group_estimator")
    def step(ctx: OnlineRLContext) -> None:
        batch = ctx.train_data
        groups = len(batch.group_ids.unique())
        if 0 < groups == len(batch) and ctx.left_out_data is None:
            raise InputError("A group estimator compares a prompt's answers: answers_per_question must be 2 or more.")
        estimate(ctx)
        if groups and "reward/flat_groups" not in ctx.metrics:  # a user's own reward step has not counted them
            with_signal = batch.group_ids[batch.require("advantages").any(1)].unique()
            ctx.metrics["reward/flat_groups"] = 1 - len(with_signal) / groups

    return step
