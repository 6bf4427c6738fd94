"""The rewards that a config describes. Parts that need no model load at once, without torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ding_rlhf.bonus.reward_schema import RewardPart
from ding_rlhf.bonus.schema import RLConfig
from ding_rlhf.errors import blaming
from ding_rlhf.reward_model import FunctionReward, Reward, WeightedReward


def load_functions(cfg: RLConfig, parts: Sequence[RewardPart], key: str) -> list[Reward | None]:
    """None stands for a part that is a model."""
    functions: list[Reward | None] = []
    for number, part in enumerate(parts):
        if part.function is None or isinstance(part.function, Reward):
            functions.append(part.function)
            continue
        with blaming(f"{key}.{number}.function"):
            limits = part.model_dump(include={"workers", "timeout", "timeout_score"})
            functions.append(
                FunctionReward(part.function, part.name, part.args, system_prompt=cfg.system_prompt, **limits)
            )
    return functions


def check_reward_models(parts: Sequence[RewardPart], key: str) -> None:
    from ding_rlhf.model.loading import ModelSource
    from ding_rlhf.reward_model.language import check_reward_model

    for number, part in enumerate(parts):
        if part.model:
            with blaming(f"{key}.{number}.model"):
                source = ModelSource(part.model, part.trust_remote_code)
                check_reward_model(source, part.label)
                source.tokenizer()


def build_reward(
    cfg: RLConfig, parts: Sequence[RewardPart], functions: Sequence[Reward | None], options: Mapping[str, Any]
) -> WeightedReward:
    """`functions` holds those parts that are not models, already loaded."""
    from ding_rlhf.reward_model.language import LanguageRewardModel

    def load(part: RewardPart) -> Reward:
        own = part.model_dump(include={"model", "label", "name", "max_tokens", "trust_remote_code"})
        shared = cfg.model.model_dump(include={"token_budget", "path"})
        return LanguageRewardModel(**own, **shared, **options)

    return WeightedReward([(ready or load(part), part.weight) for part, ready in zip(parts, functions, strict=True)])


def bound_concurrency(functions: Sequence[Reward | None], concurrency: int | None) -> None:
    for function in functions:
        if concurrency and isinstance(function, FunctionReward):
            function.concurrency = concurrency


def local_models(cfg: RLConfig) -> list[tuple[str, RewardPart]]:
    """The name of each model that the rewards load, with its part."""
    return [(part.model, part) for part in [*cfg.reward, *(cfg.eval.reward or [])] if part.model]
