"""From logits to tokens, by Gumbel-max in two levels: a block of the vocabulary, then a token in it.

The noise is a hash of the answer's key and the token's position, so an answer does not depend on its batch or rank.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ding_rlhf.generation.protocol import SamplingParams
from ding_rlhf.generation.sequence import Choices, SequenceState
from ding_rlhf.model.sampling_masks import encode_masks, repetition_factors

BLOCK = 256
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's finaliser (Steele et al. 2014). int64 wraps as uint64 does; the masks make the shifts logical."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * factor
    return x ^ ((x >> 31) & (2**33 - 1))


def gumbel_noise(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """[rows] twice, to [rows, count]."""
    streams = _mix(_mix(keys) + positions * _GOLDEN)
    bits = _mix(streams[:, None] + torch.arange(1, count + 1, device=keys.device) * _GOLDEN)
    uniform = ((bits & (2**52 - 1)).double() + 0.5) / 2**52
    return -(-uniform.log()).log().float()


def _block_masses(logits: Tensor) -> Tensor:
    """The log-sum-exp of each block. The last block takes the remainder, and may be empty."""
    top = logits.amax(1, keepdim=True)
    weights = (logits - top).exp_()
    blocks = logits.shape[1] // BLOCK
    sums = weights[:, : blocks * BLOCK].unflatten(1, (blocks, BLOCK)).sum(2)
    return torch.cat([sums, weights[:, blocks * BLOCK :].sum(1, keepdim=True)], dim=1).log_() + top


def truncate(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """Top-k, then the smallest set of what is left that holds `top_p` of it. Ties at the edge all stay."""
    if 0 < top_k < logits.shape[1]:
        ranked = logits.topk(top_k).values
    elif top_p < 1:
        ranked = logits.sort(descending=True).values
    else:
        return logits
    probs = ranked.softmax(1)
    edge = ranked.masked_fill(probs.cumsum(1) - probs >= top_p, torch.inf) if top_p < 1 else ranked
    return logits.masked_fill(logits < edge.amin(1, keepdim=True), -torch.inf)


class TokenSampler:
    """Chooses the next token of each draft, call after call. Only sampling masks are read back from the device."""

    def __init__(self, drafts: Sequence[SequenceState], params: SamplingParams, device: torch.device) -> None:
        self._params = params
        self._keys = torch.tensor([draft.key for draft in drafts], device=device)
        self._positions = torch.tensor([draft.offset + len(draft.ids) for draft in drafts], device=device)
        self._history: Tensor | None = None
        if params.repetition_penalty != 1:
            seen = [list({*draft.prompt, *draft.ids}) for draft in drafts]
            most = max(map(len, seen))
            self._history = torch.tensor([row + row[:1] * (most - len(row)) for row in seen], device=device)
        rules = drafts[0].rules
        self._early_calls = rules.least - min(len(draft.ids) for draft in drafts) if rules.ids else 0
        if self._early_calls > 0:
            self._stop_ids = torch.tensor(sorted(rules.ids), device=device)
            self._may_stop_at = torch.tensor([draft.offset + rules.least for draft in drafts], device=device)

    def __call__(self, logits: Tensor) -> Choices:
        """Choose from fp32 logits of [drafts, vocabulary]."""
        params = self._params
        if params.temperature not in (0, 1):
            logits = logits / params.temperature
        masses = _block_masses(logits)
        shaped = truncate(self._without_early_stops(self._penalised(logits)), params.top_k, params.top_p)
        if params.temperature == 0:
            tokens = shaped.argmax(1)
        else:
            shaped_masses = masses if shaped is logits else _block_masses(shaped)
            tokens = self._draw(shaped, shaped_masses)
        self._positions = self._positions + 1
        if self._history is not None:
            self._history = torch.cat([self._history, tokens[:, None]], dim=1)
        log_probs = logits.gather(1, tokens[:, None])[:, 0] - masses.logsumexp(1)
        if not params.needs_masks:
            return Choices(tokens, log_probs)
        masked_log_probs = shaped.gather(1, tokens[:, None])[:, 0] - shaped_masses.logsumexp(1)
        return Choices(tokens, log_probs, masked_log_probs, encode_masks(shaped > -torch.inf))

    def _penalised(self, logits: Tensor) -> Tensor:
        """With the repetition penalty on every token of the prompt and of the answer so far."""
        if self._history is None:
            return logits
        history = self._history.where(self._history < logits.shape[1], self._history.amin(1, keepdim=True))
        seen = logits.gather(1, history)
        return logits.scatter(1, history, seen * repetition_factors(seen, self._params.repetition_penalty))

    def _without_early_stops(self, logits: Tensor) -> Tensor:
        if self._early_calls <= 0:
            return logits
        self._early_calls -= 1
        is_early = (self._positions < self._may_stop_at)[:, None]
        stops = logits.index_select(1, self._stop_ids).masked_fill_(is_early, -torch.inf)
        return logits.index_copy(1, self._stop_ids, stops)

    def _draw(self, logits: Tensor, masses: Tensor) -> Tensor:
        noise, vocab = gumbel_noise(self._keys, self._positions, BLOCK + masses.shape[1]), logits.shape[1]
        first = (masses + noise[:, BLOCK:]).argmax(1) * BLOCK
        candidates = first[:, None] + torch.arange(BLOCK, device=logits.device)
        inside = logits.gather(1, candidates.clamp(max=vocab - 1)).masked_fill_(candidates >= vocab, -torch.inf)
        return (first + (inside + noise[:, :BLOCK]).argmax(1)).clamp_(max=vocab - 1)
