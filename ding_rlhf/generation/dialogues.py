"""Dialogues on any decode loop. Each turn runs its whole prefix again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from ding_rlhf.distributed.randomness import stable_key
from ding_rlhf.generation.draft import Draft, StopRules
from ding_rlhf.generation.protocol import Completion, Request


class PlainDialogues:
    def __init__(self, finish: Callable[[Sequence[Sequence[Draft]]], None], rules: StopRules) -> None:
        self._finish, self._rules, self._numbers = finish, rules, itertools.count()
        self._drafts: dict[int, Draft] = {}
        self._waiting: list[list[int]] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def begin(self, request: Request) -> list[int]:
        numbers = list(itertools.islice(self._numbers, request.n))
        for answer, number in enumerate(numbers):
            self._drafts[number] = Draft(request.prompt_ids, stable_key(request.key, answer), self._rules)
        self._waiting.append(numbers)
        return numbers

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
