from __future__ import annotations

import copy
import functools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from ding_rlhf import defaults
from ding_rlhf.data.batch import EpisodeBatch, FinishReason, length_mask, pad
from ding_rlhf.data.chat.format import ChatFormat, abridge_threshold
from ding_rlhf.data.chat.history import drop_old_turns
from ding_rlhf.data.chat.overlong import Overlong, check_overlong_rule, refuse_if_none_fits, warn_if_most_are_skipped
from ding_rlhf.data.layouts.prompts import PromptRow, PromptSet
from ding_rlhf.data.messages import Messages
from ding_rlhf.data.order import row_at, sample_order
from ding_rlhf.data.splits import Split, TrainedPrompts
from ding_rlhf.distributed.randomness import stable_key
from ding_rlhf.errors import InputError, blaming
from ding_rlhf.generation.protocol import Request, Sampler, SamplingParams

log = logging.getLogger(__name__)
MORE_ROOM = "Raise data.max_prompt_tokens, lower max_new_tokens, or set data.overlong to cut."
_FATES = {
    "drop_turns": "lose their oldest turns, or are skipped if that is not enough",
    "cut": "are cut",
    "skip": "are skipped",
}


class Fitted(NamedTuple):
    """A prompt's ids, within the room that there is for them."""

    ids: list[int]
    is_cut: bool


@dataclass(frozen=True)
class Draw:
    row: PromptRow
    ids: list[int]
    number: int  # rows taken before this one, over all epochs


