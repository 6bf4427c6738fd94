"""The names of the built-in steps that a config gives, known before there are models to build them with."""

from __future__ import annotations

from typing import Any

from ding_rlhf.bonus.schema import GROUP_ESTIMATORS, RLConfig


def rl_step_names(cfg: RLConfig) -> list[str]:
    """Those of `rl_middleware`, and of the steps inside dynamic sampling."""
    learn = cfg.learn
    is_there = {
        "epoch_timer": True,
        "dynamic_sampling": learn.dynamic_sampling_rounds > 0,
        "ChatCollector": True,
        "reward_estimator": True,
        "overlong_penalty": learn.overlong_penalty > 0,
        "kl_penalty": learn.kl_in == "reward",
        "reference_scorer": learn.kl_in == "loss" and learn.kl_penalty_weight > 0,
        "gae_estimator": learn.estimator == "gae",
        "return_estimator": learn.estimator == "returns",
        "group_estimator": learn.estimator in GROUP_ESTIMATORS,
        "advantage_estimator": learn.estimator not in ("gae", "returns", *GROUP_ESTIMATORS),
        "multistep_trainer": True,
        "termination_checker": True,
        "interaction_evaluator": True,
        "health_check": True,
        "rollout_logger": cfg.log.rollouts,
    }
    return [name for name in is_there if is_there[name]] + _closing_names(cfg)


def supervised_step_names(cfg: Any) -> list[str]:
    """Those of SFT, DPO and reward-model training."""
    evaluates = cfg.data.eval is not None or cfg.data.held_out
    evaluator = ["supervised_evaluator"] if evaluates else []
    return ["epoch_timer", "example_fetcher", "supervised_trainer", *evaluator, *_closing_names(cfg)]


def _closing_names(cfg: Any) -> list[str]:
    names = ["metrics_logger", "eval_logger"]
    if cfg.log.wandb is not None:
        names.append("wandb_online_logger")
    if cfg.log.tensorboard:
        names.append("online_logger")
    return [*names, "progress_bar", "CkptSaver"]
