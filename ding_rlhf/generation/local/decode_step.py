"""One decode step for many answers: on just the rows that need it, or in fixed shapes that a CUDA graph can replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ding_rlhf.distributed.hardware import capture_graph
from ding_rlhf.generation.local.kv_cache import Layer, SharedCache, unseen_keys
from ding_rlhf.model.backbone import run_row
from ding_rlhf.model.kernels.attention import Scoring

_LEAST_REACH, _LEAST_ROWS = 256, 128  # a smaller step is hardly faster, and each shape costs a capture
# The last token of each row, to its [rows, width] state. Each call moves on by a token, and none waits for the device.
Step = Callable[[Tensor], Tensor]


class Seating(NamedTuple):
    """The slots in use, as a few steps begin."""

    prompts: Sequence[int]  # the length of each slot's
    stored: Sequence[Sequence[int]]  # [slots, seats]: tokens in each seat
    rows: Sequence[int]  # the seats to decode, numbered through the slots
    answer_reach: int  # the most tokens that one of those will hold at the end


@dataclass(frozen=True)
class _Attention:
    """For one new token in each of `rows`. It reads its tensors as they are when it runs."""

    layers: list[Layer]
    prompts: Tensor  # [slots]
    stored: Tensor  # [slots, seats]
    rows: Tensor
    prompt_reach: int
    answer_reach: int

    def run(self, body: Any, tokens: Tensor) -> Tensor:
        slots, seats = self.rows // self.stored.shape[1], self.rows % self.stored.shape[1]
        places, layers = self.stored[slots, seats], iter(self.layers)
        masks: dict[int | None, Tensor] = {}

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            layer = next(layers)
            layer.store(slots, seats, places, key, value)
            if scoring.window not in masks:
                where = self.prompts[:, None, None, None, None], self.stored[:, None, :, None, None]
                masks[scoring.window] = unseen_keys(*where, self.prompt_reach, self.answer_reach, scoring.window)
            return self._attend(query, layer, scoring, masks[scoring.window])

        return run_row(body, tokens, self.prompts[slots] + places, attend)

    def _attend(self, query: Tensor, layer: Layer, scoring: Scoring, unseen: Tensor) -> Tensor:
        (slots, seats), prompt, answer, dtype = self.stored.shape, self.prompt_reach, self.answer_reach, query.dtype
        query, is_full = query.to(layer.prompt_keys.dtype) * scoring.scale, len(query) == slots * seats
        if not is_full:
            query = query.new_zeros(slots * seats, *query.shape[1:]).index_copy_(0, self.rows, query)
        key_heads = layer.prompt_keys.shape[1]
        query = query.reshape(slots, seats, key_heads, -1, query.shape[-1]).transpose(1, 2).contiguous()
        by_seat = query.shape[2:4]
        # All of a group's queries meet its prompt in one product, so the prompt is read once and never copied.
        on_prompt = (query.flatten(2, 3) @ layer.prompt_keys[:slots, :, :prompt].mT).unflatten(2, by_seat)
        on_answer = query @ layer.answer_keys[:slots, :, :, :answer].mT
        scores = scoring.capped(torch.cat([on_prompt, on_answer], dim=-1))
        weights = scores.masked_fill_(unseen, -torch.inf).softmax(-1)
        output = weights[..., prompt:] @ layer.answer_values[:slots, :, :, :answer]
        output += (weights[..., :prompt].flatten(2, 3) @ layer.prompt_values[:slots, :, :prompt]).unflatten(2, by_seat)
        output = output.transpose(1, 2).reshape(slots * seats, -1, output.shape[-1])
        return (output if is_full else output[self.rows]).to(dtype)


class LeanSteps:
    """Runs only the rows that are being decoded, against only the keys that exist."""

    def __init__(self, body: Any, cache: SharedCache) -> None:
        self._body, self._cache = body, cache

    def __call__(self, seating: Seating) -> Step:
        prompts, stored, rows = (torch.tensor(part, device=self._body.device) for part in seating[:3])
        attention = _Attention(self._cache.layers, prompts, stored, rows, max(seating.prompts), seating.answer_reach)

        def step(tokens: Tensor) -> Tensor:
            states = attention.run(self._body, tokens)
            stored.add_(1)
            return states

        return step


class FixedSteps:
    """Runs every seat of a power of two of slots, so that a few graphs serve a whole batch.

    A seat that is not being decoded writes to its first free place, which its next real token overwrites.
    """

    def __init__(self, body: Any, cache: SharedCache) -> None:
        self._body, self._cache = body, cache
        slots, seats, *_ = cache.capacity
        self._tokens, self._prompts, self._stored = (
            torch.zeros(size, dtype=torch.int64, device=body.device) for size in (slots * seats, slots, (slots, seats))
        )
        self._graphs: dict[tuple[int, int], Callable[[], Tensor]] = {}

    def __call__(self, seating: Seating) -> Step:
        capacity, used = self._cache.capacity, len(seating.prompts)
        prompts, stored, rows = (torch.tensor(part, device=self._body.device) for part in seating[:3])
        self._prompts.fill_(1)[:used] = prompts
        self._stored.zero_()[:used] = stored
        # An idle seat must see its own key too: under a window it might see none, and would store NaN.
        reach = max(seating.answer_reach, max(map(max, seating.stored)) + 1)
        slots = _round_up(used, _LEAST_ROWS // capacity.seats)
        sizes = min(slots, capacity.slots), min(_round_up(reach, _LEAST_REACH), capacity.answer)
        if sizes not in self._graphs:
            self._graphs[sizes] = self._capture(*sizes)
        replay, one = self._graphs[sizes], torch.ones_like(rows)

        def step(tokens: Tensor) -> Tensor:
            self._tokens.index_copy_(0, rows, tokens)
            states = replay().index_select(0, rows)
            self._stored.view(-1).index_add_(0, rows, one)
            return states

        return step

    def _capture(self, slots: int, answer_reach: int) -> Callable[[], Tensor]:
        body, capacity = self._body, self._cache.capacity
        tokens = self._tokens[: slots * capacity.seats]
        every = torch.arange(len(tokens), device=body.device)
        attention = _Attention(
            self._cache.layers, self._prompts[:slots], self._stored[:slots], every, capacity.prompt, answer_reach
        )
        return capture_graph(lambda: attention.run(body, tokens), body.device)


def _round_up(number: int, least: int) -> int:
    return max(1 << (number - 1).bit_length(), least)
