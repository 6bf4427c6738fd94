from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from ding_rlhf.data.batch import EpisodeBatch, FinishReason, length_mask, pad
from ding_rlhf.data.chat import ChatFormat
from ding_rlhf.data.messages import Messages
from ding_rlhf.data.order import shuffled
from ding_rlhf.data.prompts import PromptRow, PromptSet
from ding_rlhf.distributed.randomness import stable_key
from ding_rlhf.errors import InputError, blaming
from ding_rlhf.generation.protocol import Request, Sampler, SamplingParams

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draw:
    row: PromptRow
    ids: list[int]
    number: int  # rows taken before this one, over all epochs


class ChatEnv:
    """One prompt, one answer. `data` is a file, a dataset, a list of rows, or a `PromptSet`.

    Without a `seed` it takes the agent's, or 0.

    A prompt is overlong if it passes `max_prompt_tokens`, or leaves no room in the context for a whole answer. It is
    then skipped, or cut: messages lose their oldest turns, and what is still too long loses its start.
    """

    max_turns = 1
    waited: float | None = None  # seconds of the latest `play` in which this rank had nothing to sample

    def __init__(
        self,
        data: Any,
        *,
        prompt_key: str | None = None,
        seed: int | None = None,
        shuffle: bool = True,
        max_prompt_tokens: int | None = None,
        overlong: Literal["cut", "skip"] = "cut",
        max_epochs: int | None = None,
    ) -> None:
        if overlong not in ("cut", "skip"):
            raise InputError(f"overlong must be 'cut' or 'skip', but is {overlong!r}.")
        self.prompts = data if isinstance(data, PromptSet) else PromptSet(data, prompt_key)
        self.seed, self._shuffle, self._max_tokens, self._overlong = seed, shuffle, max_prompt_tokens, overlong
        self._end = None if max_epochs is None else max_epochs * len(self.prompts)
        self._taken = 0
        self._warned = False

    @property
    def epoch(self) -> float:
        return self._taken / len(self.prompts)

    @property
    def exhausted(self) -> bool:
        return self._end is not None and self._taken >= self._end

    def open(self) -> None:
        """Start whatever the env needs to play, so that a fault shows before training. `play` does so too."""

    def close(self) -> None:
        """Stop what `open` started."""

    def interrupt(self) -> None:
        """From another thread: a `play` that is waiting for the env raises instead."""

    def draw(self, count: int, sampler: Sampler, params: SamplingParams) -> tuple[list[Draw], Counter[str]]:
        """The next `count` prompts, or fewer when the last epoch ends; and how many were cut or skipped."""
        draws: list[Draw] = []
        overlong: Counter[str] = Counter()
        while len(draws) < count and not self.exhausted:
            epoch, place = divmod(self._taken, len(self.prompts))
            index = int(shuffled(len(self.prompts), self.seed or 0, epoch)[place]) if self._shuffle else place
            draws += self._posed(index, self._taken, sampler, params, overlong)
            self._taken += 1
            if not draws and (overlong["skipped"] >= 2 * len(self.prompts) or overlong["skipped"] == self._end):
                raise self._none_fit(sampler, params)
        return draws, overlong

    def first(self, count: int | None, sampler: Sampler, params: SamplingParams) -> tuple[list[Draw], Counter[str]]:
        """The first `count` prompts or all, in file order, each once. It does not move `draw` on."""
        draws: list[Draw] = []
        overlong: Counter[str] = Counter()
        for index in range(len(self.prompts)):
            if len(draws) == count:
                break
            draws += self._posed(index, index, sampler, params, overlong)
        if not draws:
            raise self._none_fit(sampler, params)
        return draws, overlong

    def _prompt(self, given: str | Messages, chat: ChatFormat) -> str | Messages:
        return given

    def _key(self, draw: Draw, stream: str) -> int:
        return stable_key(self.seed or 0, stream, draw.number)

    def _room(self, sampler: Sampler, params: SamplingParams) -> int:
        return min(room_for_prompt(sampler.context, params.max_new_tokens), self._max_tokens or sampler.context)

    def _none_fit(self, sampler: Sampler, params: SamplingParams) -> InputError:
        room = self._room(sampler, params)
        return InputError(f"Every prompt of {self.prompts.name} is longer than {room} tokens, so all were skipped.")

    def _posed(
        self, index: int, number: int, sampler: Sampler, params: SamplingParams, overlong: Counter[str]
    ) -> list[Draw]:
        usable, room = self.prompts.take([index]), self._room(sampler, params)
        if not usable:
            overlong["skipped"] += 1
            return []
        row = usable[0]
        prompt = self._prompt(row.prompt, sampler.chat)
        with blaming(row.origin):
            ids = sampler.chat.encode(prompt)
            fitting = ids if len(ids) <= room or self._overlong == "skip" else sampler.chat.shorten(prompt, room)
        if not ids:
            raise InputError(f"{row.origin}: the tokenizer finds no tokens in the prompt.")
        if len(ids) > room:
            fate = "cut" if self._overlong == "cut" else "skipped"
            overlong[fate] += 1
            if not self._warned:
                self._warned = True
                log.warning(
                    "%s has %d tokens, and there is room for %d. Such prompts are %s, and counted in the metrics.",
                    row.origin, len(ids), room, fate,
                )  # fmt: skip
        return [Draw(row, fitting, number)] if len(fitting) <= room else []

    def play(
        self, sampler: Sampler, draws: Sequence[Draw], n: int, params: SamplingParams, stream: str
    ) -> EpisodeBatch:
        """`n` answers to each draw. `stream` keeps the randomness of training and evaluation apart."""
        requests = [Request(draw.ids, n, self._key(draw, stream)) for draw in draws]
        answers = [answer for group in sampler.complete(requests, params) for answer in group]
        asked = [draw for draw in draws for _ in range(n)]
        return batch_of(
            asked,
            answers,
            params,
            prompts=[draw.row.prompt for draw in asked],
            prompt_ids=[list(draw.ids) for draw in asked],
            responses=[
                answer.text(sampler.chat, draw.ids if sampler.chat.is_plain(draw.row.prompt) else ())
                for answer, draw in zip(answers, asked, strict=True)
            ],
        )

    def state_dict(self) -> dict[str, int]:
        return {"taken": self._taken, "rows": len(self.prompts)}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._taken = state["taken"]
        if state["rows"] != len(self.prompts):
            log.warning(
                "%s had %d rows and now has %d, so prompts come in another order from here on.",
                self.prompts.name, state["rows"], len(self.prompts),
            )  # fmt: skip


