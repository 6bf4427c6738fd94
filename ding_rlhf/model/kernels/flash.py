"""Attention within a packed row by PyTorch's variable-length flash kernel. `PackedAttention` is its plain twin."""

from __future__ import annotations

import inspect
import itertools

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from ding_rlhf.model.kernels.attention import Scoring
from ding_rlhf.model.kernels.packing import PackedRow

_SHARES_KEY_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters


class VarlenAttention:
    """An answer is a sequence whose keys start with a copy of its prompt's. The kernel aligns their ends.

    Attending to prompt and answer apart would spare the copy, but the kernel gives its log-sum-exp no gradient.
    """

    def __init__(self, row: PackedRow, device: torch.device) -> None:
        # The last block of a sequence has all its keys, and those of its own are its queries.
        sequences = list({block.keys[-1].start: block for block in row.blocks}.values())
        queries, keys = [len(block.keys[-1]) for block in sequences], [block.key_count for block in sequences]
        self._longest = max(queries), max(keys)
        self._starts = [
            torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32, device=device)
            for sizes in (queries, keys)
        ]
        places = np.concatenate([np.arange(span.start, span.stop) for block in sequences for span in block.keys])
        self._key_places = None if queries == keys else torch.from_numpy(places).to(device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if scoring.softcap:
            raise NotImplementedError("the kernel cannot cap its scores")
        if self._key_places is not None:
            key, value = (part.index_select(0, self._key_places) for part in (key, value))
        options = {"enable_gqa": True} if _SHARES_KEY_HEADS else {}
        if not _SHARES_KEY_HEADS and key.shape[1] != query.shape[1]:
            key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        window = (scoring.window - 1 if scoring.window else -1, 0)
        parts = (part.contiguous() for part in (query, key, value))
        return varlen_attn(*parts, *self._starts, *self._longest, scale=scoring.scale, window_size=window, **options)  # type: ignore
