"""Generalised advantage estimation (Schulman et al. 2016)."""

from __future__ import annotations

import torch
from torch import Tensor


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Return the advantages and the returns. Every tensor is [answers, tokens].

    Only the tokens in `mask` are time steps, so an env's reply inside an answer is skipped. The last ends the episode.
    """
    # Move each row's time steps to its front, in order, and compute their TD errors.
    steps_first = (~mask).to(torch.uint8).argsort(dim=1, stable=True)
    values = values.where(mask, 0.0)
    step_values = values.gather(1, steps_first)
    sums = rewards.where(mask, 0.0).gather(1, steps_first) - step_values
    sums[:, :-1] += gamma * step_values[:, 1:]
    # A parallel scan: each pass doubles the number of discounted TD errors that every position has summed.
    reach = 1
    while reach < sums.shape[1]:
        sums[:, :-reach] += (gamma * lam) ** reach * sums[:, reach:]
        reach *= 2
    advantages = torch.empty_like(sums).scatter_(1, steps_first, sums)
    return advantages, advantages + values
