"""The tuned decode loop: each token is run once, finished answers leave, and waiting ones take their place."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ding_rlhf.distributed.hardware import tuning
from ding_rlhf.generation.local.decode_step import FixedSteps, LeanSteps, Seating
from ding_rlhf.generation.local.kv_cache import Stretch
from ding_rlhf.generation.local.scheduler import Group, Seat, Slots
from ding_rlhf.generation.local.token_sampler import TokenSampler
from ding_rlhf.generation.protocol import SamplingParams
from ding_rlhf.generation.sequence import SequenceState, add_tokens
from ding_rlhf.model.backbone import run_row
from ding_rlhf.model.causal import CausalLM
from ding_rlhf.model.kernels.packing import pack
from ding_rlhf.model.pairs import Pair

_KEYS_TO_A_TOKEN = 32  # replies that run together gather at most this many keys for each token of the budget


def decode_eagerly(
    model: CausalLM, groups: Sequence[Sequence[SequenceState]], params: SamplingParams, max_rows: int
) -> None:
    """Finish every draft. Those of a group answer one prompt."""
    Decoder(model, params, max_rows).finish(groups)


def decode_with_graphs(
    model: CausalLM, groups: Sequence[Sequence[SequenceState]], params: SamplingParams, max_rows: int
) -> None:
    Decoder(model, params, max_rows, fixed_shapes=True).finish(groups)


class Decoder:
    def __init__(self, model: CausalLM, params: SamplingParams, max_rows: int, fixed_shapes: bool = False) -> None:
        self._body, self._head, self._kernels = model.hf.base_model, model.head, model.kernels
        self._params, self._device, self._sizes = params, model.device, tuning(model.device)
        self._slots = Slots(model, max_rows, params.max_new_tokens)
        self._kind = FixedSteps if fixed_shapes else LeanSteps
        self._steps = self._kind(self._body, self._slots.cache)
        self._has_news = False

    def finish(self, groups: Sequence[Sequence[SequenceState]]) -> None:
        for group in sorted(groups, key=lambda group: -len(group[0].prompt)):  # like lengths pad each other least
            self.add([Seat(draft, is_closed=True) for draft in group])
        with self._kernels.layers(self._body):
            while self._slots.waiting or self._slots.live:
                self._advance()

    def add(self, seats: Sequence[Seat]) -> None:
        """Answers to one prompt."""
        self._slots.add(seats)
        self._has_news = True

    def reply(self, seat: Seat, ids: Sequence[int]) -> None:
        seat.draft = seat.draft.next_turn(ids)
        self._has_news = True

    def advance(self) -> None:
        """Run the model for a moment. Some seat must be active."""
        self._slots.retire()
        with self._kernels.layers(self._body):
            self._advance()

    def _advance(self) -> None:
        if self._has_news and self._slots.fit():
            self._steps = self._kind(self._body, self._slots.cache)
        self._has_news = False
        if fresh := self._slots.take_waiting(self._sizes.token_budget):
            self._run_prompts(fresh)
        elif behind := self._next_stretches():
            self._run_stretches(behind)
        else:
            self._burst()
        self._slots.retire()

    def _choose(self, drafts: Sequence[SequenceState], logits: Tensor) -> None:
        add_tokens(drafts, [TokenSampler(drafts, self._params, self._device)(logits)])

    def _run_prompts(self, fresh: Sequence[Group]) -> None:
        row = pack([Pair(group.prompt, [0]) for group in fresh])
        ids, positions = torch.tensor([row.ids, row.positions], device=self._device)
        first_slot, attention = len(self._slots.live) - len(fresh), self._kernels.attention(row, self._body)
        states = run_row(self._body, ids, positions, self._slots.cache.prefill(row, first_slot, attention))
        new = [(n, seat.draft) for n, group in enumerate(fresh) for seat in group.seats if not seat.length]
        if new:
            self._choose([draft for _, draft in new], self._head.logits(states[row.outputs])[[n for n, _ in new]])

    def _next_stretches(self) -> list[Stretch]:
        """A micro-batch of the tokens that active seats lack: replies, or all that an eviction lost."""
        budget, live = self._sizes.token_budget, self._slots.live
        behind = [
            Stretch(slot, n, len(live[slot].prompt), seat.stored, seat.unstored()[:budget])
            for slot, n, seat in self._slots.seats()
            if seat.is_active and not seat.is_ready
        ]
        if not behind:
            return []
        behind.sort(key=lambda stretch: -len(stretch.ids))
        longest, keys = len(behind[0].ids), max(each.prompt + each.start for each in behind)
        return behind[: max(min(budget // longest, _KEYS_TO_A_TOKEN * budget // keys), 1)]

    def _run_stretches(self, stretches: Sequence[Stretch]) -> None:
        ids = torch.tensor([token for stretch in stretches for token in stretch.ids], device=self._device)
        states, caught_up = run_row(self._body, ids, *self._slots.cache.extend(stretches)), {}
        for stretch, end in zip(stretches, itertools.accumulate(len(each.ids) for each in stretches), strict=True):
            seat = self._slots.live[stretch.slot].seats[stretch.seat]
            seat.stored += len(stretch.ids)
            if seat.stored == seat.length:
                caught_up[end - 1] = seat.draft
        if caught_up:
            self._choose(list(caught_up.values()), self._head.logits(states[list(caught_up)]))

    def _burst(self) -> None:
        """Decode a few tokens of every unfinished answer, and only then read them back."""
        live, width = self._slots.live, self._slots.cache.capacity.seats
        active = {slot * width + n: seat for slot, n, seat in self._slots.seats() if seat.is_active}
        drafts = [seat.draft for seat in active.values()]
        count = min(self._sizes.decode_burst, self._params.max_new_tokens - max(len(draft.ids) for draft in drafts))
        stored = [[seat.stored for seat in group.seats] + [0] * (width - len(group.seats)) for group in live]
        reach = max(seat.stored for seat in active.values()) + count
        step = self._steps(Seating([len(group.prompt) for group in live], stored, list(active), reach))
        choose = TokenSampler(drafts, self._params, self._device)
        tokens = torch.tensor([(draft.ids or draft.prompt)[-1] for draft in drafts], device=self._device)
        chosen = []
        for _ in range(count):
            chosen.append(choose(self._head.logits(step(tokens))))
            tokens = chosen[-1].tokens
        add_tokens(drafts, chosen)
        for seat in active.values():
            seat.stored = seat.length - 1
