"""Packed attention on PyTorch's variable-length flash kernel. `PackedAttention` is its reference implementation."""

from __future__ import annotations

import inspect
import itertools

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from ding_rlhf.model.kernels.attention import AttentionOptions
from ding_rlhf.model.kernels.packing import PackedBatch

_SUPPORTS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters


class FlashAttention:
    """The `AttentionFn` of a packed batch, for bf16 on a GPU.

    To the kernel, an answer is a sequence whose keys start with a copy of its prompt's, and it aligns the last query
    with the last key. Attending to prompt and answer separately would avoid the copy, but joining the two results
    needs the gradient of the log-sum-exp, which the kernel does not give.
    """

    def __init__(self, batch: PackedBatch, device: torch.device) -> None:
        # Keep the last block of each sequence: it lists all the keys, and its last range is all the queries.
        sequences = list({block.keys[-1].start: block for block in batch.blocks}.values())
        queries, keys = [len(block.keys[-1]) for block in sequences], [block.key_count for block in sequences]
        self._max_lengths = max(queries), max(keys)
        self._cu_seqlens = [
            torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
            for lengths in (queries, keys)
        ]
        indices = np.concatenate([np.arange(span.start, span.stop) for block in sequences for span in block.keys])
        self._key_indices = None if queries == keys else torch.from_numpy(indices).to(device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.softcap:
            raise NotImplementedError("the kernel cannot cap its scores")
        if self._key_indices is not None:
            key, value = (part.index_select(0, self._key_indices) for part in (key, value))
        gqa = {"enable_gqa": True} if _SUPPORTS_GQA else {}
        if not _SUPPORTS_GQA and key.shape[1] != query.shape[1]:
            key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        window = (options.window - 1 if options.window else -1, 0)  # keys to the left and to the right; -1 is all
        inputs = query.contiguous(), key.contiguous(), value.contiguous(), *self._cu_seqlens, *self._max_lengths
        return varlen_attn(*inputs, scale=options.scale, window_size=window, **gqa)  # type: ignore
