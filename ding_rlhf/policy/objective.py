from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor

from ding_rlhf import defaults
from ding_rlhf.errors import InputError
from ding_rlhf.policy.losses import Aggregation, PolicyLoss, Tokens, clipped_loss, token_mean
from ding_rlhf.rl_utils import truncated_importance
from ding_rlhf.rl_utils.kl import KLEstimator, kl_loss


@dataclass(frozen=True)
class Objective:
    """What the trainer minimises. The defaults are PPO's."""

    policy_loss: PolicyLoss = field(default_factory=clipped_loss)
    aggregation: Aggregation = token_mean
    entropy_weight: float = 0.0
    kl_weight: float = 0.0  # of the KL from the reference, as a term of the loss
    kl_estimator: KLEstimator = "k3"
    value_weight: float = defaults.VALUE_WEIGHT
    value_clip: float | None = defaults.VALUE_CLIP
    importance_cap: float | None = (
        defaults.IMPORTANCE_CAP
    )  # of the weight that corrects for a sampler apart from the learner

    @property
    def needs_whole_answers(self) -> bool:
        return getattr(self.policy_loss, "whole_answers", False)

    def weights(self, mask: Tensor) -> Tensor:
        weights = self.aggregation(mask)
        if getattr(weights, "shape", None) != mask.shape:
            raise InputError(
                "An aggregation must return a tensor of [answers, tokens], like the mask that it is given."
            )
        return weights * mask

    def policy_terms(self, tokens: Tokens) -> tuple[Tensor, Tensor | None]:
        """Each token's policy loss, and where a clip holds it."""
        result = self.policy_loss(tokens)
        loss, clipped = result if isinstance(result, tuple) else (result, None)
        if getattr(loss, "shape", None) != tokens.log_probs.shape:
            raise InputError("A policy loss must return a tensor with one number for each token that it is given.")
        importance = self.importance(tokens)
        return loss if importance is None else importance * loss, clipped

    def importance(self, tokens: Tokens) -> Tensor | None:
        if self.importance_cap is None or tokens.sampler_log_probs is None:
            return None
        return truncated_importance(tokens.old_log_probs, tokens.sampler_log_probs, self.importance_cap)

    def actor_loss(self, tokens: Tokens) -> Tensor:
        loss, _ = self.policy_terms(tokens)
        if self.kl_weight:
            if tokens.ref_log_probs is None:
                raise InputError("A KL term in the loss needs ref_log_probs. Put reference_scorer before the trainer.")
            loss = loss + self.kl_weight * kl_loss(tokens.full_log_probs, tokens.ref_log_probs, self.kl_estimator)
        if self.entropy_weight:
            loss = loss - self.entropy_weight * tokens.entropy
        return loss
