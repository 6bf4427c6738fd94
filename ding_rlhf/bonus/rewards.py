"""The rewards that a config describes. Parts that need no model load at once, without torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ding_rlhf import reward_model
from ding_rlhf.config.files import is_rubric_file
from ding_rlhf.config.schema import CONNECTION_KEYS, RewardPart, RLConfig
from ding_rlhf.data.readers.text import read_text
from ding_rlhf.errors import InputError, blaming
from ding_rlhf.reward_model import FunctionReward, Reward, WeightedReward


def load_functions(cfg: RLConfig, parts: Sequence[RewardPart], key: str) -> list[Reward | None]:
    """None stands for a part that is a reward model."""
    if parts and not any(part.weight for part in parts) and not _env_gives_rewards(cfg):
        raise InputError(f"{key}: every part has `weight` 0, so no answer would get a score.")
    functions: list[Reward | None] = []
    for number, part in enumerate(parts):
        if part.judge or part.url:
            with blaming(f"{key}.{number}"):
                functions.append(_judge(cfg, part) if part.judge else _served(cfg, part))
            continue
        if part.function is None or isinstance(part.function, Reward):
            functions.append(part.function)
            continue
        with blaming(f"{key}.{number}.function"):
            limits = part.model_dump(include={"workers", "timeout", "timeout_score"})
            functions.append(
                FunctionReward(part.function, part.name, part.args, system_prompt=cfg.system_prompt, **limits)
            )
    return functions


def _env_gives_rewards(cfg: RLConfig) -> bool:
    return bool(getattr(cfg.env or cfg.data.train, "gives_rewards", False))


def _judge(cfg: RLConfig, part: RewardPart) -> Reward:
    rubric = str(part.rubric)
    if is_rubric_file(rubric):
        if not Path(rubric).is_file():
            raise InputError(f"The rubric file {rubric} does not exist.")
        rubric = read_text(Path(rubric))
    options = part.model_dump(include={"url", "name", "scale", "max_new_tokens", "args"}, exclude_none=True)
    if part.url:
        options |= part.model_dump(include=set(CONNECTION_KEYS), exclude_none=True)
    else:
        options |= {"precision": cfg.precision, "path": cfg.model.path, "trust_remote_code": part.trust_remote_code}
    return reward_model.JudgeReward(str(part.judge), rubric, system_prompt=cfg.system_prompt, **options)


def _served(cfg: RLConfig, part: RewardPart) -> Reward:
    options = part.model_dump(include={"url", "name", *CONNECTION_KEYS}, exclude_none=True)
    return reward_model.ServedReward(system_prompt=cfg.system_prompt, **options)


def check_reward_models(parts: Sequence[RewardPart], key: str) -> None:
    from ding_rlhf.model.loading import ModelSource
    from ding_rlhf.reward_model.judge import VERDICT_TOKENS
    from ding_rlhf.reward_model.language import check_reward_model
    from ding_rlhf.reward_model.local_judge import check_judge

    for number, part in enumerate(parts):
        if part.model:
            with blaming(f"{key}.{number}.model"):
                source = ModelSource(part.model, part.trust_remote_code)
                check_reward_model(source, part.label)
                source.tokenizer()
        elif part.judge and not part.url:
            with blaming(f"{key}.{number}.judge"):
                check_judge(ModelSource(part.judge, part.trust_remote_code), part.max_new_tokens or VERDICT_TOKENS)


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
    parts = [*cfg.reward, *(cfg.eval.reward or [])]
    return [(name, part) for part in parts if (name := part.model or part.judge) and not part.url]