def room_for_prompt(context: int, max_new_tokens: int) -> int:
    if max_new_tokens >= context:
        raise InputError(
            f"max_new_tokens is {max_new_tokens}, which leaves no room for a prompt in the model's context of "
            f"{context} tokens."
        )
    return context - max_new_tokens


class Sampled(Protocol):
    @property
    def ids(self) -> list[int]: ...

    @property
    def log_probs(self) -> list[float]: ...

    @property
    def finish_reason(self) -> FinishReason: ...


def batch_of(
    asked: Sequence[Draw], answers: Sequence[Sampled], params: SamplingParams, mask: Tensor | None = None, **fields: Any
) -> EpisodeBatch:
    """A draw for each answer. Without a `mask`, every token is the model's own."""
    lengths = torch.tensor([len(answer.ids) for answer in answers], dtype=torch.int64)
    response_ids = pad([answer.ids for answer in answers], torch.int64)
    return EpisodeBatch(
        rows=[draw.row.columns for draw in asked],
        origins=[draw.row.origin for draw in asked],
        finish_reasons=[answer.finish_reason for answer in answers],
        lengths=lengths,
        group_ids=torch.tensor([draw.number for draw in asked], dtype=torch.int64),
        policy_versions=torch.zeros_like(lengths),
        response_ids=response_ids,
        mask=length_mask(lengths, response_ids.shape[1]) if mask is None else mask,
        log_probs=pad([answer.log_probs for answer in answers], torch.float32),
        temperature=params.temperature or 1.0,
        **fields,
    )
