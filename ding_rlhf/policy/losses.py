"""The parts of an objective: policy losses, and ways to weigh tokens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from ding_rlhf import defaults
from ding_rlhf.rl_utils import ppo_policy_loss
from ding_rlhf.rl_utils.ppo import importance_ratio

_F = TypeVar("_F", bound=Callable[..., object])


@dataclass(frozen=True)
class Tokens:
    """What a policy loss sees: some answer tokens, each tensor [tokens]."""

    log_probs: Tensor  # with gradient; of the distribution that drew the tokens, so after any top-p or top-k
    entropy: Tensor  # with gradient; of the whole softmax
    old_log_probs: Tensor  # as `log_probs`, before the iteration's first update
    ref_log_probs: Tensor | None  # of the whole softmax
    advantages: Tensor
    answers: Tensor  # int64; which answer each token is from
    mask: Tensor  # bool; the model's own tokens. The loss of the others is ignored
    sampler_log_probs: Tensor | None = None  # where a server or older weights drew the tokens
    unmasked_log_probs: Tensor | None = None  # where `log_probs` are under sampling masks

    @property
    def full_log_probs(self) -> Tensor:
        """Of the whole softmax, with gradient: what a KL from the reference compares with `ref_log_probs`."""
        return self.log_probs if self.unmasked_log_probs is None else self.unmasked_log_probs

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


def clipped_loss(clip_ratio: float = defaults.CLIP_RATIO, clip_ratio_high: float | None = None) -> PolicyLoss:
    """PPO's. A wider upper bound is DAPO's clip-higher."""
    return lambda t: ppo_policy_loss(t.log_probs, t.old_log_probs, t.advantages, clip_ratio, clip_ratio_high)


def sequence_clipped_loss(
    clip_ratio: float = defaults.SEQUENCE_CLIP_RATIO, clip_ratio_high: float | None = defaults.SEQUENCE_CLIP_RATIO_HIGH
) -> PolicyLoss:
    """GSPO (Zheng et al. 2025): PPO's loss on each answer's geometric mean ratio."""

    @whole_answers
    def loss(tokens: Tokens) -> tuple[Tensor, Tensor]:
        new, old = tokens.answer_mean(tokens.log_probs), tokens.answer_mean(tokens.old_log_probs)
        return ppo_policy_loss(new, old, tokens.advantages, clip_ratio, clip_ratio_high)

    return loss


def reinforce_loss(tokens: Tokens) -> Tensor:
    """REINFORCE (Williams 1992). Once the weights have moved, each token is weighted by its importance ratio."""
    ratio = importance_ratio(tokens.log_probs, tokens.old_log_probs).detach()
    return -tokens.advantages * ratio * tokens.log_probs


def token_mean(mask: Tensor) -> Tensor:
    return mask / mask.sum().clamp(min=1)


def sequence_mean(mask: Tensor) -> Tensor:
    return mask / (mask.sum(1, keepdim=True).clamp(min=1) * len(mask))


def sequence_sum(mask: Tensor) -> Tensor:
    return mask / len(mask)


def fixed_length_mean(length: int) -> Aggregation:
    """Dr. GRPO's: as if every answer had `length` tokens, so that a token's weight does not depend on its answer's."""
    return lambda mask: mask / (len(mask) * length)
