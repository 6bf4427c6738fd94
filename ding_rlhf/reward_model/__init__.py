"""Scores for answers: from models, functions, judges and servers, and from weighted sums of those."""

from typing import TYPE_CHECKING

from ding_rlhf.lazy import lazy_exports
from ding_rlhf.reward_model.base import Reward, Scores
from ding_rlhf.reward_model.function import FunctionReward
from ding_rlhf.reward_model.weighted import WeightedReward, as_reward

if TYPE_CHECKING:
    from ding_rlhf.reward_model.judge import JudgeReward
    from ding_rlhf.reward_model.language import LanguageRewardModel
    from ding_rlhf.reward_model.served import ServedReward

__all__ = [
    "FunctionReward",
    "JudgeReward",
    "LanguageRewardModel",
    "Reward",
    "Scores",
    "ServedReward",
    "WeightedReward",
    "as_reward",
]
__getattr__ = lazy_exports(__name__, JudgeReward="judge", LanguageRewardModel="language", ServedReward="served")
