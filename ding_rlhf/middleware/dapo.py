"""The two steps that DAPO (Yu et al. 2025) adds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import torch

from ding_rlhf import defaults
from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.framework import Middleware, OnlineRLContext, declare
from ding_rlhf.framework.step import Serial, by_name, suspended
from ding_rlhf.middleware.collector import answer_metrics
from ding_rlhf.middleware.reward import score_metrics
from ding_rlhf.rl_utils import group_centred, overlong_shaping


def dynamic_sampling(
    *steps: Middleware, n_prompts: int, max_rounds: int = defaults.DYNAMIC_SAMPLING_ROUNDS
) -> Middleware:
    """Repeats `steps`, which collect and score, until `n_prompts` groups have answers of unequal score.

    Only those are trained on, or as many as `max_rounds` gave. The metrics describe all that was sampled.
    """
    return _DynamicSampling(steps, n_prompts, max_rounds)


class _DynamicSampling(Serial):
    __name__ = "dynamic_sampling"

    def __init__(self, steps: Iterable[Middleware], n_prompts: int, max_rounds: int) -> None:
        super().__init__(steps)
        self._wanted, self._max_rounds = n_prompts, max_rounds

    def __call__(self, ctx: OnlineRLContext) -> None:  # type: ignore[override]
        rounds: list[OnlineRLContext] = []
        useful: list[int] = []
        while len(useful) < self._wanted and len(rounds) < self._max_rounds and not (rounds and rounds[-1].is_last):
            scratch = ctx.renew()
            scratch.iteration, scratch.last_iteration = ctx.iteration, ctx.last_iteration
            scratch.timings = ctx.timings
            with suspended(by_name(self.members), scratch):
                pass
            vars(ctx).update(scratch.kept())
            batch = scratch.train_data
            useful += batch.group_ids[group_centred(batch.scores, batch.group_ids) != 0].unique().tolist()
            rounds.append(scratch)
        scored = EpisodeBatch.concat([scratch.train_data for scratch in rounds])
        unscored = [scratch.left_out_data for scratch in rounds if scratch.left_out_data is not None]
        kept = torch.isin(scored.group_ids, torch.tensor(useful[: self._wanted], dtype=torch.int64))
        ctx.train_data, ctx.left_out_data = scored.select(kept), EpisodeBatch.concat([scored.select(~kept), *unscored])
        ctx.is_last = ctx.is_last or rounds[-1].is_last
        overlong = Counter(
            {key: int(sum(r.metrics.get(f"data/{key}", 0) for r in rounds)) for key in ("cut", "skipped")}
        )
        sampled = EpisodeBatch.concat([scored, *unscored])
        ctx.metrics |= rounds[-1].metrics | answer_metrics(sampled, overlong) | score_metrics(sampled)
        if "time/env_wait" in ctx.metrics:
            ctx.metrics["time/env_wait"] = sum(scratch.metrics["time/env_wait"] for scratch in rounds)
        ctx.metrics |= {"dynamic/rounds": len(rounds), "dynamic/left_out": len(ctx.left_out_data)}


def overlong_penalty(max_new_tokens: int, buffer: int, weight: float = 1.0) -> Middleware:
    """Takes up to `weight` off the reward of an answer that, in any turn, runs into its last `buffer` tokens."""

    @declare(reads=["train_data.rewards"], writes=["train_data.rewards"], name="overlong_penalty")
    def step(ctx: OnlineRLContext) -> None:
        batch = ctx.train_data
        batch.require("rewards")
        shaping = overlong_shaping(batch.longest_turns(), max_new_tokens, buffer)
        batch.rewards = batch.rewards + batch.on_last_token(weight * shaping)
        batch.note_shaping("overlong_penalty")

    return step
