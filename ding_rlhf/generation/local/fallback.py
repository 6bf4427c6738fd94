"""The plain twins of the decode loop, for models whose attention we cannot replace. They choose the same tokens."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ding_rlhf.data.batch import length_mask, pad
from ding_rlhf.generation.local.token_sampler import TokenSampler
from ding_rlhf.generation.protocol import SamplingParams
from ding_rlhf.generation.sequence import SequenceState, add_tokens
from ding_rlhf.model.causal import CausalLM
from ding_rlhf.model.loading import quiet_transformers
from ding_rlhf.model.pairs import Pair

_MOST_ROWS = 64  # these caches hold every answer's prompt, and have no budget


def _batches(groups: Sequence[Sequence[SequenceState]], max_rows: int) -> Iterator[list[SequenceState]]:
    """A batch's answers are equally far along, so that none runs past the context while the others finish."""
    size, by_progress = min(max_rows, _MOST_ROWS), defaultdict(list)
    for draft in sorted((draft for group in groups for draft in group), key=lambda draft: -len(draft.prompt)):
        by_progress[len(draft.ids)].append(draft)
    return (drafts[start : start + size] for drafts in by_progress.values() for start in range(0, len(drafts), size))


def decode_with_generate(
    model: CausalLM, groups: Sequence[Sequence[SequenceState]], params: SamplingParams, max_rows: int
) -> None:
    """`generate` runs the model and keeps its cache, of whatever kind. We choose the tokens and when to stop."""
    saved, model.hf.generation_config = model.hf.generation_config, GenerationConfig()
    try:
        for drafts in _batches(groups, max_rows):
            _generate(model, drafts, params)
    finally:
        model.hf.generation_config = saved


def _generate(model: CausalLM, drafts: list[SequenceState], params: SamplingParams) -> None:
    choose, states = TokenSampler(drafts, params, model.device), [torch.empty(0)]

    def keep_state(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        states[0] = inputs[0][:, -1]

    def force(ids: Tensor, logits: Tensor) -> Tensor:
        # Our own head where it applies: in bf16 it rounds less than the stock one, and as the learner does.
        chosen = choose(model.head.logits(states[0]) if model.chunked else logits[:, : model.vocab_size].float())
        add_tokens(drafts, [chosen])
        return torch.zeros_like(logits).scatter_(1, chosen.tokens[:, None], 1.0)

    def finished(*args: Any, **kwargs: Any) -> Tensor:
        return torch.tensor([draft.finish_reason is not None for draft in drafts], device=model.device)

    texts = [[*draft.prompt, *draft.ids] for draft in drafts]
    ids = pad([text[::-1] for text in texts], torch.int64).flip(1).to(model.device)
    mask = length_mask(torch.tensor([len(text) for text in texts], device=model.device), ids.shape[1]).flip(1)
    watching = (
        model.hf.get_output_embeddings().register_forward_pre_hook(keep_state) if model.chunked else nullcontext()
    )
    with quiet_transformers(), watching:
        model.hf.generate(
            input_ids=ids,
            attention_mask=mask.long(),
            max_new_tokens=params.max_new_tokens - len(drafts[0].ids),
            do_sample=False,
            logits_processor=[force],
            stopping_criteria=[finished],
        )


def decode_without_cache(
    model: CausalLM, groups: Sequence[Sequence[SequenceState]], params: SamplingParams, max_rows: int
) -> None:
    """The stock forward over the whole text for every token: slow, but right for any causal model."""
    for drafts in _batches(groups, max_rows):
        while drafts := [draft for draft in drafts if not draft.finish_reason]:
            pairs = [Pair([*draft.prompt, *draft.ids], [0]) for draft in drafts]
            logits = model.head.logits(model.states(pairs)) if model.chunked else model.stock_outputs(pairs)[0]
            add_tokens(drafts, [TokenSampler(drafts, params, model.device)(logits.float())])
