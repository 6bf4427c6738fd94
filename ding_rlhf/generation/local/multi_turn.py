"""Answers of several turns, on the tuned decoder or on any decode loop."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from ding_rlhf.generation.local.backoff import RowLimit
from ding_rlhf.generation.local.engine import Decoder
from ding_rlhf.generation.local.scheduler import Seat
from ding_rlhf.generation.protocol import Completion, Request
from ding_rlhf.generation.sequence import SequenceState, StopConditions, sequences_for


class CachedDialogues:
    """A dialogue's keys and values stay in the cache between its turns."""

    def __init__(self, make_decoder: Callable[[int], Decoder], limit: RowLimit, rules: StopConditions) -> None:
        self._make_decoder, self._limit, self._rules, self._numbers = make_decoder, limit, rules, itertools.count()
        self._decoder, self._is_broken = make_decoder(limit.rows), False
        self._seats: dict[int, Seat] = {}
        self._speaking: list[int] = []

    @property
    def busy(self) -> bool:
        return bool(self._speaking)

    def begin(self, request: Request) -> list[int]:
        seats = {next(self._numbers): Seat(draft) for draft in sequences_for(request, self._rules)}
        self._decoder.add(list(seats.values()))
        self._seats |= seats
        self._speaking += seats
        return list(seats)

    @torch.no_grad()
    def advance(self) -> list[tuple[int, Completion]]:
        if self._speaking:
            self._limit.surviving(self._step, len(self._seats))
        finished = [number for number in self._speaking if not self._seats[number].is_active]
        self._speaking = [number for number in self._speaking if self._seats[number].is_active]
        return [(number, self._seats[number].draft.completion()) for number in finished]

    def _step(self, rows: int) -> None:
        if self._is_broken:
            self._reseat(rows)
        self._is_broken = True  # unless the step ends: half of one leaves the cache in no known state
        self._decoder.advance()
        self._is_broken = False

    def _reseat(self, rows: int) -> None:
        """In an empty cache, where every token runs again."""
        self._decoder, groups = self._make_decoder(rows), defaultdict(list)
        for seat in self._seats.values():
            seat.stored = 0
            groups[tuple(seat.opening)].append(seat)
        for seats in groups.values():
            self._decoder.add(seats)

    def reply(self, dialogue: int, ids: Sequence[int]) -> None:
        self._decoder.reply(self._seats[dialogue], ids)
        self._speaking.append(dialogue)

    def end(self, dialogue: int) -> None:
        self._seats.pop(dialogue).is_closed = True


class PlainDialogues:
    """The plain twin: each turn runs its whole prefix again."""

    def __init__(self, finish: Callable[[Sequence[Sequence[SequenceState]]], None], rules: StopConditions) -> None:
        self._finish, self._rules, self._numbers = finish, rules, itertools.count()
        self._drafts: dict[int, SequenceState] = {}
        self._waiting: list[list[int]] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def begin(self, request: Request) -> list[int]:
        drafts = {next(self._numbers): draft for draft in sequences_for(request, self._rules)}
        self._drafts |= drafts
        self._waiting.append(list(drafts))
        return list(drafts)

    @torch.no_grad()
    def advance(self) -> list[tuple[int, Completion]]:
        groups, self._waiting = self._waiting, []
        if groups:
            self._finish([[self._drafts[number] for number in group] for group in groups])
        return [(number, self._drafts[number].completion()) for group in groups for number in group]

    def reply(self, dialogue: int, ids: Sequence[int]) -> None:
        self._drafts[dialogue] = self._drafts[dialogue].next_turn(ids)
        self._waiting.append([dialogue])

    def end(self, dialogue: int) -> None:
        del self._drafts[dialogue]
