"""From a config to a middleware list. Only this package sees the whole config, and it imports torch late."""

from ding_rlhf.bonus.evaluation import EvalReport, compare, evaluate
from ding_rlhf.bonus.ppof import PPOF
from ding_rlhf.bonus.supervised import DPO, SFT, RewardTrainer

__all__ = ["DPO", "PPOF", "SFT", "EvalReport", "RewardTrainer", "compare", "evaluate"]
