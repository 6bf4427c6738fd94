"""Which groups of answers are in the cache, which wait, and how large the cache is."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ding_rlhf.generation.local.kv_cache import CacheShape, Capacity, SharedCache
from ding_rlhf.generation.sequence import SequenceState
from ding_rlhf.model.causal import CausalLM
from ding_rlhf.model.pairs import shared_prefix_length


@dataclass(eq=False)
class Seat:
    draft: SequenceState  # the latest turn
    stored: int = 0  # tokens after the group's prompt that are in the cache
    is_closed: bool = False  # no turn will follow

    @property
    def is_active(self) -> bool:
        return not self.draft.finish_reason

    @property
    def opening(self) -> Sequence[int]:
        """The first turn's prompt."""
        return self.draft.prompt[: len(self.draft.prompt) - self.draft.offset]

    @property
    def length(self) -> int:
        return self.draft.offset + len(self.draft.ids)

    @property
    def is_ready(self) -> bool:
        """Whether the cache lacks only its last token."""
        return self.is_active and self.stored == self.length - 1

    def unstored(self) -> list[int]:
        draft = self.draft
        return [*draft.prompt[len(draft.prompt) - draft.offset :], *draft.ids][self.stored :]


@dataclass(eq=False)
class Group:
    prompt: Sequence[int]
    seats: list[Seat]

    @property
    def is_active(self) -> bool:
        return any(seat.is_active for seat in self.seats)

    @property
    def is_over(self) -> bool:
        return all(seat.is_closed and not seat.is_active for seat in self.seats)


class Slots:
    """A group leaves the cache before it is over only if memory is short. Its tokens then run again."""

    def __init__(self, model: CausalLM, max_rows: int, max_new_tokens: int) -> None:
        shape = CacheShape(model.hf.base_model)
        self.cache = SharedCache(shape, model.device, model.hf.dtype)
        self._room = shape.tokens_that_fit(model.device, model.hf.dtype)
        self._max_rows, self._turn = max_rows, max_new_tokens
        self.live: list[Group] = []  # by slot
        self.waiting: deque[Group] = deque()
        self._parked: list[Group] = []  # out of the cache, and with nothing to decode

    def add(self, seats: Sequence[Seat]) -> None:
        """Answers to one prompt."""
        prompt = seats[0].opening
        most = max(min(self._max_rows, (self._room - len(prompt)) // self._turn), 1)
        self.waiting += (Group(prompt, list(seats[start : start + most])) for start in range(0, len(seats), most))

    def seats(self) -> Iterator[tuple[int, int, Seat]]:
        return ((slot, n, seat) for slot, group in enumerate(self.live) for n, seat in enumerate(group.seats))

    def fit(self) -> bool:
        """Make room for every turn that has begun. Returns whether the cache has new tensors."""
        self.waiting += (group for group in self._parked if group.is_active)
        self._parked = [group for group in self._parked if not (group.is_active or group.is_over)]
        groups, now = [*self.live, *self.waiting], self.cache.capacity
        answer = max(seat.draft.offset for group in groups for seat in group.seats) + self._turn
        seats = max(now.seats, *(len(group.seats) for group in groups))
        prompt = max(now.prompt, *(len(group.prompt) for group in groups))
        answer, slots = _grown(now.answer, answer), _grown(now.slots, len(groups))
        slots = max(min(slots, self._max_rows // seats, self._room // (prompt + seats * answer)), 1)
        wanted = Capacity(slots, seats, prompt, answer)
        if wanted != now:
            self._evict(len(self.live) - slots)
            self.cache.resize(wanted)
        return wanted != now

    def take_waiting(self, token_budget: int) -> list[Group]:
        """A micro-batch of groups, which are given the next slots."""
        slots = self.cache.capacity.slots
        if self.waiting and len(self.live) == slots and not any(group.is_active for group in self.live):
            self._evict(min(len(self.waiting), max(slots // 4, 1)))  # slow replies must not hold up the others
        fresh: list[Group] = []
        stem = shared_prefix_length(group.prompt for group in itertools.islice(self.waiting, slots - len(self.live)))
        while self.waiting and len(self.live) < slots:
            token_budget -= len(self.waiting[0].prompt) - (stem if fresh else 0)
            if fresh and token_budget < 0:
                break
            fresh.append(self.waiting.popleft())
            self.live.append(fresh[-1])
        return fresh

    def retire(self) -> None:
        for slot in reversed(range(len(self.live))):
            if self.live[slot].is_over:
                self._vacate(slot)

    def _evict(self, count: int) -> None:
        def worth(slot: int) -> tuple[bool, int]:
            return self.live[slot].is_active, sum(seat.stored for seat in self.live[slot].seats)

        for _ in range(count):
            group = self._vacate(min(range(len(self.live)), key=worth))
            for seat in group.seats:
                seat.stored = 0
            (self.waiting if group.is_active else self._parked).append(group)

    def _vacate(self, slot: int) -> Group:
        group, last = self.live[slot], self.live.pop()
        if last is not group:
            self.cache.move(len(self.live), slot, len(last.prompt), max(seat.stored for seat in last.seats))
            self.live[slot] = last
        return group


def _grown(size: int, needed: int) -> int:
    """By at least half, so that growing costs little in all."""
    return size if needed <= size else max(needed, size + size // 2)
