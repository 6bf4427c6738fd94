"""The parts of an objective: policy losses, and ways to weigh tokens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from ding_rlhf.rl_utils import ppo_policy_loss

_F = TypeVar("_F", bound=Callable[..., object])


@dataclass(frozen=True)
class Tokens:
    """What a policy loss sees: some answer tokens, each tensor [tokens]."""

    log_probs: Tensor  # with gradient
    entropy: Tensor  # with gradient
    old_log_probs: Tensor
    ref_log_probs: Tensor | None
    advantages: Tensor
    answers: Tensor  # int64; which answer each token is from
    mask: Tensor  # bool; the model's own tokens. The loss of the others is ignored
    sampler_log_probs: Tensor | None = None  # where a server or older weights drew the tokens

    def answer_mean(self, values: Tensor) -> Tensor:
        """On each token, the mean over its answer. Only a `whole_answers` loss may use it."""
        _, answer = self.answers.unique(return_inverse=True)
        sums, counts = (values.new_zeros(len(values)).index_add(0, answer, x * self.mask) for x in (values, 1.0))
        return sums[answer] / counts[answer].clamp(min=1)


# Gives each token's loss, or that and where a clip holds it. It is called on any few tokens at a time.
PolicyLoss = Callable[[Tokens], Tensor | tuple[Tensor, Tensor]]
# From a minibatch's [answers, tokens] mask to each token's weight in the loss.
Aggregation = Callable[[Tensor], Tensor]


def whole_answers(loss: _F) -> _F:
    """Marks a policy loss that must see each answer whole. It costs a second pass through the output layer."""
    vars(loss)["whole_answers"] = True
    return loss


def clipped_loss(clip_ratio: float = 0.2, clip_ratio_high: float | None = None) -> PolicyLoss:
    """PPO's. A wider upper bound is DAPO's clip-higher."""
    return lambda t: ppo_policy_loss(t.log_probs, t.old_log_probs, t.advantages, clip_ratio, clip_ratio_high)


def sequence_clipped_loss(clip_ratio: float = 3e-4, clip_ratio_high: float | None = 4e-4) -> PolicyLoss:
    """GSPO (Zheng et al. 2025): PPO's loss on each answer's geometric mean ratio."""

    @whole_answers
    def loss(tokens: Tokens) -> tuple[Tensor, Tensor]:
        new, old = tokens.answer_mean(tokens.log_probs), tokens.answer_mean(tokens.old_log_probs)
        return ppo_policy_loss(new, old, tokens.advantages, clip_ratio, clip_ratio_high)

    return loss


def reinforce_loss(tokens: Tokens) -> Tensor:
    """Williams 1992. With no ratio, it is right only for one step on each batch."""
    return -tokens.advantages * tokens.log_probs


def token_mean(mask: Tensor) -> Tensor:
    return mask / mask.sum().clamp(min=1)


def sequence_mean(mask: Tensor) -> Tensor:
    return mask / (mask.sum(1, keepdim=True).clamp(min=1) * len(mask))


def sequence_sum(mask: Tensor) -> Tensor:
    return mask / len(mask)


def fixed_length_mean(length: int) -> Aggregation:
    """Dr. GRPO's: as if every answer had `length` tokens, so that a token's weight does not depend on its answer's."""
    return lambda mask: mask / (len(mask) * length)
