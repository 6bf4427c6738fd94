"""An answer in the making, and the rules that end it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ding_rlhf.data.batch import FinishReason
from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.distributed.randomness import stable_key
from ding_rlhf.errors import InputError, RunError
from ding_rlhf.generation.protocol import Completion, Request


class StopConditions:
    def __init__(
        self,
        limit: int,
        ids: Collection[int] = (),
        strings: Sequence[str] = (),
        chat: ChatFormat | None = None,
        min_tokens: int = 0,
    ) -> None:
        self.limit, self.least, self.ids, self._strings, self._chat = limit, min_tokens, set(ids), strings, chat
        self._reach = max((len(string.encode()) for string in strings), default=0)  # a token is at least a byte

    def finish_reason(self, prompt: Sequence[int], ids: list[int]) -> FinishReason | None:
        if ids[-1] in self.ids:
            return "stop"
        if self._strings and self._chat is not None and len(ids) >= self.least:
            recent, earlier = ids[-self._reach :], ids[: -self._reach] or prompt
            tail, old = self._chat.decode(recent, after=earlier, specials=True), 0
            if self.least:  # a string that was passed over must not end the answer now
                before = self._chat.decode(recent[:-1], after=earlier, specials=True)
                old = len(before if tail.startswith(before) else before.rstrip("\N{REPLACEMENT CHARACTER}"))
            if any(string in tail[max(old - len(string) + 1, 0) :] for string in self._strings):
                return "stop_string"
        return "length" if len(ids) >= self.limit else None


class Choices(NamedTuple):
    """The next token of each of some sequences. The last two fields are None unless the settings need masks."""

    tokens: Tensor
    log_probs: Tensor  # of the whole softmax
    masked_log_probs: Tensor | None = None  # of the distribution that the tokens were drawn from
    sampling_masks: list[bytes] | None = None


@dataclass
class SequenceState:
    prompt: Sequence[int]
    key: int
    rules: StopConditions
    offset: int = 0  # tokens of earlier turns and replies, which are the end of `prompt`
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    on_token: Callable[[int, FinishReason | None], None] | None = None
    sampling_masks: list[bytes] = field(default_factory=list)
    masked_log_probs: list[float] = field(default_factory=list)

    def add(self, token: int, log_prob: float) -> None:
        """A finished answer ignores more tokens: a device decodes a few steps before the host sees any."""
        if self.finish_reason:
            return
        if math.isnan(log_prob):
            raise RunError("The model's logits are not finite. Its weights are damaged, or training has diverged.")
        self.ids.append(token)
        self.log_probs.append(log_prob)
        self.finish_reason = self.rules.finish_reason(self.prompt, self.ids)
        if self.on_token:
            self.on_token(token, self.finish_reason)

    def next_turn(self, reply: Sequence[int]) -> SequenceState:
        said = [*self.ids, *reply]
        return SequenceState([*self.prompt, *said], self.key, self.rules, self.offset + len(said))

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(self.ids, self.log_probs, self.finish_reason, self.sampling_masks, self.masked_log_probs)


def sequences_for(request: Request, rules: StopConditions) -> list[SequenceState]:
    if request.n < 1:
        raise InputError(f"n must be 1 or more, but is {request.n}.")
    return [SequenceState(request.prompt_ids, stable_key(request.key, answer), rules) for answer in range(request.n)]


def add_tokens(drafts: Sequence[SequenceState], steps: Sequence[Choices]) -> None:
    """Read the choices of some decode steps back from the device, and add them to the drafts."""
    tokens = torch.stack([step.tokens for step in steps]).tolist()
    log_probs = torch.stack([step.log_probs for step in steps]).tolist()
    for step, step_tokens, step_log_probs in zip(steps, tokens, log_probs, strict=True):
        if step.sampling_masks is not None and step.masked_log_probs is not None:
            for draft, mask, log_prob in zip(drafts, step.sampling_masks, step.masked_log_probs.tolist(), strict=True):
                if not draft.finish_reason:
                    draft.sampling_masks.append(mask)
                    draft.masked_log_probs.append(log_prob)
        for draft, token, log_prob in zip(drafts, step_tokens, step_log_probs, strict=True):
            draft.add(token, log_prob)
