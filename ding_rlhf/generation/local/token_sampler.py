"""From logits to tokens, by the Gumbel-max trick in two levels: a block of the vocabulary, and then a token in it.

Two levels need noise for a few hundred candidates, not for the whole vocabulary. The noise is a hash of the sequence's
key and the token's position, so an answer does not depend on its batch or its rank.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ding_rlhf.generation.protocol import SamplingParams
from ding_rlhf.generation.sequence import SequenceState
from ding_rlhf.model.sampling_masks import encode_masks, repetition_factors

BLOCK = 256
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64  # SplitMix64's increment, as an int64


class SampledTokens(NamedTuple):
    """The next token of each sequence, still on the device. The last two fields are set only if masks are needed."""

    tokens: Tensor  # [sequences]
    log_probs: Tensor  # [sequences], under the full softmax
    masked_log_probs: Tensor | None = None  # [sequences], under the distribution that the tokens were drawn from
    sampling_masks: list[bytes] | None = None


def _splitmix64(x: Tensor) -> Tensor:
    """SplitMix64's finaliser (Steele et al. 2014). int64 wraps as uint64 does; the masks make the shifts logical."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * factor
    return x ^ ((x >> 31) & (2**33 - 1))


def gumbel_noise(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """Return standard Gumbel noise, [rows, count], in which a row depends only on its key and its position."""
    streams = _splitmix64(_splitmix64(keys) + positions * _GOLDEN_GAMMA)
    bits = _splitmix64(streams[:, None] + torch.arange(1, count + 1, device=keys.device) * _GOLDEN_GAMMA)
    uniform = ((bits & (2**52 - 1)).double() + 0.5) / 2**52
    return -(-uniform.log()).log().float()


def _block_logsumexp(logits: Tensor) -> Tensor:
    """Return the log-sum-exp of each block of the vocabulary. The last block takes the remainder, and may be empty."""
    top = logits.amax(1, keepdim=True)
    weights = (logits - top).exp_()
    blocks = logits.shape[1] // BLOCK
    sums = weights[:, : blocks * BLOCK].unflatten(1, (blocks, BLOCK)).sum(2)
    return torch.cat([sums, weights[:, blocks * BLOCK :].sum(1, keepdim=True)], dim=1).log_() + top


def _apply_top_k_top_p(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """Keep the top k, and then the smallest set of those that holds `top_p`. All ties at the cut-off stay."""
    if 0 < top_k < logits.shape[1]:
        ranked = logits.topk(top_k).values
    elif top_p < 1:
        ranked = logits.sort(descending=True).values
    else:
        return logits
    if top_p < 1:
        probs = ranked.softmax(1)
        ranked = ranked.masked_fill(probs.cumsum(1) - probs >= top_p, torch.inf)
    return logits.masked_fill(logits < ranked.amin(1, keepdim=True), -torch.inf)


class TokenSampler:
    """Samples the next token of each sequence, step after step. Only sampling masks make it wait for the device."""

    def __init__(self, sequences: Sequence[SequenceState], params: SamplingParams, device: torch.device) -> None:
        self._params = params
        self._keys = torch.tensor([sequence.key for sequence in sequences], device=device)
        self._positions = torch.tensor([sequence.length for sequence in sequences], device=device)
        self._seen_ids: Tensor | None = None  # [sequences, most], padded with repeats
        if params.repetition_penalty != 1:
            seen = [list({*sequence.context, *sequence.ids}) for sequence in sequences]
            most = max(map(len, seen))
            self._seen_ids = torch.tensor([row + row[:1] * (most - len(row)) for row in seen], device=device)
        stop = sequences[0].stop
        # For how many more steps some sequence is too short to stop.
        self._early_steps = stop.min_tokens - min(len(each.ids) for each in sequences) if stop.stop_ids else 0
        if self._early_steps > 0:
            self._stop_ids = torch.tensor(sorted(stop.stop_ids), device=device)
            self._may_stop_at = torch.tensor([s.history_length + stop.min_tokens for s in sequences], device=device)

    def __call__(self, logits: Tensor) -> SampledTokens:
        """Sample from fp32 logits of shape [sequences, vocabulary]."""
        params = self._params
        if params.temperature not in (0, 1):
            logits = logits / params.temperature
        blocks = _block_logsumexp(logits)
        filtered = self._ban_early_stops(self._apply_repetition_penalty(logits))
        filtered = _apply_top_k_top_p(filtered, params.top_k, params.top_p)
        if params.temperature == 0:
            tokens = filtered.argmax(1)
        else:
            filtered_blocks = blocks if filtered is logits else _block_logsumexp(filtered)
            tokens = self._draw(filtered, filtered_blocks)
        self._positions = self._positions + 1
        if self._seen_ids is not None:
            self._seen_ids = torch.cat([self._seen_ids, tokens[:, None]], dim=1)
        log_probs = logits.gather(1, tokens[:, None])[:, 0] - blocks.logsumexp(1)
        if not params.needs_masks:
            return SampledTokens(tokens, log_probs)
        masked_log_probs = filtered.gather(1, tokens[:, None])[:, 0] - filtered_blocks.logsumexp(1)
        return SampledTokens(tokens, log_probs, masked_log_probs, encode_masks(filtered > -torch.inf))

    def _apply_repetition_penalty(self, logits: Tensor) -> Tensor:
        if self._seen_ids is None:
            return logits
        # A prompt may hold ids that the model can read but not write. Repeat another id in their place.
        ids = self._seen_ids.where(self._seen_ids < logits.shape[1], self._seen_ids.amin(1, keepdim=True))
        seen = logits.gather(1, ids)
        return logits.scatter(1, ids, seen * repetition_factors(seen, self._params.repetition_penalty))

    def _ban_early_stops(self, logits: Tensor) -> Tensor:
        """Mask the stop tokens of the sequences that are shorter than `min_new_tokens`."""
        if self._early_steps <= 0:
            return logits
        self._early_steps -= 1
        is_early = (self._positions < self._may_stop_at)[:, None]
        stops = logits.index_select(1, self._stop_ids).masked_fill_(is_early, -torch.inf)
        return logits.index_copy(1, self._stop_ids, stops)

    def _draw(self, logits: Tensor, blocks: Tensor) -> Tensor:
        """Draw a block by its log-sum-exp in `blocks`, and then a token within it."""
        noise, vocab = gumbel_noise(self._keys, self._positions, BLOCK + blocks.shape[1]), logits.shape[1]
        first = (blocks + noise[:, BLOCK:]).argmax(1) * BLOCK
        candidates = first[:, None] + torch.arange(BLOCK, device=logits.device)
        inside = logits.gather(1, candidates.clamp(max=vocab - 1)).masked_fill_(candidates >= vocab, -torch.inf)
        return (first + (inside + noise[:, :BLOCK]).argmax(1)).clamp_(max=vocab - 1)


def append_tokens(sequences: Sequence[SequenceState], steps: Sequence[SampledTokens]) -> None:
    """Read the tokens of some steps back from the device, all at once, and append them to the sequences."""
    tokens = torch.stack([step.tokens for step in steps]).tolist()
    log_probs = torch.stack([step.log_probs for step in steps]).tolist()
    for step, step_tokens, step_log_probs in zip(steps, tokens, log_probs, strict=True):
        if step.sampling_masks is not None and step.masked_log_probs is not None:
            masked_log_probs = step.masked_log_probs.tolist()
            for sequence, mask, log_prob in zip(sequences, step.sampling_masks, masked_log_probs, strict=True):
                if sequence.is_active:
                    sequence.sampling_masks.append(mask)
                    sequence.masked_log_probs.append(log_prob)
        for sequence, token, log_prob in zip(sequences, step_tokens, step_log_probs, strict=True):
            sequence.append(token, log_prob)


def sample_once(sequences: Sequence[SequenceState], logits: Tensor, params: SamplingParams) -> None:
    """Append one token to each sequence, from fp32 logits of shape [sequences, vocabulary]."""
    append_tokens(sequences, [TokenSampler(sequences, params, logits.device)(logits)])
