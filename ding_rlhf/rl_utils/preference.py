"""Learning from comparisons (Bradley and Terry 1952). DPO is the same loss on another score."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Comparisons(NamedTuple):
    """Each tensor is [comparisons]."""

    better: Tensor  # the place of an answer
    worse: Tensor
    margins: Tensor
    weights: Tensor  # those of one ranking sum to 1, as in InstructGPT


def comparisons(sizes: Sequence[int], margins: Sequence[float], device: torch.device | None = None) -> Comparisons:
    """Every two answers of each ranking. Rankings of these `sizes` lie one after another, the best answer first."""
    rows = [
        (better, worse, margin, 2 / (size * (size - 1)))
        for end, size, margin in zip(itertools.accumulate(sizes), sizes, margins, strict=True)
        for better, worse in itertools.combinations(range(end - size, end), 2)
    ]
    return Comparisons(*(torch.tensor(column, device=device) for column in zip(*rows, strict=True)))


def bradley_terry_loss(scores: Tensor, pairs: Comparisons, centring: float = 0.0) -> Tensor:
    """Summed over rankings. `centring` pulls scores toward a mean of 0 (Eisenstein et al. 2024)."""
    better, worse = scores[pairs.better], scores[pairs.worse]
    losses = -functional.logsigmoid(better - worse - pairs.margins) + centring * (better + worse).square()
    return (pairs.weights * losses).sum()


def credit(gaps: Tensor) -> Tensor:
    """1 for each comparison that is right, 0 for a wrong one and a half for a tie.

    `gaps` are the better answer's figure less the worse one's.
    """
    return (gaps.sign().double() + 1) / 2


def accuracy(gaps: Tensor) -> float:
    return float(credit(gaps).mean())


def calibration_error(gaps: Tensor, bins: int = 10) -> float:
    """How far the confidence in the favoured answer lies from how often it is the better one (Naeini et al. 2015)."""
    confidence, right = gaps.double().abs().sigmoid(), (gaps.sign() + 1) / 2
    place = ((confidence - 0.5) * 2 * bins).long().clamp(max=bins - 1)
    return float(confidence.new_zeros(bins).index_add(0, place, confidence - right).abs().sum() / len(gaps))


def gap_correlation(first: Tensor, second: Tensor) -> float:
    """Pearson's, over both orders of every comparison, so that both means are 0."""
    return float(functional.cosine_similarity(first.double(), second.double(), dim=0))
