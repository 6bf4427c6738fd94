"""Attention within a packed row: an answer sees its prompt and itself."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from ding_rlhf.distributed.hardware import prefers_plain_attention
from ding_rlhf.model.kernels.packing import Block, PackedRow

_CALL_COST = 4096  # one more bucket costs about as much as this many padded query-key scores


class PackedAttention:
    """Gathers blocks of like size into padded buckets. The same layout serves every layer."""

    def __init__(self, row: PackedRow, device: torch.device) -> None:
        positions = torch.tensor(row.positions, device=device)
        self._buckets = [_Bucket(blocks, positions) for blocks in _like_sized(row.blocks)]
        self._query_places = torch.cat([bucket.queries.flatten() for bucket in self._buckets])
        self._key_places = torch.cat([bucket.keys.flatten() for bucket in self._buckets])
        real = np.concatenate([bucket.real_queries for bucket in self._buckets])
        slots = torch.from_numpy(np.flatnonzero(real)).to(device)
        self._slot_of_place = torch.empty_like(slots).scatter_(0, self._query_places[slots], slots)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        queries = query.index_select(0, self._query_places).split([b.queries.numel() for b in self._buckets])
        keys, values = (
            part.index_select(0, self._key_places).split([b.keys.numel() for b in self._buckets])
            for part in (key, value)
        )
        outputs = [b.attend(q, k, v, scoring) for b, q, k, v in zip(self._buckets, queries, keys, values, strict=True)]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, self._slot_of_place)


def _like_sized(blocks: Sequence[Block]) -> list[list[Block]]:
    buckets: list[list[Block]] = []
    queries = keys = needed = 0
    for block in sorted(blocks, key=lambda b: (-(len(b.queries) // 16), -b.key_count)):
        queries, keys = max(queries, len(block.queries)), max(keys, block.key_count)
        needed += len(block.queries) * block.key_count
        if not buckets or (len(buckets[-1]) + 1) * queries * keys > 1.25 * needed + _CALL_COST:
            buckets.append([])
            queries, keys = len(block.queries), block.key_count
            needed = queries * keys
        buckets[-1].append(block)
    return buckets


def _padded(rows: Iterable[Iterable[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The rows filled with their own last place, and where they are real."""
    arrays = [np.fromiter(row, np.int64) for row in rows]
    lengths = np.array([len(array) for array in arrays])[:, None]
    columns = np.arange(lengths.max())
    return np.stack([array.take(columns, mode="clip") for array in arrays]), columns < lengths


class _Bucket:
    def __init__(self, blocks: Sequence[Block], positions: Tensor) -> None:
        queries, real_queries = _padded(block.queries for block in blocks)
        keys, real_keys = _padded(itertools.chain(*block.keys) for block in blocks)
        self.real_queries = real_queries.ravel()
        self.queries, self.keys = (torch.from_numpy(places).to(positions.device) for places in (queries, keys))
        self._real_keys = torch.from_numpy(real_keys).to(positions.device)
        self._positions = positions
        self._biases: dict[tuple[int | None, torch.dtype], Tensor] = {}

    def _bias(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if (window, dtype) not in self._biases:
            query_at, key_at = self._positions[self.queries][:, :, None], self._positions[self.keys][:, None]
            unseen = (key_at > query_at) | ~self._real_keys[:, None]
            if window:
                unseen |= key_at <= query_at - window
            self._biases[window, dtype] = bias_of(unseen, dtype)
        return self._biases[window, dtype]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Flat [blocks * places, heads, width] in and out."""
        query, key, value = (part.unflatten(0, (len(self.keys), -1)).transpose(1, 2) for part in (query, key, value))
        output = masked_attention(query, key, value, self._bias(scoring.window, query.dtype), scoring)
        return output.transpose(1, 2).flatten(0, 1)


def bias_of(unseen: Tensor, dtype: torch.dtype) -> Tensor:
    """[blocks, queries, keys] to [blocks, 1, queries, keys], with 0 where a query may look."""
    return torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)[:, None]


def masked_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scoring: Scoring) -> Tensor:
    """[blocks, heads, places, width] in and out."""
    blocks, heads, queries, width = query.shape
    key_heads, keys = key.shape[1:3]
    if scoring.softcap or prefers_plain_attention(query, keys):
        scores = (query * scoring.scale).reshape(blocks, key_heads, -1, width) @ key.transpose(2, 3)
        weights = (scoring.capped(scores).view(blocks, heads, queries, keys) + bias).softmax(-1)
        return (weights.view(blocks, key_heads, -1, keys) @ value).view(blocks, heads, queries, -1)
    if key_heads != heads and not query.is_cpu:  # a GPU's kernel that takes a mask wants a key head for each head
        key, value = (part.repeat_interleave(heads // key_heads, dim=1) for part in (key, value))
    return functional.scaled_dot_product_attention(
        query, key, value, bias, scale=scoring.scale, enable_gqa=key.shape[1] != heads
    )


_NAME = "ding_rlhf"  # no mask function has this name, so transformers builds no mask


class Scoring(NamedTuple):
    """How one layer scores a query against a key."""

    scale: float
    window: int | None
    softcap: float | None

    def capped(self, scores: Tensor) -> Tensor:
        return (scores / self.softcap).tanh() * self.softcap if self.softcap else scores


# Queries [tokens, heads, width] and keys and values [tokens, key heads, width] give [tokens, heads, value width].
Attend = Callable[[Tensor, Tensor, Tensor, "Scoring"], Tensor]
_active: ContextVar[Attend] = ContextVar("attend")


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or any(options.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("its attention has a mask, bias or sinks of its own")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    scoring = Scoring(scale, options.get("sliding_window") or None, options.get("softcap"))
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    return _active.get()(query, key, value, scoring)[None], None


AttentionInterface.register(_NAME, _attention)


@contextmanager
def attending(model: Any, attend: Attend) -> Iterator[None]:
    """Inside, `model` takes one row of tokens, and `attend` decides which of them see each other."""
    config = model.config.get_text_config()
    stock, token = config._attn_implementation, _active.set(attend)
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = stock
        _active.reset(token)
