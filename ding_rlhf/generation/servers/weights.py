"""One version of the weights, and how to tell from a server's numbers whether it serves that one.

A signature is the log-prob of the likeliest token after each probe. It is continuous in the weights, even where the
likeliest token changes.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

Signature = tuple[float, ...]
LABEL_PREFIX = "ding-rlhf-"
_ROUNDING = 1e-5  # two fp32 runs of one model stay closer than this
_NEARER, _MOST = 4, 0.75
_VISIBLE_SHARE = 0.01  # when so many weights change in bf16, no server's signature stays the same to the last bit


@dataclass(frozen=True)
class Weights:
    path: Path  # as the servers see it; its name is unique
    signature: Signature  # the learner's
    earlier: tuple[Signature, ...] = ()  # the learner's at the start, and at the version before
    sample: tuple[int, ...] = ()  # of the weights' bits in bf16

    @property
    def label(self) -> str:
        return self.path.stem


def distance(first: Signature, second: Signature) -> float:
    return statistics.fmean(abs(one - other) for one, other in zip(first, second, strict=True))


def resembles_other(found: Signature, right: Signature, others: Sequence[Signature]) -> bool:
    """Whether most probes are each far nearer to one of `others`. Noise alone does that once in some millions."""

    def nearer(other: Signature) -> int:
        return sum(_NEARER * abs(f - o) < abs(f - r) for f, r, o in zip(found, right, other, strict=True))

    return distance(found, right) > _ROUNDING and any(nearer(other) >= _MOST * len(found) for other in others)


def must_differ(old: Weights, new: Weights) -> bool:
    """Whether the change between them has to show in a server's signature, however coarsely that server rounds."""
    changed = sum(one != other for one, other in zip(old.sample, new.sample, strict=False))
    return changed > _VISIBLE_SHARE * len(new.sample) and distance(old.signature, new.signature) > _ROUNDING
