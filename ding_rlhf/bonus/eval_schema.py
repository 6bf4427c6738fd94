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
    max_new_tokens: Count | None = None
    temperature: NonNegative | None = None
    top_p: TopP | None = None
    top_k: Whole | None = None
    reward: RewardParts | None = None
    stop_value: Number | None = None


def eval_options(cfg: RLConfig) -> dict[str, Any]:
    sampling = cfg.eval.model_dump(include={"max_new_tokens", "temperature", "top_p", "top_k"}, exclude_none=True)
    rows = cfg.eval.max_rows or (UNSET_EVAL_ROWS if cfg.data.eval is None else None)
    return {"n_samples": cfg.eval.n_samples, "max_rows": rows, **sampling}
