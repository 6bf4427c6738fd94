"""Keys and values for decoding. A group of answers holds one slot: its prompt's once, and a seat for each answer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ding_rlhf.distributed.hardware import cache_bytes, cache_dtype
from ding_rlhf.model.backbone import attention_calls
from ding_rlhf.model.kernels.attention import Attend, Scoring, bias_of, masked_attention
from ding_rlhf.model.kernels.packing import PackedRow


class Layer(NamedTuple):
    prompt_keys: Tensor  # [slots, key heads, prompt tokens, width]
    prompt_values: Tensor
    answer_keys: Tensor  # [slots, key heads, seats, answer tokens, width]
    answer_values: Tensor

    def store(self, slots: Tensor, seats: Tensor, places: Tensor, key: Tensor, value: Tensor) -> None:
        for store, fresh in ((self.answer_keys, key), (self.answer_values, value)):
            store[slots, :, seats, places] = fresh.to(store.dtype)


class Capacity(NamedTuple):
    slots: int = 0
    seats: int = 0  # in a slot
    prompt: int = 0  # tokens in a slot
    answer: int = 0  # tokens in a seat


class Stretch(NamedTuple):
    """Some tokens that go into one seat."""

    slot: int
    seat: int
    prompt: int  # the length of the slot's
    start: int  # tokens that the seat holds already
    ids: Sequence[int]


class CacheShape:
    """What a model's layers store for a token."""

    def __init__(self, body: Any) -> None:
        self.layers = [(call.key_heads, call.key_width, call.value_width) for call in attention_calls(body)]

    def tokens_that_fit(self, device: torch.device, dtype: torch.dtype) -> int:
        numbers = sum(heads * (key + value) for heads, key, value in self.layers)
        return cache_bytes(device) // (numbers * cache_dtype(device, dtype).itemsize)


def unseen_keys(prompts: Tensor, places: Tensor, prompt_reach: int, answer_reach: int, window: int | None) -> Tensor:
    """[..., prompt keys + answer keys], for queries at `places` [..., 1] in answers to prompts of those lengths."""
    in_prompt, in_answer = (torch.arange(reach, device=places.device) for reach in (prompt_reach, answer_reach))
    ages = torch.cat([prompts + places - in_prompt, places - in_answer], dim=-1)
    unseen = ages < 0
    unseen[..., :prompt_reach] = in_prompt >= prompts
    return unseen | (ages >= window) if window else unseen


class SharedCache:
    def __init__(self, shape: CacheShape, device: torch.device, dtype: torch.dtype) -> None:
        self._shape, self._device, self._dtype = shape, device, cache_dtype(device, dtype)
        self.capacity = Capacity()
        self.layers = [self._new_layer(*sizes) for sizes in shape.layers]

    def _new_layer(self, heads: int, *widths: int) -> Layer:
        slots, seats, prompt, answer = self.capacity
        sizes = [(slots, heads, *tokens, width) for tokens in ((prompt,), (seats, answer)) for width in widths]
        # Not empty: a masked NaN would still spread through the product.
        return Layer(*(torch.zeros(size, device=self._device, dtype=self._dtype) for size in sizes))

    def resize(self, capacity: Capacity) -> None:
        """Keeps all that still fits. It goes a layer at a time, so there are never two whole caches."""
        self.capacity = capacity
        for number, sizes in enumerate(self._shape.layers):
            fresh = self._new_layer(*sizes)
            for new, old in zip(fresh, self.layers[number], strict=True):
                common = tuple(slice(min(both)) for both in zip(new.shape, old.shape, strict=True))
                new[common] = old[common]
            self.layers[number] = fresh

    def move(self, source: int, target: int, prompt: int, answer: int) -> None:
        """Copy the used part of a slot, so that the slots in use stay at the front."""
        for layer in self.layers:
            for part, used in zip(layer, (prompt, prompt, answer, answer), strict=True):
                part[target, ..., :used, :] = part[source, ..., :used, :]

    def prefill(self, row: PackedRow, first_slot: int, attention: Attend) -> Attend:
        """`attention` over a row of prompts, which also stores each in the next slot."""
        spots = [(first_slot + n, i, place) for n, prompt in enumerate(row.prompts) for i, place in enumerate(prompt)]
        slots, positions, places = torch.tensor(spots, device=self._device).T
        layers = iter(self.layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            layer = next(layers)
            for store, fresh in ((layer.prompt_keys, key), (layer.prompt_values, value)):
                store[slots, :, positions] = fresh[places].to(store.dtype)
            return attention(query, key, value, scoring)

        return attend

    def extend(self, stretches: Sequence[Stretch]) -> tuple[Tensor, Attend]:
        """The positions of the stretches' tokens in one row, and the attention that stores them as they run."""
        slots, seats, prompts, starts = torch.tensor([each[:4] for each in stretches], device=self._device).T
        spots = [(n, i) for n, stretch in enumerate(stretches) for i in range(len(stretch.ids))]
        rows, columns = torch.tensor(spots, device=self._device).T
        longest, prompt = max(len(s.ids) for s in stretches), max(s.prompt for s in stretches)
        answer, layers = max(s.start + len(s.ids) for s in stretches), iter(self.layers)
        places = starts[rows] + columns
        # A padding query repeats its stretch's first, so that it has a key to see.
        padded_places = starts[:, None].repeat(1, longest).index_put_((rows, columns), places)
        where = slots[rows], seats[rows], places

        @functools.cache
        def bias(window: int | None) -> Tensor:
            unseen = unseen_keys(prompts[:, None, None], padded_places[..., None], prompt, answer, window)
            return bias_of(unseen, self._dtype)

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            layer = next(layers)
            layer.store(*where, key, value)
            keys, values = (
                torch.cat([shared[slots, :, :prompt], own[slots, :, seats, :answer]], dim=2)
                for shared, own in zip(layer[:2], layer[2:], strict=True)
            )
            padded = keys.new_zeros(len(stretches), longest, *query.shape[1:])
            padded[rows, columns] = query.to(keys.dtype)
            output = masked_attention(padded.transpose(1, 2), keys, values, bias(scoring.window), scoring)
            return output[rows, :, columns].to(query.dtype)

        return prompts[rows] + places, attend
