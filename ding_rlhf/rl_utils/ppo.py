"""The clipped losses of PPO (Schulman et al. 2017), token by token. Every tensor is [tokens]."""

from __future__ import annotations

import torch
from torch import Tensor

from ding_rlhf.rl_utils.kl import MAX_LOG_RATIO


def importance_ratio(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """How much more likely each token is now than when it was sampled."""
    return (log_probs - old_log_probs).clamp(max=MAX_LOG_RATIO).exp()


def ppo_policy_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> tuple[Tensor, Tensor]:
    """The loss, and where the clip holds it."""
    ratio = importance_ratio(log_probs, old_log_probs)
    free, held = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + (clip_high or clip))
    return torch.maximum(free, held), held > free


def truncated_importance(old_log_probs: Tensor, sampler_log_probs: Tensor, cap: float) -> Tensor:
    """Each token's weight for having been drawn by the sampler, and not by the old policy (Ionides 2008)."""
    return (old_log_probs - sampler_log_probs).exp().clamp(max=cap)


def ppo_value_loss(values: Tensor, old_values: Tensor | None, returns: Tensor, clip: float | None) -> Tensor:
    error = (values - returns).square()
    if clip is not None and old_values is not None:
        error = torch.maximum(error, (values.clamp(old_values - clip, old_values + clip) - returns).square())
    return error / 2
