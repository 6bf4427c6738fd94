"""Advantages without a critic, from comparing the answers to one prompt.

`rewards` and `groups` are [answers], and so is each result. An answer that is alone in its group gets 0.
"""

from __future__ import annotations

import torch
from torch import Tensor


def _centred(rewards: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return, for each answer: its reward minus its group's mean, that group's size, and its sum of squares."""
    _, group, sizes = groups.unique(return_inverse=True, return_counts=True)

    def over_group(values: Tensor, how: str) -> Tensor:
        return values.new_zeros(len(sizes)).scatter_reduce(0, group, values, how, include_self=False)[group]

    # Equal rewards must give exactly 0. Their mean may round to another number, but the mean of zeros cannot.
    shifted = rewards.double() - over_group(rewards.double(), "amin")
    centred = shifted - over_group(shifted, "mean")
    return centred, sizes[group], over_group(centred.square(), "sum")


def group_centred(rewards: Tensor, groups: Tensor) -> Tensor:
    """Return each reward minus its group's mean, as in Dr. GRPO (Liu et al. 2025)."""
    return _centred(rewards, groups)[0].to(rewards.dtype)


def group_normalized(rewards: Tensor, groups: Tensor) -> Tensor:
    """Return each reward minus its group's mean, over its standard deviation, as in GRPO (Shao et al. 2024)."""
    centred, sizes, squares = _centred(rewards, groups)
    std = (squares / (sizes - 1).clamp(min=1)).sqrt()
    return (centred / (std + 1e-6)).to(rewards.dtype)


def leave_one_out(rewards: Tensor, groups: Tensor) -> Tensor:
    """Return each reward minus the mean of the others in its group, as in RLOO (Ahmadian et al. 2024)."""
    centred, sizes, _ = _centred(rewards, groups)
    return (centred * sizes / (sizes - 1).clamp(min=1)).to(rewards.dtype)


def overlong_shaping(lengths: Tensor, limit: int, buffer: int) -> Tensor:
    """Return DAPO's length penalty (Yu et al. 2025): 0 up to `limit - buffer` tokens, falling to -1 at `limit`."""
    return -torch.clamp((lengths - (limit - buffer)) / buffer, 0, 1)
