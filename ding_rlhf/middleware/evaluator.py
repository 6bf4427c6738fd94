from __future__ import annotations

import dataclasses
import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ding_rlhf import defaults
from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.data.layouts.prompts import PromptRow
from ding_rlhf.distributed.randomness import preserve_random_state
from ding_rlhf.envs import ChatEnv
from ding_rlhf.envs.chat import MORE_ROOM, Draw
from ding_rlhf.errors import InputError
from ding_rlhf.evaluation.summary import source_name
from ding_rlhf.framework import Middleware, OnlineRLContext
from ding_rlhf.generation import Sampler, SamplingParams
from ding_rlhf.middleware.collector import answer_metrics
from ding_rlhf.middleware.kl import add_reference
from ding_rlhf.middleware.periodic_evaluation import periodic_evaluator
from ding_rlhf.middleware.reward import add_scores, check_first_evaluation, score_metrics
from ding_rlhf.policy import LanguagePolicy
from ding_rlhf.reward_model import WeightedReward, as_reward


def evaluate(
    policy: LanguagePolicy,
    env: ChatEnv,
    reward: Any,
    n_samples: int = 1,
    max_rows: int | None = None,
    shuffle: bool = True,
    **sampling: Any,
) -> tuple[EpisodeBatch, dict[str, float]]:
    """Answer and score each row, with the same noise each time. `sampling` overrides the collector's settings.

    `max_rows` takes a fixed random sample of all sources, or without `shuffle` the first rows.
    """
    params = dataclasses.replace(policy.sampling, **sampling)
    with preserve_random_state():
        draws, overlong = env.sample(max_rows, policy.sampler, params, shuffle)
        batch = answer_and_score(policy.sampler, env, as_reward(reward), n_samples, params, draws, policy.engine.steps)
    training_env = policy.training_env
    count_trained = None
    if training_env is not None:
        count_trained = len if training_env is env and not env.holds_out else training_env.count_trained
    metrics = eval_metrics(batch, overlong) | prompt_metrics(env, draws, batch, overlong, count_trained)
    if batch.log_probs.isnan().any():  # a server cannot give them at every setting
        batch.log_probs = policy.log_probs(batch)
    if policy.has_reference:
        metrics["kl/mean"] = add_reference(policy, batch)
    return batch, metrics


def answer_and_score(
    sampler: Sampler,
    env: ChatEnv,
    reward: WeightedReward,
    n_samples: int,
    params: SamplingParams,
    draws: Sequence[Draw],
    policy_version: int = 0,
) -> EpisodeBatch:
    batch = env.play(sampler, draws, n_samples, params, "eval")
    batch.policy_versions.fill_(policy_version)
    add_scores(batch, reward, is_eval=True)
    return batch


def eval_metrics(batch: EpisodeBatch, overlong: Counter[str]) -> dict[str, float]:
    assert batch.scores is not None
    by_source: dict[str, list[float]] = {}
    for row, score in zip(batch.rows, batch.scores.tolist(), strict=True):
        if row.get("data_source") is not None and not math.isnan(score):
            by_source.setdefault(source_name(row["data_source"]), []).append(score)
    means = {f"source/{name}/mean": statistics.fmean(scores) for name, scores in by_source.items()}
    return score_metrics(batch) | answer_metrics(batch, overlong) | means


def prompt_metrics(
    env: ChatEnv,
    draws: Sequence[Draw],
    batch: EpisodeBatch,
    overlong: Counter[str],
    count_trained: Callable[[Sequence[PromptRow]], int] | None,
) -> dict[str, float]:
    """Count the rows that there were to evaluate, those skipped, and those evaluated that training uses too."""
    played = set(batch.group_ids.tolist())  # an env leaves a draw out if its reset gives an overlong prompt
    rows = [draw.row for draw in draws if draw.number in played]
    if not rows:
        raise InputError(f"Every prompt from the env's reset was overlong, so nothing was evaluated. {MORE_ROOM}")
    return {
        "data/available": len(env.prompts),
        "data/skipped": overlong["skipped"] + len(draws) - len(rows),
        "data/also_trained": 0 if count_trained is None else count_trained(rows),
    }


def interaction_evaluator(
    policy: LanguagePolicy,
    env: ChatEnv,
    reward: Any,
    eval_freq: int = defaults.EVAL_FREQ,
    n_samples: int = 1,
    max_rows: int | None = None,
    shuffle: bool = True,
    **sampling: Any,
) -> Middleware:
    """Evaluates before training, every `eval_freq` iterations, and after the last. `CkptSaver` keeps the best model."""
    reward = as_reward(reward)
    reward.check_columns(env.prompts.column_names, env.prompts.name)

    def measure(ctx: OnlineRLContext) -> tuple[dict[str, float], float | None]:
        ctx.eval_data, metrics = evaluate(policy, env, reward, n_samples, max_rows, shuffle, **sampling)
        if ctx.iteration == 0:
            check_first_evaluation(ctx.eval_data)
        ctx.eval_value_std = metrics.get("reward/std")
        return metrics, metrics.get("reward/mean")

    made_of = {
        "the evaluation data": env.prompts,
        "the evaluation's reward": reward,
        "the evaluation's settings": (n_samples, max_rows, shuffle, *sorted(sampling.items())),
    }
    return periodic_evaluator(measure, eval_freq, "interaction_evaluator", made_of)
