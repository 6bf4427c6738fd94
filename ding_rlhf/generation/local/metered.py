"""What a local sampler does around its dialogues: it checks what comes in, and counts the work."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ding_rlhf.generation.protocol import Completion, MultiTurnSession, Request
from ding_rlhf.model import work
from ding_rlhf.model.causal import CausalLM


def count_sampling(model: CausalLM, start: int, stop: int, sampled: int) -> None:
    """The tokens at these positions ran, and so many were drawn."""
    work.ledger()["sampling"].tokens += sampled
    work.count(work.ledger()["sampling"], model.cost.of_span(start, stop) + model.head_flops * sampled, model.hf)


class MeteredDialogues:
    """`check` refuses the whole prefix of a turn, with the dialogue's number, if the model cannot go on from it."""

    def __init__(self, inner: MultiTurnSession, model: CausalLM, check: Callable[[Sequence[int], int], None]) -> None:
        self._inner, self._model, self._check = inner, model, check
        self._said: dict[int, list[int]] = {}
        self._begun = 0

    @property
    def busy(self) -> bool:
        return self._inner.busy

    def begin(self, request: Request) -> list[int]:
        self._check(request.prompt_ids, self._begun + 1)
        self._begun += request.n
        count_sampling(self._model, 0, len(request.prompt_ids), 0)
        numbers = self._inner.begin(request)
        self._said |= {number: list(request.prompt_ids) for number in numbers}
        return numbers

    def advance(self) -> list[tuple[int, Completion]]:
        with work.phase("sampling"):
            finished = self._inner.advance()
        for number, turn in finished:
            said = self._said[number]
            count_sampling(self._model, len(said), len(said) + len(turn.ids) - 1, len(turn.ids))
            said += turn.ids
        return finished

    def reply(self, dialogue: int, ids: Sequence[int]) -> None:
        said = self._said[dialogue]
        self._check([*said, *ids], dialogue + 1)
        count_sampling(self._model, len(said) - 1, len(said) + len(ids), 0)
        said += ids
        self._inner.reply(dialogue, ids)

    def end(self, dialogue: int) -> None:
        del self._said[dialogue]
        self._inner.end(dialogue)
