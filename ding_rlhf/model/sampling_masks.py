"""Sampling masks: which tokens the sampler could have drawn at each position.

Top-p, top-k and a minimum length draw a token from a part of the vocabulary, and a repetition penalty changes its
logits. The policy gradient is right only under that same distribution. So the sampler records the part that it drew
from, and the learner normalises its own logits over that part (as in DeepSeek-V3.2's "keep sampling mask").
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ding_rlhf.model.pairs import Pair

# One position's mask, as bytes. The first byte says which of three forms follows, and the shortest is used, so that a
# mask never takes more than a bit for each token of the vocabulary. Empty bytes allow every token.
_ALLOWED_IDS, _BANNED_IDS, _BITS = b"a", b"b", b"c"
_BITS_PER_ID = 32


def encode_masks(allowed: Tensor) -> list[bytes]:
    """Turn a boolean [positions, vocabulary] tensor into one mask for each position."""
    vocab, counts = allowed.shape[1], allowed.sum(1)
    lists_banned = counts > vocab // 2
    listed_counts = torch.where(lists_banned, vocab - counts, counts)
    is_list = listed_counts * _BITS_PER_ID <= vocab
    # The ids are found on the device, so that only they have to cross to the host.
    listed = (allowed ^ lists_banned[:, None]) & is_list[:, None]
    ids = listed.nonzero()[:, 1].int().cpu().numpy()
    id_lists = np.split(ids, (listed_counts * is_list).cumsum(0).tolist())
    bit_rows = iter(np.packbits(allowed[~is_list].cpu().numpy(), axis=1))
    masks = []
    for row, (as_list, banned) in enumerate(zip(is_list.tolist(), lists_banned.tolist(), strict=True)):
        if not as_list:
            masks.append(_BITS + next(bit_rows).tobytes())
        elif not banned:
            masks.append(_ALLOWED_IDS + id_lists[row].tobytes())
        elif len(id_lists[row]):
            masks.append(_BANNED_IDS + id_lists[row].tobytes())
        else:
            masks.append(b"")
    return masks


def decode_masks(masks: Sequence[bytes], vocab: int, device: torch.device) -> Tensor:
    """Return the boolean [positions, vocabulary] tensor that `encode_masks` was given."""
    starts_allowed = torch.tensor([mask[:1] in (b"", _BANNED_IDS) for mask in masks], device=device)
    allowed = starts_allowed[:, None].repeat(1, vocab)
    flipped = [np.empty(0, np.int64)]
    for row, mask in enumerate(masks):
        if mask[:1] == _BITS:
            bits = np.unpackbits(np.frombuffer(mask, np.uint8, offset=1), count=vocab)
            allowed[row] = torch.from_numpy(bits).to(device, torch.bool)
        elif mask:
            flipped.append(np.frombuffer(mask, np.int32, offset=1).astype(np.int64) + row * vocab)
    indices = torch.from_numpy(np.concatenate(flipped)).to(device)
    allowed.view(-1)[indices] = ~allowed.view(-1)[indices]
    return allowed


def repetition_factors(logits: Tensor, penalty: float) -> Tensor:
    """Return what a repetition penalty multiplies each logit of a repeated id by (Keskar et al. 2019)."""
    return torch.where(logits < 0, penalty, 1 / penalty)


class SamplingMasks:
    """Turns the learner's logits into those that the sampler drew each answer token of some pairs from.

    `masks` has, for each pair, one encoded mask per answer token. Tokens are numbered through all the answers in order.
    """

    def __init__(self, pairs: Sequence[Pair], masks: Sequence[Sequence[bytes]], repetition_penalty: float) -> None:
        self._pairs, self._penalty = pairs, repetition_penalty
        self._by_answer = masks
        self._masks = [mask for answer_masks in masks for mask in answer_masks]
        self._starts = [0, *itertools.accumulate(len(pair.answer) for pair in pairs)]

    def select(self, rows: Sequence[int]) -> SamplingMasks:
        """Return the masks of the pairs at these indices."""
        return SamplingMasks([self._pairs[row] for row in rows], [self._by_answer[row] for row in rows], self._penalty)

    def apply(self, logits: Tensor, tokens: slice) -> tuple[Tensor, Tensor | None]:
        """Mask and penalise the logits [tokens, vocabulary] of `tokens`. Also return the penalty's factors, if any."""
        allowed = decode_masks(self._masks[tokens], logits.shape[1], logits.device)
        if self._penalty == 1:
            return logits.masked_fill(~allowed, -torch.inf), None
        is_repeat = self._seen_before(tokens, logits.shape[1], logits.device)
        factors = torch.where(is_repeat, repetition_factors(logits, self._penalty), 1.0)
        return (logits * factors).masked_fill(~allowed, -torch.inf), factors

    def _seen_before(self, tokens: slice, vocab: int, device: torch.device) -> Tensor:
        """Return whether each id occurs in the prompt or earlier in the answer: [tokens, vocabulary]."""
        start, stop, _ = tokens.indices(len(self._masks))
        blocks = []
        while start < stop:
            index = bisect.bisect_right(self._starts, start) - 1
            pair, end = self._pairs[index], min(stop, self._starts[index + 1])
            ids = torch.tensor([*pair.prompt, *pair.answer], device=device)
            positions = torch.arange(len(ids), device=device)
            # A prompt may hold ids that the model reads but never writes. They go to an extra last slot.
            first_positions = torch.full((vocab + 1,), len(ids), device=device)
            first_positions.scatter_reduce_(0, ids.clamp(max=vocab), positions, "amin")
            offset = len(pair.prompt) - self._starts[index]
            blocks.append(first_positions[:vocab] < positions[start + offset : end + offset, None])
            start = end
        return torch.cat(blocks)
