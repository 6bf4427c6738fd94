from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ding_rlhf import defaults
from ding_rlhf.data.batch import FinishReason, length_mask, pad
from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.errors import InputError


@dataclass(frozen=True)
class SamplingParams:
    """The defaults sample from the model's own distribution. Nothing comes from its generation config but stop ids."""

    max_new_tokens: int = defaults.MAX_NEW_TOKENS
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    repetition_penalty: float = 1.0
    stop_ids: Sequence[int] = ()  # besides the model's own
    stop_strings: Sequence[str] = ()
    min_new_tokens: int = 0  # nothing ends an answer before it has so many, but max_new_tokens
    for_training: bool = False  # then completions carry their sampling masks, unless the settings are pure

    def __post_init__(self) -> None:
        if isinstance(self.stop_strings, str):
            object.__setattr__(self, "stop_strings", (self.stop_strings,))
        if isinstance(self.stop_ids, int):
            object.__setattr__(self, "stop_ids", (self.stop_ids,))
        for name, allowed, rule in (
            ("max_new_tokens", isinstance(self.max_new_tokens, int) and self.max_new_tokens >= 1, "1 or more"),
            ("min_new_tokens", isinstance(self.min_new_tokens, int) and self.min_new_tokens >= 0, "0 or more"),
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("top_k", isinstance(self.top_k, int) and self.top_k >= 0, "0 or more"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "above 0"),
            ("stop_strings", all(self.stop_strings), "free of empty strings"),
        ):
            if not allowed:
                raise InputError(f"{name} must be {rule}, but is {getattr(self, name)!r}.")
        if self.for_training and (self.temperature == 0 or self.top_k == 1):
            raise InputError(
                "Greedy decoding (temperature 0, or top_k 1) leaves the policy no choice, so its gradient is 0 and "
                "nothing would be learnt. Use it for evaluation only."
            )

    @property
    def is_pure(self) -> bool:
        """Whether tokens are drawn from the very distribution that their log-probs describe."""
        unshaped = self.top_p == 1 and self.top_k == 0 and self.repetition_penalty == 1 and self.min_new_tokens == 0
        return self.temperature > 0 and unshaped

    @property
    def needs_masks(self) -> bool:
        """Whether the learner must be told which tokens could have been drawn."""
        return self.for_training and not self.is_pure


@dataclass(frozen=True)
class Request:
    prompt_ids: Sequence[int]
    n: int = 1
    key: int = 0  # with the answer's number, decides all its randomness


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # as sampled, with the stop token if there was one
    log_probs: list[float]  # after temperature (1 if greedy); before top-p, top-k and the repetition penalty
    finish_reason: FinishReason
    # For each token, where the settings need masks: what could have been drawn, and its log-prob among that.
    sampling_masks: list[bytes] = field(default_factory=list)
    masked_log_probs: list[float] = field(default_factory=list)

    def text(self, chat: ChatFormat, after: Sequence[int] = ()) -> str:
        """Without the stop token, but with other special tokens. `after` is the ids of plain text that it continues."""
        return chat.decode(self.ids[:-1] if self.finish_reason == "stop" else self.ids, after, specials=True)


class MultiTurnSession(Protocol):
    """Answers of several turns, each at its own pace. A dialogue is known by the number that `begin` gave it."""

    @property
    def busy(self) -> bool:
        """Whether `advance` has anything to do. If not, every open dialogue waits for a `reply` or an `end`."""

    def begin(self, request: Request) -> list[int]:
        """Open `request.n` dialogues, and start the first turn of each."""

    def advance(self) -> list[tuple[int, Completion]]:
        """Sample for a moment, and return the turns that this finished."""

    def reply(self, dialogue: int, ids: Sequence[int]) -> None:
        """Put `ids` after the finished turn's tokens, and start the next turn. A whole turn must still fit."""

    def end(self, dialogue: int) -> None:
        """Close a dialogue whose turn has finished, so that a waiting one can have its memory."""


class Sampler(Protocol):
    chat: ChatFormat
    context: int  # the most tokens in a prompt and its answer together

    def complete(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        """`n` completions for each request."""


class MultiTurnSampler(Sampler, Protocol):
    def multi_turn(self, params: SamplingParams) -> AbstractContextManager[MultiTurnSession]:
        """Every rank enters together, and then holds dialogues of its own. A first turn is what `complete` gives."""


class DetachedSampler(Protocol):
    """Samples on another thread, from weights of its own, while the learner's move on."""

    shared: bool  # whether one set of weights serves every rank, as on a server. Then rank 0 alone samples

    def capture(self, version: int) -> None:
        """Take the actor's weights as they are now, without waiting for the other thread. Every rank calls it."""

    def latest(self) -> AbstractContextManager[tuple[MultiTurnSampler, int]]:
        """For the other thread: a sampler and its version, no older than the last capture, and fixed inside.

        Neither this nor the sampler calls on another rank.
        """

    def interrupt(self) -> None:
        """Make the sampling that runs on the other thread raise soon. The object is not used again."""


def check_fits(prompt: Sequence[int], answer: int, number: int, context: int, embedded: int) -> None:
    if not prompt:
        raise InputError(f"Prompt {number} has no tokens.")
    check_ids(prompt, embedded, f"Prompt {number}")
    if len(prompt) + answer > context:
        raise InputError(
            f"Prompt {number} has {len(prompt)} tokens, so an answer of {answer} (max_new_tokens) would pass the "
            f"model's context of {context}."
        )


def check_ids(ids: Sequence[int], size: int, what: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < size:
        raise InputError(f"{what} holds a token id outside the vocabulary, which runs from 0 to {size - 1}.")


@dataclass(frozen=True)
class Samples:
    """Ragged lists with an entry for each answer. The answers to one prompt are neighbours."""

    prompt_ids: list[list[int]]
    texts: list[str]
    ids: list[list[int]]
    log_probs: list[list[float]]
    finish_reasons: list[FinishReason]

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Completion]:
        return map(Completion, self.ids, self.log_probs, self.finish_reasons)

    def padded(self, pad_id: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """Ids, log-probs and the mask of real tokens, each [answers, longest] and filled on the right."""
        ids = pad(self.ids, torch.int64, pad_id)
        lengths = torch.tensor([len(row) for row in self.ids], dtype=torch.int64)
        return ids, pad(self.log_probs, torch.float32), length_mask(lengths, ids.shape[1])


class Token(NamedTuple):
    prompt: int  # its place in the call
    answer: int  # its place among that prompt's
    id: int
    finish_reason: FinishReason | None  # on an answer's last token


Watch = Callable[[Token], None]