class ChatEnv:
    """One prompt, one answer. `data` is a file, a dataset, a list of rows, or a `PromptSet`.

    Without a `seed` it takes the agent's, or 0.

    A prompt is overlong if it passes `max_prompt_tokens`, or leaves no room in the context for a whole answer. With
    `overlong="drop_turns"` it loses its oldest turns, and is skipped if that is not enough. With "cut", what is still
    too long loses its start. With "skip", every overlong prompt is skipped.
    """

    max_turns = 1
    rows_are_tasks = False  # whether an episode is built from the whole row, so that its prompt may be a placeholder
    waited: float | None = None  # seconds of the latest `play` in which this rank had nothing to sample

    def __init__(
        self,
        data: Any,
        *,
        prompt_key: str | None = None,
        seed: int | None = None,
        shuffle: bool = True,
        max_prompt_tokens: int | None = None,
        overlong: Overlong = defaults.OVERLONG,
        max_epochs: int | None = None,
    ) -> None:
        check_overlong_rule(overlong)
        self.seed, self.shuffle, self.max_prompt_tokens, self.overlong = seed, shuffle, max_prompt_tokens, overlong
        self._begin_on(data if isinstance(data, PromptSet) else PromptSet(data, prompt_key), max_epochs)

    def _begin_on(self, prompts: PromptSet, max_epochs: int | None) -> None:
        self.prompts, self._max_epochs = prompts, max_epochs
        self._taken = 0
        self._has_warned = self._has_checked_room = False
        self._sample_order: Sequence[int] | None = None
        self._use(Split(prompts, rows_are_tasks=self.rows_are_tasks))

    def with_prompts(self, prompts: PromptSet, max_epochs: int | None = None) -> Self:
        """Return an env with the same rules, game or tools, on other prompts."""
        other = copy.copy(self)
        other._begin_on(prompts, max_epochs)
        return other

    def train_on(self, split: Split, max_epochs: int | None = None) -> None:
        """Make `draw` keep to the training side of a split of this env's prompts, which `data.hold_out` makes.

        `max_epochs` counts from here on, and cannot lift the env's own limit.
        """
        if split.keys != self._split.keys:
            self._use(split)
        self._set_end(max_epochs)

    def _set_end(self, further_epochs: int | None = None) -> None:
        size = len(self._split.train)
        own = self._max_epochs and self._max_epochs * size
        given = further_epochs and self._taken + further_epochs * size
        self._end = min((end for end in (own, given) if end is not None), default=None)

    def _use(self, split: Split) -> None:
        self._split, self._trained = split, TrainedPrompts(split.train, self.rows_are_tasks)
        self._never_trained = frozenset() if self._taken else split.keys
        self._set_end()

    @property
    def holds_out(self) -> bool:
        return self._split.held_out is not None

    @property
    def epoch(self) -> float:
        return self._taken / len(self._split.train)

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
        rows, room = self._split.train, self._room(sampler, params)
        if not self._has_checked_room:
            self._has_checked_room = True
            warn_if_most_are_skipped(rows, lambda row: self._is_kept(row, sampler.chat, room), room, MORE_ROOM)
        draws: list[Draw] = []
        overlong: Counter[str] = Counter()
        while len(draws) < count and not self.exhausted:
            usable = rows.take([row_at(self._taken, len(rows), self.seed or 0, self.shuffle)])
            if not any(map(self._split.is_held_out, usable)):
                draws += self._posed(usable, self._taken, sampler.chat, room, overlong)
            self._taken += 1
            if not draws and (overlong["skipped"] >= 2 * len(rows) or overlong["skipped"] == self._end):
                raise self._none_fit(room)
        return draws, overlong

    def first(self, count: int | None, sampler: Sampler, params: SamplingParams) -> tuple[list[Draw], Counter[str]]:
        """The first `count` prompts or all, in file order, each once. It does not move `draw` on."""
        return self.sample(count, sampler, params, shuffle=False)

    def sample(
        self, count: int | None, sampler: Sampler, params: SamplingParams, shuffle: bool = True
    ) -> tuple[list[Draw], Counter[str]]:
        """Return `count` prompts or all, in file order, and how many were cut or skipped. It does not move `draw` on.

        They are a random sample of every file and `data_source`, the same each time; without `shuffle`, the first.
        """
        order: Sequence[int] = range(len(self.prompts))
        if shuffle and count is not None and count < len(self.prompts):
            order = self._sample_order = self._sample_order or sample_order(self.prompts).tolist()
        room = self._room(sampler, params)
        draws: list[Draw] = []
        overlong: Counter[str] = Counter()
        for index in order:
            if len(draws) == count:
                break
            draws += self._posed(self.prompts.take([index]), index, sampler.chat, room, overlong)
        if not draws:
            raise self._none_fit(room)
        return sorted(draws, key=lambda draw: draw.number), overlong

    def count_trained(self, evaluated: Sequence[PromptRow]) -> int:
        """Count the rows whose prompt `draw` gives too. Of a very large set, only the rows drawn so far are known."""
        held_out = [row for row in evaluated if self._split.is_held_out(row)]
        others = [row for row in evaluated if not self._split.is_held_out(row)]
        if others:
            self._trained.catch_up(self._taken, self.seed or 0, self.shuffle)
        held_out_late = sum(self._split.key(row) not in self._never_trained for row in held_out)
        return held_out_late + self._trained.count(others)

    def check_room(self, chat: ChatFormat, context: int, max_new_tokens: int) -> None:
        """Refuse prompts that would all be skipped. It starts no tools, so it leaves their description out."""
        room = min(room_for_prompt(context, max_new_tokens), self.max_prompt_tokens or context)

        def is_kept(row: PromptRow) -> bool:
            return self._fit(row.prompt, chat, room, lambda prompt: prompt) is not None

        refuse_if_none_fits(self._split.train, is_kept, room, MORE_ROOM)

    def _prompt(self, given: str | Messages, chat: ChatFormat) -> str | Messages:
        return given

    def _key(self, draw: Draw, stream: str) -> int:
        return stable_key(self.seed or 0, stream, draw.number)

    def _room(self, sampler: Sampler, params: SamplingParams) -> int:
        return min(room_for_prompt(sampler.context, params.max_new_tokens), self.max_prompt_tokens or sampler.context)

    def _none_fit(self, room: int) -> InputError:
        cause = f"Every prompt of {self.prompts.name} is longer than {room} tokens, so all were skipped."
        return InputError(f"{cause} {MORE_ROOM}")

    def _is_kept(self, row: PromptRow, chat: ChatFormat, room: int) -> bool:
        return self._fit(row.prompt, chat, room) is not None

    def _fit(
        self, given: str | Messages, chat: ChatFormat, room: int, pose: Callable[[Any], Any] | None = None
    ) -> Fitted | None:
        """Apply the rule for overlong prompts. None if the prompt is skipped. `pose` takes the place of `_prompt`."""
        pose = pose or functools.partial(self._prompt, chat=chat)
        ids = chat.encode(pose(given), room)
        if len(ids) <= room:
            return Fitted(ids, is_cut=False)
        if self.overlong == "cut":
            return Fitted(chat.shorten(pose(given), room), is_cut=True)
        if self.overlong == "skip":
            return None
        # Turns go before the prompt is posed, since posing may describe the tools in its first turn.
        shorter = drop_old_turns(given, lambda prompt: len(chat.encode(pose(prompt), room)) <= room)
        return None if shorter is None else Fitted(chat.encode(pose(shorter)), is_cut=True)

    def _posed(
        self, usable: list[PromptRow], number: int, chat: ChatFormat, room: int, overlong: Counter[str]
    ) -> list[Draw]:
        """The draw for one row, or none if it is skipped. `usable` is empty where the row itself was unusable."""
        if not usable:
            overlong["skipped"] += 1
            return []
        (row,) = usable
        with blaming(row.origin):
            fitted = self._fit(row.prompt, chat, room)
        if fitted is None or fitted.is_cut:
            overlong["skipped" if fitted is None else "cut"] += 1
            self._warn_once(row.origin, row.prompt, chat, room)
        if fitted is None:
            return []
        if not fitted.ids:
            raise InputError(f"{row.origin}: the tokenizer finds no tokens in the prompt.")
        return [Draw(row, fitted.ids, number)]

    def _warn_once(self, what: str, given: str | Messages, chat: ChatFormat, room: int) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        length = len(chat.encode(self._prompt(given, chat), room))
        size = (
            length if length <= abridge_threshold(room) else f"over {abridge_threshold(room)}"
        )  # a huge one is not counted whole
        log.warning(
            "%s has %s tokens, and there is room for %d. Such prompts %s. The metrics count them.",
            what, size, room, _FATES[self.overlong],
        )  # fmt: skip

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

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self._taken, "rows": len(self.prompts), "held_out": sorted(self._never_trained)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._taken = state["taken"]
        # If the data has changed, a prompt that is held out now may have been trained on before.
        self._never_trained = self._split.keys.intersection(state.get("held_out", ()))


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
    def sampling_masks(self) -> list[bytes]: ...

    @property
    def masked_log_probs(self) -> list[float]: ...

    @property
    def finish_reason(self) -> FinishReason: ...


def batch_of(
    asked: Sequence[Draw], answers: Sequence[Sampled], params: SamplingParams, mask: Tensor | None = None, **fields: Any
) -> EpisodeBatch:
    """A draw for each answer. Without a `mask`, every token is the model's own."""
    lengths = torch.tensor([len(answer.ids) for answer in answers], dtype=torch.int64)
    response_ids = pad([answer.ids for answer in answers], torch.int64)
    if params.needs_masks and all(answer.sampling_masks for answer in answers):
        fields["sampling_masks"] = [answer.sampling_masks for answer in answers]
        fields["masked_log_probs"] = pad([answer.masked_log_probs for answer in answers], torch.float32)
        fields["repetition_penalty"] = params.repetition_penalty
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
