"""The built-in RL algorithms: one list, in which a preset chooses a few of the lines."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ding_rlhf import middleware as mw
from ding_rlhf import policy as losses
from ding_rlhf import rl_utils
from ding_rlhf.bonus.edits import placeholder
from ding_rlhf.bonus.publishing import loggers
from ding_rlhf.config.schema import GROUP_ESTIMATORS, RLConfig
from ding_rlhf.config.user_middleware import uses_critic
from ding_rlhf.framework import Middleware
from ding_rlhf.policy import LanguagePolicy, Objective, ReferenceText

if TYPE_CHECKING:
    from ding_rlhf.bonus.ppof import PPOF


def rl_middleware(agent: PPOF, parts: Mapping[str, Any]) -> Iterator[Middleware]:
    cfg, policy, collect, learn = agent.cfg, agent.policy, agent.cfg.collect, agent.cfg.learn
    yield mw.epoch_timer()
    collector = mw.ChatCollector(policy, agent.env, **dict(collect))
    sampling: list[Middleware] = [
        mw.overlapped(collector, cfg.overlap) if cfg.overlap else collector,
        mw.reward_estimator(agent.reward, learn.reward_norm, learn.reward_clip, learn.missing_eos_penalty),
    ]
    if rounds := learn.dynamic_sampling_rounds:
        sampling = [mw.dynamic_sampling(*sampling, n_prompts=collect.n_prompts, max_rounds=rounds)]
    yield from sampling
    if learn.overlong_penalty:
        buffer = learn.overlong_buffer or max(collect.max_new_tokens // 5, 1)
        yield mw.overlong_penalty(collect.max_new_tokens, buffer, learn.overlong_penalty)
    if learn.kl_in == "reward":
        yield mw.kl_penalty(policy, learn.kl_penalty_weight, learn.kl_target, learn.kl_horizon, learn.kl_estimator)
    elif learn.kl_penalty_weight:
        yield mw.reference_scorer(policy)
    yield _estimator(cfg, policy, parts["estimator"])
    yield mw.multistep_trainer(policy, objective(cfg, parts), **_trainer_options(agent))
    yield mw.termination_checker(stop_value=cfg.eval.stop_value)
    yield mw.interaction_evaluator(policy, agent.eval_env, agent.eval_reward, cfg.eval.freq, **cfg.evaluator_options())
    yield mw.health_check(ignore=cfg.log.ignore_warnings)
    yield mw.metrics_logger(agent.folder)
    if cfg.log.rollouts:
        yield mw.rollout_logger(agent.folder, policy.model.chat.tokenizer)
    yield mw.eval_logger(agent.folder, cfg.eval.pass_score)
    yield from loggers(agent)
    yield mw.progress_bar(cfg.log.every)
    yield mw.CkptSaver(policy, agent.folder, cfg.checkpoint.freq, cfg.checkpoint.keep, agent.resume)


def _estimator(cfg: RLConfig, policy: LanguagePolicy, chosen: Any) -> Middleware:
    if chosen == "gae" and not uses_critic(cfg):  # an edit takes this step out, so no critic was built for it
        return placeholder("gae_estimator")
    if chosen == "gae":
        return mw.gae_estimator(policy, cfg.learn.discount_factor, cfg.learn.gae_lambda)
    if chosen == "returns":
        return mw.return_estimator(cfg.learn.discount_factor)
    return (
        mw.group_estimator(getattr(rl_utils, chosen)) if chosen in GROUP_ESTIMATORS else mw.advantage_estimator(chosen)
    )


def objective(cfg: RLConfig, parts: Mapping[str, Any]) -> Objective:
    learn = cfg.learn
    built_in: dict[Any, Any] = {
        "clipped": losses.clipped_loss(learn.clip_ratio, learn.clip_ratio_high),
        "sequence_clipped": losses.sequence_clipped_loss(learn.clip_ratio, learn.clip_ratio_high),
        "reinforce": losses.reinforce_loss,
        "token_mean": losses.token_mean,
        "sequence_mean": losses.sequence_mean,
        "sequence_sum": losses.sequence_sum,
        "fixed_length_mean": losses.fixed_length_mean(cfg.collect.max_new_tokens * cfg.max_turns),
    }
    loss, aggregation = (part if callable(part) else built_in[part] for part in (parts["loss"], parts["aggregation"]))
    return Objective(
        policy_loss=loss,
        aggregation=aggregation,
        entropy_weight=learn.entropy_weight,
        kl_weight=learn.kl_penalty_weight if learn.kl_in == "loss" else 0.0,
        kl_estimator=learn.kl_estimator,
        value_weight=learn.value_weight,
        value_clip=learn.value_clip,
        importance_cap=learn.importance_cap,
    )


def _trainer_options(agent: PPOF) -> dict[str, Any]:
    learn, seed, texts = agent.cfg.learn, agent.cfg.seed, agent.reference_texts
    return {
        "epochs": learn.epoch_per_collect,
        "batch_size": learn.batch_size,
        "adv_norm": learn.adv_norm,
        "schedule": learn.lr_schedule,
        "warmup_iters": learn.warmup_iters,
        "critic_warmup_iters": learn.critic_warmup_iters,
        "ptx": texts and ReferenceText(texts, learn.ptx_weight, learn.ptx_batch_size, learn.ptx_max_tokens, seed),
        "seed": seed,
    }
