"""The config's `eval` section, and what it means to the evaluator."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

from pydantic import model_validator

from ding_rlhf.config.reward_schema import RewardParts
from ding_rlhf.config.schema_types import Count, NonNegative, Number, Section, TopP, Whole

if TYPE_CHECKING:
    from ding_rlhf.config.schema import RLConfig

UNSET_EVAL_ROWS = 128  # of the training prompts, when there are no others to evaluate on


class Evaluation(Section):
    freq: Whole = 10
    max_rows: Count | None = None
    shuffle: bool = True
    n_samples: Count = 1
    n_prompts: Count | None = None
    pass_score: Number = 1.0
    max_new_tokens: Count | None = None
    temperature: NonNegative | None = None
    top_p: TopP | None = None
    top_k: Whole | None = None
    reward: RewardParts | None = None
    stop_value: Number | None = None

    @model_validator(mode="after")
    def _can_stop(self) -> Self:
        if self.stop_value is not None and not self.freq:
            raise ValueError("eval.stop_value could never be reached, since eval.freq 0 turns evaluation off")
        return self


def eval_sampling(cfg: RLConfig) -> dict[str, Any]:
    """The fields of `SamplingParams`: the collector's, but for those that evaluation sets."""
    return cfg.collect.model_dump(exclude={"n_prompts", "answers_per_question"}) | _own_sampling(cfg)


def _own_sampling(cfg: RLConfig) -> dict[str, Any]:
    return cfg.eval.model_dump(include={"max_new_tokens", "temperature", "top_p", "top_k"}, exclude_none=True)


def eval_options(cfg: RLConfig) -> dict[str, Any]:
    """Of the evaluator in training."""
    is_size_chosen = cfg.data.eval is not None or cfg.data.held_out
    rows = cfg.eval.max_rows or (None if is_size_chosen else UNSET_EVAL_ROWS)
    return {"n_samples": cfg.eval.n_samples, "max_rows": rows, "shuffle": cfg.eval.shuffle, **_own_sampling(cfg)}
