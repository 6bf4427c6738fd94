"""Collecting scored answers outside the training loop, for `PPOF.collect_data`."""

from __future__ import annotations

import math
from pathlib import Path

from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.envs import ChatEnv
from ding_rlhf.middleware.reward import add_scores
from ding_rlhf.policy import LanguagePolicy
from ding_rlhf.reward_model import WeightedReward
from ding_rlhf.run.rollouts import save_rollouts


def write_rollouts(
    policy: LanguagePolicy, env: ChatEnv, reward: WeightedReward, path: Path, count: int, n_prompts: int, answers: int
) -> None:
    """Sample and score `count` answers without training on them, and write them to `path` as JSON Lines.

    A batch has up to `n_prompts` prompts, with `answers` answers to each.
    """
    batches: list[EpisodeBatch] = []
    while (missing := count - sum(map(len, batches))) > 0:
        draws, _ = env.draw(min(n_prompts, math.ceil(missing / answers)), policy.sampler, policy.sampling)
        batch = env.play(policy.sampler, draws, answers, policy.sampling, "collect")
        batch = batch.select(range(min(missing, len(batch))))
        add_scores(batch, reward, is_eval=False)
        batches.append(batch)
    save_rollouts(batches, path)
