from __future__ import annotations

import dataclasses
import math
import random

import torch

from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.distributed.randomness import stable_key
from ding_rlhf.errors import InputError
from ding_rlhf.framework import Context, Middleware, OnlineRLContext, declare
from ding_rlhf.policy import LanguagePolicy, Objective, ReferenceText
from ding_rlhf.policy.update import accumulate_objective
from ding_rlhf.rl_utils import explained_variance, rate_factor, whiten
from ding_rlhf.rl_utils.schedule import Schedule


def multistep_trainer(
    policy: LanguagePolicy,
    objective: Objective | None = None,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    adv_norm: bool = True,
    schedule: Schedule = "constant",
    warmup_iters: int = 0,
    critic_warmup_iters: int = 0,
    ptx: ReferenceText | None = None,
    seed: int = 0,
) -> Middleware:
    """Makes `epochs` passes over the batch, with an optimizer step for every `batch_size` answers (default: all).

    In the first `critic_warmup_iters` iterations only the critic's own weights move.
    """
    objective = objective or Objective()

    @declare(reads=["train_data.advantages"], writes=["train_output"], name="multistep_trainer")
    def step(ctx: OnlineRLContext) -> None:
        batch = ctx.train_data
        if not len(batch):
            return
        if batch.shaped_by and not batch.rewards_were_read:
            raise InputError(
                f"{batch.shaped_by[-1]} would have no effect: it changes ctx.train_data.rewards, but the advantages "
                "were made without reading those. Make them from `rewards`, not `scores`, or turn that off."
            )
        batch.check_shapes("advantages")
        size, factor = batch_size or len(batch), scheduled_factor(ctx, schedule, warmup_iters)
        factors = {"actor": factor * (ctx.iteration > critic_warmup_iters), "critic": factor}
        advantages = whiten(batch.advantages, batch.mask) if adv_norm else batch.advantages
        if batch.old_log_probs is None:
            batch.old_log_probs = _old_log_probs(policy, batch, objective, is_one_step=size >= len(batch))
        for _ in range(epochs):
            for rows in minibatches(batch, size, stable_key(seed, "minibatches", ctx.train_iter)):
                metrics = {"loss/ptx": ptx.accumulate(policy, ctx.train_iter)} if ptx else {}
                minibatch = dataclasses.replace(batch, advantages=advantages).select(rows)
                log_probs, losses = accumulate_objective(policy, minibatch, objective)
                if not ctx.train_output:  # before any update, the two should differ only by rounding
                    ctx.metrics["policy/sampler_gap"] = float(
                        (log_probs - minibatch.behavior_log_probs())[minibatch.mask].abs().mean()
                    )
                ctx.train_output.append(metrics | losses | {"learn/grad_norm": policy.step(factors)})
                ctx.train_iter += 1
                if batch.old_log_probs is None:
                    batch.old_log_probs = log_probs
        steps = ctx.train_output  # not fmean, which raises at infinities of both signs
        ctx.metrics |= {name: sum(out[name] for out in steps) / len(steps) for name in steps[-1]}
        ctx.metrics["learn/skipped_steps"] = sum(not math.isfinite(out["learn/grad_norm"]) for out in steps)
        ctx.metrics["learn/rate"] = policy.rates["actor"] * factors["actor"]
        if batch.values is not None and batch.returns is not None:
            values, returns = batch.values[batch.mask], batch.returns[batch.mask]
            ctx.metrics["value/mean"] = float(values.mean())
            ctx.metrics["value/explained_variance"] = explained_variance(values, returns)

    return step


def _old_log_probs(
    policy: LanguagePolicy, batch: EpisodeBatch, objective: Objective, is_one_step: bool
) -> torch.Tensor | None:
    """None where the first pass will give them, since it comes before the weights move."""
    if batch.sampled_apart and objective.importance_cap is None:
        return batch.behavior_log_probs()  # the ratio itself then corrects for the sampler
    if batch.sampled_apart:
        return None if is_one_step else policy.log_probs(batch)
    if is_one_step and (batch.policy_versions == policy.engine.steps).all():
        return None
    # The sampler's differ from the learner's by rounding, which is nothing to a token's clip but more than GSPO's.
    return policy.log_probs(batch) if objective.needs_whole_answers else batch.behavior_log_probs()


def scheduled_factor(ctx: Context, schedule: Schedule, warmup_iters: int) -> float:
    if schedule != "constant" and ctx.last_iteration is None:
        raise InputError(f"A {schedule} schedule must know where the run ends: pass max_step to task.run.")
    return rate_factor(schedule, ctx.iteration, ctx.last_iteration or ctx.iteration, warmup_iters)


def minibatches(batch: EpisodeBatch, size: int, key: int) -> list[torch.Tensor]:
    """Groups are shuffled whole, so that a prompt is still computed once for its answers."""
    order = list(range(len(batch)))
    if size < len(batch):
        groups, rng = batch.group_ids.tolist(), random.Random(key)
        places = {group: rng.random() for group in dict.fromkeys(groups)}
        order.sort(key=lambda row: places[groups[row]])
    return list(torch.tensor(order).split(size))
