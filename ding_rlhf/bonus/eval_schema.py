"""The config's `eval` section, and what it means to the evaluator."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ding_rlhf.bonus.reward_schema import RewardParts
from ding_rlhf.bonus.schema_types import Count, NonNegative, Number, Section, TopP, Whole

if TYPE_CHECKING:
    from ding_rlhf.bonus.schema import RLConfig

UNSET_EVAL_ROWS = 128  # of the training prompts, when there are no others to evaluate on


class Evaluation(Section):
    freq: Whole = 10
    max_rows: Count | None = None
    n_samples: Count = 1
    n_prompts: Count | None = None
    pass_score: Number = 1.0
    max_new_tokens: Count | None = None
    temperature: NonNegative | None = None
    top_p: TopP | None = None
    top_k: Whole | None = None
    reward: RewardParts | None = None
    stop_value: Number | None = None


def eval_sampling(cfg: RLConfig) -> dict[str, Any]:
    """The fields of `SamplingParams`: the collector's, but for those that evaluation sets."""
    return cfg.collect.model_dump(exclude={"n_prompts", "answers_per_question"}) | _own_sampling(cfg)


def _own_sampling(cfg: RLConfig) -> dict[str, Any]:
    return cfg.eval.model_dump(include={"max_new_tokens", "temperature", "top_p", "top_k"}, exclude_none=True)


def eval_options(cfg: RLConfig) -> dict[str, Any]:
    """Of the evaluator in training."""
    rows = cfg.eval.max_rows or (UNSET_EVAL_ROWS if cfg.data.eval is None else None)
    return {"n_samples": cfg.eval.n_samples, "max_rows": rows, **_own_sampling(cfg)}
