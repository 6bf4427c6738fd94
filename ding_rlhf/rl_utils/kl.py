"""Estimators of the KL divergence from the reference model, and the controller of its weight."""

from typing import Literal

from torch import Tensor

KLEstimator = Literal["k1", "k2", "k3"]
MAX_LOG_RATIO = 20.0  # the exp of a larger one would overflow sums and gradients


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor, estimator: KLEstimator = "k1") -> Tensor:
    """Estimate KL(policy || reference) at each sampled token (Schulman 2020, "Approximating KL divergence")."""
    log_ratio = log_probs - ref_log_probs
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    if estimator == "k3":
        return (-log_ratio).clamp(max=MAX_LOG_RATIO).expm1() + log_ratio.clamp(min=-MAX_LOG_RATIO)
    raise ValueError(f"Unknown KL estimator '{estimator}'. Choose from: k1, k2, k3.")


def kl_loss(log_probs: Tensor, ref_log_probs: Tensor, estimator: KLEstimator) -> Tensor:
    """Return `kl_estimate` as a term of the loss, whose gradient pulls the policy toward the reference.

    k1's own gradient has a mean of 0, since it ignores that the tokens were sampled from the policy. With that part
    added, it is the gradient of k2. So k1 keeps its value and takes that gradient.
    """
    estimate = kl_estimate(log_probs, ref_log_probs, estimator)
    if estimator != "k1":
        return estimate
    k2 = kl_estimate(log_probs, ref_log_probs, "k2")
    return estimate.detach() + (k2 - k2.detach())


def adapt_kl_weight(weight: float, kl: float, target: float, answers: int, horizon: int) -> float:
    """Return the next KL weight, by the proportional controller of Ziegler et al. 2019.

    `kl` was measured on `answers` answers. The weight moves by at most 20% in `horizon` answers, and in one call.
    """
    error = min(max(kl / target - 1, -0.2), 0.2)
    return weight * (1 + error * min(answers / horizon, 1.0))
