"""Figures of a batch that the diagnosis reads. Each function gives its metric, or nothing where it is undefined."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ding_rlhf.rl_utils import group_centred

PHRASE, REACH = 4, 128  # tokens. Without a reach, repetition would grow with length in any text
FEWEST_THAT_VARY = 5  # answers; with fewer, a correlation near 1 comes by chance
_MULTIPLIER = 0x1E3779B97F4A7C15


def repetition(ids: Tensor, mask: Tensor) -> dict[str, float]:
    """The share of the model's phrases that came shortly before in the same turn. Both are [answers, tokens].

    Turns are taken apart, because each tool call repeats the form of the last.
    """
    turns = (mask & ~functional.pad(mask, (1, 0))[:, :-1])[mask].cumsum(0)  # [own tokens], as are the rest
    ids, count = ids[mask], max(len(turns) - PHRASE + 1, 0)
    hashes = turns[:count]
    for offset in range(PHRASE):
        hashes = hashes * _MULTIPLIER + ids[offset : offset + count]  # int64 wraps round
    hashes, places = hashes[turns[:count] == turns[PHRASE - 1 :]].sort(stable=True)
    if not len(hashes):
        return {}
    return {"answers/repetition": int(((hashes.diff() == 0) & (places.diff() <= REACH)).sum()) / len(hashes)}


def flat_groups(scores: Tensor, groups: Tensor) -> dict[str, float]:
    """Of the prompts with several answers, the share whose answers all got one score. Both are [answers]."""
    if not (compared := int((groups.unique(return_counts=True)[1] > 1).sum())):
        return {}
    return {"reward/flat_groups": 1 - len(groups[group_centred(scores, groups) != 0].unique()) / compared}


def length_correlation(scores: Tensor, lengths: Tensor, groups: Tensor) -> dict[str, float]:
    """Pearson's, among the answers to each prompt if it has several: hard prompts make answers long and wrong."""
    if len(groups.unique()) == len(groups):
        groups = torch.zeros_like(groups)
    scores, lengths = (group_centred(values.double(), groups) for values in (scores, lengths))
    if min(int(scores.count_nonzero()), int(lengths.count_nonzero())) < FEWEST_THAT_VARY:
        return {}
    return {"reward/length_correlation": float(scores @ lengths / (scores.norm() * lengths.norm()))}
