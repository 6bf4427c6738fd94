"""Training a model: the learners that hold it with its optimizer, the losses, and the update in `update.py`."""

from ding_rlhf.policy.language import LanguagePolicy
from ding_rlhf.policy.learner import RewardLearner
from ding_rlhf.policy.losses import (
    Tokens,
    clipped_loss,
    fixed_length_mean,
    reinforce_loss,
    sequence_clipped_loss,
    sequence_mean,
    sequence_sum,
    token_mean,
    whole_answers,
)
from ding_rlhf.policy.objective import Objective
from ding_rlhf.policy.supervised import DPOLoss, ReferenceText, RewardLoss, SFTLoss

__all__ = [
    "DPOLoss",
    "LanguagePolicy",
    "Objective",
    "ReferenceText",
    "RewardLearner",
    "RewardLoss",
    "SFTLoss",
    "Tokens",
    "clipped_loss",
    "fixed_length_mean",
    "reinforce_loss",
    "sequence_clipped_loss",
    "sequence_mean",
    "sequence_sum",
    "token_mean",
    "whole_answers",
]
