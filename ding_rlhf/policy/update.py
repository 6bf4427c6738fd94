"""The gradient of an objective on one minibatch."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ding_rlhf.data.batch import EpisodeBatch, length_mask
from ding_rlhf.policy.language import LanguagePolicy, by_answer, masks_of, pairs_of
from ding_rlhf.policy.losses import Tokens
from ding_rlhf.policy.objective import Objective
from ding_rlhf.rl_utils import kl_estimate, ppo_value_loss


@dataclass(frozen=True)
class _Targets:
    """What the loss compares the model with, for some answers. Each tensor is [answer tokens]."""

    weights: Tensor  # 0 on tokens that are not the model's own
    answers: Tensor
    mask: Tensor
    advantages: Tensor
    old_log_probs: Tensor | None
    ref_log_probs: Tensor | None
    old_values: Tensor | None
    returns: Tensor | None
    sampler_log_probs: Tensor | None

    @classmethod
    def of(cls, batch: EpisodeBatch, weights: Tensor, rows: list[int], device: torch.device) -> _Targets:
        present = length_mask(batch.lengths[rows], batch.mask.shape[1])
        answers = torch.arange(len(batch))[:, None].expand_as(batch.mask)
        fields = (
            weights,
            answers,
            batch.mask,
            batch.advantages,
            batch.old_log_probs,
            batch.ref_log_probs,
            batch.values,
            batch.returns,
            batch.behavior_log_probs() if batch.sampled_apart else None,
        )
        return cls(*(None if f is None else f[rows][present].to(device) for f in fields))  # type: ignore[arg-type]

    def tokens(
        self, log_probs: Tensor, entropy: Tensor, part: slice = slice(None), unmasked: Tensor | None = None
    ) -> Tokens:
        # With no old log-probs yet, the weights have not moved since sampling, so this pass gives them for free.
        old = log_probs.detach() if self.old_log_probs is None else self.old_log_probs[part]
        ref, sampled = (None if f is None else f[part] for f in (self.ref_log_probs, self.sampler_log_probs))
        return Tokens(
            log_probs, entropy, old, ref, self.advantages[part], self.answers[part], self.mask[part], sampled, unmasked
        )

    def value_loss(self, values: Tensor, clip: float | None) -> Tensor:
        assert self.returns is not None
        return (self.weights * ppo_value_loss(values, self.old_values, self.returns, clip)).sum()


def accumulate_objective(
    policy: LanguagePolicy, batch: EpisodeBatch, objective: Objective
) -> tuple[Tensor, dict[str, float]]:
    """Add the gradient, ready for `policy.step`. Returns the actor's log-probs, as `policy.log_probs`, and metrics."""
    pairs, weights = pairs_of(batch), objective.weights(batch.mask)
    # Taking turns halves the activations. ZeRO wants a gradient for every weight from each backward.
    take_turns = batch.returns is not None and len(policy.model.networks) > 1 and not policy.model.sharding.zero_stage
    mode = "compute_actor" if batch.returns is None or take_turns else "compute_actor_critic"

    def critic_loss(rows: list[int]) -> tuple[Tensor, Tensor]:
        targets = _Targets.of(batch, weights, rows, policy.model.device)
        values = policy.engine([pairs[row] for row in rows], "compute_critic").values
        return objective.value_weight * targets.value_loss(values, objective.value_clip), values

    def loss(rows: list[int]) -> tuple[Tensor, Tensor]:
        targets = _Targets.of(batch, weights, rows, policy.model.device)

        def token_loss(log_probs: Tensor, entropy: Tensor, part: slice) -> Tensor:
            return (targets.weights[part] * objective.actor_loss(targets.tokens(log_probs, entropy, part))).sum()

        masks = masks_of(batch, pairs, rows)
        fused = None if objective.needs_whole_answers or masks is not None else token_loss
        options = {"temperature": batch.temperature, "token_loss": fused, "masks": masks}
        out = policy.engine([pairs[row] for row in rows], mode, **options)
        log_probs, total = out.log_probs if masks is None else out.masked_log_probs, out.loss
        if total is None:
            tokens = targets.tokens(log_probs, out.entropy, unmasked=out.log_probs)
            total = (targets.weights * objective.actor_loss(tokens)).sum()
        if out.values is None:
            return total, torch.stack([log_probs, out.log_probs, out.entropy], dim=1)
        total = total + objective.value_weight * targets.value_loss(out.values, objective.value_clip)
        return total, torch.stack([log_probs, out.log_probs, out.entropy, out.values], dim=1)

    values = [torch.cat(policy.accumulate(pairs, critic_loss, last=False))] if take_turns else []
    outputs = policy.accumulate(pairs, loss)
    everything = _Targets.of(batch, weights, list(range(len(batch))), torch.device("cpu"))
    return by_answer(batch, outputs)[..., 0], _metrics(objective, everything, *torch.cat(outputs).unbind(1), *values)


def _metrics(
    objective: Objective, targets: _Targets, log_probs: Tensor, full_log_probs: Tensor, entropy: Tensor, *values: Tensor
) -> dict[str, float]:
    tokens, own = targets.tokens(log_probs, entropy), targets.mask
    loss, clipped = objective.policy_terms(tokens)
    metrics = {
        "loss/policy": (targets.weights * loss).sum(),
        "policy/entropy": entropy[own].mean(),
        "policy/approx_kl": kl_estimate(tokens.old_log_probs, log_probs, "k3")[own].mean(),
    }
    if objective.kl_weight and tokens.ref_log_probs is not None:
        metrics["loss/kl"] = (
            targets.weights * kl_estimate(full_log_probs, tokens.ref_log_probs, objective.kl_estimator)
        ).sum()
    if (importance := objective.importance(tokens)) is not None:
        assert objective.importance_cap is not None
        metrics["policy/importance_weight"] = importance[own].mean()
        metrics["policy/importance_truncated"] = (importance[own] == objective.importance_cap).float().mean()
    if clipped is not None:
        metrics["policy/clip_fraction"] = clipped[own].float().mean()
    if values:
        metrics["loss/value"] = targets.value_loss(values[0], objective.value_clip)
    return {name: float(value) for name, value in metrics.items()}
