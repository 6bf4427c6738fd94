"""The built-in steps that a config gives, as far as they are known before there are models to build them with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ding_rlhf.config.schema import GROUP_ESTIMATORS, RLConfig
from ding_rlhf.framework import Middleware, declare
from ding_rlhf.framework.step import Serial

_REWARDS, _ADVANTAGES, _REFERENCE = "train_data.rewards", "train_data.advantages", "train_data.ref_log_probs"
# What each step declares that it reads, and writes. A test holds these to the steps' own declarations.
_FIELDS: dict[str, tuple[list[str], list[str]]] = {
    "ChatCollector": ([], ["train_data"]),
    "reward_estimator": (["train_data"], ["train_data.scores", _REWARDS]),
    "overlong_penalty": ([_REWARDS], [_REWARDS]),
    "kl_penalty": ([_REWARDS], [_REWARDS, _REFERENCE]),
    "reference_scorer": (["train_data"], [_REFERENCE]),
    "gae_estimator": ([_REWARDS], ["train_data.values", _ADVANTAGES, "train_data.returns"]),
    "return_estimator": ([_REWARDS], [_ADVANTAGES]),
    "group_estimator": ([_REWARDS], [_ADVANTAGES]),
    "advantage_estimator": ([_REWARDS], [_ADVANTAGES]),
    "multistep_trainer": ([_ADVANTAGES], ["train_output"]),
    "interaction_evaluator": ([], ["eval_data"]),
    "example_fetcher": ([], ["train_data"]),
    "supervised_trainer": (["train_data"], ["train_output"]),
    "supervised_evaluator": ([], ["eval_data"]),
}


def stand_ins(names: Sequence[str]) -> list[Middleware]:
    """A list of steps that do nothing, but have the names and the declarations of these built-in ones."""
    steps: dict[str, Middleware] = {}
    for name in names:
        reads, writes = _FIELDS.get(name, ([], []))
        steps[name] = declare(name=name, reads=reads, writes=writes)(lambda ctx: None)
    if "dynamic_sampling" in steps:
        repeated = Serial([steps.pop("ChatCollector"), steps.pop("reward_estimator")])
        repeated.__name__ = "dynamic_sampling"
        steps["dynamic_sampling"] = repeated
    return list(steps.values())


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
    }
    return [name for name in is_there if is_there[name]] + _closing_names(cfg)


def supervised_step_names(cfg: Any) -> list[str]:
    """Those of SFT, DPO and reward-model training."""
    evaluates = cfg.data.eval is not None or cfg.data.held_out
    evaluator = ["supervised_evaluator"] if evaluates else []
    return ["epoch_timer", "example_fetcher", "supervised_trainer", *evaluator, *_closing_names(cfg)]


def _closing_names(cfg: Any) -> list[str]:
    names = ["metrics_logger"]
    if isinstance(cfg, RLConfig) and cfg.log.rollouts:
        names.append("rollout_logger")
    names.append("eval_logger")
    if cfg.log.wandb is not None:
        names.append("wandb_online_logger")
    if cfg.log.tensorboard:
        names.append("online_logger")
    return [*names, "progress_bar", "CkptSaver"]
