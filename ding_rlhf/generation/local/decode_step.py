"""One decode step for many sequences: eagerly on just the active ones, or in fixed shapes that a CUDA graph replays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ding_rlhf.distributed.hardware import capture_graph
from ding_rlhf.generation.local.kv_cache import KVCache, LayerCache, hidden_keys
from ding_rlhf.model.backbone import forward_packed
from ding_rlhf.model.kernels.attention import AttentionOptions

# A smaller graph is hardly faster, and each new shape costs a capture.
_MIN_GRAPH_KEYS, _MIN_GRAPH_ROWS = 256, 128

# Maps each sequence's last token, [rows], to its hidden state, [rows, hidden size]. Each call advances the sequences
# by one token, and none waits for the device.
DecodeStep = Callable[[Tensor], Tensor]


class DecodeBatch(NamedTuple):
    """The running groups at the start of a few decode steps, as the host knows them."""

    prompt_lengths: list[int]  # [groups]
    cached_lengths: list[list[int]]  # [groups, sequences]: how many of its own tokens each sequence has in the cache
    rows: list[int]  # the sequences to decode, as indices into the flattened [groups, sequences]
    answer_keys: int  # the longest that the cached length of any of those will be after the steps


@dataclass(frozen=True)
class _DecodeForward:
    """The model's forward for one new token of each of `rows`. The tensors are `DecodeBatch`'s, on the device.

    It reads them each time that it runs, so they can be updated in place between the replays of a graph.
    """

    layers: list[LayerCache]
    prompt_lengths: Tensor
    cached_lengths: Tensor
    rows: Tensor
    prompt_keys: int  # how many positions of the cache are read
    answer_keys: int

    def __call__(self, backbone: PreTrainedModel, tokens: Tensor) -> Tensor:
        groups, sequences = self.rows // self.cached_lengths.shape[1], self.rows % self.cached_lengths.shape[1]
        offsets, layers = self.cached_lengths[groups, sequences], iter(self.layers)
        masks: dict[int | None, Tensor] = {}  # by sliding window

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            layer = next(layers)
            layer.store(groups, sequences, offsets, key, value)
            if options.window not in masks:
                lengths = self.prompt_lengths[:, None, None, None, None], self.cached_lengths[:, None, :, None, None]
                masks[options.window] = hidden_keys(*lengths, self.prompt_keys, self.answer_keys, options.window)
            return self._attend(query, layer, options, masks[options.window])

        return forward_packed(backbone, tokens, self.prompt_lengths[groups] + offsets, attend)

    def _attend(self, query: Tensor, layer: LayerCache, options: AttentionOptions, hidden: Tensor) -> Tensor:
        """Attend from `query`, [rows, heads, head dim], to the cached prompts and answers."""
        groups, sequences = self.cached_lengths.shape
        prompt, answer, dtype = self.prompt_keys, self.answer_keys, query.dtype
        all_rows, kv_heads = len(query) == groups * sequences, layer.prompt_keys.shape[1]
        query = query.to(layer.prompt_keys.dtype) * options.scale
        if not all_rows:
            query = query.new_zeros(groups * sequences, *query.shape[1:]).index_copy_(0, self.rows, query)
        # [groups, KV heads, sequences, heads for each KV head, head dim]
        query = query.reshape(groups, sequences, kv_heads, -1, query.shape[-1]).transpose(1, 2).contiguous()
        split = query.shape[2:4]
        # All of a group's queries meet its prompt in one matmul, so the prompt is read once and never copied.
        prompt_scores = (query.flatten(2, 3) @ layer.prompt_keys[:groups, :, :prompt].mT).unflatten(2, split)
        answer_scores = query @ layer.answer_keys[:groups, :, :, :answer].mT
        scores = options.apply_softcap(torch.cat([prompt_scores, answer_scores], dim=-1))
        weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
        output = weights[..., prompt:] @ layer.answer_values[:groups, :, :, :answer]
        output += (weights[..., :prompt].flatten(2, 3) @ layer.prompt_values[:groups, :, :prompt]).unflatten(2, split)
        output = output.transpose(1, 2).reshape(groups * sequences, -1, output.shape[-1])
        return (output if all_rows else output[self.rows]).to(dtype)


def eager_step(backbone: PreTrainedModel, cache: KVCache, batch: DecodeBatch) -> DecodeStep:
    """Return a step that runs only the sequences being decoded, against only the keys that exist."""
    prompt_lengths, cached_lengths, rows = _to_device(batch, backbone.device)
    prompt_keys = max(batch.prompt_lengths)
    forward = _DecodeForward(cache.layers, prompt_lengths, cached_lengths, rows, prompt_keys, batch.answer_keys)

    def step(tokens: Tensor) -> Tensor:
        states = forward(backbone, tokens)
        cached_lengths.add_(1)
        return states

    return step


class GraphRunner:
    """Decode steps as CUDA graphs, which stay valid until the cache is reallocated.

    Sizes are rounded up to powers of two, so that a few graphs serve a whole batch. A graph runs every sequence of its
    groups. One that is not being decoded writes to its first free position, which its next real token overwrites.
    """

    def __init__(self, backbone: PreTrainedModel, cache: KVCache) -> None:
        self._backbone, self._cache = backbone, cache
        groups, sequences = cache.capacity.groups, cache.capacity.sequences
        # The graphs' inputs, which must keep their addresses.
        self._tokens = torch.zeros(groups * sequences, dtype=torch.int64, device=backbone.device)
        self._prompt_lengths = self._tokens.new_zeros(groups)
        self._cached_lengths = self._tokens.new_zeros(groups, sequences)
        self._graphs: dict[tuple[int, int], Callable[[], Tensor]] = {}

    def prepare(self, batch: DecodeBatch) -> DecodeStep:
        """Copy `batch` into the graphs' inputs, capture a graph if its shape is new, and return the step."""
        capacity, used = self._cache.capacity, len(batch.prompt_lengths)
        prompt_lengths, cached_lengths, rows = _to_device(batch, self._backbone.device)
        self._prompt_lengths.fill_(1)[:used] = prompt_lengths
        self._cached_lengths.zero_()[:used] = cached_lengths
        # An idle sequence must see its own key too: under a sliding window it might see none, and would cache NaN.
        answer_keys = max(batch.answer_keys, max(map(max, batch.cached_lengths)) + 1)
        answer_keys = min(_round_up(answer_keys, _MIN_GRAPH_KEYS), capacity.answer_tokens)
        groups = min(_round_up(used, _MIN_GRAPH_ROWS // capacity.sequences), capacity.groups)
        if (groups, answer_keys) not in self._graphs:
            self._graphs[groups, answer_keys] = self._capture(groups, answer_keys)
        replay, ones = self._graphs[groups, answer_keys], torch.ones_like(rows)

        def step(tokens: Tensor) -> Tensor:
            self._tokens.index_copy_(0, rows, tokens)
            states = replay().index_select(0, rows)
            self._cached_lengths.view(-1).index_add_(0, rows, ones)
            return states

        return step

    def _capture(self, groups: int, answer_keys: int) -> Callable[[], Tensor]:
        backbone, capacity = self._backbone, self._cache.capacity
        tokens = self._tokens[: groups * capacity.sequences]
        lengths = self._prompt_lengths[:groups], self._cached_lengths[:groups]
        all_rows = torch.arange(len(tokens), device=backbone.device)
        forward = _DecodeForward(self._cache.layers, *lengths, all_rows, capacity.prompt_tokens, answer_keys)
        return capture_graph(lambda: forward(backbone, tokens), backbone.device)


def _to_device(batch: DecodeBatch, device: torch.device) -> list[Tensor]:
    return [torch.tensor(part, device=device) for part in (batch.prompt_lengths, batch.cached_lengths, batch.rows)]


def _round_up(number: int, minimum: int) -> int:
    """Round up to a power of two, or to `minimum`."""
    return max(1 << (number - 1).bit_length(), minimum)
