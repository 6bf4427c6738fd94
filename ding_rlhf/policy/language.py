from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ding_rlhf import defaults
from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.distributed.engine import AdamW
from ding_rlhf.distributed.frozen import place_frozen
from ding_rlhf.errors import InputError
from ding_rlhf.generation.protocol import Sampler, SamplingParams
from ding_rlhf.generation.servers import ServerPool
from ding_rlhf.generation.sync.push import PushingSampler
from ding_rlhf.model.causal import CausalLM
from ding_rlhf.model.lora import initial_weights
from ding_rlhf.model.pairs import Pair
from ding_rlhf.model.sampling_masks import SamplingMasks
from ding_rlhf.model.saving import describe_generation, describe_model
from ding_rlhf.model.vac import LanguageVAC
from ding_rlhf.policy.learner import Learner
from ding_rlhf.policy.sampler import PolicySampler

log = logging.getLogger(__name__)


class LanguagePolicy(Learner):
    """A `LanguageVAC` with its optimizer, its sampler, and a frozen copy of the starting actor as the reference."""

    exported = "actor"

    def __init__(
        self,
        model: LanguageVAC,
        learning_rate: float = defaults.LEARNING_RATE,
        *,
        critic_learning_rate: float | None = None,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = defaults.ADAM_BETAS,
        grad_norm: float | None = defaults.GRAD_NORM,
        reference: bool = True,
        check_sampler: bool = True,  # False leaves that to the first request, for training that makes none
    ) -> None:
        if not any(parameter.requires_grad for parameter in model.actor.parameters()):
            log.warning("The actor has no trainable weights, so its answers will not change.")
        self.sampler: Sampler = PolicySampler(model, check_sampler)
        self.sampling = SamplingParams()  # the collector's: evaluation starts from them, and export keeps their stops
        self.training_env: Any = (
            None  # the collector's, so that evaluation can tell which of its prompts are trained on
        )
        self.has_reference = reference
        self.reference: CausalLM | None = None  # under LoRA it is the actor, less what it has learnt
        critic_rate = learning_rate if critic_learning_rate is None else critic_learning_rate
        adam = AdamW(betas=betas, weight_decay=weight_decay, grad_norm=grad_norm)
        super().__init__(model, {"actor": learning_rate, "critic": critic_rate}, adam)

    def _keep_start(self) -> None:
        model = self.model
        if self.has_reference and not model.lora:
            self.reference = model.actor.frozen_view()
            self._reference = place_frozen(self.reference, model.compute_dtype, model.sharding, copy=True)

    def score(self, pairs: Sequence[Pair], temperature: float = 1.0, by_reference: bool = False) -> list[Tensor]:
        """The log-probs of each pair's answer tokens."""
        if by_reference and not self.has_reference:
            raise InputError("This needs a reference model, but the policy was made with reference=False.")
        if by_reference and self.reference is not None:
            return self.infer(pairs, lambda some: self._reference(some, temperature)[0].log_probs)
        options = {"mode": "compute_actor", "temperature": temperature, "entropy": False}
        with initial_weights(self.model.actor) if by_reference else contextlib.nullcontext():
            return self.infer(pairs, lambda some: self.engine(some, **options).log_probs)

    def log_probs(self, batch: EpisodeBatch) -> Tensor:
        """[answers, tokens], from the actor as it is now, and under the batch's sampling masks if it has any."""
        pairs = pairs_of(batch)
        if batch.sampling_masks is None:
            return by_answer(batch, self.score(pairs, batch.temperature))

        def masked_log_probs(rows: list[int]) -> Tensor:
            options = {"temperature": batch.temperature, "entropy": False, "masks": masks_of(batch, pairs, rows)}
            return self.engine([pairs[row] for row in rows], "compute_actor", **options).masked_log_probs

        return by_answer(batch, self._micro_batches.infer(pairs, masked_log_probs))

    def ref_log_probs(self, batch: EpisodeBatch) -> Tensor:
        """[answers, tokens]."""
        return by_answer(batch, self.score(pairs_of(batch), batch.temperature, by_reference=True))

    def estimate_values(self, batch: EpisodeBatch) -> Tensor:
        """[answers, tokens]. They are also put in `batch.values`, for the log and for the clip of the value loss."""
        batch.values = by_answer(batch, self.infer(pairs_of(batch), lambda p: self.engine(p, "compute_critic").values))
        return batch.values

    def sample_on(self, servers: ServerPool, folder: str | os.PathLike[str]) -> None:
        """Sample on inference servers from here on. The weights reach them through `folder`, which they must see."""
        local = self.sampler.local if isinstance(self.sampler, PushingSampler) else self.sampler
        self.sampler = PushingSampler(
            self.model, local, servers, folder, version=lambda: self.engine.steps, trained=lambda: self.sampling
        )

    def add_stop_ids(self, ids: Sequence[int]) -> None:
        self.sampling = dataclasses.replace(
            self.sampling, stop_ids=list(dict.fromkeys([*self.sampling.stop_ids, *ids]))
        )

    def describe(self, folder: Path) -> None:
        actor = self.model.actor
        describe_model(actor.hf, actor.tokenizer, self.model.chat.template, folder)
        describe_generation(actor.hf, [*actor.stop_ids, *self.sampling.stop_ids], folder)


def pairs_of(batch: EpisodeBatch) -> list[Pair]:
    return list(map(Pair, batch.prompt_ids, batch.answer_ids()))


def masks_of(batch: EpisodeBatch, pairs: Sequence[Pair], rows: Sequence[int]) -> SamplingMasks | None:
    """The sampling masks of some answers, or None if the batch was drawn from the whole softmax."""
    if batch.sampling_masks is None:
        return None
    masks = [batch.sampling_masks[row] for row in rows]
    return SamplingMasks([pairs[row] for row in rows], masks, batch.repetition_penalty)


def by_answer(batch: EpisodeBatch, rows: list[Tensor]) -> Tensor:
    """Each answer's [answer tokens, ...] as one [answers, tokens, ...], in the batch's own width."""
    if not rows:
        return torch.zeros(batch.mask.shape)
    widest = rows[0].new_zeros(batch.mask.shape[1], *rows[0].shape[1:])
    return pad_sequence([*rows, widest], batch_first=True)[:-1]
